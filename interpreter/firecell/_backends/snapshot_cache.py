"""The cache of warm snapshots: `snapshots/KEY/`, where the key covers all that a snapshot depends on."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from firecell._images import store
from firecell._models.machines import ImageBuild

# For each image.
MAX_SNAPSHOTS = 8


def key_for(image: ImageBuild | None, digest: str) -> str:
    return f"{image.id}-{digest}" if image else digest


def _build_of(key: str) -> str:
    """Return the id of the build in a key, which is empty for the default image."""
    return key.rpartition("-")[0]


class SnapshotCache:
    def __init__(self, data_dir: Path, files: Sequence[str] = ()) -> None:
        self._files = files
        self._folder = data_dir / "snapshots"

    def find(self, key: str) -> dict[str, Path] | None:
        """Return the snapshot's files by name, and mark it as used."""
        folder = self._folder / key
        with contextlib.suppress(FileNotFoundError):
            os.utime(folder)
            return {name: folder / name for name in self._files}
        return None

    def add(self, key: str, jail_root: Path) -> None:
        """Move a snapshot in from the jail of the ended machine that saved it, and evict the least recently used."""
        staging = jail_root.parent / "snapshot"
        staging.mkdir()
        for name in self._files:
            (jail_root / name).rename(staging / name)
        store.seal(staging)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        try:
            staging.rename(self._folder / key)
        except OSError:
            # Another firecell may have been quicker.
            if not self.find(key):
                raise
        for folder in self._of_build(_build_of(key))[MAX_SNAPSHOTS:]:
            self.remove(folder.name)

    def all(self) -> list[Path]:
        """List the snapshots, the most recently used first."""
        used_at = {}
        for folder in self._folder.glob("[!.]*"):
            # Another firecell may remove it.
            with contextlib.suppress(FileNotFoundError):
                used_at[folder] = folder.stat().st_mtime
        return sorted(used_at, key=used_at.__getitem__, reverse=True)

    def remove(self, key: str) -> None:
        # By way of a rename, so that a snapshot is never found with some of its files gone.
        with contextlib.suppress(FileNotFoundError), tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as old:
            shutil.move(self._folder / key, old)

    def clear_default(self) -> None:
        for folder in self._of_build(""):
            self.remove(folder.name)

    def keep_only(self, builds: Collection[str]) -> None:
        """Remove the snapshots of all other builds, except the default image's."""
        for folder in self.all():
            if _build_of(folder.name) not in {"", *builds}:
                self.remove(folder.name)

    def _of_build(self, build: str) -> list[Path]:
        return [folder for folder in self.all() if _build_of(folder.name) == build]
