"""Put a run's pictures and produced files on the user's disk."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

from firecell import Execution, FirecellError, Result, Sandbox
from firecell._cli.terminal import note
from firecell._models.executions import MAX_FILE_CHANGES

_SUFFIXES = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/svg+xml": ".svg"}
_SPEC_SUFFIXES = {"application/vnd.plotly.": ".plotly.json", "application/vnd.vegalite.": ".vl.json"}


class Saver:
    def __init__(self, box: Sandbox, out: Path) -> None:
        self._box = box
        self._out = out
        self._produced: set[str] = set()
        self._missed_some = False
        # Sparse files and hard links can add up to far more than the sandbox's disk.
        self._room_bytes = (box.info().limits.disk_mb or 0) * 2**20

    def take(self, number: int, execution: Execution) -> None:
        """Save a cell's pictures, and note its files for the end."""
        for position, result in enumerate(execution.results, 1):
            _save_picture(result, self._out / "pictures" / f"cell-{number}-{position}")
        for change in execution.files:
            if change.change == "deleted":
                self._produced.discard(change.path)
            else:
                self._produced.add(change.path)
        if execution.truncated and len(execution.files) == MAX_FILE_CHANGES:
            note(f"only the first {MAX_FILE_CHANGES:,} files of a cell are saved; put them in an archive")
            self._missed_some = True

    def save_files(self) -> bool:
        """Return whether every file was saved."""
        for path in sorted(self._produced):
            try:
                note(f"saved {self._save_file(path)}")
            except (FirecellError, OSError) as error:
                note(f"could not save {path}: {error}")
                self._missed_some = True
        return not self._missed_some

    def _save_file(self, path: str) -> Path:
        folder = self._out / "files"
        destination = folder / path
        if self._room_bytes < 0:
            raise FirecellError("the files add up to more than the sandbox's disk")
        if not destination.resolve().is_relative_to(folder.resolve()):
            raise FirecellError(f"it would land outside {folder}")
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._box.files.download(path, destination)
        self._room_bytes -= destination.stat().st_size
        return destination


def _save_picture(result: Result, stem: Path) -> None:
    for suffix, content in _pictures(result):
        path = stem.with_suffix(suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        note(f"saved {path}")


def _pictures(result: Result) -> Iterator[tuple[str, bytes]]:
    """A chart that only a browser can draw comes as its specification, and as a page if it has one."""
    if mime := next((name for name in _SUFFIXES if name in result.mime), None):
        content = result.mime[mime]
        yield _SUFFIXES[mime], content.encode() if mime == "image/svg+xml" else base64.b64decode(content)
    elif result.kind in ("html", "chart") and "text/html" in result.mime:
        yield ".html", result.mime["text/html"].encode()
    for prefix, suffix in _SPEC_SUFFIXES.items():
        if mime := next((name for name in result.mime if name.startswith(prefix)), None):
            yield suffix, json.dumps(result.mime[mime]).encode()
