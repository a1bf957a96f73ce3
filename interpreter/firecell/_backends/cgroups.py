"""Hard limits on memory and CPU, in either version of cgroups."""

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from firecell._backends import cgroup_delegation
from firecell._errors import BackendUnavailable
from firecell._models.machines import MachineSpec

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_CONTROLLERS = ("memory", "cpu", "cpuacct")
_UNIFIED = "unified"
_PERIOD_US = 100_000
_TCP_SHARE = 8


class Cgroup:
    """A cgroup of version 1, which is one folder in each hierarchy. Version 2 is a subclass."""

    # Each counter is a file, and the word before the number in it.
    cpu_counter, ns_per_count = ("cpuacct.usage", b""), 1
    kill_counter = ("memory.oom_control", b"oom_kill")
    usage_file, peak_file = "memory.usage_in_bytes", "memory.max_usage_in_bytes"
    _limit_file = "memory.limit_in_bytes"
    _quota_file = "cpu.cfs_quota_us"

    def __init__(self, paths: dict[str, Path]) -> None:
        self.paths = paths
        # Two controllers can share a hierarchy.
        self.folders = set(paths.values())

    @property
    def limits_cpu(self) -> bool:
        return self.file(self._quota_file).exists()

    def path_names(self) -> dict[str, str]:
        """Return its paths as JSON, for `group_at`."""
        return {controller: str(path) for controller, path in self.paths.items()}

    def make(self) -> Self:
        try:
            for folder in self.folders:
                folder.mkdir()
        except OSError:
            self.remove()
            raise
        return self

    def child(self, name: str) -> Self:
        return type(self)({controller: path / name for controller, path in self.paths.items()}).make()

    def limit(self, spec: MachineSpec) -> None:
        self.file(self._limit_file).write_text(f"{spec.memory_mb}M")
        self._set_if_there("memory.memsw.limit_in_bytes", f"{spec.memory_mb}M")
        # Version 1 counts TCP buffers apart, and only if they have a limit.
        self._set_if_there("memory.kmem.tcp.limit_in_bytes", f"{spec.memory_mb // _TCP_SHARE}M")
        if spec.cpus and self.limits_cpu:
            self.limit_cpu(spec.cpus)

    def limit_cpu(self, cpus: float) -> None:
        self.file("cpu.cfs_period_us").write_text(str(_PERIOD_US))
        self.file(self._quota_file).write_text(str(round(cpus * _PERIOD_US)))

    def admit(self, pid: int) -> None:
        """Move a process here, with all of its threads."""
        for folder in self.folders:
            (folder / "cgroup.procs").write_text(str(pid))

    def kill_all_on_oom(self) -> None:
        """Have a lack of memory kill every process of the group, where the version can."""
        self._set_if_there("memory.oom.group", "1")

    def join_files(self) -> list[Path]:
        """Return the files to which a process writes "0" to join. With one thread, `tasks` avoids a global lock."""
        return [folder / "tasks" for folder in self.folders]

    def counter(self, release: contextlib.ExitStack, name: str, label: bytes = b"") -> Callable[[], int]:
        """Return a reader of one counter. Its file stays open, so it works when the host is short of descriptors."""
        descriptor = release.enter_context(self.file(name).open("rb", buffering=0)).fileno()
        latest = 0

        def read() -> int:
            nonlocal latest
            with unless_removed():
                words = [b"", *os.pread(descriptor, 4096, 0).split()]
                latest = int(words[words.index(label) + 1])
            return latest

        return read

    def free_bytes(self) -> int:
        """Return the room below the memory limit, with the cached files that Linux would drop first."""
        with contextlib.suppress(OSError):
            counts = dict(line.split() for line in self.file("memory.stat").read_text().splitlines())
            used = (
                int(self.file(self.usage_file).read_text()) - int(counts["active_file"]) - int(counts["inactive_file"])
            )
            return int(self.file(self._limit_file).read_text()) - used
        return 0

    def remove(self) -> None:
        for folder in self.folders:
            # The supervisor removes a group that is still busy.
            with contextlib.suppress(OSError):
                folder.rmdir()

    def file(self, name: str) -> Path:
        return self.paths[name.partition(".")[0]] / name

    def _set_if_there(self, name: str, value: str) -> None:
        if (file := self.file(name)).exists():
            file.write_text(value)


class _UnifiedCgroup(Cgroup):
    cpu_counter, ns_per_count = ("cpu.stat", b"usage_usec"), 1000
    kill_counter = ("memory.events", b"oom_kill")
    usage_file, peak_file = "memory.current", "memory.peak"
    _limit_file = "memory.max"
    _quota_file = "cpu.max"

    def limit(self, spec: MachineSpec) -> None:
        self.file(self._limit_file).write_text(f"{spec.memory_mb}M")
        self._set_if_there("memory.swap.max", "0")
        if spec.cpus and self.limits_cpu:
            self.limit_cpu(spec.cpus)

    def limit_cpu(self, cpus: float) -> None:
        self.file(self._quota_file).write_text(f"{round(cpus * _PERIOD_US)} {_PERIOD_US}")

    def join_files(self) -> list[Path]:
        return [self.file("cgroup.procs")]

    def file(self, name: str) -> Path:
        return self.paths[_UNIFIED] / name


@contextlib.contextmanager
def unless_removed() -> Iterator[None]:
    """Ignore the error from a removed group. A supervisor may remove them before the host hears of a machine's end."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def group_at(paths: Mapping[str, str]) -> Cgroup:
    kind = _UnifiedCgroup if _UNIFIED in paths else Cgroup
    return kind({controller: Path(path) for controller, path in paths.items()})


def soft_limits(parent: Cgroup | None, before: list[str] | None = None) -> list[str]:
    """List the limits that `parent` cannot enforce. A backend that starts over may not have more than `before`."""
    soft = ["memory_mb", "cpus"] if parent is None else [] if parent.limits_cpu else ["cpus"]
    if before is not None and (lost := [name for name in soft if name not in before]):
        raise BackendUnavailable(f"firecell can no longer create the cgroups that held {', '.join(lost)}")
    return soft


def make_parent(name: str) -> Cgroup | None:
    """Create a group for sandboxes' groups, under any limit on this process. Return None if that is not allowed."""
    with contextlib.suppress(OSError, KeyError):
        own = _own_groups()
        if (_MOUNT / "cgroup.controllers").exists():
            return _make_unified(cgroup_delegation.prepare_parent(_MOUNT, _MOUNT / own[""]) / name)
        return Cgroup({one: (_MOUNT / one).resolve() / own[one] / name for one in _CONTROLLERS}).make()
    return None


def own_memory_limit() -> float:
    """Return the lowest memory limit, in bytes, of this process's group and those above it."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        own = _own_groups()
        for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
            # A container may be told its path on the host, and see its own group at the top.
            group = Path(own.get(controller, ""))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((_MOUNT / controller / folder / name).read_text()))
    return min(limits)


def _own_groups() -> dict[str, str]:
    """Return this process's groups by controller, whose name is empty for version 2."""
    lines = (line.split(":", 2) for line in _MEMBERSHIPS.read_text().splitlines())
    return {name: path.lstrip("/") for _, controllers, path in lines for name in controllers.split(",")}


def _make_unified(folder: Path) -> Cgroup:
    parent = _UnifiedCgroup({_UNIFIED: folder}).make()
    try:
        cgroup_delegation.enable_controllers(folder)
    except OSError:
        parent.remove()
        raise
    return parent
