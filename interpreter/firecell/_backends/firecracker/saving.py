"""Snapshots of a user's microVM: `memory`, `state`, `disk`, `machine.json`, and links to all else in `shared/`."""

import contextlib
import errno
import functools
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec

from firecell._backends import exact_snapshots, host
from firecell._backends.firecracker.hardware import CODE_DRIVE, DISK, MEMORY, STATE
from firecell._backends.firecracker.release import FIRECRACKER, Release, Releases, Version
from firecell._backends.firecracker.vm import MicroVM
from firecell._errors import SandboxFailed
from firecell._images import store

_DRIVES = (store.ROOT, CODE_DRIVE)
_CPU_KIND = ("vendor_id", "cpu family", "model")
# The flags that a guest's code may have chosen its instructions by. Most others are Linux's own, and come and go with
# its releases. It also hides TSX, RDRAND and RDSEED on faulty CPUs, where a guest that uses them runs on.
_INSTRUCTION_SETS = re.compile(
    r"(sse|ssse|avx|amx_|fma|bmi|xsave|movdir).*|v?aes|v?pclmulqdq|3dnowprefetch|abm|adx|clflushopt|clwb|cx16|f16c"
    r"|fsgsbase|gfni|invpcid|lahf_lm|movbe|pku|pni|popcnt|rdpid|rdtscp|serialize|sha_ni|xop"
)
# Before this release, the differences of a machine with more memory come out corrupt.
_FIXED_RELEASE, _MOST_BYTES_UNTIL_FIXED = (1, 14, 2), 3 * 2**30


class _VmDescription(msgspec.Struct):
    format: int
    firecracker: str
    cpu: dict[str, str]


async def save(machine: MicroVM, folder: Path) -> None:
    origin = machine.jail.origin
    with _file_in_jail(machine) as memory, _file_in_jail(machine) as state:
        is_diff = (origin / MEMORY).exists() and _diffs_are_safe(machine.version, (origin / MEMORY).stat().st_size)
        if is_diff:
            # Firecracker writes the changed pages over this copy, while only that part holds the guest up.
            await _run("cp", "--reflink=auto", "--sparse=always", origin / MEMORY, memory.address)
            # Firecracker syncs the file before it lets the guest go on.
            await _run("sync", memory.address)
        await machine.disk.prepare_to_save()
        # Firecracker now forgets which pages changed. If this snapshot is lost, the next must be a whole one.
        (origin / MEMORY).unlink(missing_ok=True)
        await machine.save_and_resume(
            state.name, memory.name, is_diff, functools.partial(machine.disk.save, folder / DISK)
        )
        if not is_diff:
            await _run("fallocate", "--dig-holes", memory.address, may_fail=True)
        state.keep_as(folder / STATE)
        memory.keep_as(folder / MEMORY)
    (origin / MEMORY).hardlink_to(folder / MEMORY)
    exact_snapshots.link_shared(folder, origin, (*_DRIVES, FIRECRACKER) if (origin / FIRECRACKER).exists() else _DRIVES)
    version = exact_snapshots.DISK_FORMAT if (folder / DISK).exists() else exact_snapshots.FORMAT
    exact_snapshots.write_description(folder, _VmDescription(version, str(machine.version), host.cpu()))


async def recover(machine: MicroVM) -> None:
    """Resume a machine and remove partial files, since its last owner may have ended in the middle of `save`."""
    machine.jail.take_over()
    await machine.resume()
    for file in machine.jail.root.glob(f"{exact_snapshots.PARTIAL_PREFIX}*"):
        file.unlink()
    await machine.disk.remove_partial_copy()


def files_to_restore(folder: Path) -> dict[str, Path]:
    """Check a snapshot, and return its files by their names in a jail. Firecracker checks its format, not the CPU."""
    with exact_snapshots.reporting_damage():
        then, now = exact_snapshots.read_description(folder, _VmDescription).cpu, host.cpu()
    if any(then.get(name) != now.get(name) for name in _CPU_KIND):
        raise SandboxFailed(f"the snapshot was taken on another kind of CPU: {then.get('model name')}")
    if lost := _instruction_sets(then) - _instruction_sets(now):
        raise SandboxFailed(f"the snapshot needs CPU features that this host lacks: {', '.join(sorted(lost))}")
    return {STATE: folder / STATE, MEMORY: folder / MEMORY} | exact_snapshots.shared_files(folder, _DRIVES)


def release_to_restore(folder: Path, releases: Releases, usual: Release) -> Release:
    """Return the release that saved a snapshot. Nearly every release has a format of its own."""
    with exact_snapshots.reporting_damage():
        named = exact_snapshots.read_description(folder, _VmDescription).firecracker
    try:
        version = Version.parse(named)
    except ValueError as error:
        raise SandboxFailed(f"the snapshot is damaged: {error}") from None
    if found := releases.for_snapshot(version, folder / exact_snapshots.SHARED / FIRECRACKER, usual):
        return found
    raise SandboxFailed(
        f"the snapshot needs Firecracker {version}, which saved it; put that release's `firecracker` and `jailer` "
        f"in {releases.folder / str(version)}"
    )


def _instruction_sets(cpu: dict[str, str]) -> set[str]:
    return set(filter(_INSTRUCTION_SETS.fullmatch, cpu.get("flags", "").split()))


def _diffs_are_safe(version: Version, ram_bytes: int) -> bool:
    return ram_bytes <= _MOST_BYTES_UNTIL_FIXED or version >= _FIXED_RELEASE


class _JailedFile:
    """A file in a jail, held by descriptor, since a compromised Firecracker could put a link in its place."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.address = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._descriptor = descriptor

    def keep_as(self, path: Path) -> None:
        os.fchown(self._descriptor, 0, 0)
        os.fchmod(self._descriptor, 0o444)
        # With a folder's descriptor, Python calls linkat, which follows /proc's link to the file.
        os.link(self.address, path, src_dir_fd=self._descriptor)


@contextlib.contextmanager
def _file_in_jail(machine: MicroVM) -> Iterator[_JailedFile]:
    path = machine.jail.root / f"{exact_snapshots.PARTIAL_PREFIX}{secrets.token_hex(8)}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchown(descriptor, machine.jail.root.stat().st_uid, -1)
        yield _JailedFile(path.name, descriptor)
    finally:
        os.close(descriptor)
        path.unlink(missing_ok=True)


async def _run(*command: str | Path, may_fail: bool = False) -> None:
    has_failed, output = await host.run_tool(command, os.defpath)
    if has_failed and not may_fail:
        raise OSError(errno.EIO, output.strip())
