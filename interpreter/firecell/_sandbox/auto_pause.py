"""The pauses that no client asks for: of an idle sandbox, and by force at its expiry or the host's shutdown."""

import asyncio
import contextlib
import itertools
import logging
import re
import time
from collections.abc import Awaitable, Callable

from firecell._audit.auditor import Auditor
from firecell._errors import FirecellError
from firecell._models.callers import current_origin
from firecell._models.stored import EVERY_VARIABLE
from firecell._sandbox.lifecycle import Lifecycle
from firecell._snapshots.snapshots import Scope

_GRACE_S = 1.0
# Ending a kernel loses the variables that the pause is to keep, so a busy host gets ample time.
_INTERRUPTS = 10
# It is true of the attempt that failed, and not of what follows.
_REASSURANCE = re.compile(r"(; t| T)he sandbox is as it was\.?| Nothing was changed\.")

_log = logging.getLogger("firecell")


class AutoPause:
    def __init__(self, lifecycle: Lifecycle, auditor: Auditor, stop_code: Callable[[bool], Awaitable[None]]) -> None:
        """`stop_code` interrupts all running code or, if it is given True, kills its kernels."""
        self._lifecycle = lifecycle
        self._auditor = auditor
        self._stop_code = stop_code

    async def whenever_idle(self, after_s: float) -> None:
        """Pause the sandbox each time that it has been idle this long. It never returns."""
        lifecycle = self._lifecycle
        lock, barrier = lifecycle.contexts.main.lock, lifecycle.locks.barrier
        began_at, tried_at = time.monotonic(), 0.0
        while True:
            used_at = max(began_at, lock.released_at, barrier.left_at)
            if (left_s := used_at + after_s - time.monotonic()) > 0:
                await asyncio.sleep(left_s)
            elif lifecycle.state.is_paused or lock.locked() or barrier.is_in_use or used_at <= tried_at:
                await asyncio.sleep(after_s)
            else:
                await asyncio.wait([lifecycle.jobs.start(self._try_to_pause())])
                # After a failure, another attempt is pointless until something has run.
                tried_at = lock.released_at

    async def by_force(self, is_due: Callable[[], bool], is_expired: Callable[[], bool]) -> None:
        """Stop all code, and pause with as much as can be kept.

        `is_due` is asked again once the sandbox is locked, since it may have been paused or given more time. If not
        even its files can be saved, its processes are ended, and it is left for another attempt.
        """
        # A timer's context still names whoever set it.
        current_origin.set(None)
        stopping = asyncio.create_task(self._stop_all_code(is_due))
        try:
            with contextlib.suppress(FirecellError):
                async with self._lifecycle.exclusive():
                    stopping.cancel()
                    if is_due():
                        await self._keep_most(is_expired())
        finally:
            stopping.cancel()

    async def _try_to_pause(self) -> None:
        async with self._lifecycle.exclusive():
            stored = self._lifecycle.stored.value
            try:
                if not stored.is_awaiting_room:
                    await self._lifecycle.pause()
            except FirecellError as error:
                fields = {"sandbox": stored.id, "problem": error.code, "detail": str(error)}
                _log.warning("sandbox %s is idle, and stays running", stored.id, extra={"fields": fields})

    async def _keep_most(self, is_expired: bool) -> None:
        lifecycle, stored = self._lifecycle, self._lifecycle.stored.value
        keeps_memory = not (stored.is_awaiting_room or (stored.on_expiry == "pause_files" and is_expired))
        scopes = [Scope.WHOLE] * keeps_memory + [Scope.FILES, Scope.LAST_RESORT]
        problem, details = None, {}
        if stored.is_awaiting_room:
            scopes, problem = [Scope.LAST_RESORT], stored.pause_problem
        for scope in scopes:
            try:
                await lifecycle.pause(
                    scope=scope, may_refuse=False, is_tenants_wish=False, problem=problem, may_freeze=keeps_memory
                )
            except FirecellError as error:
                problem, details = _REASSURANCE.sub("", str(error)), {"problem": error.code}
            else:
                self._report("pause", scope is Scope.WHOLE or lifecycle.is_frozen, details)
                return
        if not stored.is_awaiting_room:
            await lifecycle.end_processes()
            lifecycle.stored.amend(is_awaiting_room=True, lost=[EVERY_VARIABLE], pause_problem=problem)
            self._report("pause_failed", False, details)

    def _report(self, event: str, keeps_memory: bool, details: dict[str, str]) -> None:
        stored = self._lifecycle.stored.value
        lost = {"lost_variables": stored.lost} if stored.lost else {}
        self._auditor.record(event, **({} if keeps_memory else {"keep_memory": False}), **lost, **details)
        if details:
            paused = "is frozen, and only its files are stored" if keeps_memory else "is paused without its memory"
            outcome = paused if event == "pause" else "holds its files until they can be saved"
            fields = {"sandbox": stored.id, **details, "detail": stored.pause_problem}
            _log.warning("sandbox %s %s", stored.id, outcome, extra={"fields": fields})

    async def _stop_all_code(self, is_due: Callable[[], bool]) -> None:
        for attempt in itertools.count():
            if is_due():
                with contextlib.suppress(FirecellError):
                    await self._stop_code(attempt >= _INTERRUPTS)
            await asyncio.sleep(_GRACE_S)
