"""Send a request again when a gateway has refused it, untouched, for coming too soon."""

import asyncio
import random
import time

_PATIENCE_S = 30.0


class Pacer:
    """For one request."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _PATIENCE_S

    async def waited(self, retry_after: int) -> bool:
        """False if the wait is too long."""
        if time.monotonic() + retry_after > self._deadline:
            return False
        # Threads that were refused together should not return together.
        await asyncio.sleep(retry_after + random.random() / 2)
        return True
