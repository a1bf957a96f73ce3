"""The audit trail and the operator's approvals, of a gateway or of this program's own sandboxes."""

import builtins
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Protocol, Self

from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, AuditEntry, AuditPage, AuditQuery
from firecell._models.parsing import build_request
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import background_loop


class Desk(Protocol):
    """Its methods are called on the background loop. None stands for every sandbox."""

    async def audit(self, sandbox_id: str | None, query: AuditQuery) -> AuditPage: ...

    async def approvals(self, sandbox_id: str | None) -> list[ApprovalInfo]: ...

    async def approval(self, approval_id: str) -> Approval: ...

    async def decide(self, approval_id: str, answer: ApprovalAnswer) -> None: ...


class _Client:
    def __init__(self, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None) -> None:
        async def open_desk() -> Desk:
            from firecell._sdk.remote import Gateway
            from firecell._sdk.remote_desk import RemoteDesk

            return RemoteDesk(await Gateway.at(url, token, ca_file))

        self._open: Callable[[], Awaitable[Desk]] = open_desk
        self._sandbox_id: str | None = None

    @classmethod
    def _of(cls, desk: Desk, sandbox_id: str) -> Self:
        async def open_desk() -> Desk:
            return desk

        client = cls()
        client._open, client._sandbox_id = open_desk, sandbox_id
        return client

    async def _page(self, sandbox_id: str | None, after: int) -> AuditPage:
        return await (await self._open()).audit(sandbox_id, build_request(AuditQuery, after=after))

    async def _list(self) -> list[ApprovalInfo]:
        return await (await self._open()).approvals(self._sandbox_id)

    async def _get(self, approval: ApprovalInfo | Approval | str) -> Approval:
        return await (await self._open()).approval(_id_of(approval))

    async def _decide(self, approval: ApprovalInfo | Approval | str, decision: str, reason: str | None) -> None:
        answer = build_request(ApprovalAnswer, decision=decision, reason=reason)
        await (await self._open()).decide(_id_of(approval), answer)


class Audit(_Client):
    """A gateway's audit trail, as far as the token may see it. The arguments have the defaults of `Sandbox`."""

    def entries(self, sandbox_id: str | None = None, *, after: int = 0) -> Iterator[AuditEntry]:
        """Oldest first, from past the `number` given as `after`. The sandbox may have ended."""
        cursor: int | None = after
        while cursor is not None:
            page = background_loop().wait(self._page(sandbox_id, cursor))
            yield from page.entries
            cursor = page.next


class AsyncAudit(_Client):
    """It does what `Audit` does."""

    async def entries(self, sandbox_id: str | None = None, *, after: int = 0) -> AsyncIterator[AuditEntry]:
        cursor: int | None = after
        while cursor is not None:
            page = await background_loop().wait_async(self._page(sandbox_id, cursor))
            for entry in page.entries:
                yield entry
            cursor = page.next


class Approvals(_Client):
    """What hooks have held for a person. `token` is the operator's; the arguments have the defaults of `Sandbox`."""

    def list(self) -> builtins.list[ApprovalInfo]:
        """Oldest first."""
        return background_loop().wait(self._list())

    def get(self, approval: ApprovalInfo | str) -> Approval:
        """With the whole code, and any output."""
        return background_loop().wait(self._get(approval))

    def allow(self, approval: ApprovalInfo | Approval | str, reason: str | None = None) -> None:
        background_loop().wait(self._decide(approval, "allow", reason))

    def deny(self, approval: ApprovalInfo | Approval | str, reason: str | None = None) -> None:
        """The submitter is told the reason."""
        background_loop().wait(self._decide(approval, "deny", reason))


class AsyncApprovals(_Client):
    """Each method does what the one of the same name on `Approvals` does."""

    async def list(self) -> builtins.list[ApprovalInfo]:
        return await background_loop().wait_async(self._list())

    async def get(self, approval: ApprovalInfo | str) -> Approval:
        return await background_loop().wait_async(self._get(approval))

    async def allow(self, approval: ApprovalInfo | Approval | str, reason: str | None = None) -> None:
        await background_loop().wait_async(self._decide(approval, "allow", reason))

    async def deny(self, approval: ApprovalInfo | Approval | str, reason: str | None = None) -> None:
        await background_loop().wait_async(self._decide(approval, "deny", reason))


def _id_of(approval: ApprovalInfo | Approval | str) -> str:
    return approval if isinstance(approval, str) else approval.id
