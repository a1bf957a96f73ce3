"""Starting Firecracker processes, each in a jail of its own, through a supervisor."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from firecell._backends.firecracker.release import Release
from firecell._backends.guest import unprivileged_uid
from firecell._backends.jail import Jail
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import ShimConnection
from firecell._backends.supervision.packets import receive_outcome, require_descriptors
from firecell._backends.supervision.supervisor import SupervisorClient, machine_name, make_run_dir

API_SOCKET = "api.sock"

_CGROUPS = Path("/sys/fs/cgroup")
_PERIOD_US = 100_000
_ERROR_OUTPUT_BYTES = 4000


class Jailer:
    def __init__(self, release: Release, data_dir: Path) -> None:
        self.release = release
        orphans.sweep(data_dir)
        self.run_dir = make_run_dir(data_dir / "run")
        self.cgroup_version = 2 if (_CGROUPS / "cgroup.controllers").exists() else 1
        self.cgroup = (_CGROUPS if self.cgroup_version == 2 else _CGROUPS / "cpu") / self.run_dir.name
        self.supervisor = SupervisorClient("firecracker", self.run_dir, [self.cgroup])

    def new_jail(self, hostname: str) -> "FirecrackerJail":
        name = machine_name(hostname)
        return FirecrackerJail(self.supervisor.shim, f"{self.release.firecracker.name}/{name}", self.cgroup / name)


class FirecrackerJail(Jail):
    """The jail of one Firecracker. Its handles are a pidfd and the process's /proc/PID/stat."""

    def __init__(self, shim: ShimConnection, relative_path: str, cgroup: Path) -> None:
        super().__init__(shim, relative_path)
        self.cgroup = cgroup
        # Out of Firecracker's reach: the files that it started from, and the memory of its latest snapshot.
        self.origin = self.folder / "origin"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115

    def populate(self, files: Mapping[str, Path], hostname: str) -> None:
        """Link the files into the jail. No guest may have run in it yet."""
        self.root.mkdir(parents=True, exist_ok=True)
        self.origin.mkdir()
        # A jail can be older than its sandbox, and so lack its name.
        (self.root / "sandbox").write_text(hostname)
        for name, source in files.items():
            # Links share the page cache, and outlast the removal of an image or a snapshot.
            (self.root / name).hardlink_to(source)
            (self.origin / name).hardlink_to(source)

    async def start(self, jailer: Jailer, cpus: float | None, ram_bytes: int | None) -> None:
        """Run the jailer. `ram_bytes` bounds each file that Firecracker writes.

        Without it, the machine must run no user's code, and its console is kept.
        """
        trusted = ram_bytes is None
        self.root.mkdir(parents=True, exist_ok=True)
        with open(os.devnull, "wb") as nowhere:  # noqa: ASYNC230
            streams = [(self._output if trusted else nowhere).fileno(), self._output.fileno()]
            reply = jailer.supervisor.request(self._command(jailer, cpus, ram_bytes), streams)
        with reply:
            self.handles = await receive_outcome(reply)
        require_descriptors(self.handles, 2)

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
        self._output.close()
        await super().remove()
        with contextlib.suppress(OSError):
            self.cgroup.rmdir()

    def _read_output(self) -> str:
        start = max(0, os.fstat(self._output.fileno()).st_size - _ERROR_OUTPUT_BYTES)
        return os.pread(self._output.fileno(), _ERROR_OUTPUT_BYTES, start).decode(errors="replace").strip()

    def _command(self, jailer: Jailer, cpus: float | None, ram_bytes: int | None) -> list[str]:
        name, uid = self.folder.name, str(unprivileged_uid())
        command = [str(jailer.release.jailer), "--id", name, "--exec-file", str(jailer.release.firecracker)]
        command += ["--uid", uid, "--gid", uid, "--chroot-base-dir", str(jailer.run_dir)]
        if ram_bytes is not None:
            command += ["--resource-limit", f"fsize={ram_bytes}"]
        if cpus:
            quota_us = round(cpus * _PERIOD_US)
            quota = f"cpu.max={quota_us} {_PERIOD_US}" if jailer.cgroup_version == 2 else f"cpu.cfs_quota_us={quota_us}"
            command += ["--cgroup-version", str(jailer.cgroup_version), "--parent-cgroup", jailer.cgroup.name]
            command += ["--cgroup", quota]
        return [*command, "--", "--api-sock", API_SOCKET, "--level", "Warn"]
