"""Run many tasks at once, and pass over those that an earlier run finished."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from msgspec.structs import replace

from firecell._errors import InvalidRequest
from firecell._eval.attempt import TaskAttempt
from firecell._eval.checkpoints import CheckpointLedger
from firecell._eval.document import notebook_bytes
from firecell._eval.fingerprints import Fingerprints
from firecell._eval.inputs import TaskInputs
from firecell._eval.output_folder import OutputFolder, atomic_write, safe_stem
from firecell._eval.plan import TaskPlan
from firecell._eval.results import TaskResult
from firecell._eval.resuming import ResumePoints, RollingCheckpoint
from firecell._eval.sandboxes import CannotStart, RunSandboxes, RunStopped
from firecell._eval.setups import Setups
from firecell._eval.tasks import Task
from firecell._models.paths import escape_name

MAX_RETRIES = 3


class EvalBatch:
    def __init__(
        self,
        tasks: list[Task],
        output: OutputFolder,
        sandboxes: RunSandboxes,
        fingerprints: Fingerprints,
        checkpoints: CheckpointLedger,
        points: ResumePoints,
        *,
        task_lists: list[Path],
        fresh: bool,
        keep_failed: bool,
        resume_failed: bool,
    ) -> None:
        self.results: dict[str, TaskResult] = {}
        self.reused: set[str] = set()
        self._tasks = tasks
        self._output = output
        self._sandboxes = sandboxes
        self._fingerprints = fingerprints
        self._checkpoints = checkpoints
        self._points = points
        self._setups = Setups(tasks, sandboxes, checkpoints)
        self._task_lists = task_lists
        self._fresh = fresh
        self._keep_failed = keep_failed
        self._resume_failed = resume_failed

    def run(self, jobs: int, on_result: Callable[[TaskResult], None]) -> None:
        """Run every task.

        However it ends, it leaves only what it was asked to keep, and `results` has all that finished.
        """
        try:
            self._run_all(jobs, on_result)
        finally:
            self._checkpoints.sweep(wanted=self._points.checkpoint_names())

    def _run_all(self, jobs: int, on_result: Callable[[TaskResult], None]) -> None:
        with ThreadPoolExecutor(jobs) as workers:
            try:
                for future in as_completed([workers.submit(self._run_task, task) for task in self._tasks]):
                    self._output.add_result(result := future.result())
                    on_result(result)
            except CannotStart as failure:
                raise failure.__cause__ or failure from None
            finally:
                workers.shutdown(wait=False, cancel_futures=True)
                self._sandboxes.stop()

    def _run_task(self, task: Task) -> TaskResult:
        try:
            return self._evaluate(task)
        finally:
            self._setups.release(task)

    def _evaluate(self, task: Task) -> TaskResult:
        result = blank_result(task)
        try:
            inputs = TaskInputs.of(task, self._output.path)
            # Before anything is read for use: a file that changes after this is then noticed by the next run.
            result.fingerprint = self._fingerprints.of(task, inputs)
            if earlier := self._reusable_result(task, result.fingerprint):
                self.reused.add(earlier.id)
                self.results[task.name] = earlier
                return earlier
            plan = TaskPlan.of(task, inputs, self._setups.cells_of(inputs))
            lists_with_grading = self._task_lists if task.grading_code else []
            inputs.check_hidden([inputs.notebook] if plan.grading_is_inline else lists_with_grading)
        except (InvalidRequest, OSError) as error:
            self._output.clear(task.name)
            result.status, result.cause = "error", "input"
            result.message = str(error).encode(errors="replace").decode()
        else:
            result = self._attempt_with_retries(task, inputs, plan, result)
        self._output.finish(task.name, result)
        self.results[task.name] = result
        return result

    def _reusable_result(self, task: Task, fingerprint: str) -> TaskResult | None:
        """Return the task's result from an earlier run, if that still holds."""
        if self._fresh or not (result := self._output.finished(task.name, fingerprint)):
            return None
        if self._resume_failed and result.status == "failed" and not self._points.get(self._name_of(task)):
            return None
        if not self._keep_failed:
            result.kept = None
        elif result.status == "failed" and not (result.kept and self._sandboxes.is_running(result.kept)):
            return None
        return result

    def _attempt_with_retries(self, task: Task, inputs: TaskInputs, plan: TaskPlan, result: TaskResult) -> TaskResult:
        """Attempt a task, again if a cluster's node is lost.

        Only the last attempt is reported. It names the earlier ones, which a cluster's lost nodes cut short.
        """
        losses: list[str] = []
        while (loss := self._attempt(task, inputs, plan, result)) and len(losses) < MAX_RETRIES:
            try:
                plan = TaskPlan.of(task, inputs, self._setups.cells_of(inputs))
            except (InvalidRequest, OSError):
                break
            losses.append(f"it was run again after a node failure: {loss}")
            result = replace(blank_result(task), fingerprint=result.fingerprint)
        result.warnings[:0] = losses
        return result

    def _attempt(self, task: Task, inputs: TaskInputs, plan: TaskPlan, result: TaskResult) -> str | None:
        """Attempt a task once. Return the message about a lost node, if that ended the attempt."""
        folder = self._output.clear(task.name)
        setup = functools.partial(self._setups.prepare, task, inputs) if inputs.setup else None
        rolling = self._rolling_checkpoint(task, inputs, plan) if self._resume_failed else None
        attempt = TaskAttempt(task, inputs, plan, result, self._sandboxes, setup, rolling)
        attempt.run(folder, self._keep_failed)
        if self._sandboxes.stopped and not result.kept:
            raise RunStopped
        # An error evaluates nothing, so what an earlier run kept is still wanted.
        if result.status != "error":
            self._points.put(self._name_of(task), rolling.point() if rolling and result.status == "failed" else None)
        if rolling and result.status != "failed":
            rolling.drop()
        executed = folder / f"{safe_stem(task.notebook)}.ipynb"
        with atomic_write(executed) as file:
            file.write(notebook_bytes(plan.document))
        result.executed = executed.relative_to(self._output.path).as_posix()
        return attempt.node_loss

    def _rolling_checkpoint(self, task: Task, inputs: TaskInputs, plan: TaskPlan) -> RollingCheckpoint:
        earlier = None if self._fresh else self._points.get(self._name_of(task))
        digest_of = functools.partial(self._fingerprints.of_state, task, inputs)
        return RollingCheckpoint(self._checkpoints, plan.before_grading, digest_of, earlier)

    def _name_of(self, task: Task) -> str:
        return self._output.task_folder(task.name).name


def blank_result(task: Task) -> TaskResult:
    name, notebook, setup = (
        escape_name(text.encode(errors="surrogateescape")) for text in (task.name, task.notebook, task.setup or "")
    )
    return TaskResult(
        id=name, notebook=notebook, status="passed", parameters=task.parameters or {}, setup=setup or None
    )
