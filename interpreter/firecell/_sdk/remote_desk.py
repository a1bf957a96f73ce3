"""A gateway's audit trail and approvals, over HTTP."""

from firecell._errors import ApprovalNotFound, SandboxNotFound
from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, ApprovalQuery, AuditPage, AuditQuery
from firecell._sdk.remote import Gateway, _query, _segment


class RemoteDesk:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def audit(self, sandbox_id: str | None, query: AuditQuery) -> AuditPage:
        if sandbox_id == "":
            raise SandboxNotFound("there is no sandbox ''")
        owner = f"/sandboxes/{_segment(sandbox_id)}" if sandbox_id else ""
        return await self._gateway.call("GET", f"{owner}/audit{_query(query)}", AuditPage)

    async def approvals(self, sandbox_id: str | None) -> list[ApprovalInfo]:
        return await self._gateway.call(
            "GET", f"/approvals{_query(ApprovalQuery(sandbox=sandbox_id))}", list[ApprovalInfo]
        )

    async def approval(self, approval_id: str) -> Approval:
        return await self._gateway.call("GET", _path_of(approval_id), Approval)

    async def decide(self, approval_id: str, answer: ApprovalAnswer) -> None:
        await self._gateway.call("POST", _path_of(approval_id), type(None), answer)


def _path_of(approval_id: str) -> str:
    if not approval_id:
        raise ApprovalNotFound("there is no approval ''")
    return f"/approvals/{_segment(approval_id)}"
