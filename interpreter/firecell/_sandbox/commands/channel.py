"""Streams to the agent's services for commands. They run beside cells, and give way to a snapshot."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from firecell._agent.client import AgentRefused
from firecell._agent.protocol import AgentRequest, Answer
from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._errors import (
    CapacityExceeded,
    CommandNotFound,
    FileNotFound,
    FirecellError,
    InvalidRequest,
    SandboxFailed,
)
from firecell._kernels.instance import Instance
from firecell._sandbox.lifecycle import Lifecycle
from firecell_guest._wire import Frame, FrameStream, Kind, WireError, encode

_MAX_READERS = 128
# The largest honest frame is a batch of a watch's events.
_MAX_FRAME_BYTES = 8 * 2**20
_REFUSALS: dict[str, type[FirecellError]] = {"EAGAIN": CapacityExceeded, "ENOENT": FileNotFound}


class StreamPaused(Exception):
    """The sandbox is paused, and opening a stream again is no reason to wake it."""


class LongStream:
    """A stream that may stay open for long. `was_aborted` says that the host closed it."""

    def __init__(self, stream: FrameStream, instance: Instance) -> None:
        self.stream, self.instance = stream, instance
        self.was_aborted = False

    def abort(self) -> None:
        self.was_aborted = True
        self.stream.close()

    async def pull(self, number: int) -> Frame:
        """Ask for the next frame. Nothing is in flight between two pulls, so the stream can be cut without loss."""
        self.stream.write_encoded(encode(Frame(Kind.ACK, number=number)))
        return await self.stream.read(Kind.DATA, Kind.REPLY)


class CommandChannel:
    """In each method, `label` names the command or the folder for an error's message."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        self.barrier = lifecycle.locks.barrier
        self._open: set[LongStream] = set()
        self._readers = 0

    @contextlib.asynccontextmanager
    async def exchange(
        self, request: AgentRequest[Answer], label: str, changes_files: bool = False
    ) -> AsyncIterator[tuple[FrameStream, Answer]]:
        """Open a short stream, which wakes the sandbox and which a snapshot waits for."""
        async with self.lifecycle.awake(changes_files) as instance:
            stream, answer = await self._open_stream(instance, request, label)
            with contextlib.closing(stream), self.translating_errors():
                async with asyncio.timeout(AGENT_TIMEOUT_S):
                    yield stream, answer

    async def call(self, request: AgentRequest[Answer], label: str, changes_files: bool = False) -> Answer:
        async with self.exchange(request, label, changes_files) as (_, answer):
            return answer

    @contextlib.asynccontextmanager
    async def long_stream(self, request: AgentRequest[None], label: str) -> AsyncIterator[LongStream]:
        """Open a stream that an exact snapshot, a pause, a rollback or the end aborts. Raises StreamPaused."""
        async with self.barrier.enter(changes_files=False):
            self.lifecycle.state.check_not_ended()
            if (instance := self.lifecycle.instance) is None:
                raise StreamPaused
            opened = LongStream((await self._open_stream(instance, request, label))[0], instance)
        self._open.add(opened)
        self.barrier.on_closed.add(opened.abort)
        try:
            self.lifecycle.state.check_not_ended()
            yield opened
        finally:
            self._open.remove(opened)
            self.barrier.on_closed.remove(opened.abort)
            opened.stream.write_encoded(encode(Frame(Kind.END)))
            opened.stream.close()

    def check_reader_limit(self) -> None:
        if self._readers >= _MAX_READERS:
            raise CapacityExceeded(f"{_MAX_READERS} clients already follow this sandbox's commands and folders")

    @contextlib.contextmanager
    def reader(self) -> Iterator[None]:
        """Count a client that waits for events. The sandbox is not idle meanwhile."""
        self.check_reader_limit()
        self._readers += 1
        try:
            with self.barrier.in_use():
                yield
        finally:
            self._readers -= 1

    def abort_streams(self) -> None:
        for stream in self._open:
            stream.abort()

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except FirecellError:
            raise
        except (OSError, WireError) as error:
            self.lifecycle.state.check_not_ended()
            raise SandboxFailed(f"the sandbox broke off: {error!r}") from None

    async def _open_stream(
        self, instance: Instance, request: AgentRequest[Answer], label: str
    ) -> tuple[FrameStream, Answer]:
        try:
            with self.translating_errors():
                stream, answer = await instance.agent.open(request)
        except AgentRefused as refusal:
            if refusal.code == "ESRCH":
                message = f"this sandbox has no {label}: it never ran here, ended long ago or was lost"
                raise CommandNotFound(message) from None
            raise _REFUSALS.get(refusal.code, InvalidRequest)(f"{label}: {refusal.message}") from None
        stream.limit_frames(_MAX_FRAME_BYTES)
        return stream, answer
