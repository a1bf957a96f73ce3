"""A digest of all that a task's result depends on."""

import contextlib
import functools
import hashlib
import json
import secrets
import threading
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from firecell._errors import FirecellError
from firecell._eval.inputs import TaskInputs
from firecell._eval.plan import PlanStep
from firecell._eval.sandboxed import loader_expression
from firecell._eval.sandboxes import RunSandboxes
from firecell._eval.tasks import Task
from firecell._models.names import DEFAULT_IMAGE

_DIGEST_TIMEOUT_S = 120


class Fingerprints:
    def __init__(self, where: str, sandboxes: RunSandboxes) -> None:
        """`where` names the gateway and the backend."""
        self._context = [version("firecell"), where]
        self._sandboxes = sandboxes
        self._environments: dict[bytes, str] = {}
        self._environment_lock = threading.Lock()
        # Many tasks share their data.
        self._digest = functools.cache(_digest)

    def of(self, task: Task, inputs: TaskInputs) -> str:
        uploads = [self._listing(inputs.uploads), self._listing(inputs.grading_uploads)]
        return self._of_parts(task, list(map(self._digest, inputs.sources)), uploads)

    def of_state(self, task: Task, inputs: TaskInputs, steps: list[PlanStep]) -> str:
        """Digest a sandbox's state after `steps`, and their results. The grading has no part in either."""
        ungraded = replace(task, grading=None, grading_code=None, grading_upload=None, grade_apart=None)
        return self._of_parts(ungraded, self._listing(inputs.uploads), [step.fingerprint_parts() for step in steps])

    def _listing(self, uploads: dict[str, Path]) -> list[tuple[str, str]]:
        return sorted((name, self._digest(file)) for name, file in uploads.items())

    def _of_parts(self, task: Task, *parts: object) -> str:
        everything = [self._context, self._environment_of(task), msgspec.to_builtins(task), *parts]
        return hashlib.sha256(json.dumps(everything).encode()).hexdigest()

    def _environment_of(self, task: Task) -> str:
        with self._environment_lock:
            if (key := msgspec.json.encode([task.image, task.data, task.limits])) not in self._environments:
                self._environments[key] = self._digest_environment(task)
            return self._environments[key]

    def _digest_environment(self, task: Task) -> str:
        """Ask a sandbox for its environment's digest. If that fails, return one that no other run has."""
        with contextlib.suppress(FirecellError), self._sandboxes.open(None, task, 2 * _DIGEST_TIMEOUT_S) as box:
            info = box.info()
            has_image = info.backend != "process" or info.image != DEFAULT_IMAGE
            limit_s = min(_DIGEST_TIMEOUT_S, info.ceilings.get("timeout", _DIGEST_TIMEOUT_S))
            execution = box.run(f"print({loader_expression('environment')}.digest({has_image}))", timeout=limit_s)
            if execution.status == "ok" and execution.stdout:
                return execution.stdout
        return secrets.token_hex()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
