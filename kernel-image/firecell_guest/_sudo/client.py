"""The `sudo` program. It stands in for the command: it passes signals on, and stops and ends as the command does."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from typing import Any, NoReturn

from firecell_guest._sudo import options
from firecell_guest._sudo.terminal import TerminalRelay, is_in_foreground
from firecell_guest._system.sudo_protocol import ADDRESS, NUMBER

_PASSED_ON = [signal.Signals[f"SIG{name}"] for name in "ALRM CONT HUP INT QUIT TERM TSTP USR1 USR2 WINCH".split()]  # noqa: SIM905
# A shell sends no signal when it brings a running job to the foreground.
_BACKGROUND_POLL_S = 0.2


def main() -> NoReturn:
    # What was closed must not become the connection.
    while (spare := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(spare)
    try:
        flags, variables, command = options.parse(sys.argv[1:])
        _answer_query(flags, command)
        request = options.request_for(flags, variables, command)
        if "b" in flags:
            if os.fork():
                os._exit(0)
            os.setsid()
        _run(request)
    except (options.UsageError, OSError) as error:
        sys.exit(f"sudo: {error}")


def _answer_query(flags: dict[str, str], command: list[str]) -> None:
    """Exit, if the options ask for no command to be run. There is no password to check or to forget."""
    if "h" in flags:
        print(options.USAGE)
    elif "V" in flags:
        print("Sudo for firecell sandboxes")
    elif "l" in flags and command:
        import shutil

        if not (path := shutil.which(command[0], path=f"{os.environ.get('PATH')}:/usr/sbin")):
            raise options.UsageError(f"{command[0]}: command not found")
        print(path, *command[1:])
    elif "l" in flags:
        print("You may run the following commands:\n    (ALL : ALL) NOPASSWD: ALL")
    elif command or flags.keys().isdisjoint("Kkv") or not flags.keys().isdisjoint("is"):
        return
    sys.exit(0)


def _run(request: dict[str, Any]) -> NoReturn:
    terminal = TerminalRelay() if os.isatty(1) and is_in_foreground() else None
    standard = [terminal.slave if terminal and os.isatty(number) else number for number in range(3)]
    ignored = [number for number in _PASSED_ON if signal.getsignal(number) is signal.SIG_IGN]
    signals, signalled = socket.socketpair()
    signals.setblocking(False)
    signalled.setblocking(False)
    signal.set_wakeup_fd(signalled.fileno())
    for number in {*_PASSED_ON}.difference(ignored):
        signal.signal(number, lambda *_: None)
    monitor = socket.socket(socket.AF_UNIX)
    # The agent learns from this whose the command is. gVisor reports no peer's credentials.
    monitor.bind(f"{ADDRESS}-{os.getpid()}")
    monitor.connect(ADDRESS)
    packed = json.dumps(request | {"ignored": ignored, "has_terminal": bool(terminal)}).encode()
    try:
        socket.send_fds(monitor, [NUMBER.pack(len(packed))], standard)
        monitor.sendall(packed)
        while os.WIFSTOPPED(status := _next_status(monitor, signals, terminal)):
            # If both were stopped from outside, the news is late, and this process has been continued already.
            if signal.SIGCONT not in _pass_signals_on(signals, monitor, terminal):
                _suspend(terminal)
            monitor.send(bytes([signal.SIGCONT]))
    except ConnectionError:
        sys.exit("sudo: the command's monitor could not start, or was killed")
    _end_as(status, whole_job=bool(terminal and terminal.was_interrupted))


def _next_status(monitor: socket.socket, signals: socket.socket, terminal: TerminalRelay | None) -> int:
    """Pass on signals, keys and output until the command stops or ends."""
    try:
        while True:
            sources, sinks, timeout_s = [monitor.fileno(), signals.fileno()], [], None
            if terminal:
                terminal.take_keyboard()
                sources += [terminal.master, 0] if terminal.is_raw and not terminal.typed else [terminal.master]
                sinks = [terminal.master] if terminal.typed else []
                timeout_s = None if terminal.is_raw else _BACKGROUND_POLL_S
            readable, writable, _ = select.select(sources, sinks, [], timeout_s)
            if monitor.fileno() in readable:
                if not (status := monitor.recv(NUMBER.size, socket.MSG_WAITALL)):
                    raise ConnectionResetError
                return int(NUMBER.unpack(status)[0])
            if terminal:
                _relay(terminal, readable, writable)
            if signals.fileno() in readable:
                _pass_signals_on(signals, monitor, terminal)
    finally:
        if terminal:
            terminal.give_back()


def _pass_signals_on(signals: socket.socket, monitor: socket.socket, terminal: TerminalRelay | None) -> bytes:
    """Send the signals that have come since the last call, and return their numbers."""
    numbers = b""
    # If the command has just ended, its status is still to be read.
    with contextlib.suppress(BlockingIOError, ConnectionError):
        numbers = signals.recv(256)
        if terminal and signal.SIGWINCH in numbers:
            terminal.copy_size()
        monitor.send(numbers)
    return numbers


def _relay(terminal: TerminalRelay, readable: list[int], writable: list[int]) -> None:
    if terminal.master in readable:
        terminal.show_output()
    if writable:
        terminal.write_keys()
    if 0 in readable and not terminal.read_keys():
        terminal.give_back()
        signal.raise_signal(signal.SIGHUP)


def _suspend(terminal: TerminalRelay | None) -> None:
    """Stop until a shell continues this job. A raw terminal has not stopped the rest of the job itself."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(0 if terminal else os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def _end_as(status: int, whole_job: bool) -> NoReturn:
    if os.WIFSIGNALED(status):
        if (number := os.WTERMSIG(status)) != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        os.kill(0 if whole_job and number == signal.SIGINT else os.getpid(), number)
    os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))
