"""Killing or stopping some of the sandbox's processes. /proc hides frozen copies of kernels, so they are left alone."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator

from firecell_guest._agent.tasks import first_readable
from firecell_guest._system import linux, procfs

# A process can fork between a scan and its signal. This many scans outrun all but code that is written to escape.
_MAX_SCANS = 50
_STOPPING_S, _STOPPING_POLL_S = 2.0, 0.0002

# Each process's parent and session, by its pid.
_Processes = dict[int, tuple[int, int]]

# The same for each monitor of `sudo`, which counts as its caller's child although it is the agent's.
_adopted: _Processes = {}


def adopt(monitor: int, caller: int) -> None:
    _adopted[monitor] = caller, procfs.session_of(caller) or caller


def on_exit(pid: int) -> None:
    _adopted.pop(pid, None)


def monitors() -> Collection[int]:
    return _adopted.keys()


def with_sudo(sessions: set[int]) -> set[int]:
    """Add to some sessions those that `sudo` has begun from them."""
    found = set(sessions)
    for monitor, (_, session) in _adopted.items():
        if session in found:
            found.add(monitor)
    return found


def under_sudo(sessions: set[int]) -> set[int]:
    """Return the processes that `sudo` has started from some sessions, without their monitors."""
    begun = with_sudo(sessions) - sessions
    return _trees(begun, _all_processes()) - begun if begun else set()


def kill_trees(*leaders: int) -> None:
    _kill(lambda processes: _trees(leaders, processes))


def kill_all_but(leaders: Collection[int], spares_hidden: bool) -> None:
    if leaders or spares_hidden:
        _kill(lambda processes: processes.keys() - _trees(leaders, processes))
    else:
        procfs.send_signal(-1, signal.SIGKILL)


async def end_all_but(leaders: Collection[int]) -> None:
    """Kill all other processes, and wait until they have closed their files."""
    for pid in _kill(lambda processes: processes.keys() - _trees(leaders, processes)):
        with contextlib.suppress(ProcessLookupError):
            handle = linux.pidfd_open(pid)
            try:
                await first_readable(handle)
            finally:
                os.close(handle)


def all_but(leaders: Collection[int]) -> set[int]:
    processes = _all_processes()
    return processes.keys() - _trees(leaders, processes)


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """Stop all processes until the block ends. One that was stopped already stays so."""
    before = stopped_pids()
    try:
        stop_all()
        yield
    finally:
        continue_all_but(before)


def stop_all() -> None:
    """Stop all processes, each after its parent, or a shell would take its job for suspended."""
    began_at = time.monotonic()
    while (waited_s := time.monotonic() - began_at) < _STOPPING_S:
        if not (running := {pid: parent for pid, (parent, _) in _all_processes().items() if _is_running(pid)}):
            break
        for pid, parent in running.items():
            if parent not in running or waited_s > _STOPPING_S / 2:
                procfs.send_signal(pid, signal.SIGSTOP)
        time.sleep(_STOPPING_POLL_S)


def stopped_pids() -> set[int]:
    return {pid for pid in procfs.other_pids() if procfs.stat_fields(pid)[:1] == [b"T"]}


def continue_all_but(stopped: Collection[int]) -> None:
    """Continue processes, each before its parent."""
    parents = {pid: parent for pid, (parent, _) in _all_processes().items()}
    order = [pid for pid, parent in parents.items() if parent not in parents]
    for head in order:
        order += [pid for pid, parent in parents.items() if parent == head]
    for pid in reversed(order):
        if pid not in stopped:
            procfs.send_signal(pid, signal.SIGCONT)


def _is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        states = (procfs.stat_fields(thread, f"/proc/{pid}/task")[:1] for thread in procfs.pids(f"/proc/{pid}/task"))
        return any(state and state[0] not in b"TtZX" for state in states)
    return False


def _kill(choose: Callable[[_Processes], set[int]]) -> set[int]:
    """Stop the chosen processes and only then kill them, since a child loses its link to a killed parent."""
    chosen: set[int] = set()
    for _ in range(_MAX_SCANS):
        if not (new := choose(_all_processes()) - chosen):
            break
        for pid in new:
            procfs.send_signal(pid, signal.SIGSTOP)
        chosen |= new
    for pid in chosen:
        procfs.send_signal(pid, signal.SIGKILL)
    return chosen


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
        pid: _adopted.get(pid) or (int(fields[procfs.PARENT]), int(fields[procfs.SESSION]))
        for pid in procfs.other_pids()
        if (fields := procfs.stat_fields(pid))
    }
