"""Send a request again when a gateway has refused it, untouched, for coming too soon."""

import asyncio
import random
import time
from collections.abc import AsyncIterable, AsyncIterator

_PATIENCE_S = 30.0
_MAX_KEPT_BYTES = 2**20


class Pacer:
    """For one request. Iterating over it gives a streamed body from its start."""

    def __init__(self, content: bytes | AsyncIterable[bytes] | None) -> None:
        self._rest = aiter(content) if isinstance(content, AsyncIterable) else None
        self.content = self if self._rest else content
        self._kept: list[bytes] = []
        self._sent_bytes = 0
        self._deadline = time.monotonic() + _PATIENCE_S

    async def waited(self, retry_after: int) -> bool:
        """False if the wait is too long, or the body is too large to have been kept."""
        if self._sent_bytes > _MAX_KEPT_BYTES or time.monotonic() + retry_after > self._deadline:
            return False
        # Threads that were refused together should not return together.
        await asyncio.sleep(retry_after + random.random() / 2)
        return True

    async def __aiter__(self) -> AsyncIterator[bytes]:
        assert self._rest
        for chunk in self._kept:
            yield chunk
        async for chunk in self._rest:
            self._sent_bytes += len(chunk)
            if self._sent_bytes <= _MAX_KEPT_BYTES:
                self._kept.append(chunk)
            yield chunk
