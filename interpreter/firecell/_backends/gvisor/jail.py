"""Starting runsc in a jail of its own, and running `runsc checkpoint` there."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import shutil
import signal
import stat
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from firecell._backends.cgroups import Cgroup, group_at
from firecell._backends.exact_snapshots import PARTIAL_PREFIX
from firecell._backends.guest import unprivileged_uid
from firecell._backends.gvisor import runsc
from firecell._backends.host import pick_cores
from firecell._backends.jail import Jail, MonitorError
from firecell._backends.supervision.handover import Handover, ShimConnection
from firecell._backends.supervision.packets import receive_outcome, require_descriptors
from firecell._backends.supervision.supervisor import SupervisorClient
from firecell._images.commands import SYSTEM_PATH
from firecell._models.machines import MachineSpec

AGENT_SOCKET = "door.sock"

_OUTPUT = "output"
_ERROR_OUTPUT_BYTES = 2000
_STACK = b"\ngoroutine "
_NAMESPACES = {"user": "user", "mount": "mnt", "pid": "pid", "net": "net"}
# The uid that the supervisor gives runsc inside its user namespace, unless it has a file server.
_INNER_UID = 1000
# For gVisor, the warm interpreter, and what a cell takes between two polls by the agent, which holds the limit itself.
_OWN_MEMORY_MB, _OWN_MEMORY_SHARE = 512, 8
_OWN_TASKS = 512


def cgroup_memory_mb(limit_mb: int) -> int:
    """Return the host's bound on a sandbox with this limit, gVisor included."""
    return limit_mb + limit_mb // _OWN_MEMORY_SHARE + _OWN_MEMORY_MB


def _max_host_tasks(spec: MachineSpec) -> int:
    """Bound runsc's tasks on the host, about two for each of the guest's, since root can pass `processes`."""
    return 4 * (spec.processes + len(os.sched_getaffinity(0))) + _OWN_TASKS


class RunscJail(Jail):
    """The jail of one runsc. That is PID 1 of a namespace, so it ends only after all that is in there."""

    def __init__(self, shim: ShimConnection, relative_path: str) -> None:
        super().__init__(shim, relative_path)
        self.group: Cgroup | None = None
        self._data: Mapping[str, str] | None = None

    @classmethod
    def from_handover(cls, handover: Handover) -> Self:
        jail = cls(handover.shim, handover.relative_path)
        jail.handles = list(handover.handles)
        if paths := handover.notes["cgroup"]:
            jail.group = group_at(paths)
        for unfinished in jail.root.glob(f"{PARTIAL_PREFIX}*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        return jail

    def handover(self) -> Handover:
        paths = self.group and self.group.path_names()
        return Handover(
            self.shim, self.relative_path, list(self.handles), {"cgroup": paths}, {"datagrams": AGENT_SOCKET}
        )

    @property
    def proc(self) -> int:
        """The /proc of runsc's namespace."""
        require_descriptors(self.handles, 2)
        return self.handles[1]

    def populate(self, files: Mapping[str, Path], features: runsc.Features, data: Mapping[str, str]) -> None:
        """Link the files into the jail. Links share the page cache, and outlast the removal of an image or a snapshot.

        `data` has the folder of each data source.
        """
        self._data = data if features.has_file_server else None
        self.folder.mkdir(mode=0o700, parents=True)
        for name in ("", "dev", "proc", "tmp", runsc.CHECKPOINT_FOLDER, runsc.STATE_FOLDER):
            (self.root / name).mkdir()
            (self.root / name).chmod(0o755)
        self.write("dev/null", b"")
        if runsc.SPEC_FILE not in files:
            self.write(runsc.SPEC_FILE, runsc.oci_spec(features).encode())
        if features.has_file_server:
            (self.root / runsc.DATA_FOLDER).mkdir()
        for name, source in files.items():
            (folder := (self.root / name).parent).mkdir(exist_ok=True)
            folder.chmod(0o755)
            (self.root / name).hardlink_to(source)
        os.chown(self.root / runsc.STATE_FOLDER, uid := unprivileged_uid(), uid)
        if features.has_disk:
            (self.root / runsc.DISK_FOLDER).mkdir(mode=0o700)
            os.chown(self.root / runsc.DISK_FOLDER, uid, uid)

    def disk_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return 512 * sum(file.lstat().st_blocks for file in (self.root / runsc.DISK_FOLDER).iterdir())
        return 0

    def write(self, name: str, content: bytes) -> None:
        (self.root / name).write_bytes(content)
        (self.root / name).chmod(0o444)

    async def start(
        self, supervisor: SupervisorClient, command: list[str], spec: MachineSpec | None, parent: Cgroup | None
    ) -> None:
        """Start runsc. Only the template, which runs no user's code, has no `spec`."""
        if parent and spec:
            self.group = parent.child(self.folder.name)
            self.group.limit(dataclasses.replace(spec, memory_mb=cgroup_memory_mb(spec.memory_mb)))
            self.group.kill_all_on_oom()
        has_quota = self.group and self.group.limits_cpu
        request = {
            "command": command,
            "folder": str(self.folder),
            "root": self.root.name,
            "door": AGENT_SOCKET,
            "uid": self._uid(),
            "data": None if self._data is None else {"folders": self._data, "second_uid": unprivileged_uid()},
            "cgroups": list(map(str, self.group.join_files() if self.group else [])),
            "cores": pick_cores(spec.cpus) if spec and spec.cpus and not has_quota else None,
            "max_tasks": _max_host_tasks(spec) if spec and spec.root else None,
            "passed_file": f"/{runsc.CODE}" if (self.root / runsc.CODE).exists() else None,
        }
        with (self.folder / _OUTPUT).open("ab") as output:
            reply = supervisor.request(request, [output.fileno()])
        with reply:
            self.handles = await receive_outcome(reply)

    async def checkpoint(self, folder: Path) -> None:
        """Move a new checkpoint's files into `folder`. The sandbox runs on."""
        saved = self.root / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"
        saved.mkdir()
        try:
            os.chown(saved, uid := self._uid(), uid)
            await self._run_inside(runsc.checkpoint(saved.name))
            for name in runsc.CHECKPOINT_FILES:
                # It is looked at only once it is out of runsc's reach.
                file = (saved / name).rename(folder / name)
                if not stat.S_ISREG(file.lstat().st_mode):
                    raise MonitorError(f"{name} is not a file")
                os.chown(file, 0, 0)
                file.chmod(0o444)
        finally:
            shutil.rmtree(saved, ignore_errors=True)

    def unlink_checkpoint(self) -> None:
        """Drop the links to a checkpoint that has been read, which would keep a deleted snapshot on the disk."""
        shutil.rmtree(self.root / runsc.CHECKPOINT_FOLDER)

    async def remove(self) -> None:
        await super().remove()
        if self.group:
            self.group.remove()

    def _read_output(self) -> str:
        with contextlib.suppress(OSError), (self.folder / _OUTPUT).open("rb") as output:
            return _without_stack(output.read(_ERROR_OUTPUT_BYTES))
        return ""

    def _uid(self) -> int:
        return (self.root / runsc.STATE_FOLDER).lstat().st_uid

    async def _run_inside(self, command: list[str]) -> None:
        """Run a second runsc in the first one's namespaces, with no more rights. It needs that one's socket."""
        uid = 0 if (self.root / runsc.DATA_FOLDER).exists() else _INNER_UID
        with contextlib.ExitStack() as opened:
            namespaces = {}
            for option, name in _NAMESPACES.items():
                namespaces[option] = os.open(f"1/ns/{name}", os.O_RDONLY, dir_fd=self.proc)
                opened.callback(os.close, namespaces[option])
            process = await asyncio.create_subprocess_exec(
                "nsenter",
                *(f"--{option}=/proc/self/fd/{descriptor}" for option, descriptor in namespaces.items()),
                f"--setuid={uid}",
                f"--setgid={uid}",
                *command,
                env={"PATH": SYSTEM_PATH},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=list(namespaces.values()),
                start_new_session=True,
            )
        assert process.stderr
        try:
            output = await _read_error(process.stderr)
            if await process.wait():
                raise MonitorError(output or "the sandbox ended")
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.communicate()


async def _read_error(stream: asyncio.StreamReader) -> str:
    """Read runsc's output, and return its two ends. It may print all of an object between what failed and why."""
    output, half = b"", _ERROR_OUTPUT_BYTES // 2
    while more := await stream.read(2**16):
        if _STACK not in output:
            text, stack, _ = (output + more).partition(_STACK)
            output = (text[:half] + b" ... " + text[-half:] if len(text) > _ERROR_OUTPUT_BYTES else text) + stack
    return _without_stack(output)


def _without_stack(output: bytes) -> str:
    """Decode runsc's output, without the stack of a Go panic."""
    return output.partition(_STACK)[0].decode(errors="replace").strip()
