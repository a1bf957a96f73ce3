"""The audit trail and approvals of this program's own sandboxes, whose operator it is."""

from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, AuditPage, AuditQuery
from firecell._models.callers import OPERATOR


class EmbeddedDesk:
    def __init__(self, manager: Manager) -> None:
        self._view = CallerView(manager, OPERATOR)
        self._approvals = manager.audit.approvals

    async def audit(self, sandbox_id: str | None, query: AuditQuery) -> AuditPage:
        return await self._view.audit(sandbox_id, query)

    async def approvals(self, sandbox_id: str | None) -> list[ApprovalInfo]:
        return self._approvals.all(OPERATOR, sandbox_id)

    async def approval(self, approval_id: str) -> Approval:
        return self._approvals.get(OPERATOR, approval_id)

    async def decide(self, approval_id: str, answer: ApprovalAnswer) -> None:
        self._approvals.decide(OPERATOR, approval_id, answer)
