"""A sandbox's contexts: which there are, and the queue of each. The first is the sandbox's own Python kernel."""

import asyncio
import contextlib
import secrets
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from typing import Any

from firecell._audit.auditor import Auditor
from firecell._errors import CapacityExceeded, ContextNotFound, InvalidRequest, LanguageUnavailable
from firecell._execution.record import Record
from firecell._kernels.context import ContextKernel, check_can_start, unlisted_context
from firecell._kernels.kernel import Kernel
from firecell._models.contexts import (
    DEFAULT_CONTEXT,
    HOME,
    LANGUAGES,
    MAX_CONTEXTS,
    ContextInfo,
    ContextRequest,
    absolute_folder,
    canonical_language,
)
from firecell._models.executions import ExecutionRequest
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.locks import ExecutionLock
from firecell._sandbox.stored_state import Lifetime

_FIRST = ContextInfo(id=DEFAULT_CONTEXT, language="python", cwd=HOME, is_default=True)


class Contexts:
    def __init__(
        self,
        first: Kernel,
        lifetime: Lifetime,
        continuity: Lifecycle,
        overseer: Auditor,
        start_job: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]],
        interrupt_first: Callable[[], None],
        restart_first: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        self._first = first
        self._lifetime = lifetime
        self._continuity = continuity
        self._overseer = overseer
        self._start_job = start_job
        self._turns: weakref.WeakKeyDictionary[ContextKernel, ExecutionLock] = weakref.WeakKeyDictionary()
        self._interrupt_first = interrupt_first
        self._restart_first = restart_first

    @property
    def is_busy(self) -> bool:
        """A further one."""
        return any(turn.locked() for turn in self._turns.values())

    def all(self) -> list[ContextInfo]:
        """In the order of their making."""
        return [_FIRST, *(kernel.info() for kernel in self._first.listed_contexts())]

    async def unused_defaults(self) -> list[ContextInfo]:
        """One for each of the image's languages whose default context has not been made yet."""
        found = []
        async with self._continuity.awake() as machine:
            for language in sorted(set(LANGUAGES) - {info.id for info in self.all()}):
                with contextlib.suppress(LanguageUnavailable, InvalidRequest):
                    await check_can_start(machine, language, HOME)
                    found.append(ContextInfo(id=language, language=language, cwd=HOME, is_default=True))
        return found

    def get(self, context_id: str) -> ContextInfo:
        return _FIRST if context_id == DEFAULT_CONTEXT else self._listed(context_id).info()

    async def create(self, request: ContextRequest) -> ContextInfo:
        """Its kernel is ready when this returns."""
        context_id = f"cx{secrets.token_hex(10)}"
        kernel = unlisted_context(
            self._first, context_id, canonical_language(request.language), absolute_folder(request.cwd)
        )
        await self._see_through(self._create(kernel))
        return kernel.info()

    async def restart(self, context_id: str) -> None:
        """Its running cell is ended, and those that wait get the new kernel."""
        if context_id == DEFAULT_CONTEXT:
            await self._restart_first()
        else:
            await self._see_through(self._restart(self._listed(context_id)))

    def interrupt(self, context_id: str) -> None:
        if context_id == DEFAULT_CONTEXT:
            self._interrupt_first()
            return
        kernel = self._first.contexts.get(context_id) or self._listed(context_id)
        self._overseer.interrupt(context_id)
        kernel.interrupts_asked += 1
        kernel.interrupt()

    async def remove(self, context_id: str) -> None:
        """Its running cell is ended. A language's default context comes back when it is next used."""
        if context_id == DEFAULT_CONTEXT:
            raise InvalidRequest("a sandbox's first context cannot be removed; restart it instead")
        await self._see_through(self._remove(self._listed(context_id)))

    async def end_running_cells(self) -> None:
        """In the further contexts, by ending their kernels."""
        for kernel in self._first.listed_contexts():
            if self.turn_of(kernel).locked():
                await self._kill(kernel)

    def check_known(self, context_id: str) -> None:
        if context_id not in LANGUAGES:
            self._listed(context_id)

    def details_of(self, request: ExecutionRequest) -> dict[str, object]:
        """For the hooks and the audit trail. Variables' values may be secret, so they are masked from now on."""
        self._overseer.env_masker.remember(request.env)
        details: dict[str, object] = {"env": sorted(request.env)} if request.env else {}
        if kernel := self.further_kernel(request.context_id):
            details |= {"context": kernel.context_id, "language": kernel.language}
        return details

    def holder_of(self, table_handle: str) -> ContextKernel | None:
        """None for the first context. Another's handles end in its id."""
        python = (one for one in self._first.listed_contexts() if one.language == "python")
        return next((one for one in python if table_handle.endswith(one.context_id)), None)

    def further_kernel(self, context_id: str) -> ContextKernel | None:
        """None for the first context. It may not be listed: `make_ready` then adds a default one, or refuses."""
        if context_id == DEFAULT_CONTEXT:
            return None
        return self._first.contexts.get(context_id) or unlisted_context(self._first, context_id, context_id, HOME)

    def turn_of(self, kernel: ContextKernel) -> ExecutionLock:
        return self._turns.get(kernel) or self._turns.setdefault(kernel, ExecutionLock())

    @contextlib.asynccontextmanager
    async def in_turn(self, kernel: ContextKernel) -> AsyncIterator[None]:
        """The machine stays the sandbox's until the block ends."""
        async with self.turn_of(kernel), self._continuity.floor.shared(), self._continuity.awake():
            yield

    async def make_ready(self, kernel: ContextKernel) -> None:
        """For a cell, whose context may have gone while it waited, or may never have been there."""
        if kernel.is_leaving or not (kernel.is_listed or kernel.is_default):
            raise ContextNotFound(f"the context {kernel.context_id} was removed")
        if not kernel.is_listed:
            await self._add(kernel)

    def note_told(self, context_id: str, deaths: int) -> None:
        if context_id == DEFAULT_CONTEXT:
            self._lifetime.note_told(deaths)
        elif kernel := self._first.contexts.get(context_id):
            kernel.deaths_told = max(kernel.deaths_told, min(deaths, kernel.deaths))
            self._lifetime.refresh()

    async def take_up(self, unfinished: Sequence[Record], ended: Collection[str]) -> None:
        """Learn from the agent what each further kernel did while there was no gateway."""
        for kernel in self._first.listed_contexts():
            own = [record for record in unfinished if record.context == kernel.context_id]
            await kernel.take_up(own, ended)

    def _listed(self, context_id: str) -> ContextKernel:
        if (kernel := self._first.contexts.get(context_id)) and kernel.is_listed:
            return kernel
        raise _not_found(context_id)

    async def _see_through(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.shield(self._start_job(work))

    async def _add(self, kernel: ContextKernel) -> None:
        await check_can_start(self._first.machine, kernel.language, kernel.cwd)
        self._first.check_not_ended()
        if len(self.all()) >= MAX_CONTEXTS:
            raise CapacityExceeded(f"a sandbox has at most {MAX_CONTEXTS} contexts; remove one first")
        kernel.enlist()
        self._lifetime.refresh()
        self._overseer.record("context_created", context=kernel.context_id, language=kernel.language, cwd=kernel.cwd)

    async def _create(self, kernel: ContextKernel) -> None:
        async with self.in_turn(kernel):
            await self._add(kernel)
            try:
                await kernel.start()
            except BaseException:
                if not self._first.failure:
                    await self._take_away(kernel)
                raise

    async def _restart(self, kernel: ContextKernel) -> None:
        self._overseer.record("restart", context=kernel.context_id)
        await self._kill(kernel)
        self.note_told(kernel.context_id, kernel.deaths)
        # Otherwise a waiting cell starts the new kernel, and the restart need not wait for it.
        if not self.turn_of(kernel).locked():
            async with self.in_turn(kernel):
                if kernel.is_listed:
                    await kernel.start()

    async def _remove(self, kernel: ContextKernel) -> None:
        self._overseer.interrupt(kernel.context_id)
        kernel.is_leaving = True
        try:
            await self._kill(kernel)
            async with self.in_turn(kernel):
                if kernel.is_listed:
                    await self._take_away(kernel)
        finally:
            kernel.is_leaving = False

    async def _kill(self, kernel: ContextKernel) -> None:
        async with self._continuity.awake():
            if kernel.is_listed:
                await kernel.kill()

    async def _take_away(self, kernel: ContextKernel) -> None:
        await kernel.kill("remove")
        kernel.deaths_told = kernel.deaths
        kernel.unlist()
        self._lifetime.refresh()
        self._overseer.record("context_removed", context=kernel.context_id)


def _not_found(context_id: str) -> ContextNotFound:
    return ContextNotFound(f"this sandbox has no context {context_id[:100]!r}")
