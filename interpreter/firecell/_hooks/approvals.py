"""Submissions and outputs that a hook has held for a person to decide."""

import asyncio
import datetime
import logging
import secrets

from firecell._errors import ApprovalNotFound, Forbidden
from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, Decision, Question
from firecell._models.callers import Caller

FIRECELL = "firecell"
MAX_HELD_IN_A_SANDBOX = 16
_PREVIEW_CHARS = 200

_log = logging.getLogger("firecell")


class PendingApprovals:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._held: dict[str, tuple[Approval, asyncio.Future[Decision]]] = {}

    async def wait(self, question: Question, reason: str | None) -> Decision:
        """List a question for the operator, and wait for the decision. Cancelling this withdraws it."""
        stage, sandbox_id = question.stage, question.sandbox_id
        if sum(one.question.sandbox_id == sandbox_id for one, _ in self._held.values()) >= MAX_HELD_IN_A_SANDBOX:
            return refusal(stage, f"{MAX_HELD_IN_A_SANDBOX} others of this sandbox are already waiting for approval")
        now = datetime.datetime.now(datetime.UTC)
        expires_at = now + datetime.timedelta(seconds=self._timeout_s)
        approval = Approval(
            id=f"ap{secrets.token_hex(10)}", created_at=now, expires_at=expires_at, reason=reason, question=question
        )
        decided: asyncio.Future[Decision] = asyncio.get_running_loop().create_future()
        self._held[approval.id] = (approval, decided)
        _log.info("sandbox %s waits for approval %s", sandbox_id, approval.id)
        try:
            await asyncio.wait([decided], timeout=self._timeout_s)
        finally:
            self._held.pop(approval.id, None)
        return decided.result() if decided.done() else refusal(stage, f"nobody approved within {self._timeout_s:g} s")

    def all(self, caller: Caller, sandbox_id: str | None) -> list[ApprovalInfo]:
        _check_is_operator(caller)
        return [_brief(one) for one, _ in self._held.values() if sandbox_id in (None, one.question.sandbox_id)]

    def get(self, caller: Caller, approval_id: str) -> Approval:
        _check_is_operator(caller)
        if approval_id not in self._held:
            cause = "it was decided, timed out or withdrawn, or never existed"
            raise ApprovalNotFound(f"approval {approval_id[:100]!r} is not waiting: {cause}")
        return self._held[approval_id][0]

    def decide(self, caller: Caller, approval_id: str, answer: ApprovalAnswer) -> None:
        stage = self.get(caller, approval_id).question.stage
        _, decided = self._held.pop(approval_id)
        decided.set_result(Decision(stage=stage, decision=answer.decision, by=caller.key, reason=answer.reason))


def refusal(stage: str, reason: str) -> Decision:
    """Make a deny that is firecell's own, and no hook's or person's."""
    return Decision(stage=stage, decision="deny", by=FIRECELL, reason=reason)


def _check_is_operator(caller: Caller) -> None:
    if not caller.is_operator or caller.sandbox_id:
        raise Forbidden("only the operator's token can see or decide approvals")


def _brief(approval: Approval) -> ApprovalInfo:
    question = approval.question
    return ApprovalInfo(
        id=approval.id,
        sandbox_id=question.sandbox_id,
        tenant=question.tenant,
        execution_id=question.submission.id,
        stage=question.stage,
        kind=question.submission.kind,
        preview=question.submission.code[:_PREVIEW_CHARS],
        reason=approval.reason,
        expires_at=approval.expires_at,
    )
