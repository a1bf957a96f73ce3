"""A digest of all that a task's verdict depends on, as far as this side of a sandbox can see."""

import functools
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import msgspec

from firecell._eval.inputs import Inputs
from firecell._eval.tasks import Task


class Fingerprints:
    def __init__(self, where: str) -> None:
        """`where` names the gateway and the backend."""
        self._context = [version("firecell"), where]
        # Many tasks share their data.
        self._digest = functools.cache(_digest)

    def of(self, task: Task, inputs: Inputs) -> str:
        uploads = [
            sorted((name, self._digest(file)) for name, file in files.items())
            for files in (inputs.uploads, inputs.grading_uploads)
        ]
        sources = [self._digest(path) for path in (inputs.notebook, inputs.grader) if path]
        facts = [self._context, msgspec.to_builtins(task), sources, uploads]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
