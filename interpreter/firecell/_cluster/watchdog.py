"""A process that kills its worker when the lease is about to end, even if the worker is frozen.

The shim then ends the worker's sandboxes. This file is run as a script, and imports nothing of firecell's.
"""

import os
import select
import signal
import struct
import subprocess
import sys
import time

_DEADLINE = struct.Struct("d")
# A wait does not count the time for which the host is suspended.
_POLL_S = 0.25


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Watchdog:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), repr(deadline)],
            stdin=subprocess.PIPE,
            bufsize=0,
            cwd="/",
            env={},
            start_new_session=True,
        )

    def extend(self, deadline: float) -> None:
        """Move the deadline. Raises OSError if the watchdog's process has gone."""
        assert self._process.stdin
        self._process.stdin.write(_DEADLINE.pack(deadline))
        self.deadline = deadline

    def close(self) -> None:
        self._process.communicate()


def _watch(worker_pid: int, deadline: float) -> None:
    while os.getppid() == worker_pid:
        if select.select([0], [], [], max(0, min(_POLL_S, deadline - now())))[0]:
            if not (packet := os.read(0, _DEADLINE.size)):
                return
            (deadline,) = _DEADLINE.unpack(packet)
        elif now() >= deadline:
            os.kill(worker_pid, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
