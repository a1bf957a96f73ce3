"""`firecell shell`: a terminal in a sandbox on a gateway, or one command there."""

import argparse
import contextlib
import os
import shlex
import stat
import sys
from collections.abc import Iterator

from firecell._cli.arguments.shell import END_UNKNOWN, TIMED_OUT
from firecell._cli.formatting import json_line, visible
from firecell._cli.keyboard import Detached, forwarding, terminal_size
from firecell._cli.terminal import note, printable
from firecell._errors import CommandDenied, InvalidRequest
from firecell._models.commands import (
    CommandEvent,
    CommandInfo,
    CommandResult,
    DroppedEvent,
    ExitEvent,
    OutputEvent,
    StartEvent,
)
from firecell._sdk.sandbox import Sandbox

_PREVIEW_CHARS = 60


def main(arguments: argparse.Namespace) -> int:
    starting = (arguments.words, arguments.terminal, arguments.cwd, arguments.user, arguments.env, arguments.timeout)
    if sum(map(bool, (arguments.list, arguments.attach, any(starting)))) > 1:
        raise InvalidRequest("choose one of --list, --attach and a new command with its options")
    box = Sandbox.connect(arguments.id, arguments.url, ca_file=arguments.ca_file)
    if arguments.list:
        for info in box.commands.list():
            print(json_line(info) if arguments.json else _row(info))
        return 0
    events = box.commands.get(arguments.attach).follow() if arguments.attach else _start(box, arguments)
    try:
        start = next(events)
    except CommandDenied as refusal:
        raise CommandDenied(f"{refusal}; -n passes no input on") if "`stdin`" in str(refusal) else refusal from None
    assert isinstance(start, StartEvent)
    has_terminal = start.command.terminal is not None
    passes_input = not arguments.no_stdin and (has_terminal or _has_input())
    try:
        with forwarding(box.commands.get(start.command.id), has_terminal, passes_input, not arguments.attach):
            result = _show(events, has_terminal, is_quiet=arguments.json)
    except Detached:
        note(f"\nDetached. To return: firecell shell {box.id} --attach {start.command.id}")
        return 0
    if arguments.json:
        print(json_line(result))
    elif result.message:
        note(f"firecell: {result.message}")
    return TIMED_OUT if result.status == "timeout" else END_UNKNOWN if result.exit_code is None else result.exit_code


def _start(box: Sandbox, arguments: argparse.Namespace) -> Iterator[CommandEvent]:
    # Some versions of argparse leave it in.
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    has_terminal = arguments.terminal or (not words and os.isatty(0))
    return box.commands.stream(
        words[0] if len(words) == 1 else words or ["/bin/bash"],
        background=True,
        timeout=arguments.timeout,
        cwd=arguments.cwd,
        user=arguments.user,
        env=dict(arguments.env),
        stdin=not arguments.no_stdin and _has_input(),
        terminal=terminal_size() if has_terminal else None,
    )


def _has_input() -> bool:
    """Return whether stdin is a pipe or a file, and so neither a keyboard nor /dev/null."""
    with contextlib.suppress(OSError):
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    return False


def _show(events: Iterator[CommandEvent], has_terminal: bool, is_quiet: bool) -> CommandResult:
    for event in events:
        if isinstance(event, ExitEvent):
            return event.result
        if isinstance(event, DroppedEvent) and not is_quiet:
            note(f"\r\nfirecell: {event.size:,} bytes of output were dropped here\r")
        elif isinstance(event, OutputEvent) and not is_quiet:
            stream = getattr(sys, event.stream)
            # Only who asks for a terminal lets the sandbox control theirs.
            is_plain = stream.isatty() and not has_terminal
            stream.buffer.write(printable(event.text).encode() if is_plain else event.data)
            stream.buffer.flush()
    raise AssertionError("the last event is the exit")


def _row(info: CommandInfo) -> str:
    line = info.command if isinstance(info.command, str) else shlex.join(info.command)
    start = line if len(line) <= _PREVIEW_CHARS else f"{line[:_PREVIEW_CHARS]}..."
    state = ("terminal" if info.terminal else "running") if info.is_running else "ended"
    return visible(f"{info.id}  {info.pid:>6}  {state:<8}  {start}")
