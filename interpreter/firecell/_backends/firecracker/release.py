"""Releases of Firecracker and its jailer: the official one, or the operator's own.

Each is kept for good in `firecracker/` in the data directory, where `current.json` names the one for new machines.
"""

import datetime
import filecmp
import hashlib
import io
import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from firecell._errors import BackendUnavailable
from firecell._util.files import sync
from firecell._util.formats import LaterFormat, decode_versioned

SETTING = "FIRECELL_FIRECRACKER_DIR"
FIRECRACKER, JAILER = PROGRAMS = ("firecracker", "jailer")


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the first version in a text. Raises ValueError."""
        if found := re.search(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", text):
            return cls(*map(int, found.groups()))
        raise ValueError("it names no version")

    def __str__(self) -> str:
        return ".".join(map(str, self))


VERSION = Version(1, 18, 0)
SHA256 = "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd"
DOWNLOADS = "https://github.com/firecracker-microvm/firecracker/releases/download"

_OLDEST = Version(1, 12, 1)
_TESTED = Version(1, 12, 1)
_FAULTS = {
    Version(1, 16, 0): "after a restore, its guests can stop sending over vsock for good",
    Version(1, 16, 1): "a guest that is paused and resumed without a snapshot never hears from the host again",
}
# Firecracker's makers patch the last two minor releases, each for a year at most.
_LAST_DAY_OF_SUPPORT = {(1, 17): datetime.date(2027, 9, 10), (1, 18): datetime.date(2027, 11, 9)}

_FORMAT = 1
_CURRENT = "current.json"
# Before there was a `current.json`, this download was the only one.
_FIRST_FOLDER = "1.12.1"


class _Current(msgspec.Struct):
    format: int
    folder: str


class Release(NamedTuple):
    version: Version
    firecracker: Path
    jailer: Path

    def digest(self) -> str:
        return hashlib.sha256(self.firecracker.read_bytes()).hexdigest()

    def check(self) -> Self:
        """Raise BackendUnavailable if it is unfit for new machines."""
        if fault := "it is too old" if self.version < _OLDEST else _FAULTS.get(self.version):
            remedy = f"Unset {SETTING} and run `firecell image build`, which installs {VERSION}."
            raise BackendUnavailable(f"Firecracker {self.version} is refused: {fault}. {remedy}")
        return self

    def warning(self) -> str | None:
        """Say why this release should be replaced, if it should."""
        last_day = _LAST_DAY_OF_SUPPORT.get(self.version[:2], datetime.date.min)
        if self.version[:2] > VERSION[:2] or datetime.datetime.now(datetime.UTC).date() <= last_day:
            return None
        remedy = f"Run `firecell image build` without {SETTING} to get {VERSION}."
        if self.version[:2] == VERSION[:2]:
            remedy = f"Upgrade firecell or set {SETTING} to a current release, and run `firecell image build`."
        return f"Firecracker {self.version} is no longer supported by its makers, and gets no security fixes. {remedy}"


class Releases:
    """The releases that a data directory keeps. The official ones are in `VERSION/`, others in `VERSION-DIGEST/`."""

    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "firecracker"

    def in_use(self) -> Release:
        """Return the release for new machines. Raises BackendUnavailable if there is none that is fit."""
        if found := self.operators_own() or self.current():
            return found.check()
        raise BackendUnavailable("Firecracker has not been downloaded; run `firecell image build`")

    def operators_own(self) -> Release | None:
        """Return a copy of the release that the operator has named, if any. The original can change at any time."""
        if not (chosen := os.environ.get(SETTING)):
            return None
        paths = {name: Path(chosen, name) for name in PROGRAMS}
        if not all(map(os.path.isfile, paths.values())):
            raise BackendUnavailable(f"{SETTING} is {chosen}, which does not hold both `firecracker` and `jailer`")
        version, of_jailer = map(_version_of, paths.values())
        if version != of_jailer:
            raise BackendUnavailable(f"{paths[JAILER]} is not of the same release as Firecracker {version}")
        programs = {name: path.read_bytes() for name, path in paths.items()}
        return self._keep(f"{version}-{hashlib.sha256(b''.join(programs.values())).hexdigest()[:12]}", programs)

    def current(self) -> Release | None:
        """Return the release that `firecell image build` last installed."""
        file = self.folder / _CURRENT
        try:
            return self._open(decode_versioned(file.read_bytes(), _Current, _FORMAT).folder)
        except FileNotFoundError:
            return self._open(_FIRST_FOLDER)
        except LaterFormat as error:
            raise BackendUnavailable(f"{file} {error}") from None
        except msgspec.DecodeError:
            # The next build writes it again.
            return None

    def make_current(self, release: Release) -> None:
        partial = self.folder / f"{_CURRENT}.new"
        partial.write_bytes(msgspec.json.encode(_Current(_FORMAT, release.jailer.parent.name)))
        sync(partial)
        partial.replace(self.folder / _CURRENT)

    def official(self) -> Release | None:
        return self._open(str(VERSION))

    def download(self) -> Release:
        import httpx

        url = _url_of(VERSION)
        try:
            archive = httpx.get(url, follow_redirects=True, timeout=60).raise_for_status().content
        except httpx.HTTPError as error:
            remedy = f"or set {SETTING} to a folder that holds `firecracker` and `jailer`"
            remedy += f", such as {current.jailer.parent}" if (current := self.current()) else ""
            raise BackendUnavailable(f"cannot download {url}: {error}\nTry again, {remedy}.") from None
        if (found := hashlib.sha256(archive).hexdigest()) != SHA256:
            raise BackendUnavailable(f"{url} has the SHA-256 sum {found} and not {SHA256}, so it was not installed")
        programs = {}
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            for name in PROGRAMS:
                packed = files.extractfile(f"release-v{VERSION}-x86_64/{name}-v{VERSION}-x86_64")
                assert packed
                programs[name] = packed.read()
        return self._keep(str(VERSION), programs)

    def for_snapshot(self, version: Version, program: Path, usual: Release) -> Release | None:
        """Return the programs that restore a snapshot. Its own Firecracker is at `program`, unless it is an early one.

        The jailer runs as root, so it is always one of this host's, and never comes with a snapshot.
        """
        kept = (self._open(folder.name) for folder in sorted(self.folder.glob(f"{version}*")))
        same = [one for one in (usual, *kept) if one and one.version == version]
        if not program.exists():
            return next(iter(same), None)
        identical = (one for one in same if filecmp.cmp(one.firecracker, program))
        return next(identical, Release(version, program, (same[0] if same else usual).jailer))

    def alternative_to(self, failed: Release) -> str:
        """Say what to use instead of a release that has failed on this host."""
        if (current := self.current()) and current != failed:
            unless = f", once {SETTING} is unset" if os.environ.get(SETTING) else ""
            return f"Firecracker {current.version} stays in use{unless}."
        if failed.version != VERSION:
            return f"Unset {SETTING} to get Firecracker {VERSION}, or add `--backend gvisor`."
        return (
            f"Set {SETTING} to a folder with the `firecracker` and `jailer` of another release, or add "
            f"`--backend gvisor`. firecell's own tests run on {_url_of(_TESTED)}"
        )

    def _open(self, name: str) -> Release | None:
        programs = [self.folder / name / program for program in PROGRAMS]
        return Release(Version.parse(name), *programs) if all(map(os.path.isfile, programs)) else None

    def _keep(self, name: str, programs: Mapping[str, bytes]) -> Release:
        folder = self.folder / name
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            folder.mkdir(exist_ok=True)
            for program, content in programs.items():
                if not (folder / program).exists():
                    write_program(folder / program, content)
        except OSError as error:
            raise BackendUnavailable(f"cannot keep Firecracker in {folder}: {error.strerror}") from None
        return Release(Version.parse(name), folder / FIRECRACKER, folder / JAILER)


def write_program(path: Path, content: bytes) -> None:
    """Write an executable file, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        (partial := Path(staging, path.name)).write_bytes(content)
        partial.chmod(0o555)
        sync(partial)
        partial.replace(path)


def _url_of(version: Version) -> str:
    return f"{DOWNLOADS}/v{version}/firecracker-v{version}-x86_64.tgz"


def _version_of(program: Path) -> Version:
    try:
        return Version.parse(subprocess.run([program, "--version"], capture_output=True, check=False).stdout.decode())
    except OSError as error:
        raise BackendUnavailable(f"cannot run {program}: {error.strerror}") from None
    except ValueError:
        raise BackendUnavailable(f"{program} does not tell its version") from None
