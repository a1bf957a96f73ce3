"""The checkpoints that runs into one folder have taken. They have no ttl, so none may be forgotten."""

import contextlib
import secrets
from pathlib import Path

from msgspec import Struct

from firecell._errors import CheckpointNotFound, FirecellError, VariablesNotCarried
from firecell._eval.sandboxes import RunSandboxes
from firecell._sdk.sandbox import Sandbox


class CheckpointRef(Struct, kw_only=True):
    id: str
    name: str


class CheckpointLedger:
    def __init__(self, sandboxes: RunSandboxes, ledger: Path | None) -> None:
        """`ledger` gets a file for each, before it is taken. Checkpoints that end with the command need none."""
        self._sandboxes = sandboxes
        self._ledger = ledger

    def take(self, box: Sandbox) -> CheckpointRef:
        name = f"eval-{secrets.token_hex(12)}"
        if self._ledger:
            self._ledger.mkdir(parents=True, exist_ok=True)
            (self._ledger / name).touch()
        try:
            return CheckpointRef(id=box.checkpoint(name).id, name=name)
        except VariablesNotCarried as error:
            # Its remedy is an argument of the SDK.
            raise VariablesNotCarried(
                f"{str(error).partition(' Nothing was changed.')[0]} Use `del` on what is named."
            ) from None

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
