"""The host's end of the relay: kernel messages, the agent's news, and calls to the agent."""

import asyncio
import itertools
import secrets
from collections.abc import Sequence
from typing import Annotated, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from firecell._agent.messages import Message, parse_message
from firecell._agent.streams import AGENT_TIMEOUT_S, Reply, decode, only_part, open_stream
from firecell._backends.base import Machine
from firecell._errors import SandboxFailed
from firecell_guest._wire import Frame, Kind, WireError
from firecell_guest._wire.relay import RelayLink

Model = TypeVar("Model")

AGENT_GONE = "its agent is gone"
# A stream that breaks this often with no frame in between will not mend.
_MAX_FRUITLESS_STREAMS = 5
# A kernel may have to start in a fresh interpreter, after a trial of as much.
_PATIENCE = {"await_kernel": 5, "start_kernel": 5}
# A loop that only yields keeps the interpreter's lock from the store's thread, which other sandboxes' cells wait for.
_REST_S = 0.001


class _KernelEnded(Struct, tag="kernel_ended"):
    exit_code: int
    out_of_memory: bool
    cause: Annotated[str, Meta(max_length=2000)] = ""


class _MessageDropped(Struct, tag="message_dropped"):
    pass


class _ConnectionWaiting(Struct, tag="connection_waiting"):
    pass


_Event = _KernelEnded | _MessageDropped | _ConnectionWaiting


class Listener(Protocol):
    def on_message(self, message: Message) -> None: ...

    def digest_some(self) -> bool:
        """Do a little of the work that the last message has left. True if there is more."""

    def on_message_lost(self) -> None:
        """A message was too large to carry, or made no sense."""

    def on_kernel_ended(self, exit_code: int, out_of_memory: bool, cause: str) -> None:
        """`cause` is the agent's account, if the exit code does not tell."""

    def on_connection_waiting(self) -> None: ...

    def on_relay_failed(self, reason: str) -> None: ...


class Relay:
    def __init__(self, machine: Machine | None, listener: Listener, service: str = "relay", **arguments: str) -> None:
        """Without a machine it carries nothing, and can only fail."""
        self.listener = listener
        self._machine = machine
        self._service, self._arguments = service, arguments
        self._epoch = secrets.token_hex(8)
        self._link = RelayLink(self._on_frame)
        self.together = self._link.batch
        self._call_ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Reply | None]] = {}
        self._failure: str | None = None
        self._carrier = asyncio.create_task(self._keep_connected())

    async def hang_up(self) -> None:
        """What is sent from now on waits for `connect`."""
        self._carrier.cancel()
        await asyncio.wait([self._carrier])

    def drop(self) -> None:
        """For good, and with no news for the listener."""
        self._stop("its machine was replaced")

    def connect(self) -> None:
        if self._failure is None:
            self._carrier = asyncio.create_task(self._keep_connected())

    def send_message(self, parts: Sequence[bytes]) -> None:
        self._link.send(Kind.MESSAGE, parts)

    @property
    def has_room(self) -> bool:
        return self._link.has_room

    async def room(self) -> None:
        """Wait until the agent has taken in most of what it was sent. One that will not fails the relay."""
        if not self.has_room and self._failure is None:
            taken = asyncio.create_task(self._link.wait_for_room())
            try:
                done, _ = await asyncio.wait(
                    [taken, self._carrier], timeout=AGENT_TIMEOUT_S, return_when="FIRST_COMPLETED"
                )
            finally:
                taken.cancel()
            if not done:
                self.fail(_reason(TimeoutError()))
        if self._failure is not None:
            raise SandboxFailed(f"the sandbox ended: {self._failure}")

    def interrupt(self) -> None:
        self._link.send(Kind.EVENT, [b'{"type": "interrupt"}'])

    def order(self, kind: str, **content: object) -> None:
        self._link.send(Kind.EVENT, [msgspec.json.encode({"type": kind, **content})])

    def open_forwards(self, ports: dict[str, int]) -> None:
        self._link.send(Kind.EVENT, [msgspec.json.encode({"type": "forwards", "ports": ports})])

    def announce_cell(self, cell_id: str, timeout_s: float, key_digest: str | None) -> None:
        """The next message is this cell, which the agent is to remember and to time in case this process ends."""
        self.order("cell", id=cell_id, timeout_s=timeout_s, key=key_digest)

    async def call(self, name: str, model: type[Model]) -> Model:
        """Ask the agent for something. An agent that does not answer, or answers nonsense, fails the relay."""
        if self._failure is None:
            try:
                reply = await self._exchange(name)
                if reply and reply.error:
                    self.fail(f"its agent failed in {name}: {reply.error.message}")
                elif reply:
                    return decode(reply.value, model)
            except (TimeoutError, WireError) as error:
                self.fail(_reason(error))
        raise SandboxFailed(f"the sandbox ended: {self._failure}")

    def fail(self, reason: str) -> None:
        if self._failure is None:
            self._stop(reason)
            self.listener.on_relay_failed(reason)

    def _stop(self, reason: str) -> None:
        self._failure = reason
        self._carrier.cancel()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_result(None)

    async def _exchange(self, name: str) -> Reply | None:
        """None if the relay fails first."""
        call_id = next(self._call_ids)
        answer: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self._calls[call_id] = answer
        self._link.send(Kind.CALL, [msgspec.json.encode({"id": call_id, "name": name})])
        try:
            async with asyncio.timeout(AGENT_TIMEOUT_S * _PATIENCE.get(name, 1)):
                return await answer
        finally:
            del self._calls[call_id]

    async def _keep_connected(self) -> None:
        if self._machine is None:
            return
        fruitless = 0
        try:
            while fruitless < _MAX_FRUITLESS_STREAMS:
                received = self._link.received
                try:
                    await self._carry_one_stream(self._machine)
                except (ConnectionResetError, BrokenPipeError):
                    fruitless = fruitless + 1 if received == self._link.received else 0
            self.fail("its agent keeps hanging up")
        except Exception as error:
            self.fail(_reason(error))

    async def _carry_one_stream(self, machine: Machine) -> None:
        place = {"epoch": self._epoch, "received": self._link.received}
        stream, reply = await open_stream(machine, self._service, **place, **self._arguments)
        try:
            if reply.error:
                raise WireError(reply.error.message)
            await self._link.run(stream, decode(reply.value, int), self._digest)
        finally:
            stream.close()

    async def _digest(self) -> None:
        while self.listener.digest_some():  # noqa: ASYNC110
            await asyncio.sleep(_REST_S)

    def _on_frame(self, frame: Frame) -> None:
        if frame.kind is Kind.MESSAGE:
            if message := parse_message(frame.parts):
                self.listener.on_message(message)
            else:
                self.listener.on_message_lost()
        elif frame.kind is Kind.REPLY:
            reply = decode(only_part(frame), Reply)
            if (answer := self._calls.get(reply.id)) and not answer.done():
                answer.set_result(reply)
        elif frame.kind is Kind.EVENT:
            event: _Event = decode(only_part(frame), _Event)  # type: ignore[arg-type]
            if isinstance(event, _KernelEnded):
                self.listener.on_kernel_ended(event.exit_code, event.out_of_memory, event.cause)
            elif isinstance(event, _ConnectionWaiting):
                self.listener.on_connection_waiting()
            else:
                self.listener.on_message_lost()
        else:
            raise WireError(f"a {frame.kind.name} frame is out of place")


def _reason(error: Exception) -> str:
    match error:
        case WireError():
            return f"its agent broke the protocol: {error}"
        case TimeoutError():
            return f"its agent did not answer within {AGENT_TIMEOUT_S:g} s"
        case ConnectionRefusedError() | FileNotFoundError():
            return AGENT_GONE
    return f"the host lost its relay: {error!r}"
