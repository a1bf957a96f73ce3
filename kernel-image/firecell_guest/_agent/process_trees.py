"""Killing one kernel's or command's processes, and leaving those of the others alone."""

import signal
from collections.abc import Callable, Collection

from firecell_guest._system import procfs

# A process can fork between a scan and its signal. This many scans outrun all but code that is written to escape.
_MAX_SCANS = 50

# Each process's parent and session, by its pid.
_Processes = dict[int, tuple[int, int]]


def kill_trees(*leaders: int) -> None:
    _kill(lambda processes: _trees(leaders, processes))


def kill_all_but(leaders: Collection[int]) -> None:
    if leaders:
        _kill(lambda processes: processes.keys() - _trees(leaders, processes))
    else:
        procfs.send_signal(-1, signal.SIGKILL)


def _kill(choose: Callable[[_Processes], set[int]]) -> None:
    """Stop the chosen processes and only then kill them, since a child loses its link to a killed parent."""
    stopped: set[int] = set()
    for _ in range(_MAX_SCANS):
        if not (new := choose(_all_processes()) - stopped):
            break
        for pid in new:
            procfs.send_signal(pid, signal.SIGSTOP)
        stopped |= new
    for pid in stopped:
        procfs.send_signal(pid, signal.SIGKILL)


def _trees(leaders: Collection[int], processes: _Processes) -> set[int]:
    """Return the leaders, and then each process that is a member's child or in a session that a member leads."""
    followers: dict[int, list[int]] = {}
    for pid, links in processes.items():
        for head in links:
            followers.setdefault(head, []).append(pid)
    members, unvisited = set(leaders), list(leaders)
    while unvisited:
        new = set(followers.get(unvisited.pop(), ())) - members
        members |= new
        unvisited += new
    return members & processes.keys()


def _all_processes() -> _Processes:
    return {
        pid: (int(fields[procfs.PARENT]), int(fields[procfs.SESSION]))
        for pid in procfs.other_pids()
        if (fields := procfs.stat_fields(pid))
    }
