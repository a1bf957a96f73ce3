"""`gvisor/` in the data directory: runsc, and the default image's root as an EROFS file."""

import datetime
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from firecell._errors import BackendUnavailable
from firecell._images import debian, recipe, store
from firecell._images.workspace import BuildWorkspace
from firecell._util.formats import LaterFormat, decode_versioned

_FORMAT = 1
_SETTING = "FIRECELL_RUNSC"
_FOLDER, _MANIFEST, _RUNSC, _ROOT = "gvisor", "kit.json", "runsc", "root.erofs"
_OLDEST = 20240729


class _RuntimeManifest(msgspec.Struct):
    format: int
    runsc_version: str
    image_built_at: datetime.datetime


class GvisorRuntime(NamedTuple):
    """A runsc and the root that it runs."""

    folder: Path
    manifest: _RuntimeManifest
    root: Path

    @property
    def runsc(self) -> Path:
        return self.folder / _RUNSC

    def for_image(self, image: store.Image) -> "GvisorRuntime":
        return self._replace(root=image.folder / store.GVISOR_ROOT)

    def stamp(self) -> list[tuple[int, int, int]]:
        """Return a value that changes when either file is replaced or written to."""
        return [(one.st_ino, one.st_size, one.st_mtime_ns) for one in map(os.stat, (self.runsc, self.root))]

    def is_of(self, image: store.Image) -> bool:
        return self.root.samefile(image.folder / store.GVISOR_ROOT)

    def has_runsc(self, chosen: Path | None) -> bool:
        return chosen is None or chosen.read_bytes() == self.runsc.read_bytes()


def exists(data_dir: Path) -> bool:
    return (data_dir / _FOLDER).exists()


def find(data_dir: Path) -> GvisorRuntime | None:
    if not exists(data_dir):
        return None
    folder = data_dir / _FOLDER
    try:
        manifest = decode_versioned((folder / _MANIFEST).read_bytes(), _RuntimeManifest, _FORMAT)
        runtime = GvisorRuntime(folder, manifest, folder / _ROOT)
        runtime.stamp()
    except LaterFormat as error:
        raise BackendUnavailable(f"{folder} {error}") from None
    except (OSError, msgspec.DecodeError) as error:
        remedy = "firecell image build --force"
        raise BackendUnavailable(f"{folder} is damaged ({error}); replace it with: {remedy}") from None
    return runtime


def chosen_runsc() -> Path | None:
    """Return the runsc that the operator has named, if any, having checked its version."""
    if chosen := os.environ.get(_SETTING):
        _version_of(Path(chosen))
    return Path(chosen) if chosen else None


def make(workspace: BuildWorkspace, data_dir: Path, image: store.Image, old: GvisorRuntime | None) -> None:
    """Install the runtime for `image`, with the runsc of `old`. Sandboxes and snapshots keep links to the old files."""
    made = workspace.new_folder()
    with workspace.progress("runsc") as on_line:
        source = chosen_runsc() or (old.runsc if old else _fetch_runsc(workspace.new_folder(), on_line))
        shutil.copyfile(source, made / _RUNSC)
    (made / _ROOT).hardlink_to(image.folder / store.GVISOR_ROOT)
    (made / _RUNSC).chmod(0o555)
    manifest = _RuntimeManifest(_FORMAT, _version_of(made / _RUNSC), image.manifest.built_at)
    (made / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
    store.seal(made)
    (made / _RUNSC).chmod(0o555)
    workspace.images.discard(data_dir / _FOLDER, replacement=made)


def remove(data_dir: Path) -> None:
    shutil.rmtree(data_dir / _FOLDER, ignore_errors=True)


def _fetch_runsc(folder: Path, on_line: Callable[[str], None]) -> Path:
    """Download Debian's runsc, which is linked statically and so runs on any host."""
    debian.bootstrap(recipe.load(), folder, ["--variant=extract", "--include=runsc"], on_line)
    return folder / "usr/bin/runsc"


def _version_of(runsc: Path) -> str:
    try:
        output = subprocess.run([runsc, "--version"], capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendUnavailable(f"cannot run {runsc}: {error}; set {_SETTING} to the path of a runsc") from None
    found = re.match(r"runsc version (\S*?(\d{8})\S*)", output.decode(errors="replace"))
    if not found or int(found[2]) < _OLDEST:
        shown = f"runsc {found[1]}" if found else "no release of runsc"
        raise BackendUnavailable(f"{runsc} is {shown}; set {_SETTING} to a runsc of {_OLDEST} or later")
    return found[1]
