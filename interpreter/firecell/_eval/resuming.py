"""The state from before a notebook's failing cell, kept so that a later run can go on from there."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from firecell._errors import FirecellError, SandboxFailed, VariablesNotCarried
from firecell._eval.checkpoints import CheckpointLedger, CheckpointRef
from firecell._eval.output_folder import atomic_write
from firecell._eval.plan import FinishedCell, PlanStep
from firecell._eval.results import FORMAT
from firecell._sdk.sandbox import Sandbox

_Model = TypeVar("_Model")


class ResumePoint(Struct, kw_only=True):
    """Where a later run can resume.

    `cells` led to the checkpoint, and made `files`. `digest` is of their code and all else that it depends on.
    """

    format: int = FORMAT
    digest: str
    checkpoint: CheckpointRef
    cells: list[FinishedCell]
    files: list[str]


class _CheckpointOnly(Struct):
    checkpoint: CheckpointRef


class ResumePoints:
    """The resume points, a file for each task. They lie apart from its results, to outlast a run that is stopped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, name: str) -> ResumePoint | None:
        point = _read(self._folder / f"{name}.json", ResumePoint)
        return point if point and point.format == FORMAT else None

    def put(self, name: str, point: ResumePoint | None) -> None:
        path = self._folder / f"{name}.json"
        if point is None:
            path.unlink(missing_ok=True)
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(msgspec.to_builtins(point)).encode())

    def checkpoint_names(self) -> set[str]:
        return {
            point.checkpoint.name for path in self._folder.glob("*.json") if (point := _read(path, _CheckpointOnly))
        }


class RollingCheckpoint:
    """A checkpoint before each cell of one attempt, of which only the newest is kept."""

    def __init__(
        self,
        checkpoints: CheckpointLedger,
        steps: list[PlanStep],
        digest_of: Callable[[list[PlanStep]], str],
        earlier: ResumePoint | None,
    ) -> None:
        """`steps` are all but the grading, whose code and files no checkpoint may hold."""
        self._checkpoints = checkpoints
        self._steps = steps
        self._digest_of = digest_of
        # What an earlier run left, if nothing before it has changed.
        self.earlier = earlier if earlier and earlier.digest == digest_of(steps[: len(earlier.cells)]) else None
        self._newest: tuple[CheckpointRef, int, list[str]] | None = None
        self.problem: str | None = None
        if point := self.earlier:
            self._newest = point.checkpoint, len(point.cells), point.files

    def advance(self, box: Sandbox, files: set[str]) -> None:
        """Take a checkpoint between cells. If that fails the last one serves, but a lost kernel raises."""
        waiting = (place for place, step in enumerate(self._steps) if step.result.status == "not_run")
        count = next(waiting, len(self._steps))
        if all(step.result.status == "skipped" for step in self._steps[:count]):
            return
        if self._newest and all(step.result.status == "skipped" for step in self._steps[self._newest[1] : count]):
            return
        try:
            saved = self._checkpoints.take(box, needs_everything=True)
        except FirecellError as error:
            self.problem = f"the state after cell {self._steps[count - 1].number} could not be kept: {error}"
            # An empty cell takes no execution count.
            if not isinstance(error, VariablesNotCarried) and box.run("").state_lost:
                raise SandboxFailed(
                    f"the kernel was lost to --resume-failed, so run without it: {self.problem}"
                ) from None
        else:
            self.drop()
            self._newest = saved, count, sorted(files)

    def drop(self) -> None:
        """Delete the newest checkpoint. An earlier run's stays until this attempt has a result."""
        if self._newest and not (self.earlier and self.earlier.checkpoint == self._newest[0]):
            self._checkpoints.delete(self._newest[0])
        self._newest = self.problem = None

    def point(self) -> ResumePoint | None:
        if not self._newest:
            return None
        saved, count, files = self._newest
        steps = self._steps[:count]
        cells = [step.snapshot() for step in steps]
        return ResumePoint(digest=self._digest_of(steps), checkpoint=saved, cells=cells, files=files)


def _read(path: Path, model: type[_Model]) -> _Model | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return msgspec.convert(json.loads(path.read_bytes()), model)
    return None
