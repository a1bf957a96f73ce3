"""Track the files that a run's cells make or change, and save them to the user's disk."""

import os
from collections.abc import Iterator
from pathlib import Path

from firecell._errors import FirecellError
from firecell._models.executions import MAX_FILE_CHANGES, Execution
from firecell._models.paths import unescape_name
from firecell._sdk.sandbox import Sandbox
from firecell_guest._wire.layout import name_for_root

TOO_MANY_FILES = f"only the first {MAX_FILE_CHANGES:,} files of a cell are saved; put them in an archive"


class ProducedFiles:
    def __init__(self, box: Sandbox, disk_mb: int, folder: Path) -> None:
        self._box = box
        self._folder = folder
        self.paths: set[str] = set()
        # Sparse files and hard links can add up to far more than the sandbox's disk.
        self._budget_bytes = disk_mb * 2**20
        self._saved: set[int] = set()

    def record(self, execution: Execution) -> bool:
        """Note a cell's files. Return whether it listed them all."""
        for change in execution.files:
            if change.change == "deleted":
                self.paths.discard(change.path)
            else:
                self.paths.add(change.path)
        return not (execution.truncated and len(execution.files) == MAX_FILE_CHANGES)

    def local_names(self) -> dict[str, str]:
        """Map each file to its local path. Those from outside the home go under a name that the home lacks."""
        # Some disks do not tell capitals from small letters.
        root = name_for_root({path.partition("/")[0].lower() for path in self.paths})
        return {path: root + path if path.startswith("/") else path for path in sorted(self.paths)}

    def save(self) -> Iterator[tuple[str, Path | Exception]]:
        """Save the files. Yield each one's path in the sandbox, with where it now is or why it could not be saved."""
        for path, name in self.local_names().items():
            try:
                yield path, self._save(path, name)
            except (FirecellError, OSError) as error:
                yield path, error

    def _save(self, path: str, name: str) -> Path:
        destination = self._folder / os.fsdecode(unescape_name(name))
        if self._budget_bytes < 0:
            raise FirecellError("the files add up to more than the sandbox's disk")
        if not destination.resolve().is_relative_to(self._folder.resolve()):
            raise FirecellError(f"it would land outside {self._folder}")
        if destination.exists() and destination.stat().st_ino in self._saved:
            raise FirecellError("this disk does not tell its name from that of another file")
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._box.files.download(path, destination)
        # A process that is still running may have put a folder in the file's place.
        self._budget_bytes -= sum(entry.stat().st_size for entry in (destination, *destination.rglob("*")))
        self._saved.add(destination.stat().st_ino)
        return destination
