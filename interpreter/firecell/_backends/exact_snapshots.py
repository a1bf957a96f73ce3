"""What the snapshots of users' machines have in common: `machine.json`, and links to large files in `shared/`."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from firecell._backends.jail import MonitorError
from firecell._errors import DiskFull, SandboxFailed
from firecell._util.formats import LaterFormat, decode_versioned
from firecell_guest._wire import WireError

# Only a snapshot with a disk has the later format, so an earlier release still reads the others.
FORMAT, DISK_FORMAT = 1, 2
SHARED = "shared"
# The start of the name of anything in a jail that a save is still writing.
PARTIAL_PREFIX = "saved-"

_DESCRIPTION = "machine.json"

_Description = TypeVar("_Description", bound=msgspec.Struct)


def link_shared(folder: Path, source: Path, names: Iterable[str]) -> None:
    (folder / SHARED).mkdir()
    for name in names:
        (folder / SHARED / name).parent.mkdir(exist_ok=True)
        (folder / SHARED / name).hardlink_to(source / name)


def shared_files(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    return {name: folder / SHARED / name for name in names}


def write_description(folder: Path, description: msgspec.Struct) -> None:
    (folder / _DESCRIPTION).write_bytes(msgspec.json.encode(description))


def read_description(folder: Path, model: type[_Description]) -> _Description:
    """Read `machine.json`. Call it inside `reporting_damage`."""
    try:
        return decode_versioned((folder / _DESCRIPTION).read_bytes(), model, DISK_FORMAT)
    except LaterFormat as error:
        raise SandboxFailed(f"the snapshot {error}") from None


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError) as error:
        raise SandboxFailed(f"the snapshot is damaged: {error}") from None


@contextlib.contextmanager
def reporting_failed_save(if_silent: str) -> Iterator[None]:
    """Turn a failure into DiskFull or SandboxFailed. `if_silent` is the reason for an error without a message."""
    try:
        yield
    except (MonitorError, OSError, WireError) as error:
        # A monitor reports it only as text, and gVisor in lower case.
        if os.strerror(errno.ENOSPC).lower() in str(error).lower():
            raise DiskFull("the host's disk has no room for the snapshot") from None
        raise SandboxFailed(f"cannot take a snapshot: {str(error) or if_silent}") from None
