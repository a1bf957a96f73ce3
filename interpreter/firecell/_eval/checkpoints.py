"""The checkpoints that runs into one folder have taken. They have no ttl, so none may be forgotten."""

import contextlib
import secrets
from pathlib import Path

from msgspec import Struct

from firecell._errors import CheckpointNotFound, FirecellError, SandboxFailed, VariablesNotCarried
from firecell._eval.sandboxes import RunSandboxes
from firecell._models.losses import EARLIER_KERNEL
from firecell._models.stored import EVERY_VARIABLE
from firecell._models.text.notices import NOTICE_CHARS, loss_list
from firecell._sdk.sandbox import Sandbox


class CheckpointRef(Struct, kw_only=True):
    id: str
    name: str


class CheckpointLedger:
    def __init__(self, sandboxes: RunSandboxes, ledger: Path | None) -> None:
        """`ledger` gets a file for each, before it is taken. Checkpoints that end with the command need none."""
        self._sandboxes = sandboxes
        self._ledger = ledger

    def take(self, box: Sandbox, needs_everything: bool) -> CheckpointRef:
        """Take a checkpoint that has every variable and, if it `needs_everything`, lacks no process or setting."""
        name = f"eval-{secrets.token_hex(12)}"
        if self._ledger:
            self._ledger.mkdir(parents=True, exist_ok=True)
            (self._ledger / name).touch()
        checkpoint = box.checkpoint(name, accept_loss=True)
        saved = CheckpointRef(id=checkpoint.id, name=name)
        if not (checkpoint.lost_variables or (needs_everything and checkpoint.losses)):
            return saved
        self.delete(saved)
        facts = f"a copy would lack {loss_list(checkpoint.losses, NOTICE_CHARS)}."
        if EVERY_VARIABLE not in checkpoint.lost_variables:
            raise VariablesNotCarried(f"{facts} Use `del` on such a variable, and end a thread or a process.")
        raise (VariablesNotCarried if EARLIER_KERNEL in checkpoint.losses else SandboxFailed)(facts)

    def delete(self, saved: CheckpointRef) -> None:
        """Delete a checkpoint. One that cannot be deleted now is left for a sweep."""
        with contextlib.suppress(FirecellError):
            with contextlib.suppress(CheckpointNotFound):
                self._sandboxes.any().checkpoints.delete(saved.id)
            if self._ledger:
                (self._ledger / saved.name).unlink(missing_ok=True)

    def sweep(self, wanted: set[str]) -> None:
        """Delete all but those with the `wanted` names, whichever run took them."""
        entries = {path.name: path for path in self._ledger.glob("*")} if self._ledger else {}
        if not (unwanted := entries.keys() - wanted):
            return
        with contextlib.suppress(FirecellError):
            checkpoints = self._sandboxes.any().checkpoints
            for checkpoint in checkpoints.list(of_all=True):
                if checkpoint.name in unwanted:
                    checkpoints.delete(checkpoint)
            for name in unwanted:
                entries[name].unlink()
