"""Take one task through its sandboxes: from a blank one, a set-up or a kept state, to its grading."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from firecell._errors import DiskFull, FirecellError, InvalidRequest, RequestTooLarge
from firecell._eval.cell_runner import CellRunner, TaskAborted
from firecell._eval.checkpoints import CheckpointLedger, CheckpointRef
from firecell._eval.document import notebook_bytes
from firecell._eval.grading import link_files, start_grader
from firecell._eval.inputs import TaskInputs
from firecell._eval.plan import FinishedCell, TaskPlan, parameters_code
from firecell._eval.results import TaskResult
from firecell._eval.resuming import RollingCheckpoint
from firecell._eval.sandboxed import loading
from firecell._eval.sandboxes import RunSandboxes
from firecell._eval.tasks import Task
from firecell._models.nodes import NODE_LOST
from firecell._sdk.produced import ProducedFiles
from firecell._sdk.sandbox import Sandbox

_TRANSFER_S = 3600


class SetupResult(NamedTuple):
    """What came of a set-up. One that failed has no checkpoint, and its verdict says why."""

    checkpoint: CheckpointRef | None
    cells: list[FinishedCell]
    verdict: TaskResult


class TaskAttempt:
    def __init__(
        self,
        task: Task,
        inputs: TaskInputs,
        plan: TaskPlan,
        verdict: TaskResult,
        sandboxes: RunSandboxes,
        setup: Callable[[], SetupResult] | None = None,
        trail: RollingCheckpoint | None = None,
    ) -> None:
        """It fills in `verdict` and the plan's document. `setup` is called only if a copy of it is needed."""
        self.node_loss: str | None = None
        self._task = task
        self._inputs = inputs
        self._plan = plan
        self._verdict = verdict
        self._sandboxes = sandboxes
        self._setup = setup
        self._trail = trail
        self._held = contextlib.ExitStack()
        self._boxes: list[Sandbox] = []
        self._has_unsaved_files = False
        self._judge = CellRunner(task, plan, verdict)

    def run(self, folder: Path, keep_failed: bool) -> None:
        """Produced files are saved in `folder`."""
        box = started = None
        with self._held:
            with self._judge.recording_failures():
                resumed = self._resume()
                box = resumed or self._start(with_cells=True)
                # The wait for the template and the set-up is no time of this notebook's.
                started = time.perf_counter()
                if not resumed:
                    _upload(box, self._inputs.later_uploads)
                self._run_own_cells(box, folder / "files", bool(resumed), keep_failed)
                if self._plan.waiting(grading=True):
                    self._grade(box, folder)
            self._verdict.wall_ms = round((time.perf_counter() - started) * 1000, 1) if started else 0
            self._look_for_node_loss()
            if self._judge.lost_kernel_between_cells:
                self._distrust_trail()
            if self._trail and self._trail.problem and self._verdict.status == "failed":
                self._judge.warn(self._trail.problem)
            if keep_failed and box and self._verdict.status == "failed":
                try:
                    self._verdict.kept = self._sandboxes.keep(box)
                except FirecellError as error:
                    self._judge.warn(f"the sandbox could not be kept: {error}")
        self._judge.finish()

    def prepare(self, checkpoints: CheckpointLedger) -> SetupResult:
        """Run the plan as a set-up."""
        saved = None
        with self._held:
            with self._judge.recording_failures():
                box = self._open(None)
                _upload(box, self._inputs.setup_uploads)
                for step in self._judge.pending_steps(grading=False):
                    self._judge.run_step(box, step, None)
                saved = self._save_setup(box, checkpoints)
            self._look_for_node_loss()
        self._verdict.message = self.node_loss or self._verdict.message
        return SetupResult(saved, [step.snapshot() for step in self._plan.steps], self._verdict)

    def _look_for_node_loss(self) -> None:
        """A transfer that breaks off cannot say why, so its sandbox is asked."""
        cause, said = self._verdict.cause, self._verdict.message or ""
        if cause == "sandbox" and NODE_LOST in said:
            self.node_loss = said
        elif cause == "sandbox" or self._has_unsaved_files:
            for box in self._boxes:
                try:
                    box.info()
                except FirecellError as error:
                    self.node_loss = str(error) if NODE_LOST in str(error) else self.node_loss

    def _save_setup(self, box: Sandbox, checkpoints: CheckpointLedger) -> CheckpointRef:
        saved = checkpoints.take(box)
        if box.run("pass").state_lost:
            self._judge.fail("crash", "the kernel ended after the last cell, and its variables were lost")
            raise TaskAborted
        return saved

    def _open(self, saved: CheckpointRef | None) -> Sandbox:
        ttl_s = _TRANSFER_S + min(self._judge.left_s, len(self._plan.steps) * self._task.cell_timeout_s)
        box = self._held.enter_context(
            self._sandboxes.open(self._verdict.id, self._task, ttl_s, saved.id if saved else None)
        )
        self._boxes.append(box)
        if self._task.timeout is None and (most_s := box.info().ceilings.get("timeout")):
            self._judge.cell_timeout_s = min(self._judge.cell_timeout_s, most_s)
        return box

    def _start(self, with_cells: bool = False) -> Sandbox:
        """A new sandbox, or a copy of the set-up. `with_cells` puts the set-up's outputs in the document."""
        if not self._setup:
            return self._open(None)
        saved, cells, outcome = self._setup()
        if with_cells:
            self._judge.restore_steps(cells)
        if not saved:
            self._judge.fail_setup(outcome)
            self.node_loss = outcome.message if lost_its_node(outcome) else None
            raise TaskAborted
        return self._open(saved)

    def _resume(self) -> Sandbox | None:
        if not (self._trail and (point := self._trail.earlier)):
            return None
        try:
            box = self._open(point.checkpoint)
        except FirecellError as error:
            self._trail.drop()
            self._judge.warn(f"it ran from the start, because the state that was kept cannot be used: {error}")
            return None
        for step in self._judge.restore_steps(point.cells):
            step.verdict.from_earlier_run = True
            self._verdict.resumed_after = step.number
        return box

    def _run_own_cells(self, box: Sandbox, folder: Path, is_resumed: bool, keep_failed: bool) -> None:
        is_graded_here = bool(self._plan.waiting(grading=True)) and not self._task.grade_apart
        with self._saving(box, folder) as files, contextlib.ExitStack() as at_end:
            at_end.callback(self._complete_files, box, files, needs_kernel=keep_failed or is_graded_here)
            if is_resumed and self._trail and self._trail.earlier:
                files.paths.update(self._trail.earlier.files)
            for step in self._judge.pending_steps(grading=False):
                self._mark(box, files)
                self._judge.run_step(box, step, files)
            self._judge.compare_updatable()
            if self._plan.waiting(grading=True):
                self._mark(box, files)

    def _complete_files(self, box: Sandbox, files: ProducedFiles, needs_kernel: bool) -> None:
        """Write out the files that cells left open. A kernel's exit does, and also ends an archive."""
        if files.paths and self._verdict.cause not in ("crash", "sandbox"):
            with contextlib.suppress(FirecellError):
                if not needs_kernel:
                    box.restart()
                elif box.run(f"{loading('flushing')}.flush_files()", timeout=self._judge.cell_timeout_s).state_lost:
                    self._distrust_trail()

    def _mark(self, box: Sandbox, files: ProducedFiles) -> None:
        # Cells run on after a difference, but it is the first failure that has to be mended.
        if self._trail and self._verdict.status == "passed":
            self._trail.advance(box, files.paths)

    def _distrust_trail(self) -> None:
        """The kernel was lost between cells, perhaps before the checkpoint, which would then not hold their work."""
        if self._trail:
            self._trail.drop()

    def _grade(self, box: Sandbox, folder: Path) -> None:
        if self._task.grade_apart:
            box = self._start()
            self._furnish(box, folder / "files")
        grader = self._inputs.grader
        script = grader.name if grader and grader.suffix.lower() == ".py" else None
        if not start_grader(box, script, self._judge.cell_timeout_s):
            self._distrust_trail()
            self._judge.fail(
                "grading", "the kernel cannot be graded: it was replaced, or a false assertion no longer fails"
            )
            raise TaskAborted
        try:
            _upload(box, self._inputs.grading_uploads)
            problem = link_files(box, list(self._inputs.grading_uploads), self._judge.cell_timeout_s)
        except InvalidRequest as error:
            problem = str(error)
        if problem:
            self._judge.fail("grading", f"the notebook left something in the way of the grading's files: {problem}")
            raise TaskAborted
        with self._saving(box, folder / "grading-files") as files:
            self._judge.grade(box, files)

    def _furnish(self, box: Sandbox, produced: Path) -> None:
        """Produced files get a folder of their own, where none can pass for a module or for the grading's data."""
        _upload(box, self._inputs.later_uploads)
        if produced.is_dir():
            try:
                box.files.upload(produced, "produced")
            except (DiskFull, InvalidRequest, RequestTooLarge) as refusal:
                self._judge.fail("grading", f"the notebook's files do not fit in the grading's sandbox: {refusal}")
                raise TaskAborted from None
        box.files.write("executed.ipynb", notebook_bytes(self._plan.document))
        if self._task.parameters and (error := box.run(parameters_code(self._task.parameters)).error):
            raise InvalidRequest(f"the parameters could not be set for grading: {error.message}")

    @contextlib.contextmanager
    def _saving(self, box: Sandbox, folder: Path) -> Iterator[ProducedFiles]:
        files = ProducedFiles(box, box.info().limits.disk_mb or 0, folder)
        try:
            yield files
        finally:
            for path, outcome in files.save():
                if isinstance(outcome, Exception):
                    self._has_unsaved_files = True
                    self._judge.warn(f"could not save {path}: {outcome}")


def lost_its_node(setup: TaskResult) -> bool:
    return setup.cause == "sandbox" and NODE_LOST in (setup.message or "")


def _upload(box: Sandbox, uploads: dict[str, Path]) -> None:
    for name, file in uploads.items():
        box.files.upload(file, name)
