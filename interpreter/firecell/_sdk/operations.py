"""The SDK's work that is more than one call on a Connection. It runs on the background loop."""

import contextlib
from collections.abc import AsyncGenerator

from firecell._errors import FirecellError, SandboxNotFound
from firecell._models.executions import Event
from firecell._sdk.connection import Connection


async def joined(chunks: AsyncGenerator[bytes]) -> bytes:
    return b"".join([chunk async for chunk in chunks])


async def destroy(connection: Connection) -> None:
    with contextlib.suppress(SandboxNotFound):
        await connection.destroy()


async def leave(connection: Connection, error: BaseException | None) -> None:
    """End a `with` block. A failure to destroy the sandbox must not hide the error that ended the block."""
    with contextlib.suppress(*([FirecellError] if error else [])):
        await destroy(connection)


async def next_event(events: AsyncGenerator[Event]) -> Event | None:
    return await anext(events, None)
