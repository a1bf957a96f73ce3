"""Set-ups: each runs once, when a task first needs it, and its tasks start from copies."""

import functools
import threading
from collections import Counter
from pathlib import Path

import msgspec

from firecell._eval.attempt import SetupResult, TaskAttempt, lost_its_node
from firecell._eval.checkpoints import CheckpointLedger
from firecell._eval.inputs import TaskInputs
from firecell._eval.plan import TaskPlan, read_setup
from firecell._eval.results import TaskResult
from firecell._eval.sandboxes import RunSandboxes
from firecell._eval.tasks import Task, as_list
from firecell._sources.notebooks import Json


class Setups:
    def __init__(self, tasks: list[Task], sandboxes: RunSandboxes, checkpoints: CheckpointLedger) -> None:
        self._sandboxes = sandboxes
        self._checkpoints = checkpoints
        self._users = Counter(_key(task) for task in tasks if task.setup)
        self._locks = {key: threading.Lock() for key in self._users}
        self._prepared: dict[bytes, SetupResult] = {}
        self._read = functools.cache(read_setup)
        self._reading = threading.Lock()

    def cells_of(self, inputs: TaskInputs) -> list[Json]:
        """Read a set-up only once, so that every task shows the cells that ran, even if the file is edited."""
        with self._reading:
            return self._read(inputs.setup) if inputs.setup else []

    def prepare(self, task: Task, inputs: TaskInputs) -> SetupResult:
        with self._locks[key := _key(task)]:
            if key not in self._prepared or lost_its_node(self._prepared[key].result):
                own = Task(
                    notebook=str(inputs.setup),
                    timeout=task.timeout,
                    limits=task.limits,
                    data=task.data,
                    image=task.image,
                )
                result = TaskResult(id=own.notebook.encode(errors="replace").decode(), notebook="", status="passed")
                attempt = TaskAttempt(own, inputs, TaskPlan.of_setup(self.cells_of(inputs)), result, self._sandboxes)
                self._prepared[key] = attempt.prepare(self._checkpoints)
            return self._prepared[key]

    def release(self, task: Task) -> None:
        """Note, once for each task, that it has finished. A set-up's disk is freed after its last."""
        if task.setup:
            with self._locks[key := _key(task)]:
                self._users[key] -= 1
                if not self._users[key] and (prepared := self._prepared.pop(key, None)) and prepared.checkpoint:
                    self._checkpoints.delete(prepared.checkpoint)


def _key(task: Task) -> bytes:
    """Encode all that a set-up can depend on."""
    paths = [[str(Path(path).absolute()) for path in as_list(given)] for given in (task.setup, task.upload)]
    return msgspec.json.encode([ascii(paths), task.limits, task.data, task.cell_timeout_s, task.image])
