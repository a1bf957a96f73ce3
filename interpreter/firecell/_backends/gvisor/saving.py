"""Snapshots of a user's sandbox: gVisor's checkpoint, `machine.json`, and links to runsc and the root in `shared/`."""

from pathlib import Path

import msgspec

from firecell._backends.gvisor import runsc
from firecell._backends.gvisor.machine import GvisorMachine
from firecell._errors import SandboxFailed

_FORMAT = 1
_DESCRIPTION = "machine.json"
_SHARED = "shared"
# Only the very runsc that wrote a checkpoint is sure to read it, and the guest has files of the root mapped.
_SHARED_FILES = (runsc.PROGRAM, runsc.ROOT)


class _Versioned(msgspec.Struct):
    format: int


class _Description(_Versioned):
    sizes: dict[str, int]


async def save(machine: GvisorMachine, folder: Path) -> None:
    await machine.save(folder)
    (folder / _SHARED).mkdir()
    for name in _SHARED_FILES:
        (folder / _SHARED / name).hardlink_to(machine.jail.root / name)
    (folder / _DESCRIPTION).write_bytes(msgspec.json.encode(_Description(_FORMAT, _sizes(folder))))


def files_to_restore(folder: Path) -> dict[str, Path]:
    """Check a snapshot, and return its files by their names in a jail. gVisor itself refuses an unsuitable CPU."""
    try:
        text = (folder / _DESCRIPTION).read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).format) > _FORMAT:
            raise SandboxFailed(f"the snapshot has format {version}, and needs a later firecell")
        if msgspec.json.decode(text, type=_Description).sizes != _sizes(folder):
            raise SandboxFailed("the snapshot is damaged: its files are not of the size that they had")
    except (OSError, msgspec.DecodeError) as error:
        raise SandboxFailed(f"the snapshot is damaged: {error}") from None
    return checkpoint_in(folder) | {name: folder / _SHARED / name for name in _SHARED_FILES}


def checkpoint_in(folder: Path) -> dict[str, Path]:
    return {f"{runsc.CHECKPOINT_FOLDER}/{name}": folder / name for name in runsc.CHECKPOINT_FILES}


def _sizes(folder: Path) -> dict[str, int]:
    names = [*runsc.CHECKPOINT_FILES, *(f"{_SHARED}/{name}" for name in _SHARED_FILES)]
    return {name: (folder / name).stat().st_size for name in names}
