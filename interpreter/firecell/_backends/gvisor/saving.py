"""Snapshots of a user's sandbox: gVisor's checkpoint, `machine.json`, and links to runsc and the root in `shared/`."""

from pathlib import Path

import msgspec

from firecell._backends import exact_snapshots
from firecell._backends.gvisor import runsc
from firecell._backends.gvisor.machine import GvisorMachine
from firecell._errors import SandboxFailed

# Only the very runsc that wrote a checkpoint is sure to read it, and the guest has files of the root mapped.
_SHARED_FILES = (runsc.PROGRAM, runsc.ROOT)


class _CheckpointDescription(msgspec.Struct):
    format: int
    sizes: dict[str, int]


async def save(machine: GvisorMachine, folder: Path) -> None:
    await machine.save(folder)
    exact_snapshots.link_shared(folder, machine.jail.root, _SHARED_FILES)
    exact_snapshots.write_description(folder, _CheckpointDescription(exact_snapshots.FORMAT, _sizes(folder)))


def files_to_restore(folder: Path) -> dict[str, Path]:
    """Check a snapshot, and return its files by their names in a jail. gVisor itself refuses an unsuitable CPU."""
    with exact_snapshots.reporting_damage():
        if exact_snapshots.read_description(folder, _CheckpointDescription).sizes != _sizes(folder):
            raise SandboxFailed("the snapshot is damaged: its files are not of the size that they had")
    return checkpoint_in(folder) | exact_snapshots.shared_files(folder, _SHARED_FILES)


def checkpoint_in(folder: Path) -> dict[str, Path]:
    return {f"{runsc.CHECKPOINT_FOLDER}/{name}": folder / name for name in runsc.CHECKPOINT_FILES}


def _sizes(folder: Path) -> dict[str, int]:
    names = [*runsc.CHECKPOINT_FILES, *(f"{exact_snapshots.SHARED}/{name}" for name in _SHARED_FILES)]
    return {name: (folder / name).stat().st_size for name in names}
