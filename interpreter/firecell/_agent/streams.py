"""Open a stream to an agent and read its replies. Whatever an agent says is checked, and has a deadline."""

import asyncio
import socket
from typing import Annotated, Protocol, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from firecell_guest._wire import CHUNK_BYTES, VERSION, Frame, FrameStream, Kind, WireError

AGENT_TIMEOUT_S = 30.0

Model = TypeVar("Model")


class MachineEnded(ConnectionRefusedError):
    """A machine cannot be dialled as it has ended. The message says why, and after a colon has the guest's words."""


class Dialable(Protocol):
    async def dial(self) -> socket.socket:
        """Open a byte stream to the agent."""


class ReplyError(Struct):
    code: Annotated[str, Meta(max_length=100)]
    message: Annotated[str, Meta(max_length=5000)]


class Reply(Struct):
    """An agent's answer. The one that opens a relay also lists the agent's `capabilities`."""

    id: int = 0
    value: Raw = Raw(b"null")
    error: ReplyError | None = None
    capabilities: Annotated[frozenset[Annotated[str, Meta(max_length=100)]], Meta(max_length=1000)] | None = None


def decode(data: bytes | Raw, model: type[Model]) -> Model:
    """Decode and validate a guest's JSON. Raises WireError."""
    try:
        return msgspec.json.decode(data, type=model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"unreadable JSON: {str(error)[:200]}") from None


def only_part(frame: Frame) -> bytes:
    if len(frame.parts) != 1:
        raise WireError(f"a {frame.kind.name} frame has {len(frame.parts)} parts")
    return frame.parts[0]


def connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


async def open_stream(machine: Dialable, service: str, **arguments: object) -> tuple[FrameStream, Reply]:
    async with asyncio.timeout(AGENT_TIMEOUT_S):
        connection = await machine.dial()
    async with asyncio.timeout(AGENT_TIMEOUT_S):
        return await ask(connection, service, **arguments)


async def ask(connection: socket.socket, service: str, **arguments: object) -> tuple[FrameStream, Reply]:
    """Open a stream on a new connection. The deadline is the caller's."""
    stream = FrameStream(*await asyncio.open_connection(sock=connection, limit=CHUNK_BYTES))
    try:
        await stream.write_json(Kind.OPEN, {"version": VERSION, "service": service, **arguments})
        return stream, await read_reply(stream)
    except BaseException:
        stream.close()
        raise


async def read_reply(stream: FrameStream) -> Reply:
    return decode(only_part(await stream.read(Kind.REPLY)), Reply)
