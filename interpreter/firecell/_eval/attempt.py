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
from firecell._eval.sandboxed import loader_expression
from firecell._eval.sandboxes import RunSandboxes
from firecell._eval.tasks import Task
from firecell._models.nodes import NODE_LOST
from firecell._models.text.notices import NOTICE_CHARS, loss_list
from firecell._sdk.produced import ProducedFiles
from firecell._sdk.sandbox import Sandbox

_TRANSFER_S = 3600


class SetupResult(NamedTuple):
    """The outcome of a set-up. One that failed has no checkpoint, and its result says why."""

    checkpoint: CheckpointRef | None
    cells: list[FinishedCell]
    result: TaskResult


class TaskAttempt:
    def __init__(
        self,
        task: Task,
        inputs: TaskInputs,
        plan: TaskPlan,
        result: TaskResult,
        sandboxes: RunSandboxes,
        setup: Callable[[], SetupResult] | None = None,
        rolling: RollingCheckpoint | None = None,
    ) -> None:
        """The attempt fills in `result` and the plan's document. `setup` is called only if a copy of it is needed."""
        self.node_loss: str | None = None
        self._task = task
        self._inputs = inputs
        self._plan = plan
        self._result = result
        self._sandboxes = sandboxes
        self._setup = setup
        self._rolling = rolling
        self._cleanup = contextlib.ExitStack()
        self._boxes: list[Sandbox] = []
        self._has_unsaved_files = False
        self._runner = CellRunner(task, plan, result)

    def run(self, folder: Path, keep_failed: bool) -> None:
        """Run the task and its grading, and save the produced files in `folder`."""
        box = started = None
        with self._cleanup:
            with self._runner.recording_failures():
                resumed = self._resume()
                box = resumed or self._start(with_cells=True)
                # The wait for the template and the set-up is no time of this notebook's.
                started = time.perf_counter()
                if not resumed:
                    _upload(box, self._inputs.later_uploads)
                self._run_own_cells(box, folder / "files", bool(resumed), keep_failed)
                if self._plan.waiting(grading=True):
                    self._grade(box, folder)
            self._result.wall_ms = round((time.perf_counter() - started) * 1000, 1) if started else 0
            self._detect_node_loss()
            if self._runner.lost_kernel_between_cells:
                self._drop_rolling_checkpoint()
            if self._rolling and self._rolling.problem and self._result.status == "failed":
                self._runner.warn(self._rolling.problem)
            if keep_failed and box and self._result.status == "failed":
                try:
                    self._result.kept = self._sandboxes.keep(box)
                except FirecellError as error:
                    self._runner.warn(f"the sandbox could not be kept: {error}")
        self._runner.finish()

    def prepare(self, checkpoints: CheckpointLedger) -> SetupResult:
        """Run the plan as a set-up."""
        saved = None
        with self._cleanup:
            with self._runner.recording_failures():
                box = self._open(None)
                _upload(box, self._inputs.setup_uploads)
                for step in self._runner.pending_steps(grading=False):
                    self._runner.run_step(box, step, None)
                saved = self._save_setup(box, checkpoints)
            self._detect_node_loss()
        self._result.message = self.node_loss or self._result.message
        return SetupResult(saved, [step.snapshot() for step in self._plan.steps], self._result)

    def _detect_node_loss(self) -> None:
        """Note whether a node was lost. A transfer that breaks off cannot say why, so its sandbox is asked."""
        cause, message = self._result.cause, self._result.message or ""
        if cause == "sandbox" and NODE_LOST in message:
            self.node_loss = message
        elif cause == "sandbox" or self._has_unsaved_files:
            for box in self._boxes:
                try:
                    box.info()
                except FirecellError as error:
                    self.node_loss = str(error) if NODE_LOST in str(error) else self.node_loss

    def _save_setup(self, box: Sandbox, checkpoints: CheckpointLedger) -> CheckpointRef:
        saved = checkpoints.take(box, needs_everything=False)
        if box.run("pass").state_lost:
            self._runner.fail("crash", "the kernel ended after the last cell, and its variables were lost")
            raise TaskAborted
        return saved

    def _open(self, saved: CheckpointRef | None) -> Sandbox:
        ttl_s = _TRANSFER_S + min(self._runner.left_s, len(self._plan.steps) * self._task.cell_timeout_s)
        box = self._cleanup.enter_context(
            self._sandboxes.open(self._result.id, self._task, ttl_s, saved.id if saved else None)
        )
        self._boxes.append(box)
        # An empty cell takes no execution count. It keeps the first real one from taking these for a crash.
        if saved and box.info().losses and (lost := box.run("").losses):
            self._runner.warn(f"its copy of the set-up lacks {loss_list(lost, NOTICE_CHARS)}")
        if self._task.timeout is None and (most_s := box.info().ceilings.get("timeout")):
            self._runner.cell_timeout_s = min(self._runner.cell_timeout_s, most_s)
        return box

    def _start(self, with_cells: bool = False) -> Sandbox:
        """Start a new sandbox, or a copy of the set-up. `with_cells` puts the set-up's outputs in the document."""
        if not self._setup:
            return self._open(None)
        saved, cells, outcome = self._setup()
        if with_cells:
            self._runner.restore_steps(cells)
        if not saved:
            self._runner.fail_setup(outcome)
            self.node_loss = outcome.message if lost_its_node(outcome) else None
            raise TaskAborted
        return self._open(saved)

    def _resume(self) -> Sandbox | None:
        if not (self._rolling and (point := self._rolling.earlier)):
            return None
        try:
            box = self._open(point.checkpoint)
        except FirecellError as error:
            self._rolling.drop()
            self._runner.warn(f"it ran from the start, because the state that was kept cannot be used: {error}")
            return None
        for step in self._runner.restore_steps(point.cells):
            step.result.from_earlier_run = True
            self._result.resumed_after = step.number
        return box

    def _run_own_cells(self, box: Sandbox, folder: Path, is_resumed: bool, keep_failed: bool) -> None:
        is_graded_here = bool(self._plan.waiting(grading=True)) and not self._task.grade_apart
        with self._saving(box, folder) as files, contextlib.ExitStack() as at_end:
            at_end.callback(self._complete_files, box, files, needs_kernel=keep_failed or is_graded_here)
            if is_resumed and self._rolling and self._rolling.earlier:
                files.paths.update(self._rolling.earlier.files)
            for step in self._runner.pending_steps(grading=False):
                self._advance_checkpoint(box, files)
                self._runner.run_step(box, step, files)
            self._runner.compare_updatable()
            if self._plan.waiting(grading=True):
                self._advance_checkpoint(box, files)

    def _complete_files(self, box: Sandbox, files: ProducedFiles, needs_kernel: bool) -> None:
        """Write out the files that cells left open. A kernel's exit does, and also ends an archive."""
        if files.paths and self._result.cause not in ("crash", "sandbox"):
            with contextlib.suppress(FirecellError):
                if not needs_kernel:
                    box.restart()
                elif box.run(
                    f"{loader_expression('flushing')}.flush_files()", timeout=self._runner.cell_timeout_s
                ).state_lost:
                    self._drop_rolling_checkpoint()

    def _advance_checkpoint(self, box: Sandbox, files: ProducedFiles) -> None:
        # Cells run on after a difference, but it is the first failure that has to be mended.
        if self._rolling and self._result.status == "passed":
            self._rolling.advance(box, files.paths)

    def _drop_rolling_checkpoint(self) -> None:
        """Drop the checkpoint after the kernel was lost between cells, since it may not hold their work."""
        if self._rolling:
            self._rolling.drop()

    def _grade(self, box: Sandbox, folder: Path) -> None:
        if self._task.grade_apart:
            box = self._start()
            self._populate(box, folder / "files")
        grader = self._inputs.grader
        script = grader.name if grader and grader.suffix.lower() == ".py" else None
        if not start_grader(box, script, self._runner.cell_timeout_s):
            self._drop_rolling_checkpoint()
            self._runner.fail(
                "grading", "the kernel cannot be graded: it was replaced, or a false assertion no longer fails"
            )
            raise TaskAborted
        try:
            _upload(box, self._inputs.grading_uploads)
            problem = link_files(box, list(self._inputs.grading_uploads), self._runner.cell_timeout_s)
        except InvalidRequest as error:
            problem = str(error)
        if problem:
            self._runner.fail("grading", f"the notebook left something in the way of the grading's files: {problem}")
            raise TaskAborted
        with self._saving(box, folder / "grading-files") as files:
            self._runner.grade(box, files)

    def _populate(self, box: Sandbox, produced: Path) -> None:
        """Fill the grading's sandbox. Produced files get a folder, where none passes for a module or grading data."""
        _upload(box, self._inputs.later_uploads)
        if produced.is_dir():
            try:
                box.files.upload(produced, "produced")
            except (DiskFull, InvalidRequest, RequestTooLarge) as refusal:
                self._runner.fail("grading", f"the notebook's files do not fit in the grading's sandbox: {refusal}")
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
                    self._runner.warn(f"could not save {path}: {outcome}")


def lost_its_node(setup: TaskResult) -> bool:
    return setup.cause == "sandbox" and NODE_LOST in (setup.message or "")


def _upload(box: Sandbox, uploads: dict[str, Path]) -> None:
    for name, file in uploads.items():
        box.files.upload(file, name)
