"""End a kernel's processes, and leave those of the sandbox's other kernels alone."""

import signal
from collections.abc import Callable, Collection
from typing import NamedTuple

from firecell_guest._system import procfs

# A process can fork between a look and its signal. This many looks outrun all but code that is written to escape.
_MAX_LOOKS = 50


class _Ties(NamedTuple):
    parent: int
    session: int


def kill_trees(*leaders: int) -> None:
    _kill(lambda everyone: _families(leaders, everyone))


def kill_all_but(leaders: Collection[int]) -> None:
    if leaders:
        _kill(lambda everyone: everyone.keys() - _families(leaders, everyone))
    else:
        procfs.send_signal(-1, signal.SIGKILL)


def _kill(choose: Callable[[dict[int, _Ties]], set[int]]) -> None:
    """All are stopped first, since a child loses its tie to a parent that has been killed."""
    stopped: set[int] = set()
    for _ in range(_MAX_LOOKS):
        if not (new := choose(_everyone()) - stopped):
            break
        for pid in new:
            procfs.send_signal(pid, signal.SIGSTOP)
        stopped |= new
    for pid in stopped:
        procfs.send_signal(pid, signal.SIGKILL)


def _families(leaders: Collection[int], everyone: dict[int, _Ties]) -> set[int]:
    """The leaders, and then whoever is a member's child or in a session that a member leads."""
    followers: dict[int, list[int]] = {}
    for pid, ties in everyone.items():
        for head in ties:
            followers.setdefault(head, []).append(pid)
    members, unvisited = set(leaders), list(leaders)
    while unvisited:
        new = set(followers.get(unvisited.pop(), ())) - members
        members |= new
        unvisited += new
    return members & everyone.keys()


def _everyone() -> dict[int, _Ties]:
    return {
        pid: _Ties(int(fields[procfs.PARENT]), int(fields[procfs.SESSION]))
        for pid in procfs.other_pids()
        if (fields := procfs.stat_fields(pid))
    }
