"""End and remove what is below a warden and belongs to no kept machine: the template, the pool, half-done starts."""

import contextlib
import errno
import os
import select
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from firecell_guest._system import linux

_DYING_MS = 5000
_EMPTYING_S, _LOOK_AGAIN_S = 30.0, 0.02


def kill(handle: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        linux.pidfd_send_signal(handle, signal.SIGKILL)


def end_processes(guard_pid: int, kept_handles: Iterable[int]) -> None:
    """Spare each process that a kept handle refers to, with all that is below it."""
    spared = {_field(f"/proc/self/fdinfo/{handle}", "Pid") for handle in kept_handles}
    children, parent_of = defaultdict(list), {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        parent_of[pid] = _field(f"/proc/{pid}/status", "PPid")
        children[parent_of[pid]].append(pid)
    above_spared: set[str] = set()
    for pid in spared:
        while (pid := parent_of.get(pid, "")) and pid not in above_spared:
            above_spared.add(pid)
    guard = str(guard_pid)
    parents, handles = [guard], []
    for parent in parents:
        for pid in set(children[parent]) - spared:
            parents.append(pid)
            # The end of a namespace's first process would be the end of every machine in it.
            may_hold_machines = parent == guard or pid in above_spared
            if not may_hold_machines or _field(f"/proc/{pid}/status", "NSpid") != "1":
                handles += _handle_on_child(pid, parent)
    for handle in handles:
        kill(handle)
    for handle in handles:
        watch = select.poll()
        watch.register(handle, select.POLLIN)
        watch.poll(_DYING_MS)
        os.close(handle)


def remove_machine_folders(folders: Iterable[Path], kept: set[Path]) -> None:
    for place in {place for folder in folders for place in folder.glob("*")} - kept:
        with contextlib.suppress(OSError):
            if place.is_dir() and not place.is_symlink():
                shutil.rmtree(place)
            else:
                place.unlink()


def remove_empty_cgroups(groups: Iterable[Path]) -> bool:
    """False if one is still in use."""
    are_empty = True
    for group in list(groups):
        try:
            group.rmdir()
        except OSError as error:
            are_empty &= error.errno != errno.EBUSY
    return are_empty


def remove_cgroups_when_empty(parents: list[Path]) -> None:
    """Remove them with their children. If a warden was killed, the processes in them are still dying."""
    deadline = time.monotonic() + _EMPTYING_S
    for parent in parents:
        while not remove_empty_cgroups([*_folders_in(parent), parent]) and time.monotonic() < deadline:
            time.sleep(_LOOK_AGAIN_S)


def _folders_in(parent: Path) -> list[Path]:
    """The deepest first."""
    return [Path(folder, name) for folder, names, _ in os.walk(parent, topdown=False) for name in names]


def _handle_on_child(pid: str, parent: str) -> list[int]:
    """Empty if the number has passed to a stranger since it was read."""
    with contextlib.suppress(OSError):
        handle = linux.pidfd_open(int(pid))
        if _field(f"/proc/{pid}/status", "PPid") == parent:
            return [handle]
        os.close(handle)
    return []


def _field(path: str, name: str) -> str:
    """The last word of a line in a /proc file. Linux escapes newlines in a process's name, so none can forge one."""
    with contextlib.suppress(OSError):
        for line in Path(path).read_bytes().split(b"\n"):
            if line.startswith(f"{name}:".encode()):
                return line.split()[-1].decode()
    return ""
