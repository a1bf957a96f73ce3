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
        store: OutputFolder,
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
        self.verdicts: dict[str, TaskResult] = {}
        self.reused: set[str] = set()
        self._tasks = tasks
        self._store = store
        self._sandboxes = sandboxes
        self._fingerprints = fingerprints
        self._checkpoints = checkpoints
        self._points = points
        self._setups = Setups(tasks, sandboxes, checkpoints)
        self._task_lists = task_lists
        self._fresh = fresh
        self._keep_failed = keep_failed
        self._resume_failed = resume_failed

    def run(self, jobs: int, on_verdict: Callable[[TaskResult], None]) -> None:
        """However it ends, it leaves only what it was asked to keep, and `verdicts` has all that finished."""
        try:
            self._settle_all(jobs, on_verdict)
        finally:
            self._checkpoints.sweep(wanted=self._points.checkpoint_names())

    def _settle_all(self, jobs: int, on_verdict: Callable[[TaskResult], None]) -> None:
        with ThreadPoolExecutor(jobs) as workers:
            try:
                for future in as_completed([workers.submit(self._settle, task) for task in self._tasks]):
                    self._store.add_result(verdict := future.result())
                    on_verdict(verdict)
            except CannotStart as failure:
                raise failure.__cause__ or failure from None
            finally:
                workers.shutdown(wait=False, cancel_futures=True)
                self._sandboxes.stop()

    def _settle(self, task: Task) -> TaskResult:
        try:
            return self._judge(task)
        finally:
            self._setups.release(task)

    def _judge(self, task: Task) -> TaskResult:
        verdict = blank_result(task)
        try:
            inputs = TaskInputs.of(task, self._store.folder)
            # Before anything is read for use: a file that changes after this is then noticed by the next run.
            verdict.fingerprint = self._fingerprints.of(task, inputs)
            if earlier := self._earlier(task, verdict.fingerprint):
                self.reused.add(earlier.id)
                self.verdicts[task.name] = earlier
                return earlier
            plan = TaskPlan.of(task, inputs, self._setups.cells_of(inputs))
            holding_grading = self._task_lists if task.grading_code else []
            inputs.check_hidden([inputs.notebook] if plan.grading_is_inline else holding_grading)
        except (InvalidRequest, OSError) as error:
            self._store.clear(task.name)
            verdict.status, verdict.cause = "error", "input"
            verdict.message = str(error).encode(errors="replace").decode()
        else:
            verdict = self._attempt_despite_losses(task, inputs, plan, verdict)
        self._store.finish(task.name, verdict)
        self.verdicts[task.name] = verdict
        return verdict

    def _earlier(self, task: Task, fingerprint: str) -> TaskResult | None:
        if self._fresh or not (verdict := self._store.finished(task.name, fingerprint)):
            return None
        if self._resume_failed and verdict.status == "failed" and not self._points.get(self._name_of(task)):
            return None
        if not self._keep_failed:
            verdict.kept = None
        elif verdict.status == "failed" and not (verdict.kept and self._sandboxes.is_running(verdict.kept)):
            return None
        return verdict

    def _attempt_despite_losses(
        self, task: Task, inputs: TaskInputs, plan: TaskPlan, verdict: TaskResult
    ) -> TaskResult:
        """Only the last attempt is reported. It names the earlier ones, which a cluster's lost nodes cut short."""
        losses: list[str] = []
        while (loss := self._attempt(task, inputs, plan, verdict)) and len(losses) < MAX_RETRIES:
            try:
                plan = TaskPlan.of(task, inputs, self._setups.cells_of(inputs))
            except (InvalidRequest, OSError):
                break
            losses.append(f"it was run again after a node failure: {loss}")
            verdict = replace(blank_result(task), fingerprint=verdict.fingerprint)
        verdict.warnings[:0] = losses
        return verdict

    def _attempt(self, task: Task, inputs: TaskInputs, plan: TaskPlan, verdict: TaskResult) -> str | None:
        """Gives the account of a lost node, if that spoilt it."""
        folder = self._store.clear(task.name)
        setup = functools.partial(self._setups.prepare, task, inputs) if inputs.setup else None
        trail = self._trail(task, inputs, plan) if self._resume_failed else None
        attempt = TaskAttempt(task, inputs, plan, verdict, self._sandboxes, setup, trail)
        attempt.run(folder, self._keep_failed)
        if self._sandboxes.stopped and not verdict.kept:
            raise RunStopped
        # An error judges nothing, so what an earlier run kept is still wanted.
        if verdict.status != "error":
            self._points.put(self._name_of(task), trail.point() if trail and verdict.status == "failed" else None)
        if trail and verdict.status != "failed":
            trail.drop()
        executed = folder / f"{safe_stem(task.notebook)}.ipynb"
        with atomic_write(executed) as file:
            file.write(notebook_bytes(plan.document))
        verdict.executed = executed.relative_to(self._store.folder).as_posix()
        return attempt.node_loss

    def _trail(self, task: Task, inputs: TaskInputs, plan: TaskPlan) -> RollingCheckpoint:
        earlier = None if self._fresh else self._points.get(self._name_of(task))
        digest_of = functools.partial(self._fingerprints.of_state, task, inputs)
        return RollingCheckpoint(self._checkpoints, plan.before_grading, digest_of, earlier)

    def _name_of(self, task: Task) -> str:
        return self._store.task_folder(task.name).name


def blank_result(task: Task) -> TaskResult:
    name, notebook, setup = (
        escape_name(text.encode(errors="surrogateescape")) for text in (task.name, task.notebook, task.setup or "")
    )
    return TaskResult(
        id=name, notebook=notebook, status="passed", parameters=task.parameters or {}, setup=setup or None
    )
