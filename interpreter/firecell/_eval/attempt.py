"""Run one task's cells and judge them."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from firecell import DiskFull, Execution, FirecellError, InvalidRequest, RequestTooLarge, Sandbox
from firecell._core.results import weight
from firecell._eval.checkpoints import Checkpoints, Saved
from firecell._eval.compare.cells import CUT_OUTPUT, compare_cell
from firecell._eval.document import notebook_bytes
from firecell._eval.grading import Receipt, can_fail
from firecell._eval.inputs import Inputs
from firecell._eval.outputs import count_of, follow
from firecell._eval.plan import DoneCell, Plan, Step, parameters_code
from firecell._eval.resuming import Trail
from firecell._eval.sandboxes import Sandboxes
from firecell._eval.tasks import DEFAULT_TOLERANCE, Task
from firecell._eval.verdict import FORMAT, Cause, Score, Verdict
from firecell._models.sandboxes import MAX_TTL_S
from firecell._sdk.produced import TOO_MANY_FILES, ProducedFiles
from firecell._sources.notebooks import Json

MAX_OUTPUT_BYTES = 128 * 2**20
_MAX_MESSAGE_CHARS = 1000
_MAX_REMARKS = 50
_TRANSFER_S = 3600


class Prepared(NamedTuple):
    """What came of a set-up. One that failed has no checkpoint, and its verdict says why."""

    checkpoint: Saved | None
    cells: list[DoneCell]
    verdict: Verdict


class _Halt(Exception):
    """No later cell can run."""


class Attempt:
    def __init__(
        self,
        task: Task,
        inputs: Inputs,
        plan: Plan,
        verdict: Verdict,
        sandboxes: Sandboxes,
        setup: Callable[[], Prepared] | None = None,
        trail: Trail | None = None,
    ) -> None:
        """It fills in `verdict` and the plan's document. `setup` is called only if a copy of it is needed."""
        self._task = task
        self._inputs = inputs
        self._plan = plan
        self._verdict = verdict
        self._sandboxes = sandboxes
        self._setup = setup
        self._trail = trail
        self._held = contextlib.ExitStack()
        self._step: Step | None = None
        self._left_s = task.notebook_timeout or float("inf")
        self._room_bytes = MAX_OUTPUT_BYTES

    def run(self, folder: Path, keep_failed: bool) -> None:
        """Produced files are saved in `folder`."""
        box = started = None
        with self._held:
            with self._judging():
                resumed = self._resume()
                box = resumed or self._start(with_cells=True)
                # The wait for the template and the set-up is no time of this notebook's.
                started = time.perf_counter()
                if not resumed:
                    _upload(box, self._inputs.later_uploads)
                self._run_own_cells(box, folder / "files", is_resumed=bool(resumed))
                if self._plan.waiting(grading=True):
                    self._grade(box, folder)
            self._verdict.wall_ms = round((time.perf_counter() - started) * 1000, 1) if started else 0
            if self._trail and self._trail.problem and self._verdict.status == "failed":
                self._warn(self._trail.problem)
            if keep_failed and box and self._verdict.status == "failed":
                try:
                    self._verdict.kept = self._sandboxes.keep(box)
                except FirecellError as error:
                    self._warn(f"the sandbox could not be kept: {error}")
        self._sum_up()

    def prepare(self, checkpoints: Checkpoints) -> Prepared:
        """Run the plan as a set-up."""
        saved = None
        with self._held, self._judging():
            box = self._open(None)
            _upload(box, self._inputs.setup_uploads)
            for step in self._in_turn(grading=False):
                self._run_step(box, step, None)
            saved = self._save_setup(box, checkpoints)
        return Prepared(saved, [step.done() for step in self._plan.steps], self._verdict)

    def _save_setup(self, box: Sandbox, checkpoints: Checkpoints) -> Saved:
        saved = checkpoints.take(box)
        if box.run("pass").state_lost:
            self._fail("crash", "the kernel ended after the last cell, and its variables were lost")
            raise _Halt
        return saved

    def _in_turn(self, grading: bool) -> Iterator[Step]:
        """A failure is laid to the step that is under way."""
        for step in self._plan.waiting(grading):
            self._step = step
            yield step
        self._step = None

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        try:
            yield
        except _Halt:
            pass
        except (FirecellError, OSError) as error:
            is_input = isinstance(error, InvalidRequest) or not isinstance(error, FirecellError)
            self._fail("input" if is_input else "sandbox", str(error))

    def _open(self, saved: Saved | None) -> Sandbox:
        ttl_s = min(_TRANSFER_S + min(self._left_s, len(self._plan.steps) * self._task.cell_timeout_s), MAX_TTL_S)
        return self._held.enter_context(
            self._sandboxes.open(self._verdict.id, self._task.limits, ttl_s, saved.id if saved else None)
        )

    def _start(self, with_cells: bool = False) -> Sandbox:
        """A new sandbox, or a copy of the set-up. `with_cells` puts the set-up's outputs in the document."""
        if not self._setup:
            return self._open(None)
        saved, cells, outcome = self._setup()
        if with_cells:
            self._take_over(cells)
        if not saved:
            failed = (step for step in self._plan.steps if with_cells and step.number == outcome.failed_cell)
            self._step = next(failed, None)
            self._fail("setup", f"the set-up failed: {outcome.message}")
            raise _Halt
        return self._open(saved)

    def _resume(self) -> Sandbox | None:
        if not (self._trail and (point := self._trail.earlier)):
            return None
        try:
            box = self._open(point.checkpoint)
        except FirecellError as error:
            self._trail.drop()
            self._warn(f"it ran from the start, because the state that was kept cannot be used: {error}")
            return None
        for step in self._take_over(point.cells):
            step.verdict.from_earlier_run = True
            self._verdict.resumed_after = step.number
        return box

    def _take_over(self, cells: list[DoneCell]) -> list[Step]:
        """Count the first steps as run, because the sandbox starts from the state after them."""
        steps = self._plan.before_grading[: len(cells)]
        for step, done in zip(steps, cells, strict=True):
            step.take_over(done)
            self._room_bytes -= _weight(done.outputs)
            if not step.verdict.setup:
                self._left_s -= (step.verdict.wall_ms or 0) / 1000
            if not step.listed_all_files:
                self._warn(f"cell {step.number}: {TOO_MANY_FILES}")
            self._note_not_compared(step)
        return steps

    def _run_own_cells(self, box: Sandbox, folder: Path, is_resumed: bool) -> None:
        with self._saving(box, folder) as files:
            if is_resumed and self._trail and self._trail.earlier:
                files.paths.update(self._trail.earlier.files)
            for step in self._in_turn(grading=False):
                self._mark(box, files)
                self._run_step(box, step, files)
            if self._plan.waiting(grading=True):
                self._mark(box, files)

    def _mark(self, box: Sandbox, files: ProducedFiles) -> None:
        # Cells run on after a difference, but it is the first failure that has to be mended.
        if self._trail and self._verdict.status == "passed":
            self._trail.mark(box, files.paths)

    def _distrust_trail(self) -> None:
        """The kernel was lost between cells, perhaps before the checkpoint, which would then not hold their work."""
        if self._trail:
            self._trail.drop()

    def _grade(self, box: Sandbox, folder: Path) -> None:
        if self._task.grade_apart:
            box = self._start()
            self._furnish(box, folder / "files")
        elif not can_fail(box, self._task.cell_timeout_s):
            self._distrust_trail()
            self._fail("grading", "the kernel cannot be graded: it was replaced, or a false assertion no longer fails")
            raise _Halt
        try:
            _upload(box, self._inputs.grading_uploads)
        except InvalidRequest as error:
            self._fail("grading", f"the notebook left something in the way of the grading's files: {error}")
            raise _Halt from None
        with self._saving(box, folder / "grading-files") as files:
            for step in self._in_turn(grading=True):
                self._run_step(box, step, files)

    def _furnish(self, box: Sandbox, produced: Path) -> None:
        """Produced files get a folder of their own, where none can pass for a module or for the grading's data."""
        _upload(box, self._inputs.later_uploads)
        if produced.is_dir():
            try:
                box.files.upload(produced, "produced")
            except (DiskFull, InvalidRequest, RequestTooLarge) as refusal:
                self._fail("grading", f"the notebook's files do not fit in the grading's sandbox: {refusal}")
                raise _Halt from None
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
                    self._warn(f"could not save {path}: {outcome}")

    def _run_step(self, box: Sandbox, step: Step, files: ProducedFiles | None) -> None:
        if self._left_s <= 0:
            self._fail("timeout", self._overdue())
            raise _Halt
        receipt = Receipt() if step.verdict.grading else None
        code = receipt.added_to(step.cell["source"]) if receipt else step.cell["source"]
        is_last_chance = self._left_s <= self._task.cell_timeout_s
        execution, outputs = follow(box.stream(code, timeout=min(self._left_s, self._task.cell_timeout_s)))
        reached_end = receipt is None or receipt.take_from(outputs)
        self._account(step, execution)
        if files and not files.take(execution):
            step.listed_all_files = False
            self._warn(f"cell {step.number}: {TOO_MANY_FILES}")
        if execution.state_lost and execution.status not in ("died", "timeout"):
            self._distrust_trail()
        self._room_bytes -= _weight(outputs)
        if self._room_bytes < 0:
            self._fail("output_limit", f"the notebook's outputs add up to over {MAX_OUTPUT_BYTES // 2**20} MiB")
            raise _Halt
        step.cell["outputs"] = outputs
        if ending := self._ending(step, execution, is_last_chance):
            self._fail(*ending)
            raise _Halt
        step.verdict.status = "allowed_error" if execution.error else "passed"
        if receipt and (execution.error or not reached_end):
            # The next ones still run, for the score.
            self._fail("grading", _described(execution) or "the cell did not run to its end")
        elif step.stored is not None:
            self._compare(step, step.stored, execution)

    def _ending(self, step: Step, execution: Execution, is_last_chance: bool) -> tuple[Cause, str] | None:
        error = execution.error
        if execution.status == "timeout":
            limit = f"the cell ran past its limit of {self._task.cell_timeout_s:g} s"
            return "timeout", self._overdue() if is_last_chance else limit
        if execution.status == "interrupted" or (execution.status == "died" and error and error.name == "SandboxEnded"):
            return "sandbox", _described(execution)
        if execution.status == "died":
            return "crash", _described(execution).partition(" Its variables are lost")[0]
        if execution.state_lost:
            return "crash", "the kernel ended or was restarted before this cell, and its variables were lost"
        if execution.exited and (step.verdict.grading or not step.may_raise):
            return "exit", "the cell called exit()"
        if execution.status != "ok" and not (step.verdict.grading or step.may_raise or self._task.allow_errors):
            return "exception", _described(execution)
        return None

    def _compare(self, step: Step, stored: dict[str, object], execution: Execution) -> None:
        tolerance = DEFAULT_TOLERANCE if self._task.tolerance is None else self._task.tolerance
        findings = compare_cell(stored, step.cell["outputs"], tolerance)
        if execution.truncated:
            findings.note(CUT_OUTPUT)
        step.verdict.differences, step.verdict.not_compared = findings.differences, findings.not_compared
        step.verdict.stored_pictures = findings.stored_pictures
        self._note_not_compared(step)
        if findings.differences:
            self._fail("difference", findings.differences[0].summary)

    def _note_not_compared(self, step: Step) -> None:
        for what in step.verdict.not_compared:
            _remark(self._verdict.not_compared, f"cell {step.number}: {what}")

    def _account(self, step: Step, execution: Execution) -> None:
        usage, verdict = execution.usage, self._verdict
        self._left_s -= usage.wall_ms / 1000
        step.cell["execution_count"], step.verdict.wall_ms = count_of(execution), usage.wall_ms
        verdict.cpu_ms = round(verdict.cpu_ms + usage.cpu_ms, 1)
        verdict.peak_memory_bytes = max(verdict.peak_memory_bytes, usage.peak_memory_bytes)

    def _overdue(self) -> str:
        return f"the notebook ran past its limit of {self._task.notebook_timeout:g} s"

    def _fail(self, cause: Cause, message: str) -> None:
        """The first failure is the notebook's."""
        step, verdict, message = self._step, self._verdict, _shortened(message)
        if step:
            step.verdict.message = message
            if step.verdict.wall_ms is not None:
                step.verdict.status = "failed"
        if verdict.status == "passed":
            verdict.status = "error" if cause in ("input", "setup", "sandbox") else "failed"
            verdict.cause, verdict.message = cause, message
            if step:
                verdict.failed_cell, verdict.failed_cell_id = step.number, step.cell["id"]

    def _warn(self, text: str) -> None:
        _remark(self._verdict.warnings, text)

    def _sum_up(self) -> None:
        steps = self._plan.steps
        self._verdict.cells = dict(Counter(step.verdict.status for step in steps))
        if graders := [one.status for step in steps if (one := step.verdict).grading and one.status != "skipped"]:
            self._verdict.grading = Score(passed=graders.count("passed"), total=len(graders))
        for step in steps:
            step.cell["metadata"]["firecell"] = msgspec.to_builtins(step.verdict)
        self._plan.document["metadata"]["firecell"] = {"format": FORMAT, "status": self._verdict.status}


def _upload(box: Sandbox, uploads: dict[str, Path]) -> None:
    for name, file in uploads.items():
        box.files.upload(file, name)


def _weight(outputs: list[Json]) -> int:
    return weight({"outputs": msgspec.Raw(msgspec.json.encode(outputs))})


def _described(execution: Execution) -> str:
    return f"{error.name}: {error.message}".removesuffix(": ") if (error := execution.error) else ""


def _shortened(text: str) -> str:
    """It also becomes text that any JSON reader takes: a name from the disk or a stored output may not be."""
    text = text if len(text) <= _MAX_MESSAGE_CHARS else f"{text[:_MAX_MESSAGE_CHARS]}…"
    return text.encode(errors="replace").decode()


def _remark(remarks: list[str], text: str) -> None:
    if len(remarks) <= _MAX_REMARKS:
        remarks.append(_shortened(text) if len(remarks) < _MAX_REMARKS else "and more")
