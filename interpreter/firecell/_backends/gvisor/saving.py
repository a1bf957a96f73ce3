"""Snapshots of a user's sandbox: its checkpoint and OCI spec, `machine.json`, and links to programs and the root."""

from pathlib import Path

import msgspec

from firecell._backends import exact_snapshots
from firecell._backends.gvisor import runsc
from firecell._backends.gvisor.machine import GvisorMachine
from firecell._errors import SandboxFailed
from firecell._images.gvisor import programs_of


class _CheckpointDescription(msgspec.Struct):
    format: int
    sizes: dict[str, int]


async def save(machine: GvisorMachine, folder: Path) -> None:
    await machine.save(folder)
    # Later releases refuse to restore with a spec that differs, as the next firecell's may.
    (folder / runsc.SPEC_FILE).hardlink_to(machine.jail.root / runsc.SPEC_FILE)
    exact_snapshots.link_shared(folder, machine.jail.root, _shared_in(machine.jail.root))
    version = (
        exact_snapshots.DISK_FORMAT if (machine.jail.root / runsc.DISK_FOLDER).exists() else exact_snapshots.FORMAT
    )
    exact_snapshots.write_description(folder, _CheckpointDescription(version, _sizes(folder)))


def files_to_restore(folder: Path) -> dict[str, Path]:
    """Check a snapshot, and return its files by their names in a jail. gVisor itself refuses an unsuitable CPU."""
    with exact_snapshots.reporting_damage():
        if exact_snapshots.read_description(folder, _CheckpointDescription).sizes != _sizes(folder):
            raise SandboxFailed("the snapshot is damaged: its files are not of the size that they had")
    shared = exact_snapshots.shared_files(folder, _shared_in(folder / exact_snapshots.SHARED))
    spec = {runsc.SPEC_FILE: folder / runsc.SPEC_FILE} if (folder / runsc.SPEC_FILE).exists() else {}
    return checkpoint_in(folder) | shared | spec


def checkpoint_in(folder: Path) -> dict[str, Path]:
    return {f"{runsc.CHECKPOINT_FOLDER}/{name}": folder / name for name in runsc.CHECKPOINT_FILES}


def _shared_in(folder: Path) -> list[str]:
    # Only the very programs that wrote a checkpoint are sure to read it, and the guest has files of the root mapped.
    return [*programs_of(folder / runsc.PROGRAM), runsc.ROOT]


def _sizes(folder: Path) -> dict[str, int]:
    shared = _shared_in(folder / exact_snapshots.SHARED)
    names = [*runsc.CHECKPOINT_FILES, *(f"{exact_snapshots.SHARED}/{name}" for name in shared)]
    return {name: (folder / name).stat().st_size for name in names}
