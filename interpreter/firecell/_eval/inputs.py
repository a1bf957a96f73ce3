"""The files of a task, and the check that its uploads give none of its grading away."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from firecell._errors import InvalidRequest
from firecell._eval.tasks import Task, as_list
from firecell._sdk.uploads import plan_uploads


@dataclass(frozen=True)
class TaskInputs:
    """A task's files. `uploads` has all that the notebook can read, of which the set-up gets `setup_uploads`."""

    notebook: Path
    setup: Path | None
    grader: Path | None
    uploads: dict[str, Path]
    setup_uploads: dict[str, Path]
    grading_uploads: dict[str, Path]

    @classmethod
    def of(cls, task: Task, out: Path) -> "TaskInputs":
        notebook, grader = Path(task.notebook), Path(task.grading) if task.grading else None
        for folder in _upload_sources(task):
            if out.resolve().is_relative_to(folder.resolve()):
                raise InvalidRequest(f"cannot upload {folder}: it holds the output folder, {out}")
        setup, given = Path(task.setup) if task.setup else None, list(map(Path, as_list(task.upload)))
        setup_uploads = plan_uploads(given, setup) if setup else {}
        uploads = plan_uploads(given, notebook)
        for name, file in setup_uploads.items():
            if not uploads.setdefault(name, file).samefile(file):
                raise InvalidRequest(f"{uploads[name]} and {file} would both be uploaded as {name}")
        grading_uploads = plan_uploads(list(map(Path, as_list(task.grading_upload))), grader)
        inputs = cls(notebook, setup, grader, uploads, setup_uploads, grading_uploads)
        for path in (*inputs.sources, *uploads.values(), *grading_uploads.values()):
            # A pipe or a device could block its reader for good.
            if not path.is_file():
                problem = "it is not a regular file" if path.exists() else "there is no such file"
                raise InvalidRequest(f"cannot read {path}: {problem}")
        return inputs

    @property
    def sources(self) -> list[Path]:
        return [path for path in (self.notebook, self.setup, self.grader) if path]

    @property
    def later_uploads(self) -> dict[str, Path]:
        """The uploads that a copy of the set-up does not already have."""
        return {name: file for name, file in self.uploads.items() if name not in self.setup_uploads}

    def check_hidden(self, secrets: Iterable[Path]) -> None:
        if self.setup and self.grader and self.setup.samefile(self.grader):
            raise InvalidRequest(f"{self.grader} is for grading, and is also the set-up, which the notebook can read")
        uploaded = set(map(_identity, self.uploads.values()))
        for path in (*secrets, *([self.grader] if self.grader else []), *self.grading_uploads.values()):
            if _identity(path) in uploaded:
                raise InvalidRequest(f"{path} is for grading, and is also among the uploads that the notebook can read")


def paths_of(task: Task) -> Iterator[Path]:
    """Yield every path that the task names, whether or not it exists."""
    yield from map(Path, filter(None, (task.notebook, task.setup, task.grading)))
    yield from _upload_sources(task)


def _upload_sources(task: Task) -> Iterator[Path]:
    yield from map(Path, (*as_list(task.upload), *as_list(task.grading_upload)))
    for source in filter(None, (task.notebook, task.setup, task.grading)):
        yield Path(f"{os.path.splitext(source)[0]}.data")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
