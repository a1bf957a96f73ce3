"""Turn the paths on the command line into tasks, each with a name of its own."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from firecell._errors import InvalidRequest
from firecell._eval.output_folder import LAST_PASSED, MARKER, RUNS
from firecell._eval.tasks import Task, TaskSettings, read_task_list, with_defaults

_LIST_SUFFIXES = (".jsonl", ".ndjson")


def is_task_list(path: Path) -> bool:
    return path.suffix.lower() in _LIST_SUFFIXES and not path.is_dir()


def find_tasks(paths: list[Path], defaults: TaskSettings, out: Path) -> list[Task]:
    tasks: list[Task] = []
    seen: set[str] = set()
    shared = {os.path.realpath(path) for path in (defaults.setup, defaults.grading) if path}
    for path in paths:
        if not path.exists():
            raise InvalidRequest(f"cannot run {path}: there is no such file or folder")
        is_folder = path.is_dir()
        for file in _notebooks_in(path, out) if is_folder else [path]:
            # The link's own name counts, because a folder NAME.data may be beside it.
            place = os.path.join(os.path.realpath(file.parent), file.name)
            if place not in seen and not (is_folder and os.path.realpath(file) in shared):
                seen.add(place)
                tasks += read_task_list(file) if is_task_list(file) else [Task(notebook=str(file))]
    if not tasks:
        raise InvalidRequest(f"there is no notebook or task in {', '.join(map(str, paths))}")
    return _with_unique_names([with_defaults(task, defaults) for task in tasks])


def _notebooks_in(top: Path, out: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top, onerror=_refuse):
        here = Path(folder)
        notebooks = sorted(name for name in names if name.lower().endswith(".ipynb") and not name.startswith("."))
        passed_over = {Path(name).with_suffix(".data").name for name in notebooks}
        if MARKER in names:
            passed_over.add(LAST_PASSED)
        # Naming an earlier run's folder asks for its executed notebooks. Coming across one does not.
        if MARKER in names and (here != top or here.resolve() == out.resolve()):
            passed_over.add(RUNS)
        folders[:] = sorted(name for name in folders if name not in passed_over and not name.startswith("."))
        yield from (here / name for name in notebooks)


def _refuse(error: OSError) -> None:
    raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}")


def _with_unique_names(tasks: list[Task]) -> list[Task]:
    ids = Counter(task.name for task in tasks if task.id is not None)
    if repeated := next((name for name, count in ids.items() if count > 1), None):
        raise InvalidRequest(f"{ids[repeated]} tasks have the id {repeated!r}")
    taken = set(ids)
    uses: Counter[str] = Counter()
    named = []
    for task in tasks:
        name = task.name
        while task.id is None and name in taken:
            uses[task.notebook] += 1
            name = f"{task.notebook} #{uses[task.notebook] + 1}"
        taken.add(name)
        named.append(replace(task, id=name))
    return named
