"""Ending and removing what no kept machine needs below a supervisor: the template, the pool, half-done starts."""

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
from firecell_guest._wire import file_store

_DYING_MS = 5000
_EMPTYING_S, _POLL_S = 30.0, 0.02


def kill(handle: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        linux.pidfd_send_signal(handle, signal.SIGKILL)


def end_processes(supervisor_pid: int, kept_handles: Iterable[int]) -> None:
    """Kill the supervisor's descendants, but for each that a kept handle refers to and all that is below it."""
    spared = {_field(f"/proc/self/fdinfo/{handle}", "Pid") for handle in kept_handles}
    children, parent_of = defaultdict(list), {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        parent_of[pid] = _field(f"/proc/{pid}/status", "PPid")
        children[parent_of[pid]].append(pid)
    above_spared: set[str] = set()
    for pid in spared:
        while (pid := parent_of.get(pid, "")) and pid not in above_spared:
            above_spared.add(pid)
    supervisor = str(supervisor_pid)
    parents, handles = [supervisor], []
    for parent in parents:
        for pid in set(children[parent]) - spared:
            parents.append(pid)
            # The end of a namespace's first process would be the end of every machine in it.
            may_hold_machines = parent == supervisor or pid in above_spared
            if not may_hold_machines or _field(f"/proc/{pid}/status", "NSpid") != "1":
                handles += _open_child(pid, parent)
    for handle in handles:
        kill(handle)
    for handle in handles:
        watch = select.poll()
        watch.register(handle, select.POLLIN)
        watch.poll(_DYING_MS)
        os.close(handle)


def remove_machine_folders(folders: Iterable[Path], kept: set[Path]) -> None:
    stores = {path.with_name(path.name + file_store.SUFFIX) for path in kept}
    for path in {path for folder in folders for path in folder.glob("*")} - kept - stores:
        with contextlib.suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def remove_empty_cgroups(groups: Iterable[Path]) -> bool:
    """Remove these cgroups. Return False if one is still in use."""
    are_empty = True
    for group in list(groups):
        try:
            group.rmdir()
        except OSError as error:
            are_empty &= error.errno != errno.EBUSY
    return are_empty


def remove_cgroups_when_empty(parents: list[Path]) -> None:
    """Remove these cgroups and their children. If a supervisor was killed, the processes in them are still dying."""
    deadline = time.monotonic() + _EMPTYING_S
    for parent in parents:
        while not remove_empty_cgroups([*_folders_in(parent), parent]) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def _folders_in(parent: Path) -> list[Path]:
    """List the folders below one, the deepest first."""
    return [Path(folder, name) for folder, names, _ in os.walk(parent, topdown=False) for name in names]


def _open_child(pid: str, parent: str) -> list[int]:
    """Return a pidfd of a child, or none if its pid has passed to another process since it was read."""
    with contextlib.suppress(OSError):
        handle = linux.pidfd_open(int(pid))
        if _field(f"/proc/{pid}/status", "PPid") == parent:
            return [handle]
        os.close(handle)
    return []


def _field(path: str, name: str) -> str:
    """Return the last word of a line in /proc. No process's name can forge a line, as Linux escapes newlines."""
    with contextlib.suppress(OSError):
        for line in Path(path).read_bytes().split(b"\n"):
            if line.startswith(f"{name}:".encode()):
                return line.split()[-1].decode()
    return ""
