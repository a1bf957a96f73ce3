"""Handles on processes. Portable builds of Python, conda's among them, lack `os.pidfd_open` and its kin."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Sequence

from firecell._backends.supervision.packets import readable

# The same on every architecture.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def open_process(pid: int) -> int:
    """Return a pidfd, which becomes readable when the process ends."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def signal_process(handle: int, number: signal.Signals) -> None:
    """Send a signal through a pidfd or an open /proc/PID folder."""
    _syscall(_SYS_PIDFD_SEND_SIGNAL, handle, number, 0, 0)


async def stop_process(handles: Sequence[int]) -> None:
    """Kill the process whose pidfd is the first of `handles`, wait for its end, and close them all."""
    try:
        if handles:
            with contextlib.suppress(ProcessLookupError):
                signal_process(handles[0], signal.SIGKILL)
            await readable(handles[0])
    finally:
        for handle in handles:
            os.close(handle)


def _syscall(*arguments: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
