"""The host's end of one kernel's relay, which carries Jupyter messages, the agent's events, and calls to the agent."""

import asyncio
import itertools
import secrets
from collections.abc import Sequence
from typing import Annotated, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from firecell._agent.client import AgentClient, AgentRefused
from firecell._agent.messages import Message, parse_message
from firecell._agent.paths import Changes, checked_changes
from firecell._agent.protocol import ByteCount, Losses, OpenRelay
from firecell._agent.streams import AGENT_TIMEOUT_S, MachineEnded, Reply, decode, only_part
from firecell._errors import ended_error
from firecell._util.tasks import TaskScope
from firecell_guest._wire import Frame, Kind, WireError
from firecell_guest._wire.relay import RelayLink

Model = TypeVar("Model")

AGENT_GONE = "its agent is gone"
# A stream that breaks this often with no frame in between will not mend.
_MAX_EMPTY_STREAMS = 5
# A kernel may have to start in a fresh interpreter, after a trial that takes as long.
_TIMEOUTS_FOR_A_START = 5
# A loop that only yields keeps the interpreter's lock from the store's thread, which other sandboxes' cells wait for.
_REST_S = 0.001


class Recall(Struct):
    """What an agent tells a new gateway. `cell_id` is the last cell it was given, and the later fields are about it."""

    is_busy_for_client: bool = False
    keys: Annotated[frozenset[Annotated[str, Meta(max_length=64)]], Meta(max_length=1024)] = frozenset()
    cell_id: str | None = None
    elapsed_s: Annotated[float, Meta(ge=0, le=1e9)] = 0
    was_interrupted: bool = False
    is_overdue: bool = False


class _KernelEnded(Struct, tag="kernel_ended"):
    exit_code: int
    out_of_memory: bool
    cause: Annotated[str, Meta(max_length=2000)] = ""


class _KernelRevived(Struct, tag="kernel_revived"):
    pass


class _MessageDropped(Struct, tag="message_dropped"):
    pass


class _ConnectionWaiting(Struct, tag="connection_waiting"):
    pass


_Event = _KernelEnded | _KernelRevived | _MessageDropped | _ConnectionWaiting


class RelayListener(Protocol):
    def on_message(self, message: Message) -> None: ...

    def process_backlog(self) -> bool:
        """Do a little of the work that the last message has left. Return True if there is more."""

    def on_message_lost(self) -> None:
        """Hear that a message was too large to carry, or malformed."""

    def on_kernel_ended(self, exit_code: int, out_of_memory: bool, cause: str) -> None:
        """Hear of the kernel's exit. `cause` is the agent's account, if the exit code does not tell."""

    def on_kernel_revived(self) -> None:
        """Hear that a rollback has made a frozen copy the kernel."""

    def on_connection_waiting(self) -> None: ...

    def on_relay_failed(self, reason: str) -> None: ...


class Relay:
    """It reconnects when its stream breaks. An agent that answers a call late or with nonsense fails it for good."""

    def __init__(self, agent: AgentClient, request: OpenRelay, listener: RelayListener, tasks: TaskScope) -> None:
        self._agent = agent
        self._request = replace(request, epoch=secrets.token_hex(8))
        self._listener = listener
        self._tasks = tasks
        self._link = RelayLink(self._on_frame)
        self._call_ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Reply | None]] = {}
        self._failure: str | None = None
        self.connect()

    @property
    def has_room(self) -> bool:
        return self._link.has_room

    def connect(self) -> None:
        if self._failure is None:
            self._reader = self._tasks.spawn(self._keep_connected())

    async def disconnect(self) -> None:
        """Close the stream. What is sent from now on waits for `connect`."""
        self._reader.cancel()
        await asyncio.wait([self._reader])

    def close(self, reason: str) -> None:
        """Stop for good, and fail all calls. The listener is not told."""
        self._failure = self._failure or reason
        self._reader.cancel()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_result(None)

    async def wait_for_room(self) -> None:
        """Wait until the agent has acknowledged most of what it was sent. One that will not fails the relay."""
        if not self.has_room and self._failure is None:
            room = self._tasks.spawn(self._link.wait_for_room())
            try:
                done, _ = await asyncio.wait(
                    [room, self._reader], timeout=AGENT_TIMEOUT_S, return_when="FIRST_COMPLETED"
                )
            finally:
                room.cancel()
            if not done:
                self._fail(_reason(TimeoutError()))
        if self._failure is not None:
            raise ended_error(self._failure)

    def send_message(self, parts: Sequence[bytes]) -> None:
        self._link.send(Kind.MESSAGE, parts)

    def send_cell(self, parts: Sequence[bytes], cell_id: str, timeout_s: float, key_digest: str | None) -> None:
        """Send an `execute_request`, which the agent remembers and times in case this process ends."""
        with self._link.batch():
            self._send_event("cell", id=cell_id, timeout_s=timeout_s, key=key_digest)
            self.send_message(parts)

    def interrupt(self) -> None:
        self._send_event("interrupt")

    def set_forwards(self, ports: dict[str, int]) -> None:
        self._send_event("forwards", ports=ports)

    def forget_mark(self, name: str) -> None:
        self._send_event("forget_mark", name=name)

    def set_start_environment(self, variables: dict[str, str]) -> None:
        """Give the variables with which a context's next kernel starts. The main kernel's relay does not take this."""
        self._send_event("environment", variables=variables)

    async def await_kernel(self) -> None:
        """Wait until the kernel is ready or dead. The agent then has all that was sent before."""
        await self._call("await_kernel", type(None), _TIMEOUTS_FOR_A_START)

    async def start_kernel(self) -> None:
        """Start a kernel, unless one is running."""
        await self._call("start_kernel", type(None), _TIMEOUTS_FOR_A_START)

    async def is_settled(self) -> bool:
        """Wait a while for a kernel that is starting, and say whether it is now ready or dead."""
        return await self._call("is_settled", bool)

    async def kill_kernel(self) -> None:
        await self._call("kill_kernel", type(None))

    async def remove_context(self) -> None:
        await self._call("remove", type(None))

    async def list_changes(self) -> Changes:
        return checked_changes(await self._call("list_changes", Changes))

    async def list_running(self) -> list[str]:
        """Describe the user's processes and commands. An older agent tells of none."""
        return await self._call("list_running", Losses) if self._agent.serves("list_running") else []

    async def forget_dispensable(self) -> bool:
        """Free the marks that have a whole stored copy, and return whether there were any."""
        return self._agent.serves("forget_dispensable") and await self._call("forget_dispensable", bool)

    async def take_peak_memory(self) -> int:
        """Read and reset the peak, in a machine whose meter on the host cannot."""
        return await self._call("take_peak_memory", ByteCount)

    async def recall(self) -> Recall:
        return await self._call("recall", Recall)

    async def replay_cell(self) -> None:
        """Have the agent send a REPLAY_MARK, and then the last cell's messages again."""
        await self._call("repeat_cell", type(None))

    def _send_event(self, kind: str, **content: object) -> None:
        self._link.send(Kind.EVENT, [msgspec.json.encode({"type": kind, **content})])

    async def _call(self, name: str, model: type[Model], timeouts: int = 1) -> Model:
        if self._failure is None:
            call_id = next(self._call_ids)
            self._calls[call_id] = answer = asyncio.get_running_loop().create_future()
            self._link.send(Kind.CALL, [msgspec.json.encode({"id": call_id, "name": name})])
            try:
                async with asyncio.timeout(AGENT_TIMEOUT_S * timeouts):
                    reply = await answer
                if reply and reply.error:
                    self._fail(f"its agent failed in {name}: {reply.error.message}")
                elif reply:
                    return decode(reply.value, model)
            except (TimeoutError, WireError) as error:
                self._fail(_reason(error))
            finally:
                del self._calls[call_id]
        assert self._failure is not None
        raise ended_error(self._failure)

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self.close(reason)
            self._listener.on_relay_failed(reason)

    async def _keep_connected(self) -> None:
        empty_streams = 0
        try:
            while empty_streams < _MAX_EMPTY_STREAMS:
                received = self._link.received
                try:
                    await self._read_one_stream()
                except (ConnectionResetError, BrokenPipeError):
                    empty_streams = empty_streams + 1 if received == self._link.received else 0
            self._fail("its agent keeps hanging up")
        except Exception as error:
            self._fail(_reason(error))

    async def _read_one_stream(self) -> None:
        stream, received_by_agent = await self._agent.open(replace(self._request, received=self._link.received))
        try:
            await self._link.run(stream, received_by_agent, self._process_backlog)
        finally:
            stream.close()

    async def _process_backlog(self) -> None:
        while self._listener.process_backlog():  # noqa: ASYNC110
            await asyncio.sleep(_REST_S)

    def _on_frame(self, frame: Frame) -> None:
        if frame.kind is Kind.MESSAGE:
            if message := parse_message(frame.parts):
                self._listener.on_message(message)
            else:
                self._listener.on_message_lost()
        elif frame.kind is Kind.REPLY:
            reply = decode(only_part(frame), Reply)
            if (answer := self._calls.get(reply.id)) and not answer.done():
                answer.set_result(reply)
        elif frame.kind is Kind.EVENT:
            event: _Event = decode(only_part(frame), _Event)  # type: ignore[arg-type]
            if isinstance(event, _KernelEnded):
                self._listener.on_kernel_ended(event.exit_code, event.out_of_memory, event.cause)
            elif isinstance(event, _KernelRevived):
                self._listener.on_kernel_revived()
            elif isinstance(event, _ConnectionWaiting):
                self._listener.on_connection_waiting()
            else:
                self._listener.on_message_lost()
        else:
            raise WireError(f"a {frame.kind.name} frame is out of place")


def _reason(error: Exception) -> str:
    match error:
        case WireError() | AgentRefused():
            return f"its agent broke the protocol: {error}"
        case TimeoutError():
            return f"its agent did not answer within {AGENT_TIMEOUT_S:g} s"
        case MachineEnded():
            return str(error)
        case ConnectionRefusedError() | FileNotFoundError():
            return AGENT_GONE
    return f"the host lost its relay: {error!r}"
