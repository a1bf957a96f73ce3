"""Run cells one by one, and say what became of each and of their task."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from firecell._errors import FirecellError, InvalidRequest
from firecell._eval.compare.cells import Baseline, compare_cell
from firecell._eval.compare.display_updates import bytes_in_place, is_updatable, with_updates_in_place
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.tolerances import Tolerances
from firecell._eval.full_outputs import FullOutputFetcher
from firecell._eval.grading import CompletionToken, GradingReport
from firecell._eval.outputs import collect_outputs, count_of, estimated_bytes
from firecell._eval.plan import FinishedCell, PlanStep, TaskPlan
from firecell._eval.results import FORMAT, Cause, Score, TaskResult
from firecell._eval.tasks import Task
from firecell._models.executions import Execution
from firecell._sdk.produced import TOO_MANY_FILES, ProducedFiles
from firecell._sdk.sandbox import Sandbox
from firecell._sources.notebooks import Json

MAX_OUTPUT_BYTES = 128 * 2**20
_MAX_MESSAGE_CHARS = 1000
_MAX_REMARKS = 50


class TaskAborted(Exception):
    """No later cell can run."""


class CellRunner:
    def __init__(self, task: Task, plan: TaskPlan, verdict: TaskResult) -> None:
        """It fills in `verdict` and the plan's document."""
        self.cell_timeout_s = task.cell_timeout_s
        self.left_s = task.notebook_timeout or float("inf")
        self.lost_kernel_between_cells = False
        self._task = task
        self._plan = plan
        self._verdict = verdict
        self._step: PlanStep | None = None
        self._room_bytes = MAX_OUTPUT_BYTES
        self._completer = FullOutputFetcher()
        self._leeway = Tolerances.of(task)
        self._baseline = Baseline(plan.document["metadata"], [step.stored for step in plan.steps if step.stored])

    def fail_setup(self, outcome: TaskResult) -> None:
        if self._verdict.status == "passed":
            failed = (step for step in self._plan.steps if step.verdict.setup and step.verdict.status == "failed")
            self._step = next(failed, None)
        self.fail("setup", f"the set-up failed: {outcome.message}")

    def pending_steps(self, grading: bool) -> Iterator[PlanStep]:
        """A failure is laid to the step that is under way."""
        for step in self._plan.waiting(grading):
            self._step = step
            yield step
        self._step = None

    @contextlib.contextmanager
    def recording_failures(self) -> Iterator[None]:
        try:
            yield
        except TaskAborted:
            pass
        except (FirecellError, OSError) as error:
            is_input = isinstance(error, InvalidRequest) or not isinstance(error, FirecellError)
            self.fail("input" if is_input else "sandbox", str(error))

    def restore_steps(self, cells: list[FinishedCell]) -> list[PlanStep]:
        """Count the first steps as run, because the sandbox starts from the state after them."""
        steps = self._plan.before_grading[: len(cells)]
        for step, done in zip(steps, cells, strict=True):
            step.restore(done)
            self._room_bytes -= estimated_bytes(done.outputs)
            if not step.verdict.setup:
                self.left_s -= (step.verdict.wall_ms or 0) / 1000
            if not step.listed_all_files:
                self.warn(f"cell {step.number}: {TOO_MANY_FILES}")
            self._note_not_compared(step)
        return steps

    def run_step(self, box: Sandbox, step: PlanStep, files: ProducedFiles | None) -> None:
        execution = self._run(box, step, step.cell["source"], files)
        step.verdict.status = "allowed_error" if execution.error else "passed"
        step.cell["outputs"], is_whole = self._completer.complete(box, execution, step.cell["outputs"])
        step.verdict.is_cut = not is_whole
        if step.stored is not None and not is_updatable(step.cell["outputs"]):
            self._take_findings(step, self._compare(step, step.cell["outputs"]))

    def compare_updatable(self) -> None:
        """Call it after the last cell. Jupyter stores an update in the cell of its display, and firecell as it came."""
        steps = [step for step in self._plan.steps if is_updatable(step.cell["outputs"])]
        as_they_came = [step.cell["outputs"] for step in steps]
        in_place = [with_updates_in_place(as_they_came)] if bytes_in_place(as_they_came) <= MAX_OUTPUT_BYTES else []
        readings = [
            [(step, self._compare(step, one)) for step, one in zip(steps, outputs, strict=True) if step.stored]
            for outputs in (*in_place, as_they_came)
        ]
        for step, findings in min(readings, key=lambda reading: sum(bool(one.differences) for _, one in reading)):
            self._step = step
            self._take_findings(step, findings)
        self._step = None

    def grade(self, box: Sandbox, files: ProducedFiles) -> None:
        """Tests run after the last cell, which may have what they need. A failure lets the rest run, for the score."""
        reports: list[GradingReport] = []
        with_tests: list[tuple[PlanStep, CompletionToken]] = []
        for step in self.pending_steps(grading=True):
            if report := self._run_grading(box, step, step.cell["source"], receipt := CompletionToken(), files):
                reports.append(report)
                with_tests += [(step, receipt)] if report.has_tests else []
        for step, receipt in with_tests:
            self._step = step
            if report := self._run_grading(box, step, receipt.code_for_tests(), CompletionToken(), files):
                reports.append(report)
        self._step = None
        if skipped := [name for report in reports for name in report.skipped]:
            self.warn(f"the grading skipped {', '.join(skipped)}")
        if self._verdict.status == "passed" and not any(report.has_checked for report in reports):
            self.fail("grading", "the grading checked nothing: no assertion or test of it was run", is_error=True)

    def _run_grading(
        self, box: Sandbox, step: PlanStep, code: str, receipt: CompletionToken, files: ProducedFiles
    ) -> GradingReport | None:
        """Gives a report only if the code passed."""
        report = None

        def has_ended_well(outputs: list[Json]) -> bool:
            nonlocal report
            return bool(report := receipt.take_from(outputs))

        execution = self._run(box, step, receipt.added_to(code), files, has_ended_well)
        step.verdict.status = "passed"
        if problem := _described(execution) or (report.problem() if report else "the cell did not run to its end"):
            self.fail("grading", problem)
            return None
        return report

    def _run(
        self,
        box: Sandbox,
        step: PlanStep,
        code: str,
        files: ProducedFiles | None,
        has_ended_well: Callable[[list[Json]], bool] = lambda _: False,
    ) -> Execution:
        """Add its outputs to the step's. It halts the task unless later cells can run."""
        if self.left_s <= 0:
            self.fail("timeout", self._overdue())
            raise TaskAborted
        is_last_chance = self.left_s <= self.cell_timeout_s
        execution, outputs = collect_outputs(
            box.stream(step.as_sent(code), timeout=min(self.left_s, self.cell_timeout_s))
        )
        may_exit = has_ended_well(outputs) or (step.may_raise and not step.verdict.grading)
        self._account(step, execution)
        if files and not files.record(execution):
            step.listed_all_files = False
            self.warn(f"cell {step.number}: {TOO_MANY_FILES}")
        if execution.state_lost and execution.status not in ("died", "timeout"):
            self.lost_kernel_between_cells = True
        self._room_bytes -= estimated_bytes(outputs)
        if self._room_bytes < 0:
            self.fail("output_limit", f"the notebook's outputs add up to over {MAX_OUTPUT_BYTES // 2**20} MiB")
            raise TaskAborted
        step.cell["outputs"] = step.cell["outputs"] + outputs
        if ending := self._ending(step, execution, is_last_chance, may_exit):
            self.fail(*ending)
            raise TaskAborted
        return execution

    def _ending(
        self, step: PlanStep, execution: Execution, is_last_chance: bool, may_exit: bool
    ) -> tuple[Cause, str] | None:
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
        if execution.exited and not may_exit:
            return "exit", "the cell called exit()"
        if execution.status != "ok" and not (step.verdict.grading or step.may_raise or self._task.allow_errors):
            return "exception", _described(execution)
        return None

    def _compare(self, step: PlanStep, outputs: list[Json]) -> Findings:
        assert step.stored is not None
        return compare_cell(step.stored, outputs, self._baseline, self._leeway, step.verdict.is_cut)

    def _take_findings(self, step: PlanStep, findings: Findings) -> None:
        for difference in findings.differences:
            if not self._completer.reserve(estimated_bytes(difference.sides)):
                difference.sides = []
        step.verdict.differences, step.verdict.not_compared = findings.differences, findings.not_compared
        step.verdict.unchecked = findings.unchecked
        self._note_not_compared(step)
        if findings.differences:
            self.fail("difference", findings.differences[0].summary)

    def _note_not_compared(self, step: PlanStep) -> None:
        for what in step.verdict.not_compared:
            _remark(self._verdict.not_compared, f"cell {step.number}: {what}")

    def _account(self, step: PlanStep, execution: Execution) -> None:
        usage, verdict = execution.usage, self._verdict
        self.left_s -= usage.wall_ms / 1000
        step.cell["execution_count"] = step.cell["execution_count"] or count_of(execution)
        step.verdict.wall_ms = (step.verdict.wall_ms or 0) + usage.wall_ms
        verdict.cpu_ms = round(verdict.cpu_ms + usage.cpu_ms, 1)
        verdict.peak_memory_bytes = max(verdict.peak_memory_bytes, usage.peak_memory_bytes)

    def _overdue(self) -> str:
        return f"the notebook ran past its limit of {self._task.notebook_timeout:g} s"

    def fail(self, cause: Cause, message: str, is_error: bool = False) -> None:
        """The first failure is the notebook's."""
        step, verdict, message = self._step, self._verdict, _shortened(message)
        if step:
            step.verdict.message = message
            if step.verdict.wall_ms is not None:
                step.verdict.status = "failed"
        if verdict.status == "passed":
            verdict.status = "error" if is_error or cause in ("input", "setup", "sandbox") else "failed"
            verdict.cause, verdict.message = cause, message
            if step:
                verdict.failed_cell, verdict.failed_cell_id = step.number, step.cell["id"]

    def warn(self, text: str) -> None:
        _remark(self._verdict.warnings, text)

    def finish(self) -> None:
        steps = self._plan.steps
        self._step = None
        # Last, since a failure says more.
        if self._verdict.status == "passed" and (unchecked := [step for step in steps if step.verdict.unchecked]):
            self.fail("input", f"it could not be compared: {unchecked[0].verdict.unchecked}")
            self._verdict.failed_cell, self._verdict.failed_cell_id = unchecked[0].number, unchecked[0].cell["id"]
        self._verdict.cells = dict(Counter(step.verdict.status for step in steps))
        if graders := [one.status for step in steps if (one := step.verdict).grading and one.status != "skipped"]:
            self._verdict.grading = Score(passed=graders.count("passed"), total=len(graders))
        for step in steps:
            step.cell["metadata"]["firecell"] = msgspec.to_builtins(step.verdict)
        self._plan.document["metadata"]["firecell"] = {"format": FORMAT, "status": self._verdict.status}


def _described(execution: Execution) -> str:
    return f"{error.name}: {error.message}".removesuffix(": ") if (error := execution.error) else ""


def _shortened(text: str) -> str:
    """It also becomes text that any JSON reader takes: a name from the disk or a stored output may not be."""
    text = text if len(text) <= _MAX_MESSAGE_CHARS else f"{text[:_MAX_MESSAGE_CHARS]}…"
    return text.encode(errors="replace").decode()


def _remark(remarks: list[str], text: str) -> None:
    if len(remarks) <= _MAX_REMARKS:
        remarks.append(_shortened(text) if len(remarks) < _MAX_REMARKS else "and more")
