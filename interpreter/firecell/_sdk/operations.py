"""The SDK's work that is more than one call on a Connection. It runs on the background loop."""

import asyncio
import contextlib
import io
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import BinaryIO

from firecell._errors import FirecellError, InvalidRequest, SandboxNotFound
from firecell._models.executions import Event
from firecell._sdk.connection import Connection

FileData = bytes | bytearray | memoryview | str | BinaryIO
LocalPath = str | os.PathLike[str]

_CHUNK_BYTES = 2**20


async def write(connection: Connection, path: str, data: FileData) -> None:
    if isinstance(data, str):
        data = data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        await connection.write_file(path, _slices(content := bytes(data)), len(content))
    elif isinstance(data, io.TextIOBase) or not hasattr(data, "read"):
        raise InvalidRequest(f"`data` must be bytes, text or a file opened in binary mode, not {type(data).__name__}")
    else:
        await connection.write_file(path, _chunks(data), None)


async def upload(connection: Connection, source: LocalPath, path: str | None) -> None:
    with await asyncio.to_thread(Path(source).open, "rb") as file:
        await write(connection, path or Path(source).name, file)


async def read(connection: Connection, path: str) -> bytes:
    return b"".join([chunk async for chunk in connection.read_file(path)])


async def download(connection: Connection, path: str, destination: LocalPath) -> None:
    partial = Path(destination).with_name(f".firecell-partial-{secrets.token_hex(8)}")
    try:
        with await asyncio.to_thread(partial.open, "xb") as file:
            async with contextlib.aclosing(connection.read_file(path)) as chunks:
                async for chunk in chunks:
                    await asyncio.to_thread(file.write, chunk)
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)


async def destroy(connection: Connection) -> None:
    with contextlib.suppress(SandboxNotFound):
        await connection.destroy()


async def leave(connection: Connection, error: BaseException | None) -> None:
    """End a `with` block. A failure to destroy the sandbox must not hide the error that ended the block."""
    with contextlib.suppress(*([FirecellError] if error else [])):
        await destroy(connection)


async def next_event(events: AsyncGenerator[Event]) -> Event | None:
    return await anext(events, None)


async def _slices(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), _CHUNK_BYTES):
        yield content[start : start + _CHUNK_BYTES]


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk
