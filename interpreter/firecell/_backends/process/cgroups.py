"""Hard limits on memory and CPU with cgroup v1, where this process may create groups below its own."""

import contextlib
import os
from pathlib import Path

from firecell._backends.base import Measurement, Shape

_MOUNT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "cpu", "cpuacct")
_PERIOD_US = 100_000
_TCP_SHARE = 8


class Cgroup:
    """One group in each hierarchy."""

    def __init__(self, paths: dict[str, Path]) -> None:
        self.paths = paths
        # Two controllers can share a hierarchy.
        self.folders = set(paths.values())

    def make(self) -> "Cgroup":
        try:
            for folder in self.folders:
                folder.mkdir()
        except OSError:
            self.remove()
            raise
        return self

    def child(self, name: str) -> "Cgroup":
        return Cgroup({controller: path / name for controller, path in self.paths.items()}).make()

    def limit(self, shape: Shape) -> None:
        self.file("memory.limit_in_bytes").write_text(f"{shape.memory_mb}M")
        if (with_swap := self.file("memory.memsw.limit_in_bytes")).exists():
            with_swap.write_text(f"{shape.memory_mb}M")
        # Version 1 counts TCP buffers apart, and only if they have a limit.
        if (buffers := self.file("memory.kmem.tcp.limit_in_bytes")).exists():
            buffers.write_text(f"{shape.memory_mb // _TCP_SHARE}M")
        if shape.cpus:
            self.file("cpu.cfs_period_us").write_text(str(_PERIOD_US))
            self.file("cpu.cfs_quota_us").write_text(str(round(shape.cpus * _PERIOD_US)))

    def entrances(self) -> list[Path]:
        """Files to which a process writes "0" to join. With one thread, `tasks` spares it a wait for a global lock."""
        return [folder / "tasks" for folder in self.folders]

    def remove(self) -> None:
        for folder in self.folders:
            # The warden removes a group that is still busy.
            with contextlib.suppress(OSError):
                folder.rmdir()

    def file(self, name: str) -> Path:
        return self.paths[name.partition(".")[0]] / name


class CgroupMeter:
    """Its files stay open, so that reading them cannot fail when the host is short of descriptors."""

    def __init__(self, group: Cgroup, release: contextlib.ExitStack) -> None:
        self._peak, self._cpu, self._oom = (
            release.enter_context(group.file(name).open("r+b", buffering=0)).fileno()
            for name in ("memory.max_usage_in_bytes", "cpuacct.usage", "memory.oom_control")
        )
        self._cpu_at_begin_ns = 0

    def begin(self) -> None:
        os.pwrite(self._peak, b"0", 0)
        self._cpu_at_begin_ns = int(_read(self._cpu))

    def end(self) -> Measurement:
        return Measurement((int(_read(self._cpu)) - self._cpu_at_begin_ns) / 1e6, int(_read(self._peak)))

    def memory_kills(self) -> int:
        return int(dict(line.split() for line in _read(self._oom).splitlines())[b"oom_kill"])


def _read(descriptor: int) -> bytes:
    return os.pread(descriptor, 4096, 0)


def make_parent(name: str) -> Cgroup | None:
    """Create a group for sandboxes' groups, below our own so that our limits cover them. None if we may not."""
    paths = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for controller in set(controllers.split(",")).intersection(_CONTROLLERS):
            paths[controller] = (_MOUNT / controller).resolve() / own.lstrip("/") / name
    if len(paths) < len(_CONTROLLERS):
        return None
    try:
        return Cgroup(paths).make()
    except OSError:
        return None
