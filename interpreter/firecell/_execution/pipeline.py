"""The one path of every cell, from the API or from a Jupyter client: admit, run, observe, review, record.

The caller holds the context's execution lock.
"""

import contextlib
import time
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from firecell._audit.admission import AFTER, Admission
from firecell._audit.auditor import Auditor
from firecell._audit.masking import Masker
from firecell._execution.effects import Effects, Observer
from firecell._execution.limits_hit import limits_hit
from firecell._kernels.kernel import Kernel
from firecell._kernels.order import with_masked_streams
from firecell._models.executions import CellError, Execution, Status, Usage
from firecell._util import tracing

_MASKED_AT_THE_END = ("late_output", "error", "files", "processes", "network")


class NotRun(Exception):
    """A job will not run, and has this outcome instead."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution


class Job(Protocol):
    """The steps that depend on who sent the code. The pipeline calls them in this order."""

    admission: Admission
    # False for a request such as a completion, whose effects are not collected.
    is_cell: bool
    # True for a cell that an earlier gateway admitted and began.
    is_admitted: bool
    masker: Masker | None

    def begin(self) -> None:
        """Note that it waits no longer. The hooks have answered."""

    def prepare(self, denial: CellError | None) -> contextlib.AbstractAsyncContextManager[Kernel]:
        """Get the kernel ready and keep it for the steps below, or raise NotRun."""

    async def run(self) -> None:
        """Send the code, and wait for its end."""

    def result(self) -> tuple[Execution, Sequence[object]]:
        """Return what the kernel said, and any whole messages that the hooks must see."""

    async def finish(self, execution: Execution) -> Execution:
        """Release the output that waited for the review, and undo the cell if that is due."""


class Pipeline:
    def __init__(self, auditor: Auditor, observer: Observer) -> None:
        self.auditor = auditor
        self.observer = observer

    async def execute(self, job: Job) -> Execution:
        admission = job.admission
        with tracing.span("firecell.execution", admission.span_attributes()) as span:
            try:
                async with job.prepare(await _admit(job)) as kernel:
                    execution, messages = await self._run_observed(job, kernel)
                    execution = await job.finish(await _review(job, execution, messages))
            except NotRun as refusal:
                execution = refusal.execution
            status = admission.close(execution.status, execution.error, rolled_back=execution.rolled_back)
            span.set({"firecell.status": status})
        return execution

    async def _run_observed(self, job: Job, kernel: Kernel) -> tuple[Execution, Sequence[object]]:
        started = time.perf_counter()
        with self.observer.watching(kernel) if job.is_cell else contextlib.nullcontext() as watch:
            await job.run()
            wall_ms = (time.perf_counter() - started) * 1000
            # A Jupyter client has its reply by now, and may ask for the audit entry.
            with self.auditor.services.trail.expecting(job.admission.sandbox_id):
                effects = await self.observer.collect(watch) if watch else Effects()
        execution, messages = job.result()
        has_ended_sandbox = execution.status == "died" and kernel.instance.failure is not None
        usage = Usage(
            # A cell that an earlier gateway began has run for some time already.
            wall_ms=round(execution.usage.wall_ms + wall_ms, 1),
            cpu_ms=round(effects.cpu_ms, 1),
            peak_memory_bytes=effects.peak_memory_bytes,
        )
        limits = limits_hit(kernel, execution.error, usage, effects.limits_hit) if job.is_cell else {}
        return replace(
            execution,
            truncated=execution.truncated or (effects.truncated and not has_ended_sandbox),
            files=effects.files,
            network=effects.network,
            processes=effects.processes,
            processes_omitted=effects.processes_omitted,
            usage=usage,
            limits_hit=limits | execution.limits_hit,
        ), messages


async def _admit(job: Job) -> CellError | None:
    """Run the before-hooks and write the audit entry. Return the denial, or None if the code may run."""
    denial = None if job.is_admitted else await job.admission.ask_hooks()
    # Between the two, so that the store and the audit trail are written at the same time.
    job.begin()
    return None if job.is_admitted else denial or await job.admission.record_start()


async def _review(job: Job, execution: Execution, messages: Sequence[object]) -> Execution:
    """Mask the outcome and run the after-hooks. A cell whose output they withhold has failed."""
    execution = job.admission.with_earlier_effects(execution)
    if job.admission.is_reviewed:
        # It is no part of this cell, so a hook may well not look at it.
        execution = replace(execution, late_output="")
    if masker := job.masker:
        # Results are masked as they come. So is text, but a carriage return can put a secret together afterwards.
        execution = with_masked_streams(execution, masker)
        execution = replace(execution, **{name: masker.within(getattr(execution, name)) for name in _MASKED_AT_THE_END})
    if denial := await job.admission.review(execution, messages):
        status = "error" if execution.status == "ok" else execution.status
        withheld = empty_execution(execution.id, status, denial, execution.state_lost)
        return replace(withheld, execution_count=execution.execution_count, usage=execution.usage, denied=AFTER)
    return execution


def empty_execution(execution_id: str, status: Status, error: CellError | None, state_lost: bool) -> Execution:
    return Execution(
        id=execution_id,
        execution_count=None,
        status=status,
        stdout="",
        stderr="",
        truncated=False,
        state_lost=state_lost,
        error=error,
        results=[],
        files=[],
        usage=Usage(wall_ms=0, cpu_ms=0, peak_memory_bytes=0),
    )
