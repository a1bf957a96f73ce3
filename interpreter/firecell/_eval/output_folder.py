"""The output folder. A task is finished once its own result.json is there; all else is made from those."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from firecell._errors import InvalidRequest
from firecell._eval.results import FORMAT, ExecutedCell, TaskResult
from firecell._sources.notebooks import read_notebook

_NAME = ".state"


class StateFolder:
    """The part of the output folder in which one run leaves state for the next."""

    def __init__(self, out: Path, url: str | None) -> None:
        """Each gateway has its own, since a checkpoint can be used and deleted only where it was taken."""
        name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16] if url else "local"
        self._folder = out / _NAME / name
        self.resume_points = self._folder / "points"
        self.ledger = self._folder / "checkpoints"
        self.gateway = self._folder / "gateway"
        self._is_local = not url

    def tidy(self) -> None:
        """Remove the folder if it is not needed. Call it after the private gateway, whose checkpoints are in it."""
        if not any(self.resume_points.glob("*.json")) and (self._is_local or not any(self.ledger.glob("*"))):
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._folder.parent.rmdir()


MARKER = ".firecell-eval"
RUNS, LAST_PASSED = "runs", "last-passed"
RESULTS, JUNIT, REPORT = "results.jsonl", "junit.xml", "report.html"

_RESULT_FILE = "result.json"
_MARKER_TEXT = f"firecell eval, format {FORMAT}\n".encode()
_MAX_STEM_CHARS = 50


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise InvalidRequest(f"--out {self.path} is not a folder")
        if not (self.path / MARKER).exists():
            for path in (self.path / name for name in (RESULTS, JUNIT, REPORT)):
                if path.exists():
                    raise InvalidRequest(f"{path} is not from firecell eval; move it, or choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            self._lock_marker(held.enter_context((self.path / MARKER).open("a+b")))
            self._lock = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            (self.path / LAST_PASSED).rmdir()
        self._lock.close()

    def check_inputs_are_safe(self, inputs: Iterable[Path], task_names: Iterable[str]) -> None:
        """Refuse a run that would replace one of its own inputs."""
        written = [self.path / name for name in (RESULTS, JUNIT, REPORT, MARKER)]
        written += [place for name in task_names for place in (self.task_folder(name), self._last_passed_folder(name))]
        places = {Path(os.path.realpath(path)) for path in written}
        for path in inputs:
            real = Path(os.path.realpath(path))
            if not places.isdisjoint((real, *real.parents)):
                raise InvalidRequest(f"{path} is an input, and this run would write over it; choose another --out")

    def task_folder(self, task_name: str) -> Path:
        """Name a task's folder. The digest separates names that differ only in case or in forbidden characters."""
        digest = hashlib.sha256(task_name.encode(errors="surrogatepass")).hexdigest()[:16]
        return self.path / RUNS / f"{safe_stem(task_name)}-{digest}"

    def finished(self, task_name: str, fingerprint: str) -> TaskResult | None:
        """Return a task's stored result if it is current. An `error` does not count: nothing was evaluated."""
        if result := self._result_of(task_name):
            is_current = (result.format, result.fingerprint) == (FORMAT, fingerprint)
            if is_current and result.status != "error" and (self.path / (result.executed or "")).is_file():
                return result
        return None

    def clear(self, task_name: str) -> Path:
        """Empty a task's folder for a new attempt. A result that passed is set aside, until another has."""
        place = self.task_folder(task_name)
        if (earlier := self._result_of(task_name)) and earlier.status == "passed":
            shutil.rmtree(aside := self._last_passed_folder(task_name), ignore_errors=True)
            aside.parent.mkdir(exist_ok=True)
            place.rename(aside)
        # First, so that a stop half way leaves no result without its files.
        (place / _RESULT_FILE).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(place)
        place.mkdir(parents=True)
        return place

    def finish(self, task_name: str, result: TaskResult) -> None:
        aside = self._last_passed_folder(task_name)
        if result.status != "passed" and aside.exists():
            result.warnings.append(f"the last result that passed is in {aside.relative_to(self.path).as_posix()}")
        with atomic_write(self.task_folder(task_name) / _RESULT_FILE) as file:
            file.write(_line(result))
        if result.status == "passed":
            shutil.rmtree(aside, ignore_errors=True)

    def begin_results(self) -> None:
        """Remove an earlier run's reports, which must not pass for this one's."""
        for name in (JUNIT, REPORT):
            (self.path / name).unlink(missing_ok=True)
        self.write_results([])

    def add_result(self, result: TaskResult) -> None:
        with (self.path / RESULTS).open("ab") as file:
            file.write(_line(result))

    def write_results(self, results: Iterable[TaskResult]) -> None:
        with atomic_write(self.path / RESULTS) as file:
            file.writelines(map(_line, results))

    def executed_cells(self, result: TaskResult) -> list[ExecutedCell]:
        with contextlib.suppress(ValueError):
            if result.executed:
                return msgspec.convert(read_notebook(self.path / result.executed)["cells"], list[ExecutedCell])
        return []

    def _last_passed_folder(self, task_name: str) -> Path:
        return self.path / LAST_PASSED / self.task_folder(task_name).name

    def _result_of(self, task_name: str) -> TaskResult | None:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return msgspec.json.decode((self.task_folder(task_name) / _RESULT_FILE).read_bytes(), type=TaskResult)
        return None

    def _lock_marker(self, marker: BinaryIO) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequest(f"another firecell eval is writing to {self.path}") from None
        marker.seek(0)
        if not (text := marker.read(100)):
            marker.write(_MARKER_TEXT)
            marker.flush()
        elif text != _MARKER_TEXT:
            raise InvalidRequest(f"{self.path} is not in this firecell's format {FORMAT}; choose another --out")


def safe_stem(name: str) -> str:
    stem = re.sub(r"\.(ipynb|py)\b", "", re.split(r"[/\\]", name)[-1], flags=re.IGNORECASE)
    stem = os.fsdecode(stem.encode(sys.getfilesystemencoding(), "replace"))
    return re.sub(r"[^\w-]+", "_", stem)[:_MAX_STEM_CHARS].strip("_-") or "notebook"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file that, after a crash or a power cut, is whole or is not there."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _line(result: TaskResult) -> bytes:
    # In ASCII, so that a reader that splits at U+2028 and the like still gets whole lines.
    return json.dumps(msgspec.to_builtins(result)).encode() + b"\n"
