"""Put a run's pictures and produced files on the user's disk."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

from firecell import Execution, Result, Sandbox
from firecell._cli.terminal import note
from firecell._sdk.produced import TOO_MANY_FILES, ProducedFiles

_SUFFIXES = {"image/png": ".png", "image/jpeg": ".jpg", "image/gif": ".gif", "image/svg+xml": ".svg"}
_SPEC_SUFFIXES = {"application/vnd.plotly.": ".plotly.json", "application/vnd.vegalite.": ".vl.json"}


class Saver:
    def __init__(self, box: Sandbox, out: Path) -> None:
        self._out = out
        self._files = ProducedFiles(box, box.info().limits.disk_mb or 0, out / "files")
        self._missed_some = False

    def take(self, number: int, execution: Execution) -> None:
        """Save a cell's pictures, and note its files for the end."""
        for position, result in enumerate(execution.results, 1):
            _save_picture(result, self._out / "pictures" / f"cell-{number}-{position}")
        if not self._files.take(execution):
            note(TOO_MANY_FILES)
            self._missed_some = True

    def save_files(self) -> bool:
        """Return whether every file was saved."""
        for path, outcome in self._files.save():
            note(f"saved {outcome}" if isinstance(outcome, Path) else f"could not save {path}: {outcome}")
            self._missed_some |= isinstance(outcome, Exception)
        return not self._missed_some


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
