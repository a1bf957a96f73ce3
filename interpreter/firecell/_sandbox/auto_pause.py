"""Pause a sandbox whose ttl has run out, with as much as can be kept. The ttl still bounds how long its code runs."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from firecell._audit.auditor import Auditor
from firecell._errors import FirecellError
from firecell._models.callers import current_origin
from firecell._models.stored import EVERY_VARIABLE
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.stored_state import Lifetime
from firecell._snapshots.snapshots import Scope

_GRACE_S = 1.0
# Ending a kernel loses the variables that the pause is to keep, so a busy host gets ample time.
_INTERRUPTS = 10
# It is true of the try that failed, and not of what follows.
_REASSURANCE = re.compile(r"(; t| T)he sandbox is as it was\.?| Nothing was changed\.")

_log = logging.getLogger("firecell")


@dataclass
class Expiry:
    lifetime: Lifetime
    continuity: Lifecycle
    overseer: Auditor
    stop_code: Callable[[bool], Awaitable[None]]
    in_turn: Callable[[Callable[[], Coroutine[Any, Any, None]]], Awaitable[None]]
    # It may be paused or given more time while this waits for its turn.
    is_due: Callable[[], bool]

    async def pause(self) -> None:
        """If not even its files can be saved, its processes are ended, and it is left for another try."""
        # A timer's context still names whoever set it.
        current_origin.set(None)
        stopping = asyncio.create_task(self._stop_all_ahead())

        async def work() -> None:
            stopping.cancel()
            await self._keep_most()

        try:
            with contextlib.suppress(FirecellError):
                await self.in_turn(work)
        finally:
            stopping.cancel()

    async def _keep_most(self) -> None:
        facts = self.lifetime.facts
        if not self.is_due():
            return
        scopes = [Scope.WHOLE, Scope.FILES, Scope.LAST_RESORT]
        if facts.on_expiry == "pause_files" and self.lifetime.is_expired:
            scopes.remove(Scope.WHOLE)
        problem, details = None, {}
        if facts.is_awaiting_room:
            scopes, problem = [Scope.LAST_RESORT], facts.pause_problem
        for scope in scopes:
            try:
                await self.continuity.pause(True, scope, may_refuse=False, is_tenants_wish=False, problem=problem)
            except FirecellError as error:
                problem, details = _REASSURANCE.sub("", str(error)), {"problem": error.code}
            else:
                self._report("pause", scope is Scope.WHOLE, details)
                return
        if not facts.is_awaiting_room:
            await self.continuity.end_processes()
            self.lifetime.amend(is_awaiting_room=True, lost=[EVERY_VARIABLE], pause_problem=problem)
            self._report("pause_failed", False, details)

    def _report(self, event: str, keeps_memory: bool, details: dict[str, str]) -> None:
        facts = self.lifetime.facts
        lost = {"lost_variables": facts.lost} if facts.lost else {}
        self.overseer.record(event, **({} if keeps_memory else {"keep_memory": False}), **lost, **details)
        if details:
            outcome = "is paused without its memory" if facts.snapshot_id else "holds its files until they can be saved"
            fields = {"sandbox": facts.id, **details, "detail": facts.pause_problem}
            _log.warning("sandbox %s %s", facts.id, outcome, extra={"fields": fields})

    async def _stop_all_ahead(self) -> None:
        for attempt in itertools.count():
            if self.is_due():
                with contextlib.suppress(FirecellError):
                    await self.stop_code(attempt >= _INTERRUPTS)
            await asyncio.sleep(_GRACE_S)
