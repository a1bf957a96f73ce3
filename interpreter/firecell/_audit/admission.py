"""The admission of one submission, whatever its protocol or kind: the hooks' decisions, and its audit entry."""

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
from firecell._models.contexts import MAIN_CONTEXT
from firecell._models.executions import CellError, Execution
from firecell._models.stored import StoredSandbox
from firecell._util import tracing

BEFORE, AFTER = "before", "after"
# A client sends these as its user types. Nobody would wait for their approval, and they would bury the trail.
_KEYSTROKE_KINDS = ("completion", "inspection")


class Admission:
    """One submission's way through the hooks. Call `admit`, then `review` if it ran, and `close` in any event."""

    def __init__(
        self,
        services: AuditServices,
        submission: Submission,
        entry: AuditEntry,
        stored: StoredSandbox,
        hook_lock: asyncio.Lock,
    ) -> None:
        self.on_hold: Callable[[], None] = lambda: None
        self.on_close: Callable[[Admission], None] = lambda _: None
        self.id = submission.id
        self.sandbox_id = entry.sandbox_id
        self.context_id = submission.details.get("context", MAIN_CONTEXT)
        self.is_held = False
        self.was_cancelled = False
        self._services = services
        self._submission = submission
        self._entry = entry
        self._stored = stored
        self._env = masker_of(entry.sandbox_id)
        self._hook_lock = hook_lock
        self._is_admitting = False
        self._asking: asyncio.Task[Decision | None] | None = None
        self._why_cancelled = ""
        self._why_abandoned: str | None = None
        self._denial: Decision | None = None

    @property
    def is_reviewed(self) -> bool:
        """Whether an after-hook covers it. None of its output may then leave before `review` has returned."""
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
        """Continue the entry that an earlier gateway wrote, if there is one."""
        if stored := await self._services.trail.get(self._submission.id):
            self.continue_entry(stored)

    def continue_entry(self, stored: AuditEntry) -> None:
        self._entry = replace(stored, ended_at=None)

    def with_earlier_effects(self, execution: Execution) -> Execution:
        """Add the effects that an earlier gateway recorded, since a sandbox reports them only once."""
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
        """Run the before-hooks and write the audit entry. Return the denial, or None if the code may run."""
        return await self.ask_hooks() or await self.record_start()

    async def ask_hooks(self) -> CellError | None:
        """Run the before-hooks, which is the first half of `admit`."""
        self._is_admitting = True
        if self._hooks(BEFORE) and self._entry.status is None:
            # It takes its place in the trail ahead of what is sent while the hooks think.
            self.record_waiting()
        return self._denial_error() if await self._is_denied(BEFORE) else None

    async def record_start(self) -> CellError | None:
        """Write the audit entry and wait for it to be stored, which is the second half of `admit`."""
        self._write(status="running")
        trail = self._services.trail
        is_written = await trail.written()
        self._is_admitting = False
        if self.was_cancelled or (trail.config.required and not is_written):
            self._denial = self._add_decision(
                refusal(BEFORE, self._why_cancelled or "the audit trail cannot be written")
            )
            return self._denial_error()
        return None

    async def review(self, execution: Execution, messages: Sequence[object] = ()) -> CellError | None:
        """Record the code's effects and run the after-hooks. Return the denial if its output is withheld."""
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
        return self._denial_error() if await self._is_denied(AFTER, execution, messages) else None

    def close(self, status: str, error: CellError | None = None, **details: object) -> str:
        """Complete the audit entry, and return the status that it has there."""
        if self._denial and (self._denial.stage == AFTER or not self.was_cancelled):
            status = "denied" if self._denial.stage == BEFORE else "withheld"
        elif error:
            self._entry = replace(self._entry, error=error.name[:MAX_ERROR_NAME_CHARS])
        details = self._entry.details | {name: value for name, value in details.items() if value}
        self._write(status=status, ended_at=datetime.datetime.now(datetime.UTC), details=details)
        self.on_close(self)
        return status

    def withdraw(self, reason: str) -> None:
        """Deny a submission that is still queued, when its time comes."""
        self.was_cancelled, self._why_cancelled = True, reason
        self.cancel(reason, for_good=True)

    def cancel(self, reason: str, for_good: bool = False) -> None:
        """Stop waiting for a decision. The hooks still hear of code that has run, within their time."""
        if for_good:
            self._why_abandoned = reason
        if self._is_admitting or self.is_held:
            self.was_cancelled, self._why_cancelled = True, reason
            if self._asking:
                self._asking.cancel()

    def _hooks(self, stage: str) -> list[tuple[str, Hook]]:
        hooks = self._services.hooks.before if stage == BEFORE else self._services.hooks.after
        named = ((f"hooks.{stage}[{place}]", hook) for place, hook in enumerate(hooks))
        return [(name, hook) for name, hook in named if hook.covers(self._submission.kind, stage == AFTER)]

    async def _is_denied(self, stage: str, execution: Execution | None = None, messages: Sequence[object] = ()) -> bool:
        """Get the decision of a stage's hooks, unless `cancel` comes first, which denies."""
        if not self._hooks(stage):
            return False
        entry = self._entry
        question = Question(
            stage=stage,
            sandbox_id=entry.sandbox_id,
            tenant=entry.tenant,
            metadata=self._stored.metadata,
            env=sorted(self._stored.env),
            root=self._stored.shape.root,
            caller=entry.caller,
            submission=self._submission,
            execution=execution,
            messages=list(messages),
        )
        self._asking = asking = asyncio.create_task(self._ask(question))
        if self._why_abandoned:
            self.cancel(self._why_abandoned)
        try:
            await asyncio.wait([asking])
        finally:
            asking.cancel()
            self._asking = None
        self._denial = (
            self._add_decision(refusal(stage, self._why_cancelled)) if asking.cancelled() else asking.result()
        )
        return self._denial is not None

    async def _ask(self, question: Question) -> Decision | None:
        """Ask each hook, and return any denial. A deny is final, so a person is asked only once all have answered."""
        stage, hold, encoded = question.stage, None, msgspec.json.encode(question)
        for name, hook in self._hooks(stage):
            with tracing.span("firecell.hook", {"firecell.hook": name}) as span:
                # So that one sandbox cannot take all of the hooks' slots.
                async with self._hook_lock:
                    answer = await self._services.hook_client.ask(hook, name, encoded)
                span.set({"firecell.decision": answer.decision})
            decision = self._add_decision(
                Decision(stage=stage, decision=answer.decision, by=name, reason=answer.reason)
            )
            if answer.decision == "deny":
                return decision
            if answer.decision == "hold":
                hold = hold or decision
        if hold is None:
            return None
        decision = self._add_decision(await self._wait_for_approval(question, hold.reason))
        return decision if decision.decision == "deny" else None

    async def _wait_for_approval(self, question: Question, reason: str | None) -> Decision:
        if self._submission.kind in _KEYSTROKE_KINDS:
            return refusal(question.stage, f"a request for {self._submission.kind} cannot wait for approval")
        if self._why_abandoned:
            return refusal(question.stage, self._why_abandoned)
        self.is_held = True
        try:
            self._write(status="held")
            self.on_hold()
            with tracing.span("firecell.approval", {"firecell.stage": question.stage}) as span:
                decision = await self._services.approvals.wait(question, reason)
                span.set({"firecell.decision": decision.decision})
            return decision
        finally:
            self.is_held = False

    def _add_decision(self, decision: Decision) -> Decision:
        self._entry = replace(self._entry, decisions=[*self._entry.decisions, decision])
        return decision

    def _denial_error(self) -> CellError:
        assert self._denial
        if self._denial.stage == AFTER:
            name, beginning = "OutputWithheld", "It ran, but its output is withheld, because"
        else:
            name, beginning = "KeyboardInterrupt" if self.was_cancelled else "Denied", "It was not run, because"
        reason = self._services.masker.text(self._denial.reason or "")
        if self._denial.by == FIRECELL:
            return CellError(name=name, message=f"{beginning} {reason}.")
        return CellError(name=name, message=f"{beginning} the operator denies it{f': {reason}' if reason else '.'}")

    def _write(self, **changes: Any) -> None:
        self._entry = entry = replace(self._entry, **changes)
        if self._submission.kind not in _KEYSTROKE_KINDS or self._denial:
            self._services.trail.put(self._submission.id, entry, self._env)
