"""The host's bound on a sandbox, gVisor included, in either version of cgroups."""

import contextlib
import dataclasses
from pathlib import Path

from firecell._backends.base import Shape
from firecell._backends.process import cgroups

_MOUNT = Path("/sys/fs/cgroup")
_UNIFIED = "unified"
_PERIOD_US = 100_000
# For gVisor, the warm interpreter, and what a cell takes between two looks of the agent, which holds the limit itself.
_OWN_MEMORY_MB, _OWN_MEMORY_SHARE = 512, 8


def bound_mb(limit_mb: int) -> int:
    return limit_mb + limit_mb // _OWN_MEMORY_SHARE + _OWN_MEMORY_MB


class Group(cgroups.Cgroup):
    """Version 1."""

    # Each is a file, and the word before the number in it.
    cpu_counter, ns_per_count = ("cpuacct.usage", b""), 1
    kill_counter = ("memory.oom_control", b"oom_kill")

    def bound(self, shape: Shape) -> None:
        self.limit(dataclasses.replace(shape, memory_mb=bound_mb(shape.memory_mb)))


class _UnifiedGroup(Group):
    cpu_counter, ns_per_count = ("cpu.stat", b"usage_usec"), 1000
    kill_counter = ("memory.events", b"oom_kill")

    def limit(self, shape: Shape) -> None:
        self.file("memory.max").write_text(f"{shape.memory_mb}M")
        self.file("memory.oom.group").write_text("1")
        if (swap := self.file("memory.swap.max")).exists():
            swap.write_text("0")
        if shape.cpus:
            self.file("cpu.max").write_text(f"{round(shape.cpus * _PERIOD_US)} {_PERIOD_US}")

    def entrances(self) -> list[Path]:
        return [self.file("cgroup.procs")]

    def file(self, name: str) -> Path:
        return self.paths[_UNIFIED] / name


def group_at(paths: dict[str, Path]) -> Group:
    return _UnifiedGroup(paths) if _UNIFIED in paths else Group(paths)


def make_parent(name: str) -> Group | None:
    """Create a group for sandboxes' groups. None if we may not."""
    if not (_MOUNT / "cgroup.controllers").exists():
        made = cgroups.make_parent(name)
        return Group(made.paths) if made else None
    # At the top, because a version 2 group that holds processes, as our own does, can limit no children.
    parent = _UnifiedGroup({_UNIFIED: _MOUNT / name})
    with contextlib.suppress(OSError):
        parent.make()
        for folder in (_MOUNT, _MOUNT / name):
            (folder / "cgroup.subtree_control").write_text("+cpu +memory")
        return parent
    parent.remove()
    return None
