"""Streams to the agent's services for commands. They run beside cells, and give way to a snapshot."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

from firecell._agent.streams import AGENT_TIMEOUT_S, Reply, decode, open_stream
from firecell._backends.base import Machine
from firecell._errors import (
    CapacityExceeded,
    CommandNotFound,
    FileNotFound,
    FirecellError,
    InvalidRequest,
    SandboxFailed,
)
from firecell._kernels.kernel import Kernel
from firecell._sandbox.lifecycle import Lifecycle
from firecell_guest._wire import Frame, FrameStream, Kind, WireError, encode

Model = TypeVar("Model")

_MAX_READERS = 128
# The largest honest frame is a batch of a watch's events.
_MAX_FRAME_BYTES = 8 * 2**20
_REFUSALS: dict[str, type[FirecellError]] = {"EAGAIN": CapacityExceeded, "ENOENT": FileNotFound}
_TOO_OLD = "this sandbox was started by an earlier firecell, and has no commands or watches; create a new one"


class StreamPaused(Exception):
    """A stream that was to be opened again is no reason to wake the sandbox."""


class LongStream:
    """A stream that may stay open for long. `was_cut` says that the host closed it."""

    def __init__(self, stream: FrameStream, reply: Reply, machine: Machine) -> None:
        self.stream, self.reply, self.machine = stream, reply, machine
        self.was_aborted = False

    def abort(self) -> None:
        self.was_aborted = True
        self.stream.close()

    async def pull(self, number: int) -> Frame:
        self.stream.write_encoded(encode(Frame(Kind.ACK, number=number)))
        return await self.stream.read(Kind.DATA, Kind.REPLY)


class CommandChannel:
    def __init__(self, kernel: Kernel, continuity: Lifecycle, keeps_processes: bool) -> None:
        self.kernel = kernel
        self.continuity = continuity
        self.keeps_processes = keeps_processes
        self._open: set[LongStream] = set()
        self._readers = 0

    @contextlib.asynccontextmanager
    async def exchange(
        self, service: str, about: str, changes_files: bool = False, **arguments: object
    ) -> AsyncIterator[tuple[FrameStream, Reply]]:
        """A short one, which wakes the sandbox and which a snapshot waits for."""
        async with self.continuity.awake(changes_files) as machine:
            stream, reply = await self._open_stream(machine, service, about, arguments)
            with contextlib.closing(stream), self.translating_errors():
                async with asyncio.timeout(AGENT_TIMEOUT_S):
                    yield stream, reply

    async def call(
        self, service: str, about: str, model: type[Model], changes_files: bool = False, **arguments: object
    ) -> Model:
        async with self.exchange(service, about, changes_files, **arguments) as (_, reply):
            return decode(reply.value, model)

    @contextlib.asynccontextmanager
    async def long_stream(self, service: str, about: str, **arguments: object) -> AsyncIterator[LongStream]:
        """Raises Paused. The stream is cut before an exact snapshot, a pause, a rollback and the sandbox's end."""
        async with self.continuity.barrier.enter(changes_files=False):
            self.kernel.check_not_ended()
            if self.continuity.is_paused:
                raise StreamPaused
            machine = self.kernel.machine
            lasting = LongStream(*await self._open_stream(machine, service, about, arguments), machine)
        self._open.add(lasting)
        self.continuity.barrier.on_closed.add(lasting.abort)
        try:
            self.kernel.check_not_ended()
            yield lasting
        finally:
            self._open.remove(lasting)
            self.continuity.barrier.on_closed.remove(lasting.abort)
            lasting.stream.write_encoded(encode(Frame(Kind.END)))
            lasting.stream.close()

    def check_reader_limit(self) -> None:
        if self._readers >= _MAX_READERS:
            raise CapacityExceeded(f"{_MAX_READERS} clients already follow this sandbox's commands and folders")

    @contextlib.contextmanager
    def reader(self) -> Iterator[None]:
        """A client that waits for news. The sandbox is not idle meanwhile."""
        self.check_reader_limit()
        self._readers += 1
        try:
            with self.continuity.barrier.in_use():
                yield
        finally:
            self._readers -= 1

    def abort_streams(self) -> None:
        for lasting in self._open:
            lasting.abort()

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except FirecellError:
            raise
        except (OSError, WireError) as error:
            self.kernel.check_not_ended()
            raise SandboxFailed(f"the sandbox broke off: {error!r}") from None

    async def _open_stream(
        self, machine: Machine, service: str, about: str, arguments: dict[str, object]
    ) -> tuple[FrameStream, Reply]:
        with self.translating_errors():
            try:
                stream, reply = await open_stream(machine, service, **arguments)
            except ConnectionResetError:
                # An old agent hangs up on a service that it lacks, and still answers others.
                (await open_stream(machine, "ping"))[0].close()
                raise InvalidRequest(_TOO_OLD) from None
        stream.limit_frames(_MAX_FRAME_BYTES)
        if reply.error is None:
            return stream, reply
        stream.close()
        if reply.error.code == "ESRCH":
            raise CommandNotFound(f"this sandbox has no {about}: it never ran here, ended long ago or was lost")
        raise _REFUSALS.get(reply.error.code, InvalidRequest)(f"{about}: {reply.error.message}")
