"""Moving bytes from a socket to a file inside Linux, which copies them once and not twice."""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import socket

from firecell._backends.supervision.packets import readable
from firecell._util.threads import run_in_thread

_PIPE_BYTES = 2**20
_SMALL_BYTES = 2**16
# A thread is held for no more than this much, and this long a wait, so that no guest can keep one.
_TURN_BYTES, _TURN_WAIT_MS = 2**24, 2


class Splicer:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._outlet, self._inlet = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    async def move(self, file: int, most_bytes: int, silence_s: float) -> int:
        """Move what has arrived, or else wait for more, and return how much was moved."""
        if most_bytes <= _SMALL_BYTES:
            # Other sandboxes have requests too.
            await asyncio.sleep(0)
            count = self._move(file, most_bytes)
        else:
            # In a thread, since Linux blocks a writer who outruns the disk. It must end before its files are closed.
            turn = run_in_thread(lambda: self._take_turn(file, min(most_bytes, _TURN_BYTES)))
            try:
                count = await asyncio.shield(turn)
            finally:
                while not turn.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([turn])
        if not count:
            async with asyncio.timeout(silence_s):
                await readable(self._connection.fileno())
        return count

    def close(self) -> None:
        os.close(self._outlet)
        os.close(self._inlet)

    def _take_turn(self, file: int, size: int) -> int:
        (poller := select.poll()).register(self._connection, select.POLLIN)
        moved = 0
        for _ in range(2 * _TURN_BYTES // _PIPE_BYTES):
            if moved == size or not poller.poll(_TURN_WAIT_MS):
                break
            moved += self._move(file, size - moved)
        return moved

    def _move(self, file: int, most_bytes: int) -> int:
        try:
            left = count = os.splice(self._connection.fileno(), self._inlet, most_bytes, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        if not count:
            raise ConnectionResetError("it hung up")
        while left:
            try:
                left -= os.splice(self._outlet, file, left)
            except OSError as error:
                # Not every file system can.
                if error.errno != errno.EINVAL:
                    raise
                with open(file, "wb", closefd=False) as opened:
                    left -= opened.write(os.read(self._outlet, left))
        return count
