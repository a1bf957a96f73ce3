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
    def __init__(self, out: Path, url: str | None) -> None:
        """Each gateway has its own, since a checkpoint can be used and deleted only where it was taken."""
        name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16] if url else "local"
        self._folder = out / _NAME / name
        self.resume_points = self._folder / "points"
        self.ledger = self._folder / "checkpoints"
        self.gateway = self._folder / "gateway"
        self._is_local = not url

    def tidy(self) -> None:
        """Call it once the private gateway has ended. Its checkpoints go with its folder."""
        if not any(self.resume_points.glob("*.json")) and (self._is_local or not any(self.ledger.glob("*"))):
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._folder.parent.rmdir()


MARKER = ".firecell-eval"
RUNS, LAST_PASSED = "runs", "last-passed"
RESULTS, JUNIT, REPORT = "results.jsonl", "junit.xml", "report.html"

_VERDICT = "result.json"
_MARKER_TEXT = f"firecell eval, format {FORMAT}\n".encode()
_MAX_STEM_CHARS = 50


class OutputFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.folder.exists() and not self.folder.is_dir():
            raise InvalidRequest(f"--out {self.folder} is not a folder")
        if not (self.folder / MARKER).exists():
            for path in (self.folder / name for name in (RESULTS, JUNIT, REPORT)):
                if path.exists():
                    raise InvalidRequest(f"{path} is not from firecell eval; move it, or choose another --out")
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            self._claim(held.enter_context((self.folder / MARKER).open("a+b")))
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            (self.folder / LAST_PASSED).rmdir()
        self._held.close()

    def check_inputs_are_safe(self, inputs: Iterable[Path], task_names: Iterable[str]) -> None:
        """Refuse a run that would replace one of its own inputs."""
        written = [self.folder / name for name in (RESULTS, JUNIT, REPORT, MARKER)]
        written += [place for name in task_names for place in (self.task_folder(name), self._aside_of(name))]
        places = {Path(os.path.realpath(path)) for path in written}
        for path in inputs:
            real = Path(os.path.realpath(path))
            if not places.isdisjoint((real, *real.parents)):
                raise InvalidRequest(f"{path} is an input, and this run would write over it; choose another --out")

    def task_folder(self, task_name: str) -> Path:
        """The digest keeps names apart that differ only in case, or in what a file's name cannot hold."""
        digest = hashlib.sha256(task_name.encode(errors="surrogatepass")).hexdigest()[:16]
        return self.folder / RUNS / f"{safe_stem(task_name)}-{digest}"

    def finished(self, task_name: str, fingerprint: str) -> TaskResult | None:
        """An `error` is no finished work: nothing was judged."""
        if verdict := self._verdict_of(task_name):
            is_current = (verdict.format, verdict.fingerprint) == (FORMAT, fingerprint)
            if is_current and verdict.status != "error" and (self.folder / (verdict.executed or "")).is_file():
                return verdict
        return None

    def clear(self, task_name: str) -> Path:
        """A result that passed is set aside, until another has."""
        place = self.task_folder(task_name)
        if (earlier := self._verdict_of(task_name)) and earlier.status == "passed":
            shutil.rmtree(aside := self._aside_of(task_name), ignore_errors=True)
            aside.parent.mkdir(exist_ok=True)
            place.rename(aside)
        # First, so that a stop half way leaves no verdict without its files.
        (place / _VERDICT).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(place)
        place.mkdir(parents=True)
        return place

    def finish(self, task_name: str, verdict: TaskResult) -> None:
        aside = self._aside_of(task_name)
        if verdict.status != "passed" and aside.exists():
            verdict.warnings.append(f"the last result that passed is in {aside.relative_to(self.folder).as_posix()}")
        with atomic_write(self.task_folder(task_name) / _VERDICT) as file:
            file.write(_line(verdict))
        if verdict.status == "passed":
            shutil.rmtree(aside, ignore_errors=True)

    def begin_results(self) -> None:
        """An earlier run's reports must not pass for this one's."""
        for name in (JUNIT, REPORT):
            (self.folder / name).unlink(missing_ok=True)
        self.write_results([])

    def add_result(self, verdict: TaskResult) -> None:
        with (self.folder / RESULTS).open("ab") as file:
            file.write(_line(verdict))

    def write_results(self, verdicts: Iterable[TaskResult]) -> None:
        with atomic_write(self.folder / RESULTS) as file:
            file.writelines(map(_line, verdicts))

    def executed_cells(self, verdict: TaskResult) -> list[ExecutedCell]:
        with contextlib.suppress(ValueError):
            if verdict.executed:
                return msgspec.convert(read_notebook(self.folder / verdict.executed)["cells"], list[ExecutedCell])
        return []

    def _aside_of(self, task_name: str) -> Path:
        return self.folder / LAST_PASSED / self.task_folder(task_name).name

    def _verdict_of(self, task_name: str) -> TaskResult | None:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return msgspec.json.decode((self.task_folder(task_name) / _VERDICT).read_bytes(), type=TaskResult)
        return None

    def _claim(self, marker: BinaryIO) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequest(f"another firecell eval is writing to {self.folder}") from None
        marker.seek(0)
        if not (text := marker.read(100)):
            marker.write(_MARKER_TEXT)
            marker.flush()
        elif text != _MARKER_TEXT:
            raise InvalidRequest(f"{self.folder} is not in this firecell's format {FORMAT}; choose another --out")


def safe_stem(name: str) -> str:
    stem = re.sub(r"\.(ipynb|py)\b", "", re.split(r"[/\\]", name)[-1], flags=re.IGNORECASE)
    stem = os.fsdecode(stem.encode(sys.getfilesystemencoding(), "replace"))
    return re.sub(r"[^\w-]+", "_", stem)[:_MAX_STEM_CHARS].strip("_-") or "notebook"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """After a crash or a power cut, the file is whole or is not there."""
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


def _line(verdict: TaskResult) -> bytes:
    # In ASCII, so that a reader that splits at U+2028 and the like still gets whole lines.
    return json.dumps(msgspec.to_builtins(verdict)).encode() + b"\n"
