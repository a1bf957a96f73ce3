"""What the sandboxes of one gateway or one embedding program share for their oversight."""

from pathlib import Path

from firecell._config import Config
from firecell._oversight.approvals import Approvals
from firecell._oversight.hooks import HookCaller
from firecell._oversight.masking import Masker
from firecell._oversight.trail import Trail


class Oversight:
    def __init__(self, config: Config, folder: Path | None) -> None:
        """`folder` is for the audit trail, and only a gateway has one."""
        self.is_embedded = folder is None
        self.hooks = config.hooks
        self.masks_outputs = config.masking.outputs
        self.masker = masker_for(config)
        self.trail = Trail(config.audit, self.masker, folder)
        self.approvals = Approvals(config.hooks.approval_timeout_s)
        self.hook_caller = HookCaller()

    async def close(self) -> None:
        await self.trail.close()
        await self.hook_caller.close()


def masker_for(config: Config) -> Masker:
    return Masker([*config.secret_values(), *config.hooks.tokens(), *config.masking.values], config.masking.patterns)
