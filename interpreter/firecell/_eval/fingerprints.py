"""A digest of all that a task's verdict depends on, as far as this side of a sandbox can see."""

import functools
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from firecell._eval.inputs import Inputs
from firecell._eval.plan import Step
from firecell._eval.tasks import Task


class Fingerprints:
    def __init__(self, where: str) -> None:
        """`where` names the gateway and the backend."""
        self._context = [version("firecell"), where]
        # Many tasks share their data.
        self._digest = functools.cache(_digest)

    def of(self, task: Task, inputs: Inputs) -> str:
        uploads = [self._listing(inputs.uploads), self._listing(inputs.grading_uploads)]
        return self._of_facts(task, list(map(self._digest, inputs.sources)), uploads)

    def of_state(self, task: Task, inputs: Inputs, steps: list[Step]) -> str:
        """Of what a sandbox holds once `steps` have run, and of their verdicts. The grading has no part in either."""
        ungraded = replace(task, grading=None, grading_code=None, grading_upload=None, grade_apart=None)
        return self._of_facts(ungraded, self._listing(inputs.uploads), [step.facts() for step in steps])

    def _listing(self, uploads: dict[str, Path]) -> list[tuple[str, str]]:
        return sorted((name, self._digest(file)) for name, file in uploads.items())

    def _of_facts(self, task: Task, *facts: object) -> str:
        settings = msgspec.to_builtins(task)
        for name in ("data", "image"):
            if not settings[name]:
                # Stored fingerprints lack it.
                del settings[name]
        if task.limits:
            # Stored fingerprints have these four even where they are null.
            settings["limits"] = dict.fromkeys(("memory_mb", "cpus", "disk_mb", "processes")) | settings["limits"]
        return hashlib.sha256(json.dumps([self._context, settings, *facts]).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
