"""`Audit` and `Approvals`, of a gateway or of one sandbox."""

import builtins
from collections.abc import AsyncIterator
from typing import Self

from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, AuditEntry, AuditQuery
from firecell._models.parsing import build_request
from firecell._sdk.drivers import AuditDriver, SandboxDriver
from firecell._sdk.twins import GatewayPart, blocking, in_batches, on_loop


class _AuditBase(GatewayPart):
    _driver: AuditDriver | None = None
    _sandbox_id: str | None = None

    @classmethod
    def _of(cls, sandbox: SandboxDriver) -> Self:
        """Make one for a single sandbox, which may be embedded."""
        part = cls()
        part._driver, part._sandbox_id = sandbox.audit, sandbox.id
        return part

    async def _open(self) -> AuditDriver:
        if self._driver:
            return self._driver
        from firecell._sdk.remote import RemoteAudit

        return RemoteAudit(await self._gateway())

    async def _decide(self, approval: ApprovalInfo | Approval | str, decision: str, reason: str | None) -> None:
        answer = build_request(ApprovalAnswer, decision=decision, reason=reason)
        await (await self._open()).decide(_id_of(approval), answer)


class AsyncAudit(_AuditBase):
    """`Audit` for asyncio."""

    @on_loop
    def entries(self, sandbox_id: str | None = None, *, after: int = 0) -> AsyncIterator[AuditEntry]:
        """Yield the entries whose `number` is past `after`, oldest first. The sandbox may have ended."""

        async def pages() -> AsyncIterator[list[AuditEntry]]:
            async for page in audit_pages(await self._open(), sandbox_id, after):
                yield page

        return in_batches(pages())


class Audit(_AuditBase):
    """A gateway's audit trail, as far as the token may see it. The arguments have the defaults of `Sandbox`."""

    entries = blocking(AsyncAudit.entries)


class AsyncApprovals(_AuditBase):
    """`Approvals` for asyncio."""

    @on_loop
    async def list(self) -> builtins.list[ApprovalInfo]:
        """List what is waiting for a decision, oldest first."""
        return await (await self._open()).approvals(self._sandbox_id)

    @on_loop
    async def get(self, approval: ApprovalInfo | str) -> Approval:
        """Fetch an approval with its whole code, and any output."""
        return await (await self._open()).approval(_id_of(approval))

    @on_loop
    async def allow(self, approval: ApprovalInfo | Approval | str, reason: str | None = None) -> None:
        """Let the code run, or release its output."""
        await self._decide(approval, "allow", reason)

    @on_loop
    async def deny(self, approval: ApprovalInfo | Approval | str, reason: str | None = None) -> None:
        """Refuse the code, or withhold its output. The submitter is told the reason."""
        await self._decide(approval, "deny", reason)


class Approvals(_AuditBase):
    """What hooks have held for a person. `token` is the operator's; the arguments have the defaults of `Sandbox`."""

    list = blocking(AsyncApprovals.list)
    get = blocking(AsyncApprovals.get)
    allow = blocking(AsyncApprovals.allow)
    deny = blocking(AsyncApprovals.deny)


async def audit_pages(
    driver: AuditDriver, sandbox_id: str | None, after: int | None
) -> AsyncIterator[list[AuditEntry]]:
    while after is not None:
        page = await driver.page(sandbox_id, build_request(AuditQuery, after=after))
        yield page.entries
        after = page.next


def _id_of(approval: ApprovalInfo | Approval | str) -> str:
    return approval if isinstance(approval, str) else approval.id
