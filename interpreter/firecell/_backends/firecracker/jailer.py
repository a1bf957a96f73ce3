"""Starting Firecracker processes, each in a jail of its own, through a supervisor."""

import asyncio
import contextlib
import errno
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

from firecell._backends.firecracker.release import Release
from firecell._backends.guest import unprivileged_uid
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import ShimConnection
from firecell._backends.supervision.packets import is_readable, readable, receive_outcome
from firecell._backends.supervision.pidfds import kill_process
from firecell._backends.supervision.supervisor import SupervisorClient, make_run_dir

API_SOCKET = "api.sock"

_CGROUPS = Path("/sys/fs/cgroup")
_PERIOD_US = 100_000
_ERROR_OUTPUT_BYTES = 4000
_LAST_WORDS_S = 1.0


class Jailer:
    def __init__(self, release: Release, data_dir: Path) -> None:
        self.release = release
        self._data_dir = data_dir
        orphans.sweep(data_dir)
        self.run_dir = make_run_dir(data_dir / "run")
        self.cgroup_version = 2 if (_CGROUPS / "cgroup.controllers").exists() else 1
        self.cgroup = (_CGROUPS if self.cgroup_version == 2 else _CGROUPS / "cpu") / self.run_dir.name
        self.supervisor = SupervisorClient("firecracker", self.run_dir, [self.cgroup])

    def new_jail(self, hostname: str) -> "FirecrackerJail":
        # A rollback starts a sandbox's next machine while its last is still there.
        name = f"{hostname}-{secrets.token_hex(4)}"
        return FirecrackerJail(self.supervisor.shim, f"{self.release.firecracker.name}/{name}", self.cgroup / name)

    async def close(self) -> None:
        await self.supervisor.close()
        # A supervisor that was killed has not cleaned up.
        orphans.sweep(self._data_dir)


class FirecrackerJail:
    """The jail of one Firecracker. Its handles are a pidfd and the process's /proc/PID/stat."""

    def __init__(self, shim: ShimConnection, relative_path: str, cgroup: Path) -> None:
        self.shim, self.relative_path, self.cgroup = shim, relative_path, cgroup
        self.root = shim.run_dir / relative_path / "root"
        # Out of Firecracker's reach: the files that it started from, and the memory of its latest snapshot.
        self.origin = self.root.with_name("origin")
        # A pidfd, and its /proc/PID/stat.
        self.handles: list[int] = []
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
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs, open(os.devnull, "wb") as nowhere:  # noqa: ASYNC230
                streams = [(self._output if trusted else nowhere).fileno(), self._output.fileno()]
                jailer.supervisor.request(self._command(jailer, cpus, ram_bytes), [theirs.fileno(), *streams])
            self.handles = await receive_outcome(ours)
        # Linux drops the descriptors that this process has no room for.
        if len(self.handles) < 2:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    @property
    def alive(self) -> bool:
        return bool(self.handles) and not is_readable(self.handles[0])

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

    async def error_output(self, is_ending: bool) -> str:
        """Firecracker hangs up before it says why."""
        if is_ending and self.handles:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(readable(self.handles[0]), _LAST_WORDS_S)
        start = max(0, os.fstat(self._output.fileno()).st_size - _ERROR_OUTPUT_BYTES)
        return os.pread(self._output.fileno(), _ERROR_OUTPUT_BYTES, start).decode(errors="replace").strip()

    async def stop(self) -> None:
        """End the process, and leave its files."""
        handles, self.handles = self.handles, []
        try:
            if handles:
                with contextlib.suppress(ProcessLookupError):
                    kill_process(handles[0])
                await readable(handles[0])
        finally:
            for handle in handles:
                os.close(handle)

    async def remove(self) -> None:
        self._output.close()
        await self.stop()
        shutil.rmtree(self.root.parent, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.cgroup.rmdir()

    def _command(self, jailer: Jailer, cpus: float | None, ram_bytes: int | None) -> list[str]:
        name, uid = self.root.parent.name, str(unprivileged_uid())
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
