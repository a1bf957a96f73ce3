"""The audit trail, and the operator's approvals."""

from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, ApprovalQuery, AuditPage, AuditQuery
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_ALL = "/v1/approvals"
_ONE = f"{_ALL}/{{approval}}"


async def read_audit(call: Call) -> AuditPage:
    return await call.view.audit(call.path["id"], call.query)


async def read_all_audit(call: Call) -> AuditPage:
    return await call.view.audit(None, call.query)


async def list_approvals(call: Call) -> list[ApprovalInfo]:
    return call.manager.audit.approvals.all(call.caller, call.query.sandbox)


async def get_approval(call: Call) -> Approval:
    return call.manager.audit.approvals.get(call.caller, call.path["approval"])


async def decide_approval(call: Call) -> None:
    call.manager.audit.approvals.decide(call.caller, call.path["approval"], call.request)


ROUTES = [
    *open_to(
        Audience.TENANT,
        Route("GET", f"{SANDBOX}/audit", "Read a sandbox's audit trail", read_audit, reply=AuditPage, query=AuditQuery),
        Route("GET", "/v1/audit", "Read the whole audit trail", read_all_audit, reply=AuditPage, query=AuditQuery),
    ),
    Route("GET", _ALL, "List what waits for approval", list_approvals, reply=list[ApprovalInfo], query=ApprovalQuery),
    Route("GET", _ONE, "Show all that waits in an approval", get_approval, reply=Approval),
    Route("POST", _ONE, "Allow or deny what waits", decide_approval, 204, ApprovalAnswer),
]
