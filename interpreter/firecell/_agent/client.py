"""The typed client through which the host opens every stream to a running sandbox's agent."""

import asyncio
import functools
import json
import socket
import typing
from typing import Any

import msgspec

from firecell._agent.protocol import BASELINE_SERVICES, AgentRequest, Answer, OpenRelay, RequestAsAccount
from firecell._agent.streams import Dialable, ReplyError, decode, open_stream
from firecell._errors import InvalidRequest, SandboxFailed
from firecell_guest._wire import AS_ROOT, CHUNK_BYTES, VERSION, Frame, FrameStream, Kind, encode


class AgentRefused(Exception):
    """The agent answered a request with an error. Both its code and its message are the guest's words."""

    def __init__(self, error: ReplyError) -> None:
        super().__init__(error.message)
        self.code, self.message = error.code, error.message


class AgentClient:
    """Its methods raise AgentRefused, OSError if the stream breaks or times out, and WireError for nonsense."""

    def __init__(self, machine: Dialable) -> None:
        self._machine = machine
        self._capabilities = BASELINE_SERVICES

    def serves(self, capability: str) -> bool:
        return capability in self._capabilities

    async def call(self, request: AgentRequest[Answer]) -> Answer:
        """Make a request that has nothing after its answer."""
        stream, answer = await self.open(request)
        stream.close()
        return answer

    async def open(self, request: AgentRequest[Answer]) -> tuple[FrameStream, Answer]:
        """Open a stream, which the caller must close, and read its first answer."""
        self._check_served(request)
        stream, reply = await open_stream(self._machine, **_fields(request))
        try:
            if reply.error:
                raise AgentRefused(reply.error)
            # Another context's relay lacks the calls that concern the whole sandbox.
            if type(request) is OpenRelay and reply.capabilities is not None:
                self._capabilities = reply.capabilities
            return stream, decode(reply.value, _answer_type(type(request)))
        except BaseException:
            stream.close()
            raise

    async def dial(self, request: AgentRequest[Any]) -> socket.socket:
        """Connect for a service that uses no frames. The caller sends `encode_request(request)` first."""
        self._check_served(request)
        try:
            return await self._machine.dial()
        except OSError as error:
            raise unreachable(error) from None

    async def begin(self, request: AgentRequest[Any]) -> FrameStream:
        """Open a stream, which the caller must close, for a service that sends other frames before its answer."""
        stream = FrameStream(*await asyncio.open_connection(sock=await self.dial(request), limit=CHUNK_BYTES))
        stream.write_encoded(encode_request(request))
        return stream

    def _check_served(self, request: AgentRequest[Any]) -> None:
        if (service := request.__struct_config__.tag) not in self._capabilities:
            raise InvalidRequest(f"this sandbox was started by a firecell that lacks `{service}`; start a new sandbox")


def encode_request(request: AgentRequest[Any]) -> bytes:
    return encode(Frame(Kind.OPEN, [json.dumps({"version": VERSION, **_fields(request)}).encode()]))


def unreachable(error: Exception) -> SandboxFailed:
    return SandboxFailed(f"the sandbox cannot be reached: {error!r}")


def _fields(request: AgentRequest[Any]) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(request)
    if isinstance(request, RequestAsAccount) and request.as_root:
        fields["service"] += AS_ROOT
    return fields


@functools.cache
def _answer_type(request_type: type) -> Any:
    """The type argument of the nearest generic base."""
    return typing.get_args(request_type.__orig_bases__[0])[0]  # type: ignore[attr-defined]
