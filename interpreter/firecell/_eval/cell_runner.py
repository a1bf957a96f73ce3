"""Run a task's cells one by one, and record the result of each and of the task."""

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
from firecell._models.text.notices import NOTICE_CHARS, loss_list
from firecell._sdk.produced import TOO_MANY_FILES, ProducedFiles
from firecell._sdk.sandbox import Sandbox
from firecell._sources.notebooks import Json

MAX_OUTPUT_BYTES = 128 * 2**20
_MAX_MESSAGE_CHARS = 1000
_MAX_REMARKS = 50


class TaskAborted(Exception):
    """No later cell can run."""


class CellRunner:
    def __init__(self, task: Task, plan: TaskPlan, result: TaskResult) -> None:
        """The runner fills in `result` and the plan's document."""
        self.cell_timeout_s = task.cell_timeout_s
        self.left_s = task.notebook_timeout or float("inf")
        self.lost_kernel_between_cells = False
        self._task = task
        self._plan = plan
        self._result = result
        self._step: PlanStep | None = None
        self._budget_bytes = MAX_OUTPUT_BYTES
        self._full_outputs = FullOutputFetcher()
        self._tolerances = Tolerances.of(task)
        self._baseline = Baseline(plan.document["metadata"], [step.stored for step in plan.steps if step.stored])

    def fail_setup(self, outcome: TaskResult) -> None:
        if self._result.status == "passed":
            failed = (step for step in self._plan.steps if step.result.setup and step.result.status == "failed")
            self._step = next(failed, None)
        self.fail("setup", f"the set-up failed: {outcome.message}")

    def pending_steps(self, grading: bool) -> Iterator[PlanStep]:
        """Yield the steps that have not run. A failure meanwhile is recorded against the step that was yielded."""
        for step in self._plan.waiting(grading):
            self._step = step
            yield step
        self._step = None

    @contextlib.contextmanager
    def recording_failures(self) -> Iterator[None]:
        """End the block quietly if the task is aborted, and record any error of firecell or the disk as its failure."""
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
            self._budget_bytes -= estimated_bytes(done.outputs)
            if not step.result.setup:
                self.left_s -= (step.result.wall_ms or 0) / 1000
            if not step.listed_all_files:
                self.warn(f"cell {step.number}: {TOO_MANY_FILES}")
            self._note_not_compared(step)
        return steps

    def run_step(self, box: Sandbox, step: PlanStep, files: ProducedFiles | None) -> None:
        execution = self._run(box, step, step.cell["source"], files)
        step.result.status = "allowed_error" if execution.error else "passed"
        step.cell["outputs"], is_whole = self._full_outputs.complete(box, execution, step.cell["outputs"])
        step.result.is_cut = not is_whole
        if step.stored is not None and not is_updatable(step.cell["outputs"]):
            self._record_findings(step, self._compare(step, step.cell["outputs"]))

    def compare_updatable(self) -> None:
        """Compare the displays that can be updated, after the last cell.

        Jupyter stores an update in the cell of its display, and firecell as it came.
        """
        steps = [step for step in self._plan.steps if is_updatable(step.cell["outputs"])]
        as_they_came = [step.cell["outputs"] for step in steps]
        in_place = [with_updates_in_place(as_they_came)] if bytes_in_place(as_they_came) <= MAX_OUTPUT_BYTES else []
        interpretations = [
            [(step, self._compare(step, one)) for step, one in zip(steps, outputs, strict=True) if step.stored]
            for outputs in (*in_place, as_they_came)
        ]
        for step, findings in min(
            interpretations, key=lambda findings: sum(bool(one.differences) for _, one in findings)
        ):
            self._step = step
            self._record_findings(step, findings)
        self._step = None

    def grade(self, box: Sandbox, files: ProducedFiles) -> None:
        """Run the grading cells.

        Tests run after the last cell, which may have what they need. A failure lets the rest run, for the score.
        """
        reports: list[GradingReport] = []
        with_tests: list[tuple[PlanStep, CompletionToken]] = []
        for step in self.pending_steps(grading=True):
            if report := self._run_grading(box, step, step.cell["source"], token := CompletionToken(), files):
                reports.append(report)
                with_tests += [(step, token)] if report.has_tests else []
        for step, token in with_tests:
            self._step = step
            if report := self._run_grading(box, step, token.code_for_tests(), CompletionToken(), files):
                reports.append(report)
        self._step = None
        if skipped := [name for report in reports for name in report.skipped]:
            self.warn(f"the grading skipped {', '.join(skipped)}")
        if self._result.status == "passed" and not any(report.has_checked for report in reports):
            self.fail("grading", "the grading checked nothing: no assertion or test of it was run", is_error=True)

    def _run_grading(
        self, box: Sandbox, step: PlanStep, code: str, token: CompletionToken, files: ProducedFiles
    ) -> GradingReport | None:
        """Run one piece of grading code. Return its report only if it passed."""
        report = None

        def has_ended_well(outputs: list[Json]) -> bool:
            nonlocal report
            return bool(report := token.take_from(outputs))

        execution = self._run(box, step, token.added_to(code), files, has_ended_well)
        step.result.status = "passed"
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
        """Run code and add its outputs to the step's. It aborts the task unless later cells can run."""
        if self.left_s <= 0:
            self.fail("timeout", self._notebook_timeout_message())
            raise TaskAborted
        is_notebook_limit = self.left_s <= self.cell_timeout_s
        execution, outputs = collect_outputs(
            box.stream(step.as_sent(code), timeout=min(self.left_s, self.cell_timeout_s))
        )
        may_exit = has_ended_well(outputs) or (step.may_raise and not step.result.grading)
        self._add_usage(step, execution)
        if files and not files.record(execution):
            step.listed_all_files = False
            self.warn(f"cell {step.number}: {TOO_MANY_FILES}")
        if execution.state_lost and execution.status not in ("died", "timeout"):
            self.lost_kernel_between_cells = True
        self._budget_bytes -= estimated_bytes(outputs)
        if self._budget_bytes < 0:
            self.fail("output_limit", f"the notebook's outputs add up to over {MAX_OUTPUT_BYTES // 2**20} MiB")
            raise TaskAborted
        step.cell["outputs"] = step.cell["outputs"] + outputs
        if fatal := self._fatal_cause(step, execution, is_notebook_limit, may_exit):
            self.fail(*fatal)
            raise TaskAborted
        return execution

    def _fatal_cause(
        self, step: PlanStep, execution: Execution, is_notebook_limit: bool, may_exit: bool
    ) -> tuple[Cause, str] | None:
        error = execution.error
        if execution.status == "timeout":
            limit = f"the cell ran past its limit of {self.cell_timeout_s:g} s"
            return "timeout", self._notebook_timeout_message() if is_notebook_limit else limit
        if execution.denied:
            return "sandbox", _described(execution)
        if execution.status == "interrupted" or (execution.status == "died" and error and error.name == "SandboxEnded"):
            return "sandbox", _described(execution)
        if execution.status == "died":
            return "crash", _described(execution).partition(" Its variables are lost")[0]
        if execution.losses:
            return "sandbox", f"before this cell, the sandbox lost {loss_list(execution.losses, NOTICE_CHARS)}"
        if execution.state_lost:
            return "crash", "the kernel ended or was restarted before this cell, and its variables were lost"
        if execution.exited and not may_exit:
            return "exit", "the cell called exit()"
        if execution.status != "ok" and not (step.result.grading or step.may_raise or self._task.allow_errors):
            return "exception", _described(execution)
        return None

    def _compare(self, step: PlanStep, outputs: list[Json]) -> Findings:
        assert step.stored is not None
        return compare_cell(step.stored, outputs, self._baseline, self._tolerances, step.result.is_cut)

    def _record_findings(self, step: PlanStep, findings: Findings) -> None:
        for difference in findings.differences:
            if not self._full_outputs.reserve(estimated_bytes(difference.sides)):
                difference.sides = []
        step.result.differences, step.result.not_compared = findings.differences, findings.not_compared
        step.result.unchecked = findings.unchecked
        self._note_not_compared(step)
        if findings.differences:
            self.fail("difference", findings.differences[0].summary)

    def _note_not_compared(self, step: PlanStep) -> None:
        for what in step.result.not_compared:
            _add_remark(self._result.not_compared, f"cell {step.number}: {what}")

    def _add_usage(self, step: PlanStep, execution: Execution) -> None:
        usage, result = execution.usage, self._result
        self.left_s -= usage.wall_ms / 1000
        step.cell["execution_count"] = step.cell["execution_count"] or count_of(execution)
        step.result.wall_ms = (step.result.wall_ms or 0) + usage.wall_ms
        result.cpu_ms = round(result.cpu_ms + usage.cpu_ms, 1)
        result.peak_memory_bytes = max(result.peak_memory_bytes, usage.peak_memory_bytes)

    def _notebook_timeout_message(self) -> str:
        return f"the notebook ran past its limit of {self._task.notebook_timeout:g} s"

    def fail(self, cause: Cause, message: str, is_error: bool = False) -> None:
        """Record a failure against the current step. The first one also becomes the task's."""
        step, result, message = self._step, self._result, _shortened(message)
        if step:
            step.result.message = message
            if step.result.wall_ms is not None:
                step.result.status = "failed"
        if result.status == "passed":
            result.status = "error" if is_error or cause in ("input", "setup", "sandbox") else "failed"
            result.cause, result.message = cause, message
            if step:
                result.failed_cell, result.failed_cell_id = step.number, step.cell["id"]

    def warn(self, text: str) -> None:
        _add_remark(self._result.warnings, text)

    def finish(self) -> None:
        steps = self._plan.steps
        self._step = None
        # Last, since a failure says more.
        if self._result.status == "passed" and (unchecked := [step for step in steps if step.result.unchecked]):
            self.fail("input", f"it could not be compared: {unchecked[0].result.unchecked}")
            self._result.failed_cell, self._result.failed_cell_id = unchecked[0].number, unchecked[0].cell["id"]
        self._result.cells = dict(Counter(step.result.status for step in steps))
        if graders := [one.status for step in steps if (one := step.result).grading and one.status != "skipped"]:
            self._result.grading = Score(passed=graders.count("passed"), total=len(graders))
        for step in steps:
            step.cell["metadata"]["firecell"] = msgspec.to_builtins(step.result)
        self._plan.document["metadata"]["firecell"] = {"format": FORMAT, "status": self._result.status}


def _described(execution: Execution) -> str:
    return f"{error.name}: {error.message}".removesuffix(": ") if (error := execution.error) else ""


def _shortened(text: str) -> str:
    """Cut a message, and make it valid Unicode, which a name from the disk or a stored output may not be."""
    text = text if len(text) <= _MAX_MESSAGE_CHARS else f"{text[:_MAX_MESSAGE_CHARS]}…"
    return text.encode(errors="replace").decode()


def _add_remark(remarks: list[str], text: str) -> None:
    if len(remarks) <= _MAX_REMARKS:
        remarks.append(_shortened(text) if len(remarks) < _MAX_REMARKS else "and more")
