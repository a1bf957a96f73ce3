"""Moving a guest's chunks from a socket to files inside Linux, which copies them once and not twice."""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import socket
from collections.abc import Callable, Mapping

from firecell._backends.supervision.packets import readable
from firecell._util.threads import run_in_thread
from firecell_guest._wire.chunks import HEADER

_PIPE_BYTES = 2**20
_SMALL_BYTES = 2**16
# A thread is held for no more than this many steps, and this long a wait for each, so that no guest can keep one.
_TURN_STEPS, _TURN_WAIT_MS = 32, 2


class Splicer:
    """A writer of each chunk to the descriptor in `files` for its kind. `charge` is given its size first."""

    def __init__(self, connection: socket.socket, files: Mapping[int, int], charge: Callable[[int], None]) -> None:
        self._connection, self._files, self._charge = connection, files, charge
        self._header = b""
        self._file, self._left = -1, 0
        self._other_chunk: tuple[int, int] | None = None
        self._outlet, self._inlet = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    async def run(self, silence_s: float) -> tuple[int, int]:
        """Write chunks up to one of another kind, and return that one's kind and size."""
        while not self._other_chunk:
            # Waiting also gives other sandboxes' requests their turn.
            async with asyncio.timeout(silence_s):
                await readable(self._connection.fileno())
            if self._left <= _SMALL_BYTES:
                self._step()
                continue
            # In a thread, since Linux blocks a writer who outruns the disk. It must end before its files are closed.
            turn = run_in_thread(self._take_turn)
            try:
                await asyncio.shield(turn)
            finally:
                while not turn.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([turn])
        return self._other_chunk

    def close(self) -> None:
        os.close(self._outlet)
        os.close(self._inlet)

    def _take_turn(self) -> None:
        (poller := select.poll()).register(self._connection, select.POLLIN)
        for _ in range(_TURN_STEPS):
            if self._other_chunk or not poller.poll(_TURN_WAIT_MS):
                break
            self._step()

    def _step(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (self._move() if self._left else self._read_header()):
                raise ConnectionResetError("it hung up")

    def _read_header(self) -> int:
        self._header += (data := self._connection.recv(HEADER.size - len(self._header)))
        if len(self._header) == HEADER.size:
            (kind, size), self._header = HEADER.unpack(self._header), b""
            if kind in self._files:
                self._charge(size)
                self._file, self._left = self._files[kind], size
            else:
                self._other_chunk = kind, size
        return len(data)

    def _move(self) -> int:
        left = count = os.splice(self._connection.fileno(), self._inlet, self._left, flags=os.SPLICE_F_NONBLOCK)
        self._left -= count
        while left:
            try:
                left -= os.splice(self._outlet, self._file, left)
            except OSError as error:
                # Not every file system can.
                if error.errno != errno.EINVAL:
                    raise
                with open(self._file, "wb", closefd=False) as opened:
                    left -= opened.write(os.read(self._outlet, left))
        return count
