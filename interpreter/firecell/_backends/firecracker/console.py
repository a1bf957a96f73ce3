"""The last output of a Firecracker process: its log, and its guest's console. All of it is hostile."""

import asyncio
import contextlib
import math
import os
import re
from pathlib import Path

_PIPE_BYTES = 2**16
_KEPT_BYTES = 2**14
# A guest that floods its console costs the host one read in this time. Linux drops what the pipe has no room for.
_REST_S = 0.2
# Output that is older does not explain an end.
_STALE_S = 30.0
_LAST_LINES, _LAST_CHARS = 8, 1000
_PANIC = "Kernel panic - not syncing"
# The time that Linux or Firecracker starts a line with, and the name of the latter's thread.
_PREFIX = re.compile(r"^(\[ *[\d.]+\]|\d{4}-[\d\-T:.]+ \[[^\]]*\])")
# Firecracker logs a SIGPIPE whenever the host hangs up on the guest.
_ROUTINE = "Received signal 13,"
# By what Linux and Firecracker say. The log leaves the last words out unless it may quote users, but has these.
_CAUSES = {
    "Attempted to kill init": "its microVM's agent crashed",
    f"{_PANIC}.*memory": "its microVM's kernel ran out of memory",
    _PANIC: "its microVM's kernel panicked",
    "reboot: ": "its microVM was shut down from inside",
    r"after intercepting signal ([0-9]{1,2})": r"Firecracker stopped on signal \1",
    r"a bad syscall \(([0-9]{1,4})": r"Firecracker made the forbidden system call \1",
    "Firecracker (exiting with error|panicked)": "Firecracker failed",
    "": "its microVM ended",
}


class Console:
    """The reader of a named pipe. Its name lets the next owner of a machine read on."""

    def __init__(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        # Firecracker gets this very descriptor. As it can also read, it gets no SIGPIPE while there is no owner.
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._kept = b""
        self._heard_at = -math.inf
        self._loop = asyncio.get_running_loop()
        self._next_watch = self._loop.call_soon(self._watch)

    def text(self) -> str:
        """Return what is kept, without control characters."""
        self._read()
        lines = self._kept.decode(errors="replace").split("\n")
        return "\n".join("".join(filter(str.isprintable, line)) for line in lines).strip()

    def why_ended(self) -> str:
        """Name the cause of the process's end, and after a colon give its last words."""
        if not (words := self._last_words()):
            # Both the guest's kernel and Firecracker say why they stop.
            return "its microVM was killed on the host, as happens when the host runs out of memory"
        causes = (found.expand(cause) for sign, cause in _CAUSES.items() if (found := re.search(sign, words)))
        return f"{next(causes)}: {words}"

    def close(self) -> None:
        self._next_watch.cancel()
        self._loop.remove_reader(self.descriptor)
        os.close(self.descriptor)

    def _last_words(self) -> str:
        """Return the end of the recent output as one short line. A panic's cause comes before its stack trace."""
        before, panic, after = self.text().rpartition(_PANIC)
        if self._loop.time() > self._heard_at + _STALE_S:
            return ""
        text = before + panic + after.partition("\n")[0] if panic else after
        lines = (_PREFIX.sub("", line).strip() for line in text.split("\n") if _ROUTINE not in line)
        return " | ".join(list(filter(None, lines))[-_LAST_LINES:])[-_LAST_CHARS:]

    def _watch(self) -> None:
        self._loop.add_reader(self.descriptor, self._read_and_rest)

    def _read_and_rest(self) -> None:
        self._read()
        self._loop.remove_reader(self.descriptor)
        self._next_watch = self._loop.call_later(_REST_S, self._watch)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._kept = (self._kept + os.read(self.descriptor, _PIPE_BYTES))[-_KEPT_BYTES:]
            self._heard_at = self._loop.time()
