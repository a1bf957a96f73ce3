"""A command's stdin, behind a bounded buffer."""

import asyncio
import contextlib
import errno
import os

_ROOM_BYTES = 2**18
# The host asks again, and a snapshot can come in between.
_OFFER_TIMEOUT_S = 0.5
_END_OF_INPUT = b"\x04"


class StdinWriter:
    def __init__(self, descriptor: int, is_terminal: bool) -> None:
        self._descriptor: int | None = descriptor
        self._is_terminal = is_terminal
        self._waiting = bytearray()
        self._is_closing = False
        self._is_in_a_line = False
        self._changed = asyncio.Event()

    async def offer(self, data: bytes, then_close: bool) -> bool:
        """Take data, if there is room soon. Return False if nothing was taken."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OFFER_TIMEOUT_S):
                while data and len(self._waiting) >= _ROOM_BYTES:
                    self._changed.clear()
                    await self._changed.wait()
            self.write(data, then_close)
            return True
        return False

    def write(self, data: bytes, then_close: bool) -> None:
        if self._descriptor is None or self._is_closing:
            if data:
                raise OSError(errno.EPIPE, "its stdin is closed")
            return
        self._waiting += data
        if data:
            self._is_in_a_line = data[-1:] not in b"\n\r"
        if then_close and self._is_terminal:
            # The first only sends off a line that is not finished.
            self._waiting += _END_OF_INPUT * (1 + self._is_in_a_line)
            self._is_in_a_line = False
        self._is_closing = then_close and not self._is_terminal
        self._flush(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_writer(self._descriptor)
            os.close(self._descriptor)
        self._descriptor, self._waiting = None, bytearray()
        self._changed.set()

    def _flush(self, descriptor: int) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del self._waiting[: os.write(descriptor, self._waiting) if self._waiting else 0]
        except OSError:
            self.close()
            return
        self._changed.set()
        if self._waiting:
            asyncio.get_running_loop().add_writer(descriptor, self._flush, descriptor)
        elif self._is_closing:
            self.close()
        else:
            asyncio.get_running_loop().remove_writer(descriptor)
