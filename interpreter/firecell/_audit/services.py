"""The audit trail, hooks and masker that the sandboxes of one gateway or one embedding program share."""

from pathlib import Path

from firecell._audit.masking import Masker
from firecell._audit.trail import AuditTrail
from firecell._config import Config
from firecell._hooks.approvals import PendingApprovals
from firecell._hooks.client import HookClient


class AuditServices:
    def __init__(self, config: Config, folder: Path | None) -> None:
        """`folder` is for the audit trail, and only a gateway has one."""
        self.is_embedded = folder is None
        self.hooks = config.hooks
        self.masks_outputs = config.masking.outputs
        self.masker = masker_for(config)
        self.trail = AuditTrail(config.audit, self.masker, folder)
        self.approvals = PendingApprovals(config.hooks.approval_timeout_s)
        self.hook_client = HookClient()

    async def close(self) -> None:
        await self.trail.close()
        await self.hook_client.close()


def masker_for(config: Config) -> Masker:
    return Masker([*config.secret_values(), *config.hooks.tokens(), *config.masking.values], config.masking.patterns)
