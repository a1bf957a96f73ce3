"""Recovery of the sandboxes that an earlier gateway, or another node, has left to a manager."""

import contextlib
import logging
from collections.abc import Iterable

from msgspec.structs import replace

from firecell._audit.auditor import Auditor
from firecell._backends.base import Machine
from firecell._errors import FirecellError, SandboxFailed
from firecell._execution.record import StoredRecord
from firecell._kernels.instance import Instance
from firecell._manager.manager import Manager, log_end
from firecell._models.stored import StoredSandbox
from firecell._sandbox.sandbox import LiveSandbox

_log = logging.getLogger("firecell")


async def adopt(
    manager: Manager,
    stored: StoredSandbox,
    machine: Machine | None,
    records: Iterable[tuple[int, StoredRecord]],
    was_rescued: bool = False,
) -> None:
    """List a sandbox that is still running or frozen in `machine`, or is paused without one.

    One that `was_rescued` expired while there was no gateway, and its shim saved its files.
    """
    instance = Instance(machine, stored.shape, stored.contexts) if machine and not stored.freeze else None
    if machine is None:
        stored = replace(stored, freeze=None)
    manager.register(sandbox := LiveSandbox(stored, instance, manager.services))
    # It has then ended, with the reason.
    with contextlib.suppress(SandboxFailed):
        await sandbox.recover(machine, records, stored.is_kernel_dead, was_rescued)
    if instance and (reason := manager.data.why_withdrawn(stored.shape.data, stored.tenant)):
        await _pause_or_destroy(sandbox, reason)


def record_lost(manager: Manager, stored: StoredSandbox, reason: str) -> None:
    """Log, remember and audit the end of a sandbox that cannot be recovered."""
    log_end(stored, reason)
    manager.remember_end(stored.id, reason, stored.tenant)
    Auditor(manager.audit, lambda: stored).end(reason)


async def _pause_or_destroy(sandbox: LiveSandbox, reason: str) -> None:
    """Stop a sandbox that may not run on. Paused, it loses nothing if the operator has only made a mistake."""
    if not sandbox.is_running_code:
        with contextlib.suppress(FirecellError):
            await sandbox.pause()
            _log.warning("sandbox %s is paused: %s", sandbox.id, reason)
            return
    await sandbox.destroy(reason)
