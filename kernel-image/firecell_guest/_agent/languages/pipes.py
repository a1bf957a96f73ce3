"""What a kernel's process writes to its own descriptors, such as the output of a program that R or Deno starts."""

import asyncio
import codecs
import contextlib
import os
from collections.abc import Callable

from firecell_guest._wire.relay import RelayLink

# All that a pipe holds.
_READ_BYTES = 2**16


class OutputPipe:
    def __init__(self, descriptor: int, link: RelayLink, on_text: Callable[[str], None]) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_ended = False
        self._reading = asyncio.create_task(self._keep_reading(link))

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._has_ended = not (data := os.read(self._descriptor, _READ_BYTES))
            if text := self._decoder.decode(data):
                self._on_text(text)

    def close(self) -> None:
        self.drain()
        self._reading.cancel()
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    async def _keep_reading(self, link: RelayLink) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while not self._has_ended:
            await link.wait_for_room()
            readable.clear()
            loop.add_reader(self._descriptor, readable.set)
            await readable.wait()
            loop.remove_reader(self._descriptor)
            self.drain()
