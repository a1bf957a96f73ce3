"""Run cells one by one, and say what became of each and of their task."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import msgspec

from firecell import Execution, FirecellError, InvalidRequest, Sandbox
from firecell._core.results import weight
from firecell._eval.compare.cells import CUT_OUTPUT, compare_cell
from firecell._eval.grading import Receipt
from firecell._eval.outputs import count_of, follow
from firecell._eval.plan import DoneCell, Plan, Step
from firecell._eval.tasks import DEFAULT_TOLERANCE, Task
from firecell._eval.verdict import FORMAT, Cause, Score, Verdict
from firecell._sdk.produced import TOO_MANY_FILES, ProducedFiles
from firecell._sources.notebooks import Json

MAX_OUTPUT_BYTES = 128 * 2**20
_MAX_MESSAGE_CHARS = 1000
_MAX_REMARKS = 50


class Halt(Exception):
    """No later cell can run."""


class Judge:
    def __init__(self, task: Task, plan: Plan, verdict: Verdict) -> None:
        """It fills in `verdict` and the plan's document."""
        self.cell_timeout_s = task.cell_timeout_s
        self.left_s = task.notebook_timeout or float("inf")
        self.lost_kernel_between_cells = False
        self._task = task
        self._plan = plan
        self._verdict = verdict
        self._step: Step | None = None
        self._room_bytes = MAX_OUTPUT_BYTES

    def fail_setup(self, outcome: Verdict) -> None:
        if self._verdict.status == "passed":
            failed = (step for step in self._plan.steps if step.verdict.setup and step.verdict.status == "failed")
            self._step = next(failed, None)
        self.fail("setup", f"the set-up failed: {outcome.message}")

    def in_turn(self, grading: bool) -> Iterator[Step]:
        """A failure is laid to the step that is under way."""
        for step in self._plan.waiting(grading):
            self._step = step
            yield step
        self._step = None

    @contextlib.contextmanager
    def judging(self) -> Iterator[None]:
        try:
            yield
        except Halt:
            pass
        except (FirecellError, OSError) as error:
            is_input = isinstance(error, InvalidRequest) or not isinstance(error, FirecellError)
            self.fail("input" if is_input else "sandbox", str(error))

    def take_over(self, cells: list[DoneCell]) -> list[Step]:
        """Count the first steps as run, because the sandbox starts from the state after them."""
        steps = self._plan.before_grading[: len(cells)]
        for step, done in zip(steps, cells, strict=True):
            step.take_over(done)
            self._room_bytes -= _weight(done.outputs)
            if not step.verdict.setup:
                self.left_s -= (step.verdict.wall_ms or 0) / 1000
            if not step.listed_all_files:
                self.warn(f"cell {step.number}: {TOO_MANY_FILES}")
            self._note_not_compared(step)
        return steps

    def run_step(self, box: Sandbox, step: Step, files: ProducedFiles | None) -> None:
        if self.left_s <= 0:
            self.fail("timeout", self._overdue())
            raise Halt
        receipt = Receipt() if step.verdict.grading else None
        code = receipt.added_to(step.cell["source"]) if receipt else step.cell["source"]
        is_last_chance = self.left_s <= self.cell_timeout_s
        execution, outputs = follow(box.stream(code, timeout=min(self.left_s, self.cell_timeout_s)))
        reached_end = receipt is None or receipt.take_from(outputs)
        self._account(step, execution)
        if files and not files.take(execution):
            step.listed_all_files = False
            self.warn(f"cell {step.number}: {TOO_MANY_FILES}")
        if execution.state_lost and execution.status not in ("died", "timeout"):
            self.lost_kernel_between_cells = True
        self._room_bytes -= _weight(outputs)
        if self._room_bytes < 0:
            self.fail("output_limit", f"the notebook's outputs add up to over {MAX_OUTPUT_BYTES // 2**20} MiB")
            raise Halt
        step.cell["outputs"] = outputs
        if ending := self._ending(step, execution, is_last_chance):
            self.fail(*ending)
            raise Halt
        step.verdict.status = "allowed_error" if execution.error else "passed"
        if receipt and (execution.error or not reached_end):
            # The next ones still run, for the score.
            self.fail("grading", _described(execution) or "the cell did not run to its end")
        elif step.stored is not None:
            self._compare(step, step.stored, execution)

    def _ending(self, step: Step, execution: Execution, is_last_chance: bool) -> tuple[Cause, str] | None:
        error = execution.error
        if execution.status == "timeout":
            limit = f"the cell ran past its limit of {self.cell_timeout_s:g} s"
            return "timeout", self._overdue() if is_last_chance else limit
        if execution.denied:
            return "sandbox", _described(execution)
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
            self.fail("difference", findings.differences[0].summary)

    def _note_not_compared(self, step: Step) -> None:
        for what in step.verdict.not_compared:
            _remark(self._verdict.not_compared, f"cell {step.number}: {what}")

    def _account(self, step: Step, execution: Execution) -> None:
        usage, verdict = execution.usage, self._verdict
        self.left_s -= usage.wall_ms / 1000
        step.cell["execution_count"], step.verdict.wall_ms = count_of(execution), usage.wall_ms
        verdict.cpu_ms = round(verdict.cpu_ms + usage.cpu_ms, 1)
        verdict.peak_memory_bytes = max(verdict.peak_memory_bytes, usage.peak_memory_bytes)

    def _overdue(self) -> str:
        return f"the notebook ran past its limit of {self._task.notebook_timeout:g} s"

    def fail(self, cause: Cause, message: str) -> None:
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

    def warn(self, text: str) -> None:
        _remark(self._verdict.warnings, text)

    def sum_up(self) -> None:
        steps = self._plan.steps
        self._verdict.cells = dict(Counter(step.verdict.status for step in steps))
        if graders := [one.status for step in steps if (one := step.verdict).grading and one.status != "skipped"]:
            self._verdict.grading = Score(passed=graders.count("passed"), total=len(graders))
        for step in steps:
            step.cell["metadata"]["firecell"] = msgspec.to_builtins(step.verdict)
        self._plan.document["metadata"]["firecell"] = {"format": FORMAT, "status": self._verdict.status}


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
