"""Reports to the agent of each process that Python starts, since many end before it could find them.

An audit hook would see the same, and would slow every `open` and `id` of every cell.
"""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from typing import Any

ADDRESS = "\0firecell-starts"
MAX_WORDS = 64
MAX_COMMAND_CHARS = 2000
_SEND_TIMEOUT_S = 0.1


def report_started_processes() -> None:
    _wrap(subprocess, "_fork_exec", after=lambda pid, words, *_, **__: _report(pid, words))
    _wrap(os, "system", before=lambda command: _report(None, ["sh", "-c", command]))
    _wrap(os, "fork", after=lambda pid: _report(pid, []) if pid else None)
    _wrap(os, "forkpty", after=lambda pair: _report(pair[0], []) if pair[0] else None)
    for name in ("posix_spawn", "posix_spawnp"):
        _wrap(os, name, after=lambda pid, path, words, *_, **__: _report(pid, words))
    for name in ("execv", "execve"):
        _wrap(os, name, before=lambda path, argv, *_, **__: _report(os.getpid(), argv))


def shortened(words: Iterable[str]) -> list[str]:
    """Cut a command line to the number of words and characters that a report may have."""
    kept: list[str] = []
    room = MAX_COMMAND_CHARS
    for word in words:
        if len(word) > room or len(kept) == MAX_WORDS - 1:
            return [*kept, f"{word[:room]}…"]
        kept.append(word)
        room -= len(word)
    return kept


def _wrap(
    module: Any, name: str, before: Callable[..., object] | None = None, after: Callable[..., object] | None = None
) -> None:
    if (original := getattr(module, name, None)) is None:
        return

    @functools.wraps(original)
    def reporting(*arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(Exception):
            if before:
                before(*arguments, **options)
        result = original(*arguments, **options)
        with contextlib.suppress(Exception):
            if after:
                after(result, *arguments, **options)
        return result

    setattr(module, name, reporting)
    # Pickle finds a function by its name in the module that made it.
    setattr(sys.modules[original.__module__], original.__name__, reporting)
    for abilities in (os.supports_fd, os.supports_dir_fd):
        if original in abilities:
            abilities.add(reporting)


def _report(pid: int | None, words: Iterable[Any]) -> None:
    """Send one report on a new socket, since a cell may close any descriptor that is kept and reuse its number."""
    command = shortened(os.fsencode(word).decode(errors="replace") for word in words)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as agent:
        agent.settimeout(_SEND_TIMEOUT_S)
        agent.connect(ADDRESS)
        agent.send(json.dumps([pid, command]).encode())
