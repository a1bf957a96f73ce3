"""A kernel that an earlier gateway left running, perhaps in the middle of a cell. Its agent tells what was missed."""

import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from firecell._agent.messages import Message, shell_request
from firecell._backends.base import Machine
from firecell._execution.record import Record
from firecell._kernels.cell import Cell
from firecell._kernels.kernel import Kernel, Outcome
from firecell._models.executions import CellError
from firecell._models.machines import MachineSpec
from firecell_guest._wire import REPLAY_MARK

_END_OF_INPUT = "\x04"
_UNKNOWN = CellError(
    name="GatewayRestarted",
    message="The gateway ended during this cell, and the next could not learn how far it got. It was not run again.",
)


class _Missed(Struct):
    """`cell_id` is the last cell that the agent was given, and the fields after it are that cell's."""

    is_busy_for_client: bool = False
    keys: Annotated[frozenset[Annotated[str, Meta(max_length=64)]], Meta(max_length=1024)] = frozenset()
    cell_id: str | None = None
    elapsed_s: Annotated[float, Meta(ge=0, le=1e9)] = 0
    was_interrupted: bool = False
    is_overdue: bool = False


class AdoptedKernel(Kernel):
    def __init__(self, machine: Machine | None, shape: MachineSpec) -> None:
        super().__init__(machine, shape)
        self._missed = _Missed()
        self._unknowable: set[str] = set()
        self._awaits_mark = False
        self._fence_id: str | None = None

    @property
    def is_busy_for_client(self) -> bool:
        return self._missed.is_busy_for_client

    async def catch_up(self, unfinished: Sequence[Record], ended: Collection[str], was_dead: bool) -> None:
        """Learn which of the unfinished cells may have begun. `was_dead` says that its last death has been counted."""
        if self._machine:
            deaths = self.deaths
            self._missed = await self.relay.call("recall", _Missed)
            if was_dead:
                self.deaths = deaths
        last, ids = self._missed.cell_id, [record.id for record in unfinished]
        # A full disk can have left the store behind the agent, by any number of cells.
        if last in ids:
            self._unknowable = set(ids[: ids.index(last)])
        elif last is not None and last not in ended:
            self._unknowable = set(ids)
        # The rollback of an atomic cell brings a machine that has never heard of it.
        self._unknowable.update(one.id for one in unfinished if one.id != last and (one.undo or not one.request()))

    async def wait_for_client(self, timeout_s: float | None) -> None:
        """The time of a Jupyter client's cell starts again, and nobody is left to answer its `input`."""
        self._fence_id = uuid.uuid4().hex
        self.relay.send_message([b"stdin", *shell_request(self.id, "input_reply", {"value": _END_OF_INPUT})[1:]])
        self.request("kernel_info_request", {}, self._fence_id)
        if not await self._until(lambda: self._fence_id is None, timeout_s):
            await self.stop_unless(lambda: self._fence_id is None)
        self._fence_id = None

    def interrupt(self) -> None:
        super().interrupt()
        if self._fence_id:
            self.send_interrupt()

    async def execute(
        self, cell: Cell, code: str, timeout_s: float, noted: Callable[[], Awaitable[None]], **more: Any
    ) -> Outcome:
        # A retry is queued as a new cell if the store never had the first try.
        is_retry = cell.key_digest in self._missed.keys and cell.id != self._missed.cell_id
        if cell.id in self._unknowable or is_retry:
            return Outcome("interrupted", _UNKNOWN)
        if cell.id != self._missed.cell_id:
            return await super().execute(cell, code, timeout_s, noted, **more)
        cell.missed_s = self._missed.elapsed_s
        return await self._see_through(cell, self._follow(cell, timeout_s))

    def on_message(self, message: Message) -> None:
        if not self._awaits_mark:
            super().on_message(message)
        elif message.type == REPLAY_MARK:
            self._awaits_mark = False
        if message.parent_id == self._fence_id:
            self._fence_id = None
            self._changed.set()

    async def _follow(self, cell: Cell, timeout_s: float) -> Outcome:
        # What comes before the agent's mark comes again after it.
        self._awaits_mark = True
        await self.relay.call("repeat_cell", type(None))
        self._awaits_mark = False
        self._interrupted |= self._missed.was_interrupted
        if self._missed.is_overdue:
            return await self._stop_overdue(cell, timeout_s)
        return await self._await_outcome(cell, timeout_s, timeout_s - cell.missed_s)
