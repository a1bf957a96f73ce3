"""A pseudo-terminal for the command, which cannot control the caller's own from another session."""

import contextlib
import os
import termios
import tty

_READ_BYTES = 2**16
# A terminal may give 4 KiB at a time, and gVisor's holds 128 KiB.
_LAST_READS = 256


def is_in_foreground() -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


class TerminalRelay:
    """It copies between the caller's terminal and a new one. The caller's is raw while sudo is in its foreground."""

    def __init__(self) -> None:
        self.master, self.slave = os.openpty()
        self.is_raw = False
        self.typed = b""
        self.was_interrupted = False
        self._modes = termios.tcgetattr(0)
        termios.tcsetattr(self.slave, termios.TCSANOW, self._modes)
        os.set_blocking(self.master, False)
        self.copy_size()

    def copy_size(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self.slave, termios.tcgetwinsize(0))

    def take_keyboard(self) -> None:
        if not self.is_raw and is_in_foreground():
            tty.setraw(0, termios.TCSANOW)
            self.is_raw = True
            self.copy_size()

    def read_keys(self) -> bool:
        """Read what was typed. Return False if the caller's terminal has hung up."""
        with contextlib.suppress(OSError):
            # Linux gives an end of input that was typed before the terminal was raw as a NUL, and gVisor as nothing.
            self.typed = os.read(0, _READ_BYTES) or self._modes[6][termios.VEOF]
            self.was_interrupted |= self._modes[6][termios.VINTR] in self.typed
        return is_in_foreground()

    def write_keys(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.typed = self.typed[os.write(self.master, self.typed) :]

    def show_output(self) -> bool:
        """Copy a piece of the command's output, and return whether there was any."""
        with contextlib.suppress(OSError), open(1, "wb", closefd=False) as screen:
            return bool(screen.write(os.read(self.master, _READ_BYTES)))
        return False

    def give_back(self) -> None:
        """Show the rest of the output, and restore the caller's terminal."""
        for _ in range(_LAST_READS):
            if not self.show_output():
                break
        if self.is_raw:
            self.is_raw = False
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._modes)
