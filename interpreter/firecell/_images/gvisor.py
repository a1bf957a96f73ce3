"""What gVisor runs, in `gvisor/` of the data directory: runsc, and the image's root as an EROFS file."""

import datetime
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from firecell._errors import BackendUnavailable, FirecellError
from firecell._images import build, recipe, store
from firecell._images.commands import run_enclosed

PACKAGE_OF_TOOL = {"debugfs": "e2fsprogs", "mkfs.erofs": "erofs-utils", "nsenter": "util-linux"}

_FORMAT = 1
_SETTING = "FIRECELL_RUNSC"
_FOLDER, _MANIFEST, _RUNSC, _ROOT = "gvisor", "kit.json", "runsc", "root.erofs"
_OLDEST = 20240729


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    runsc_version: str
    image_built_at: datetime.datetime


class Kit(NamedTuple):
    folder: Path
    manifest: _Manifest

    @property
    def runsc(self) -> Path:
        return self.folder / _RUNSC

    @property
    def root(self) -> Path:
        return self.folder / _ROOT

    def stamp(self) -> list[tuple[int, int, int]]:
        """Changes when either file is replaced or written to."""
        return [(one.st_ino, one.st_size, one.st_mtime_ns) for one in map(os.stat, (self.runsc, self.root))]

    def is_of(self, image: store.Image) -> bool:
        return self.manifest.image_built_at == image.manifest.built_at

    def has_runsc(self, chosen: Path | None) -> bool:
        return chosen is None or chosen.read_bytes() == self.runsc.read_bytes()


def exists(data_dir: Path) -> bool:
    return (data_dir / _FOLDER).exists()


def find(data_dir: Path) -> Kit | None:
    if not exists(data_dir):
        return None
    folder = data_dir / _FOLDER
    try:
        text = (folder / _MANIFEST).read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).format) > _FORMAT:
            raise BackendUnavailable(f"{folder} has format {version}, and needs a later firecell")
        kit = Kit(folder, msgspec.json.decode(text, type=_Manifest))
        kit.stamp()
    except (OSError, msgspec.DecodeError) as error:
        remedy = "firecell image build --force"
        raise BackendUnavailable(f"{folder} is damaged ({error}); replace it with: {remedy}") from None
    return kit


def chosen_runsc() -> Path | None:
    """The operator's own, if there is one."""
    if chosen := os.environ.get(_SETTING):
        _version_of(Path(chosen))
    return Path(chosen) if chosen else None


def make(data_dir: Path, image: store.Image, old: Kit | None, progress: build.Progress) -> None:
    """Replace any kit, reusing what still serves of `old`. Running sandboxes and snapshots hold links to its files."""
    with build.workshop_in(store.Images(data_dir)) as workshop:
        (made := workshop / "kit").mkdir()
        with progress("runsc") as on_line:
            source = chosen_runsc() or (old.runsc if old else _fetch_runsc(workshop / "package", on_line))
            shutil.copyfile(source, made / _RUNSC)
        with progress("Root for gVisor") as on_line:
            if old and old.is_of(image):
                (made / _ROOT).hardlink_to(old.root)
            else:
                _repack(image.folder / store.ROOT, workshop / "root", made / _ROOT, on_line)
            (made / _RUNSC).chmod(0o555)
            manifest = _Manifest(_FORMAT, _version_of(made / _RUNSC), image.manifest.built_at)
            (made / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
            store.seal(made)
            (made / _RUNSC).chmod(0o555)
        if exists(data_dir):
            (data_dir / _FOLDER).rename(workshop / "old")
        made.rename(data_dir / _FOLDER)


def remove(data_dir: Path) -> None:
    shutil.rmtree(data_dir / _FOLDER, ignore_errors=True)


def _fetch_runsc(folder: Path, on_line: Callable[[str], None]) -> Path:
    """Debian's is linked statically, so it runs on any host."""
    build.bootstrap(recipe.load(), folder, ["--variant=extract", "--include=runsc"], on_line)
    return folder / "usr/bin/runsc"


def _repack(ext4: Path, unpacked: Path, erofs: Path, on_line: Callable[[str], None]) -> None:
    unpacked.mkdir()
    unpacked.chmod(0o755)
    said: list[str] = []
    run_enclosed(["env", "--chdir", unpacked, "debugfs", "-R", "rdump / .", ext4], said.append)
    # It exits with 0 whatever goes wrong, and otherwise says only its version.
    if complaints := said[1:4]:
        raise FirecellError(f"cannot unpack {ext4}: {' '.join(complaints)}")
    # gVisor maps files straight from the image, which it cannot if they are compressed or inline.
    run_enclosed(["mkfs.erofs", "--quiet", "-E", "noinline_data", "-x", "-1", erofs, unpacked], on_line)


def _version_of(runsc: Path) -> str:
    try:
        said = subprocess.run([runsc, "--version"], capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendUnavailable(f"cannot run {runsc}: {error}; set {_SETTING} to the path of a runsc") from None
    found = re.match(r"runsc version (\S*?(\d{8})\S*)", said.decode(errors="replace"))
    if not found or int(found[2]) < _OLDEST:
        shown = f"runsc {found[1]}" if found else "no release of runsc"
        raise BackendUnavailable(f"{runsc} is {shown}; set {_SETTING} to a runsc of {_OLDEST} or later")
    return found[1]
