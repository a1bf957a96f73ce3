"""The Firecracker and jailer programs: the official release, or the operator's own."""

import hashlib
import io
import os
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from firecell._errors import BackendUnavailable

VERSION = "1.12.1"
URL = (
    f"https://github.com/firecracker-microvm/firecracker/releases/download/v{VERSION}/firecracker-v{VERSION}-x86_64.tgz"
)
SHA256 = "0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b"

_SETTING = "FIRECELL_FIRECRACKER_DIR"
_PROGRAMS = ("firecracker", "jailer")
_OLDEST = (1, 12, 1)
# After a restore, its guests can stop sending over vsock for good.
_BROKEN = (1, 16, 0)


class Release(NamedTuple):
    firecracker: Path
    jailer: Path

    def digest(self) -> str:
        return hashlib.sha256(self.firecracker.read_bytes()).hexdigest()

    def check_version(self) -> str:
        version, of_jailer = map(_version_of, self)
        shown = ".".join(map(str, version))
        if version != of_jailer:
            raise BackendUnavailable(f"{self.jailer} is not of the same release as Firecracker {shown}")
        if version < _OLDEST or version == _BROKEN:
            raise BackendUnavailable(f"Firecracker {shown} is not supported; use {VERSION} or later, but not 1.16.0")
        return shown


def find(data_dir: Path) -> Release | None:
    """Return the programs, or None if the official release has yet to be downloaded."""
    chosen = os.environ.get(_SETTING)
    folder = Path(chosen) if chosen else _official_folder(data_dir)
    # The jailer names a jail after the file itself, not a link to it.
    release = Release(*((folder / name).resolve() for name in _PROGRAMS))
    if all(map(os.path.isfile, release)):
        return release
    if chosen:
        raise BackendUnavailable(f"{_SETTING} is {chosen}, which does not hold both `firecracker` and `jailer`")
    return None


def download(data_dir: Path) -> None:
    import httpx

    try:
        archive = httpx.get(URL, follow_redirects=True, timeout=60).raise_for_status().content
    except httpx.HTTPError as error:
        remedy = f"or set {_SETTING} to a folder that holds `firecracker` and `jailer`"
        raise BackendUnavailable(f"cannot download {URL}: {error}\nTry again, {remedy}.") from None
    if (found := hashlib.sha256(archive).hexdigest()) != SHA256:
        raise BackendUnavailable(f"{URL} has the SHA-256 sum {found} and not {SHA256}, so it was not installed")
    folder = _official_folder(data_dir)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files, tempfile.TemporaryDirectory(dir=folder) as staging:
        for name in _PROGRAMS:
            packed = files.extractfile(f"release-v{VERSION}-x86_64/{name}-v{VERSION}-x86_64")
            assert packed
            program = Path(staging, name)
            program.write_bytes(packed.read())
            program.chmod(0o755)
            program.replace(folder / name)


def _official_folder(data_dir: Path) -> Path:
    return data_dir / "firecracker" / VERSION


def _version_of(program: Path) -> tuple[int, ...]:
    try:
        output = subprocess.run([program, "--version"], capture_output=True, check=False).stdout
    except OSError as error:
        raise BackendUnavailable(f"cannot run {program}: {error.strerror}") from None
    if found := re.search(rb"v(\d+)\.(\d+)\.(\d+)", output):
        return tuple(map(int, found.groups()))
    raise BackendUnavailable(f"{program} does not tell its version")
