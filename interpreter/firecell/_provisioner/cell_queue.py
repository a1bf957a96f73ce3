"""Keep cells in order around `%upload` and `%download`, which the daemon runs itself.

It acts only on the text that a client sent. The kernel never sees a magic, and nothing that it says can make one.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw, Struct

from firecell._agent.streams import decode
from firecell._errors import FirecellError
from firecell._jupyter.scheduler import MAX_WAITING, MAX_WAITING_BYTES
from firecell._messaging.envelopes import ClientRequest, Envelope, Header
from firecell._provisioner.magics import SplitCell, TransferMagic, split_cell
from firecell._provisioner.messages import RequestKey, error_content, iopub_message, reply_message
from firecell._provisioner.notebook_folder import NotebookFolder

# For an `idle` that was lost with a connection.
_LATE_IDLE_S = 5.0
_Send = Callable[[Envelope], Awaitable[None]]


class _Code(Struct):
    code: str


class _Content(Struct):
    status: str = ""
    execution_state: str = ""
    execution_count: int | None = None


@dataclass(eq=False)
class _Cell:
    envelope: Envelope
    request: ClientRequest
    split: SplitCell | None
    # The reply, and then `idle`, wait for the magics at the cell's end.
    reply: Envelope | None = None
    has_reply: asyncio.Event = field(default_factory=asyncio.Event)
    is_idle: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def key(self) -> RequestKey:
        return RequestKey.of(self.request.header)


class CellQueue:
    def __init__(self, folder: NotebookFolder, to_kernel: _Send, to_clients: _Send) -> None:
        self._folder = folder
        self._to_kernel = to_kernel
        self._to_clients = to_clients
        self._held: deque[_Cell] = deque()
        self._held_bytes = 0
        self._aborted: list[_Cell] = []
        # Whether each stops the cells behind it by failing.
        self._in_kernel: dict[RequestKey, bool] = {}
        self._current: _Cell | None = None
        self._transfer: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._has_room = asyncio.Event()

    async def submit(self, envelope: Envelope, request: ClientRequest) -> None:
        if request.header.subshell_id:
            await self._to_kernel(envelope)
            return
        cell = _Cell(envelope, request, split_cell(decode(envelope.content, _Code).code))
        if not (cell.split or self._held or self._current):
            await self._forward(cell)
            return
        while len(self._held) >= MAX_WAITING or self._held_bytes >= MAX_WAITING_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        self._held.append(cell)
        self._held_bytes += envelope.size
        self._changed.set()

    def intercept(self, envelope: Envelope) -> bool:
        """Track a message from the kernel. Return True if it must not be passed on yet."""
        if envelope.type not in ("execute_reply", "status"):
            return False
        key = RequestKey.of(decode(envelope.parent_header, Header))
        cell = self._current if self._current and self._current.key == key else None
        if envelope.type == "status":
            state = decode(envelope.content, _Content).execution_state
            if state == "restarting":
                self._abort(lambda _: True)
            elif cell and state == "idle":
                cell.is_idle.set()
        elif cell:
            cell.reply = envelope
            cell.has_reply.set()
        else:
            self._changed.set()
            if self._in_kernel.pop(key, False) and decode(envelope.content, _Content).status != "ok":
                self._abort(lambda held: held.key.session == key.session)
        return cell is not None

    def interrupt(self) -> None:
        if self._transfer:
            self._transfer.cancel()

    def abort_all(self) -> None:
        self.interrupt()
        self._abort(lambda _: True)

    async def run_all(self) -> None:
        while True:
            if self._aborted:
                cell = self._aborted.pop(0)
                await self._publish(cell, "status", {"execution_state": "busy"})
                await self._finish(cell, self._reply(cell, {"status": "aborted"}))
            elif self._held and not (self._held[0].split and self._in_kernel):
                cell = self._held.popleft()
                self._held_bytes -= cell.envelope.size
                self._has_room.set()
                await (self._run(cell, cell.split) if cell.split else self._forward(cell))
            else:
                self._changed.clear()
                await self._changed.wait()

    def _abort(self, should_abort: Callable[[_Cell], bool]) -> None:
        self._aborted += filter(should_abort, self._held)
        self._held = deque(cell for cell in self._held if not should_abort(cell))
        self._held_bytes = sum(cell.envelope.size for cell in self._held)
        self._has_room.set()
        self._changed.set()

    async def _forward(self, cell: _Cell) -> None:
        self._in_kernel[cell.key] = cell.request.stops_on_error
        await self._to_kernel(cell.envelope)

    async def _run(self, cell: _Cell, split: SplitCell) -> None:
        self._current = cell
        await self._publish(cell, "status", {"execution_state": "busy"})
        error = await self._run_magics(cell, split.before)
        outcome = _Content(status="error")
        if not error:
            content = {**decode(cell.envelope.content, dict[str, Raw]), "code": split.code}
            await self._to_kernel(cell.envelope._replace(content=msgspec.json.encode(content)))
            await cell.has_reply.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LATE_IDLE_S):
                    await cell.is_idle.wait()
            assert cell.reply
            outcome = decode(cell.reply.content, _Content)
            error = await self._run_magics(cell, split.after) if outcome.status == "ok" else None
        if error:
            await self._publish(cell, "error", error)
            cell.reply = self._reply(cell, {"status": "error", "execution_count": outcome.execution_count, **error})
        if (error or outcome.status != "ok") and cell.request.stops_on_error:
            self._abort(lambda held: held.key.session == cell.key.session)
        assert cell.reply
        await self._finish(cell, cell.reply)
        self._current = None

    async def _run_magics(self, cell: _Cell, magics: list[TransferMagic]) -> dict[str, object] | None:
        """Run a cell's transfer magics. Return the content of an error message if one fails."""

        async def transfer() -> None:
            for magic in magics:
                async for line in self._folder.run_magic(magic):
                    if not cell.request.is_silent:
                        await self._publish(cell, "stream", {"name": "stdout", "text": f"{line}\n"})

        task = self._transfer = asyncio.create_task(transfer())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            return error_content("KeyboardInterrupt", "The transfer was stopped. Files that were complete stay.")
        try:
            task.result()
        except (FirecellError, OSError) as error:
            return error_content("TransferError", str(error).encode(errors="backslashreplace").decode())
        return None

    def _reply(self, cell: _Cell, content: dict[str, object]) -> Envelope:
        return reply_message("shell", "execute_request", cell.request.parent, content)

    async def _finish(self, cell: _Cell, answer: Envelope) -> None:
        await self._to_clients(answer)
        await self._publish(cell, "status", {"execution_state": "idle"})

    async def _publish(self, cell: _Cell, kind: str, content: object) -> None:
        await self._to_clients(iopub_message(cell.request.parent, kind, content))
