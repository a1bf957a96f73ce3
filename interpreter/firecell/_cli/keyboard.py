"""Pass this process's input, signals and window size on to a command in a sandbox."""

import collections
import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from firecell._cli.terminal import note
from firecell._errors import FirecellError, InvalidRequest
from firecell._sdk.commands import Command
from firecell._util.signals import treat_termination_as_ctrl_c

_READ_BYTES = 2**16
_USUAL_SIZE = (24, 80)
# For the keys that were typed before an escape.
_LAST_KEYS_S = 2.0

_Actions = queue.SimpleQueue[Callable[[], object]]


class Detached(BaseException):
    """The user has typed the escape sequence. It is raised in the main thread."""


class EscapeFilter:
    """A filter for typed keys. As in ssh, `~.` at the start of a line detaches, and `~~` there is one tilde."""

    def __init__(self) -> None:
        self.has_detached = False
        self._is_at_start = True
        self._has_tilde = False

    def filter(self, typed: bytes) -> bytes:
        passed = bytearray()
        for key in typed:
            had_tilde, self._has_tilde = self._has_tilde, self._is_at_start and key == ord("~")
            self._is_at_start = key in b"\r\n"
            if had_tilde and key == ord("."):
                self.has_detached = True
                break
            if not self._has_tilde:
                passed += bytes([key]) if not had_tilde or key == ord("~") else b"~%c" % key
        return bytes(passed)


def terminal_size() -> tuple[int, int]:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return size.lines, size.columns
    return _USUAL_SIZE


@contextlib.contextmanager
def forwarding(command: Command, has_terminal: bool, passes_input: bool, is_ours: bool) -> Iterator[None]:
    """Forward input and signals for the length of a block.

    A command that `is_ours` gets our signals, and is hung up on if we fail. Another's is left as it is.
    """
    # A handler must not wait for the gateway, and this queue is the one that is safe to use in it.
    actions: _Actions = queue.SimpleQueue()
    is_raw = has_terminal and passes_input and os.isatty(0)
    with contextlib.ExitStack() as stack:

        def handle(number: signal.Signals, action: Callable[[], object]) -> None:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: action()))

        def pass_on(number: signal.Signals) -> None:
            actions.put(lambda: command.send_signal(number))
            handle(number, lambda: actions.put(command.kill))

        if is_ours:
            handle(signal.SIGINT, lambda: pass_on(signal.SIGINT))
        treat_termination_as_ctrl_c()
        if has_terminal and os.isatty(0):
            handle(signal.SIGWINCH, lambda: actions.put(lambda: command.resize(*terminal_size())))
            signal.raise_signal(signal.SIGWINCH)
        if is_raw:
            handle(signal.SIGUSR1, _detach)
            stack.enter_context(_raw_mode())
        threading.Thread(target=_run_actions, args=[actions], daemon=True).start()
        if is_raw:
            threading.Thread(target=_pass_keys, args=[command, actions], daemon=True).start()
        elif passes_input:
            threading.Thread(target=_pass_input, args=[command], daemon=True).start()
        try:
            yield
        except (KeyboardInterrupt, OSError) as error:
            # If only the gateway is gone, the command is still wanted.
            if is_ours and not isinstance(error, FirecellError):
                with contextlib.suppress(FirecellError):
                    command.send_signal("SIGHUP")
            raise


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(0)
    # Keys that were typed ahead are kept.
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _detach() -> NoReturn:
    raise Detached


@contextlib.contextmanager
def _reporting_failure(failure: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        # It has ended, or has closed its stdin.
        pass
    except (FirecellError, OSError) as error:
        note(f"\r\nfirecell: {failure}: {error}\r")


def _run_actions(actions: _Actions) -> None:
    while True:
        with _reporting_failure("a key, a signal or the window's size was not passed on"):
            actions.get()()


def _pass_input(command: Command) -> None:
    with _reporting_failure("input is no longer passed on"):
        while data := os.read(0, _READ_BYTES):
            command.write(data)
        command.close_stdin()


def _pass_keys(command: Command, actions: _Actions) -> None:
    """Forward keys without waiting for the gateway: on a raw terminal, only the escape gets out of a silent one."""
    escape, typed, is_sent = EscapeFilter(), collections.deque[bytes](), threading.Event()

    def send() -> None:
        if keys := b"".join(typed.popleft() for _ in range(len(typed))):
            command.write(keys)

    with _reporting_failure("keys are no longer passed on"):
        while not escape.has_detached and (data := os.read(0, _READ_BYTES)):
            typed.append(escape.filter(data))
            actions.put(send)
    if escape.has_detached:
        actions.put(is_sent.set)
        is_sent.wait(_LAST_KEYS_S)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
