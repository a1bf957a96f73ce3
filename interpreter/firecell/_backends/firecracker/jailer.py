"""Starting Firecracker processes, each in a jail of its own, through a supervisor."""

import asyncio
import contextlib
import os
import resource
from collections.abc import Mapping
from pathlib import Path

from firecell._backends import cgroups
from firecell._backends.firecracker.console import Console
from firecell._backends.firecracker.release import FIRECRACKER, Release, write_program
from firecell._backends.guest import unprivileged_uid
from firecell._backends.jail import Jail
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import ShimConnection
from firecell._backends.supervision.packets import receive_outcome, require_descriptors
from firecell._backends.supervision.supervisor import SupervisorClient, machine_name, make_run_dir

API_SOCKET = "api.sock"

_CONSOLE = "console"
_ERROR_OUTPUT_CHARS = 4000


class Jailer:
    def __init__(self, data_dir: Path) -> None:
        orphans.sweep(data_dir)
        self.run_dir = make_run_dir(data_dir / "run")
        # The jailer's own cgroups would be outside any limit that is on this process.
        self.group = cgroups.make_parent(self.run_dir.name)
        self.supervisor = SupervisorClient("firecracker", self.run_dir, self.group.folders if self.group else [])

    def new_jail(self, hostname: str) -> "FirecrackerJail":
        jail = FirecrackerJail(self.supervisor.shim, f"{FIRECRACKER}/{machine_name(hostname)}")
        jail.parent_group = self.group if self.group and self.group.limits_cpu else None
        return jail


class FirecrackerJail(Jail):
    """The jail of one Firecracker. Its handles are a pidfd and the process's /proc/PID/stat."""

    def __init__(self, shim: ShimConnection, relative_path: str) -> None:
        super().__init__(shim, relative_path)
        # Out of Firecracker's reach: its program, the files that it started from, and its latest snapshot's memory.
        self.origin = self.folder / "origin"
        self.parent_group: cgroups.Cgroup | None = None
        self.console: Console | None = None
        self._group: cgroups.Cgroup | None = None

    def take_over(self) -> None:
        """Read the console, and find the program. An early firecell kept neither, so it is copied from the process."""
        if (self.folder / _CONSOLE).exists():
            self.console = Console(self.folder / _CONSOLE)
        # A full disk must not cost the machine. Its snapshots then name only the version.
        with contextlib.suppress(OSError):
            if not (self.origin / FIRECRACKER).exists():
                write_program(self.origin / FIRECRACKER, Path(f"/proc/{self.pid}/exe").read_bytes())

    def populate(self, files: Mapping[str, Path], hostname: str) -> None:
        """Link the files into the jail. No guest may have run in it yet."""
        self._make_folders()
        # A jail can be older than its sandbox, and so lack its name.
        (self.root / "sandbox").write_text(hostname)
        for name, source in files.items():
            # Links share the page cache, and outlast the removal of an image or a snapshot.
            (self.root / name).hardlink_to(source)
            (self.origin / name).hardlink_to(source)

    async def start(self, jailer: Jailer, release: Release) -> None:
        self._make_folders()
        (self.origin / FIRECRACKER).hardlink_to(release.firecracker)
        self.console = Console(self.folder / _CONSOLE)
        uid = str(unprivileged_uid())
        command = [str(release.jailer), "--id", self.folder.name, "--exec-file", str(self.origin / FIRECRACKER)]
        command += ["--uid", uid, "--gid", uid, "--chroot-base-dir", str(jailer.run_dir)]
        command += ["--", "--api-sock", API_SOCKET, "--level", "Error"]
        with jailer.supervisor.request(command, [self.console.descriptor] * 2) as reply:
            self.handles = await receive_outcome(reply)
        require_descriptors(self.handles, 2)

    async def enter_cgroup(self) -> None:
        """Give the process a cgroup of its own, if there can be one. Linux takes many milliseconds to move it."""
        if self.parent_group and not self._group:
            self._group = self.parent_group.child(self.folder.name)
            await asyncio.to_thread(self._group.admit, self.pid)

    async def limit(self, cpus: float | None, max_file_bytes: int) -> None:
        """Bound its CPU time, and each file that it writes. This must come before any user's code."""
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        if cpus:
            await self.enter_cgroup()
            if self._group:
                self._group.limit_cpu(cpus)

    @property
    def pid(self) -> int:
        if not (status := self.status()):
            raise ProcessLookupError("Firecracker has ended")
        return int(status.split()[0])

    def status(self) -> bytes:
        """Return the process's /proc/PID/stat, or nothing once it has ended."""
        with contextlib.suppress(ProcessLookupError, IndexError):
            return os.pread(self.handles[1], 4096, 0)
        return b""

    async def remove(self) -> None:
        console, self.console = self.console, None
        if console:
            console.close()
        await super().remove()
        # By their names, which also finds the cgroups of a machine that was taken over.
        orphans.remove_machine(self.shim.run_dir, self.folder)

    def _read_output(self) -> str:
        return self.console.text()[-_ERROR_OUTPUT_CHARS:] if self.console else ""

    def _make_folders(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        self.origin.mkdir(exist_ok=True)
