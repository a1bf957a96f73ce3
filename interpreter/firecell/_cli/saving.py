"""Put a run's pictures and produced files on the user's disk."""

import base64
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from firecell._cli.out_folder import SaveFolder
from firecell._cli.terminal import note
from firecell._errors import FirecellError
from firecell._models.executions import Execution, Result
from firecell._models.files import FileInfo
from firecell._sdk.produced import ProducedFiles
from firecell._sdk.sandbox import Sandbox
from firecell_guest._wire.layout import WORK_FOLDERS

_SUFFIXES = {
    "image/png": ".png",
    "image/jpeg": ".jpg",
    "image/gif": ".gif",
    "image/webp": ".webp",
    "image/svg+xml": ".svg",
}
_SPEC_SUFFIXES = {"application/vnd.plotly.": ".plotly.json", "application/vnd.vegalite.": ".vl.json"}
_SAVED_FOLDERS = ("", *WORK_FOLDERS)


class RunSaver:
    """The saver of a run's files. Make it after the uploads, which are then not saved unless they change."""

    def __init__(self, box: Sandbox, out: Path) -> None:
        self._box = box
        self._out = SaveFolder(out)
        self._disk_mb = box.info().limits.disk_mb or 0
        self._reported: dict[str, str] = {}
        self._missed_some = False
        self._before = self._entries()
        self._out.clear_pictures()

    def take(self, number: int, execution: Execution) -> None:
        """Save a cell's pictures, and note its files for the end."""
        for position, result in enumerate(execution.results, 1):
            _save_picture(result, self._out.path / "pictures" / f"cell-{number}-{position}")
        self._reported |= {change.path: change.change for change in execution.files}

    def save_files(self, has_failed: bool) -> bool:
        """Return whether every file was saved."""
        if paths := self._changed_paths():
            self._out.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=self._out.path) as folder:
                self._save(paths, Path(folder), has_failed)
        if earlier := self._out.finish():
            note(f"what an earlier run had saved in the same places is now in {earlier}")
        return not self._missed_some

    def _save(self, paths: set[str], folder: Path, has_failed: bool) -> None:
        files = ProducedFiles(self._box, self._disk_mb, folder)
        files.paths = paths
        # All are fetched first, since the check for names that this disk confuses needs them side by side.
        for path, outcome in list(files.save()):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                note(f"saved {self._out.place(outcome, outcome.relative_to(folder), has_failed)}")
            except (FirecellError, OSError) as error:
                self._miss(f"could not save {path}: {error}")

    def _changed_paths(self) -> set[str]:
        """Pick the files and empty folders to save, and name the other changes.

        The cells' own lists are not enough: they have a cap, and lack links and what the kernel's exit wrote.
        """
        paths = {path for path, change in self._reported.items() if change != "deleted"}
        if (before := self._before) is None or (after := self._entries()) is None:
            return paths
        parents = {path.rpartition("/")[0] for path in after}
        for path, entry in after.items():
            is_changed = path not in before or (entry != before[path] and entry.type != "folder")
            if not is_changed or "__pycache__" in path.split("/"):
                continue
            if path.startswith("/tmp/"):
                note(f"not saved, as it is temporary: {path}")
            elif entry.type == "file" or (entry.type == "folder" and path not in parents):
                paths.add(path)
            elif entry.type != "folder":
                note(f"not saved, as it is {'a link' if entry.type == 'link' else 'no regular file'}: {path}")
        for path in sorted(before.keys() - after.keys()):
            note(f"deleted in the sandbox: {path}")
        return paths & after.keys()

    def _entries(self) -> dict[str, FileInfo] | None:
        try:
            saved = [entry for folder in _SAVED_FOLDERS for entry in self._box.files.list(folder, recursive=True)]
            return {entry.path: entry for entry in (*saved, *self._box.files.list("/tmp"))}
        except FirecellError as error:
            self._miss(f"could not list the sandbox's files, so only those that its cells named are saved: {error}")
            return None

    def _miss(self, cause: str) -> None:
        note(cause)
        self._missed_some = True


def _save_picture(result: Result, stem: Path) -> None:
    for suffix, content in _pictures(result):
        path = stem.with_suffix(suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        note(f"saved {path}")


def _pictures(result: Result) -> Iterator[tuple[str, bytes]]:
    """Yield a result's files, each as a suffix and its content.

    A chart that only a browser can draw comes as its specification, and as a page if it has one.
    """
    if mime := next((name for name in _SUFFIXES if name in result.mime), None):
        content = result.mime[mime]
        yield _SUFFIXES[mime], content.encode() if mime == "image/svg+xml" else base64.b64decode(content)
    elif (result.kind in ("html", "chart") or (result.table and result.table.origin)) and "text/html" in result.mime:
        yield ".html", result.mime["text/html"].encode()
    for prefix, suffix in _SPEC_SUFFIXES.items():
        if mime := next((name for name in result.mime if name.startswith(prefix)), None):
            yield suffix, json.dumps(result.mime[mime]).encode()
