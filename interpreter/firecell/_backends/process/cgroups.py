"""Hard limits on memory and CPU with cgroup v1, where this process may create groups below its own."""

import contextlib
from pathlib import Path

from firecell._backends.base import Measurement, Shape

_MOUNT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "cpu", "cpuacct")
_PERIOD_US = 100_000


class Cgroup:
    """One group in each hierarchy. It is also the Meter of the machine that is in it."""

    def __init__(self, paths: dict[str, Path]) -> None:
        self._paths = paths
        self._cpu_at_begin_ns = 0
        # Two controllers can share a hierarchy.
        self.folders = set(paths.values())
        try:
            for folder in self.folders:
                folder.mkdir()
        except OSError:
            self.remove()
            raise

    def child(self, name: str) -> "Cgroup":
        return Cgroup({controller: path / name for controller, path in self._paths.items()})

    def limit(self, shape: Shape) -> None:
        self._file("memory.limit_in_bytes").write_text(f"{shape.memory_mb}M")
        if (with_swap := self._file("memory.memsw.limit_in_bytes")).exists():
            with_swap.write_text(f"{shape.memory_mb}M")
        if shape.cpus:
            self._file("cpu.cfs_period_us").write_text(str(_PERIOD_US))
            self._file("cpu.cfs_quota_us").write_text(str(round(shape.cpus * _PERIOD_US)))

    def entrances(self) -> list[Path]:
        """Files to which a process writes "0" to join. With one thread, `tasks` spares it a wait for a global lock."""
        return [folder / "tasks" for folder in self.folders]

    def begin(self) -> None:
        self._file("memory.max_usage_in_bytes").write_text("0")
        self._cpu_at_begin_ns = int(self._file("cpuacct.usage").read_text())

    def end(self) -> Measurement:
        cpu_ns = int(self._file("cpuacct.usage").read_text()) - self._cpu_at_begin_ns
        return Measurement(cpu_ns / 1e6, int(self._file("memory.max_usage_in_bytes").read_text()))

    def memory_kills(self) -> int:
        counters = dict(line.split() for line in self._file("memory.oom_control").read_text().splitlines())
        return int(counters["oom_kill"])

    def remove(self) -> None:
        for folder in self.folders:
            # The warden removes a group that is still busy.
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _file(self, name: str) -> Path:
        return self._paths[name.partition(".")[0]] / name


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
        return Cgroup(paths)
    except OSError:
        return None
