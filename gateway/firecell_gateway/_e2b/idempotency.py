"""Creations with an Idempotency-Key. A repeat gets the first one's sandbox, for as long as that lasts."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable

from firecell._errors import IdempotencyKeyReused
from firecell._manager.manager import OnUnclaimed
from firecell._models.parsing import checked_idempotency_key
from firecell._sandbox.sandbox import LiveSandbox

_Key = tuple[str, str]


class IdempotentCreates:
    def __init__(self) -> None:
        self._made: dict[_Key, tuple[object, LiveSandbox]] = {}
        self._locks: weakref.WeakValueDictionary[_Key, asyncio.Lock] = weakref.WeakValueDictionary()

    async def once(
        self,
        tenant: str,
        key: str | None,
        request: object,
        create: Callable[[OnUnclaimed | None], Awaitable[LiveSandbox]],
    ) -> LiveSandbox:
        if (key := checked_idempotency_key(key)) is None:
            return await create(None)

        def remember(sandbox: LiveSandbox) -> None:
            self._made[tenant, key] = request, sandbox

        async with self._locks.setdefault((tenant, key), asyncio.Lock()):
            self._made = {name: made for name, made in self._made.items() if not made[1].end_reason}
            if (tenant, key) not in self._made:
                remember(await create(remember))
            first, sandbox = self._made[tenant, key]
        if first != request:
            raise IdempotencyKeyReused("this Idempotency-Key has already made a sandbox with other options")
        return sandbox
