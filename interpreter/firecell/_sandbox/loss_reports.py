"""Tell a sandbox's clients what was lost: the API's in its next cell, and Jupyter clients under theirs."""

import contextlib
from typing import Any

from msgspec.structs import replace

from firecell._audit.admission import AFTER
from firecell._audit.masking import Masker
from firecell._audit.services import AuditServices
from firecell._errors import FirecellError
from firecell._execution.record import Record
from firecell._models import losses
from firecell._models.executions import Execution
from firecell._sandbox.stored_state import StoredState


class LossReports:
    """Neither kind of client hears for the other."""

    def __init__(self, stored: StoredState, audit: AuditServices) -> None:
        self._stored = stored
        self._audit = audit

    def add_to(self, execution: Execution, record: Record, masker: Masker | None, has_lost_kernel: bool) -> Execution:
        """Add what no client has been told of. A cell whose output is withheld has it too."""
        stored = self._stored.value
        if not (named := [*stored.unreported_losses, *execution.losses]):
            return execution
        record.losses_after = stored.losses_told + len(stored.unreported_losses)
        earlier = [phrase for phrase in named if not phrase.endswith(losses.STARTED_LATER)]
        if execution.denied == AFTER:
            # What the cell itself started is withheld with its processes.
            named = earlier
        if has_lost_kernel and not any(phrase.startswith(losses.ALL_VARIABLES) for phrase in named):
            named = [losses.KERNEL_REPLACED, *named]
        masked = losses.merged(map(masker.text, named) if masker else named)
        return replace(execution, state_lost=execution.state_lost or bool(earlier), losses=masked)

    def mark_reported(self, record: Record) -> None:
        """Note that a client has this cell's outcome. What was lost since it ended is still to be told."""
        if record.losses_after and (count := record.losses_after - self._stored.value.losses_told) > 0:
            self._amend(unreported_losses=self._stored.value.unreported_losses[count:], losses_told=record.losses_after)

    def take_for_jupyter(self) -> list[str]:
        if not (unshown := self._stored.value.unshown_losses):
            return []
        self._amend(unshown_losses=[])
        return list(map(self._audit.masker.text, unshown)) if self._audit.masks_outputs else unshown

    def drop_old_news(self) -> None:
        """Keep from a first Jupyter client the losses that the API's clients have already dealt with."""
        stored = self._stored.value
        if (kept := [one for one in stored.unshown_losses if one in stored.unreported_losses]) != stored.unshown_losses:
            self._amend(unshown_losses=kept)

    def _amend(self, **changes: Any) -> None:
        # At worst, a loss is told twice.
        with contextlib.suppress(FirecellError):
            self._stored.amend(**changes)
