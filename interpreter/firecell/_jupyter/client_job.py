"""A Jupyter client's side of the execution pipeline: send its request, and release the output that was held."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from firecell._audit.admission import Admission
from firecell._audit.masking import Masker
from firecell._execution.pipeline import NotRun, empty_execution
from firecell._jupyter.review import CUT_NOTICE, HeldOutput
from firecell._jupyter.scheduler import PendingRequest
from firecell._kernels.kernel import Kernel
from firecell._messaging.envelopes import ClientRequest, Envelope
from firecell._models.executions import CellError, Execution, Status


class ClientOutput(Protocol):
    """How the host answers clients in the kernel's place. The router implements it."""

    def deliver(self, envelope: Envelope, parent_id: str, routing_id: str) -> None: ...

    def notify(self, request: ClientRequest, text: str) -> None: ...

    def deny(self, request: ClientRequest, error: CellError, has_begun: bool) -> None: ...


@dataclass
class ClientJob:
    """A cell, a completion or an inspection. `send` gives it to the kernel, and `drop` takes it out of its batch."""

    pending: PendingRequest
    admission: Admission
    kernel: Kernel
    output: HeldOutput
    clients: ClientOutput
    send: Callable[[], None]
    drop: Callable[[], None]
    is_running: bool = False
    is_admitted: bool = False
    # Its messages are masked as they pass.
    masker: Masker | None = None

    def __post_init__(self) -> None:
        self.is_cell = self.pending.request.type == "execute_request"

    def begin(self) -> None:
        pass

    @contextlib.asynccontextmanager
    async def prepare(self, denial: CellError | None) -> AsyncIterator[Kernel]:
        if self.pending.ended.done():
            raise NotRun(empty_execution(self.admission.id, "interrupted", self.pending.failure, state_lost=False))
        if denial:
            self.drop()
            self.clients.deny(self.pending.request, denial, has_begun=False)
            raise NotRun(empty_execution(self.admission.id, "interrupted", denial, state_lost=False))
        yield self.kernel

    async def run(self) -> None:
        self.pending.is_reviewed, self.is_running = self.admission.is_reviewed, True
        try:
            self.send()
            await self.pending.ended
        finally:
            self.is_running = False

    def result(self) -> tuple[Execution, list[object]]:
        failure, output = self.pending.failure, self.output
        error = failure or output.error()
        status: Status = "error" if error else "ok"
        if error and error.name in ("KeyboardInterrupt", "KernelRestarted"):
            status = "interrupted"
        elif failure and failure.name != "NoReply":
            status = "died"
        stdout, stderr, results = output.output()
        execution = replace(
            empty_execution(self.admission.id, status, error, state_lost=status == "died"),
            execution_count=output.execution_count,
            stdout=stdout,
            stderr=stderr,
            truncated=output.is_cut,
            results=results,
        )
        return execution, output.messages()

    async def finish(self, execution: Execution) -> Execution:
        # The client of a request that failed has had its answer from the host.
        if self.admission.is_reviewed and not self.pending.failure:
            if execution.denied and execution.error:
                self.clients.deny(self.pending.request, execution.error, has_begun=True)
            else:
                self._release()
        return execution

    def _release(self) -> None:
        request, is_cut = self.pending.request, self.output.is_cut
        for envelope in self.output.held:
            if is_cut and envelope.type == "status":
                is_cut = False
                self.clients.notify(request, CUT_NOTICE)
            self.clients.deliver(envelope, request.header.msg_id, request.routing_id)
