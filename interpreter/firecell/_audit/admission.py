"""One submission on its way through the hooks and into the audit trail, whatever its protocol or kind."""

import asyncio
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from firecell._audit.env_masking import MAX_ERROR_NAME_CHARS, masker_of
from firecell._audit.services import AuditServices
from firecell._config.hooks import Hook
from firecell._hooks.approvals import FIRECELL, refusal
from firecell._models.audit import AuditEntry, Decision, Question, Submission
from firecell._models.contexts import DEFAULT_CONTEXT
from firecell._models.executions import CellError, Execution
from firecell._models.stored import StoredSandbox
from firecell._util import tracing

BEFORE, AFTER = "before", "after"
# A client sends these as its user types. Nobody would wait for their approval, and they would bury the trail.
_FLEETING = ("completion", "inspection")


class Admission:
    """`admit` comes first, then `review` if it ran, and `close` in any event."""

    def __init__(
        self,
        oversight: AuditServices,
        submission: Submission,
        entry: AuditEntry,
        facts: StoredSandbox,
        one_at_a_time: asyncio.Lock,
    ) -> None:
        self.on_hold: Callable[[], None] = lambda: None
        self.on_close: Callable[[Admission], None] = lambda _: None
        self.id = submission.id
        self.sandbox_id = entry.sandbox_id
        self.context_id = submission.details.get("context", DEFAULT_CONTEXT)
        self.is_held = False
        self.was_cancelled = False
        self._oversight = oversight
        self._submission = submission
        self._entry = entry
        self._facts = facts
        self._env = masker_of(entry.sandbox_id)
        self._one_at_a_time = one_at_a_time
        self._is_entering = False
        self._judging: asyncio.Task[Decision | None] | None = None
        self._why_called_off = ""
        self._why_nobody_waits: str | None = None
        self._denial: Decision | None = None

    @property
    def is_reviewed(self) -> bool:
        """None of its output may then leave before `review` has returned."""
        return bool(self._hooks(AFTER))

    def span_attributes(self) -> dict[str, str]:
        entry = self._entry
        return {
            "firecell.sandbox.id": entry.sandbox_id,
            "firecell.execution.id": self._submission.id,
            "firecell.execution.kind": self._submission.kind,
            "firecell.tenant": entry.tenant,
        }

    def record_waiting(self) -> None:
        self._write(status="waiting")

    async def recover(self) -> None:
        """Carry on with an earlier gateway's entry."""
        if stored := await self._oversight.trail.get(self._submission.id):
            self.continue_entry(stored)

    def continue_entry(self, stored: AuditEntry) -> None:
        self._entry = replace(stored, ended_at=None)

    def with_earlier_effects(self, execution: Execution) -> Execution:
        """A sandbox tells of its effects once, and an earlier gateway may have heard them."""
        entry = self._entry
        if entry.usage is None:
            return execution
        paths = {one.path for one in execution.files}
        return replace(
            execution,
            files=[*(one for one in entry.files if one.path not in paths), *execution.files],
            processes=[*entry.processes, *execution.processes],
            processes_omitted=entry.details.get("processes_omitted", 0) + execution.processes_omitted,
            network=[*entry.network, *execution.network],
            usage=entry.usage,
        )

    async def admit(self) -> CellError | None:
        """Why it must not run. Otherwise it is in the trail by now."""
        return await self.ask_hooks() or await self.record_start()

    async def ask_hooks(self) -> CellError | None:
        """The first half of `admit`."""
        self._is_entering = True
        if self._hooks(BEFORE) and self._entry.status is None:
            # It takes its place in the trail ahead of what is sent while the hooks think.
            self.record_waiting()
        return self._error() if await self._judge(BEFORE) else None

    async def record_start(self) -> CellError | None:
        """The second half of `admit`."""
        self._write(status="running")
        trail = self._oversight.trail
        is_written = await trail.written()
        self._is_entering = False
        if self.was_cancelled or (trail.config.required and not is_written):
            self._denial = self._decide(refusal(BEFORE, self._why_called_off or "the audit trail cannot be written"))
            return self._error()
        return None

    async def review(self, execution: Execution, messages: Sequence[object] = ()) -> CellError | None:
        """Note what it did, and say why its output must be withheld."""
        details = self._entry.details
        if execution.processes_omitted:
            details = {**details, "processes_omitted": execution.processes_omitted}
        self._entry = replace(
            self._entry,
            details=details,
            error=execution.error and execution.error.name[:MAX_ERROR_NAME_CHARS],
            **{name: getattr(execution, name) for name in ("files", "processes", "network", "usage")},
        )
        if self.is_reviewed:
            # The gateway may not outlive the wait.
            self._write()
        return self._error() if await self._judge(AFTER, execution, messages) else None

    def close(self, status: str, error: CellError | None = None, **details: object) -> str:
        """Returns the status that the trail has."""
        if self._denial and (self._denial.stage == AFTER or not self.was_cancelled):
            status = "denied" if self._denial.stage == BEFORE else "withheld"
        elif error:
            self._entry = replace(self._entry, error=error.name[:MAX_ERROR_NAME_CHARS])
        details = self._entry.details | {name: value for name, value in details.items() if value}
        self._write(status=status, ended_at=datetime.datetime.now(datetime.UTC), details=details)
        self.on_close(self)
        return status

    def withdraw(self, reason: str) -> None:
        """It still waits for its turn, and is then not run."""
        self.was_cancelled, self._why_called_off = True, reason
        self.cancel(reason, for_good=True)

    def cancel(self, reason: str, for_good: bool = False) -> None:
        """Stop waiting for a decision. The hooks still hear of code that has run, within their time."""
        if for_good:
            self._why_nobody_waits = reason
        if self._is_entering or self.is_held:
            self.was_cancelled, self._why_called_off = True, reason
            if self._judging:
                self._judging.cancel()

    def _hooks(self, stage: str) -> list[tuple[str, Hook]]:
        hooks = self._oversight.hooks.before if stage == BEFORE else self._oversight.hooks.after
        named = ((f"hooks.{stage}[{place}]", hook) for place, hook in enumerate(hooks))
        return [(name, hook) for name, hook in named if hook.covers(self._submission.kind, stage == AFTER)]

    async def _judge(self, stage: str, execution: Execution | None = None, messages: Sequence[object] = ()) -> bool:
        """True if it is denied."""
        if not self._hooks(stage):
            return False
        entry = self._entry
        question = Question(
            stage=stage,
            sandbox_id=entry.sandbox_id,
            tenant=entry.tenant,
            metadata=self._facts.metadata,
            env=sorted(self._facts.env),
            caller=entry.caller,
            submission=self._submission,
            execution=execution,
            messages=list(messages),
        )
        self._judging = judging = asyncio.create_task(self._ask(question))
        if self._why_nobody_waits:
            self.cancel(self._why_nobody_waits)
        try:
            await asyncio.wait([judging])
        finally:
            judging.cancel()
            self._judging = None
        self._denial = self._decide(refusal(stage, self._why_called_off)) if judging.cancelled() else judging.result()
        return self._denial is not None

    async def _ask(self, question: Question) -> Decision | None:
        """Any hook's deny is final, so a person is asked only once all have answered."""
        stage, hold, encoded = question.stage, None, msgspec.json.encode(question)
        for name, hook in self._hooks(stage):
            with tracing.span("firecell.hook", {"firecell.hook": name}) as span:
                # So that one sandbox cannot take all of the hooks' slots.
                async with self._one_at_a_time:
                    answer = await self._oversight.hook_client.ask(hook, name, encoded)
                span.set({"firecell.decision": answer.decision})
            decision = self._decide(Decision(stage=stage, decision=answer.decision, by=name, reason=answer.reason))
            if answer.decision == "deny":
                return decision
            if answer.decision == "hold":
                hold = hold or decision
        if hold is None:
            return None
        decision = self._decide(await self._wait_for_a_person(question, hold.reason))
        return decision if decision.decision == "deny" else None

    async def _wait_for_a_person(self, question: Question, reason: str | None) -> Decision:
        if self._submission.kind in _FLEETING:
            return refusal(question.stage, f"a request for {self._submission.kind} cannot wait for approval")
        if self._why_nobody_waits:
            return refusal(question.stage, self._why_nobody_waits)
        self.is_held = True
        try:
            self._write(status="held")
            self.on_hold()
            with tracing.span("firecell.approval", {"firecell.stage": question.stage}) as span:
                decision = await self._oversight.approvals.wait(question, reason)
                span.set({"firecell.decision": decision.decision})
            return decision
        finally:
            self.is_held = False

    def _decide(self, decision: Decision) -> Decision:
        self._entry = replace(self._entry, decisions=[*self._entry.decisions, decision])
        return decision

    def _error(self) -> CellError:
        assert self._denial
        if self._denial.stage == AFTER:
            name, beginning = "OutputWithheld", "It ran, but its output is withheld, because"
        else:
            name, beginning = "KeyboardInterrupt" if self.was_cancelled else "Denied", "It was not run, because"
        reason = self._oversight.masker.text(self._denial.reason or "")
        if self._denial.by == FIRECELL:
            return CellError(name=name, message=f"{beginning} {reason}.")
        return CellError(name=name, message=f"{beginning} the operator denies it{f': {reason}' if reason else '.'}")

    def _write(self, **changes: Any) -> None:
        self._entry = entry = replace(self._entry, **changes)
        if self._submission.kind not in _FLEETING or self._denial:
            self._oversight.trail.put(self._submission.id, entry, self._env)
