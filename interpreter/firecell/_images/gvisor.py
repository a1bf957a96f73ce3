"""`gvisor/` in the data directory: runsc with its helpers, and the default image's root as an EROFS file."""

import datetime
import filecmp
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
_HELPERS = "gvisor-bin"
_OLDEST, _FIRST_TO_NEED_HELPERS = 20240729, 20260831
# gVisor is released about weekly, and no earlier release gets a fix.
_OLD_AFTER = datetime.timedelta(days=180)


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
        """Return a value that changes when any of its files is replaced or written to."""
        files = (*programs_of(self.runsc).values(), self.root)
        return [(one.st_ino, one.st_size, one.st_mtime_ns) for one in map(os.stat, files)]

    def is_of(self, image: store.Image) -> bool:
        return self.root.samefile(image.folder / store.GVISOR_ROOT)

    def has_runsc(self, chosen: Path | None) -> bool:
        if chosen is None:
            return True
        ours, theirs = programs_of(self.runsc), programs_of(chosen)
        return ours.keys() == theirs.keys() and all(filecmp.cmp(ours[name], theirs[name], False) for name in ours)

    def warning(self) -> str | None:
        """Say why this release should be replaced, if it should."""
        version = self.manifest.runsc_version
        cutoff = datetime.datetime.now(datetime.UTC) - _OLD_AFTER
        if _day_of(version) >= int(f"{cutoff:%Y%m%d}"):
            return None
        return (
            f"runsc {version} is over {_OLD_AFTER.days} days old, and lacks gVisor's later security fixes. "
            f"Install a current release, set {_SETTING} to its path, and run `firecell image build`."
        )


def programs_of(runsc: Path) -> dict[str, Path]:
    """Return runsc and the helpers that it runs, by their paths in a folder. It looks for them beside its real file."""
    helpers = sorted(file for file in (runsc.resolve().parent / _HELPERS).glob("*") if file.is_file())
    return {_RUNSC: runsc} | {f"{_HELPERS}/{file.name}": file for file in helpers}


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


def make(workspace: BuildWorkspace, image: store.Image, old: GvisorRuntime | None) -> GvisorRuntime:
    """Make a runtime for `image` in the workspace. Unless the operator has named a runsc, it has that of `old`."""
    made = workspace.new_folder()
    with workspace.progress("runsc") as on_line:
        source = chosen_runsc() or (old.runsc if old else _fetch_runsc(workspace.new_folder(), on_line))
        manifest = _RuntimeManifest(_FORMAT, _version_of(source), image.manifest.built_at)
        for name, program in (programs := programs_of(source)).items():
            (made / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(program, made / name)
    (made / _ROOT).hardlink_to(image.folder / store.GVISOR_ROOT)
    (made / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
    store.seal(made)
    for name in programs:
        (made / name).chmod(0o555)
    return GvisorRuntime(made, manifest, made / _ROOT)


def install(workspace: BuildWorkspace, data_dir: Path, made: GvisorRuntime) -> None:
    """Replace the runtime. Sandboxes and snapshots keep links to the old files."""
    workspace.images.discard(data_dir / _FOLDER, replacement=made.folder)


def alternative_to(failed: GvisorRuntime, installed: GvisorRuntime | None) -> str:
    """Say what to use instead of a runsc that has failed on this host."""
    if installed and not installed.has_runsc(failed.runsc):
        return f"runsc {installed.manifest.runsc_version} stays in use."
    if os.environ.get(_SETTING):
        return f"Unset {_SETTING} and add --force to get Debian's runsc, on which firecell's own tests run."
    return f"Set {_SETTING} to the runsc of another release."


def remove(data_dir: Path) -> None:
    shutil.rmtree(data_dir / _FOLDER, ignore_errors=True)


def _fetch_runsc(folder: Path, on_line: Callable[[str], None]) -> Path:
    """Download Debian's runsc, which is linked statically and so runs on any host."""
    debian.bootstrap(recipe.load(), folder, ["--variant=extract", "--include=runsc"], on_line)
    return folder / "usr/bin/runsc"


def _version_of(runsc: Path) -> str:
    """Return the version of a runsc. Raises BackendUnavailable if it is too old, or lacks its helpers."""
    try:
        output = subprocess.run([runsc, "--version"], capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendUnavailable(f"cannot run {runsc}: {error}; set {_SETTING} to the path of a runsc") from None
    found = re.match(r"runsc version (\S*\d{8}\S*)", output.decode(errors="replace"))
    if not found or _day_of(found[1]) < _OLDEST:
        shown = f"runsc {found[1]}" if found else "no release of runsc"
        raise BackendUnavailable(f"{runsc} is {shown}; set {_SETTING} to a runsc of {_OLDEST} or later")
    if _day_of(found[1]) >= _FIRST_TO_NEED_HELPERS and len(programs_of(runsc)) == 1:
        remedy = f"unpack all of gVisor's archive into one folder, and set {_SETTING} to the runsc there"
        raise BackendUnavailable(f"runsc {found[1]} needs its helpers in {runsc.resolve().parent / _HELPERS}; {remedy}")
    return found[1]


def _day_of(version: str) -> int:
    """Return the date in a version, as the number YYYYMMDD."""
    found = re.search(r"\d{8}", version)
    return int(found[0]) if found else 0
