"""A request's body as an async iterator that holds one chunk, so that a slow reader slows the client."""

import asyncio
from typing import Self


class RequestBody:
    def __init__(self) -> None:
        self.ended = False
        self._chunk: bytes | None = None
        self._discarding = False
        self._filled = asyncio.Event()
        self._taken = asyncio.Event()

    async def put(self, chunk: bytes) -> None:
        if not self._discarding:
            self._chunk = chunk
            self._taken.clear()
            self._filled.set()
            await self._taken.wait()

    def end(self) -> None:
        self.ended = True
        self._filled.set()

    def discard(self) -> None:
        """Drop the rest as it comes, since nobody will read it."""
        self._discarding = True
        self._taken.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while self._chunk is None:
            if self.ended:
                raise StopAsyncIteration
            self._filled.clear()
            await self._filled.wait()
        chunk, self._chunk = self._chunk, None
        self._taken.set()
        return chunk
