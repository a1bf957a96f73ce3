"""A manager as one caller may see it. What the caller may not access gets the same error as what never existed."""

import asyncio
from collections.abc import AsyncGenerator

from firecell._audit.auditor import record_event
from firecell._errors import Forbidden
from firecell._manager.manager import Manager, OnUnclaimed, no_such_sandbox
from firecell._models.audit import AuditPage, AuditQuery
from firecell._models.callers import Caller
from firecell._models.checkpoints import Checkpoint, ForkRequest
from firecell._models.sandboxes import BackendInfo, SandboxRequest
from firecell._sandbox.sandbox import LiveSandbox
from firecell._snapshots.checkpoints import no_such_checkpoint


class CallerView:
    def __init__(self, manager: Manager, caller: Caller) -> None:
        self.caller = caller
        self._manager = manager

    def backend_info(self) -> BackendInfo:
        return self._manager.backend_info()

    def permitted_rules(self, pattern: str) -> list[str]:
        """Return the widest rules that a policy may have for a host, for `*.DOMAIN` or for `*`."""
        return self._manager.egress.operator_policy.permitted_rules(pattern)

    def image_names(self) -> list[str]:
        """List the images, besides the default, that the caller could start a sandbox from."""
        return [] if self.caller.sandbox_id else self._manager.images.names()

    def sandbox(self, sandbox_id: str) -> LiveSandbox:
        """Return a sandbox, and count the current task as the caller's request to it."""
        tenant = self._manager.tenant_of(sandbox_id)
        if tenant is None or not self.caller.may_access(tenant, sandbox_id):
            raise no_such_sandbox(sandbox_id)
        (sandbox := self._manager.get(sandbox_id)).note_request(self.caller, asyncio.current_task())
        return sandbox

    def sandbox_with_kernel(self, kernel_id: str) -> LiveSandbox | None:
        sandbox = self._manager.with_kernel(kernel_id)
        if not (sandbox and self.caller.may_access(sandbox.stored().tenant, sandbox.id)):
            return None
        sandbox.note_request(self.caller)
        return sandbox

    def sandboxes(self) -> list[LiveSandbox]:
        return [one for one in self._manager.all() if self.caller.may_access(one.stored().tenant, one.id)]

    async def create(
        self, request: SandboxRequest, is_jupyters: bool = False, if_unclaimed: OnUnclaimed | None = None
    ) -> LiveSandbox:
        self._check_may_create()
        if request.checkpoint:
            self.checkpoint(request.checkpoint)
        return await self._manager.create(request, is_jupyters, self.caller.tenant, if_unclaimed)

    async def fork(self, sandbox_id: str, request: ForkRequest) -> list[LiveSandbox]:
        self._check_may_create()
        return await self._manager.fork(self.sandbox(sandbox_id), request)

    def checkpoints(self, sandbox_id: str | None) -> list[Checkpoint]:
        return list(filter(self._may_access, self._manager.checkpoints.of(sandbox_id)))

    def checkpoints_called(self, id_or_name: str) -> list[Checkpoint]:
        """Find checkpoints by id or name, oldest first. Even the operator finds names only in its own tenant."""
        visible = self.checkpoints(None)
        if not (found := [one for one in visible if one.id == id_or_name]):
            found = [one for one in visible if (one.name, one.tenant) == (id_or_name, self.caller.tenant)]
            self._manager.checkpoints.on_found_by_name(found)
        return found

    def checkpoint(self, checkpoint_id: str) -> Checkpoint:
        if not self._may_access(checkpoint := self._manager.checkpoints.get(checkpoint_id).info):
            raise no_such_checkpoint(checkpoint_id)
        return checkpoint

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        await self._manager.checkpoints.delete(self.checkpoint(checkpoint_id).id)

    def export_checkpoint(self, checkpoint_id: str) -> AsyncGenerator[bytes]:
        saved = self.checkpoint(checkpoint_id)
        record_event(self._manager.audit, saved.sandbox_id, saved.tenant, "download", checkpoint=saved.id)
        return self._manager.checkpoints.export(saved.id)

    async def audit(self, sandbox_id: str | None, query: AuditQuery) -> AuditPage:
        """Read the audit trail of one sandbox, which may have ended, or of all that the caller may access."""
        if self.caller.sandbox_id:
            raise Forbidden("a sandbox's token may not read the audit trail")
        trail, tenant = self._manager.audit.trail, None if self.caller.is_operator else self.caller.tenant
        page = await trail.page(sandbox_id, tenant, query)
        if sandbox_id is None or page.entries:
            return page
        owner = self._manager.tenant_of(sandbox_id)
        is_known = owner is not None and self.caller.may_access(owner, sandbox_id)
        if is_known or (query.after and (await trail.page(sandbox_id, tenant, AuditQuery(limit=1))).entries):
            return page
        raise no_such_sandbox(sandbox_id)

    def _may_access(self, checkpoint: Checkpoint) -> bool:
        return self.caller.may_access(checkpoint.tenant, checkpoint.sandbox_id)

    def _check_may_create(self) -> None:
        if self.caller.sandbox_id:
            own = self.caller.sandbox_id
            raise Forbidden(f"this token is for sandbox {own} alone and starts no other; attach to that one")
