"""Freezing a sandbox from the host, with SIGSTOP.

Unlike a cgroup's freezer it needs no privilege, and SIGKILL still works, which version 1's holds back. But a process
can set a timer to send it SIGCONT, so whoever keeps a sandbox frozen must call `has_run` from time to time.
"""

import asyncio
import signal
import time
from collections.abc import Collection

from firecell._backends.procfs import ProcessState, ProcFs

_AGENT = 1
_ORDERLY_S, _LONGEST_S = 1.0, 5.0
_SHORTEST_POLL_S = 0.001


class Freezer:
    """The agent stops first and goes on last, so it is stopped whenever a freeze or a thaw is half done."""

    def __init__(self, proc: ProcFs) -> None:
        self._proc: ProcFs | None = proc
        self._cpu_times: set[tuple[int, float]] = set()

    @property
    def is_alive(self) -> bool:
        return (agent := self._states().get(_AGENT)) is not None and not agent.has_ended

    @property
    def is_frozen(self) -> bool:
        return (agent := self._states().get(_AGENT)) is not None and agent.is_stopped

    @property
    def is_intact(self) -> bool:
        """Whether the agent and its children, among which are the kernels, are all stopped, and none was killed."""
        states = self._states()
        return _AGENT in states and all(one.is_stopped for one in states.values() if one.parent <= _AGENT)

    async def freeze(self) -> list[int]:
        """Stop every process, and return the pids of those that were stopped already.

        A child is stopped only after its parent, or a shell would take its job for suspended.
        """
        began_at, quiet_scans = time.monotonic(), 0
        signalled: set[int] = set()
        found_stopped = []
        # One scan can miss a child whose parent stops just after forking it.
        while quiet_scans < 2 and (waited_s := time.monotonic() - began_at) < _LONGEST_S:
            states, is_late = self._states(), waited_s > _ORDERLY_S
            # One that waits in Linux, as for a child of `vfork`, stops when it comes out.
            running = {pid for pid, one in states.items() if not (one.is_still or (is_late and one.is_blocked))}
            # Even one that has ended, since its other threads may run on.
            due = running | (states.keys() - signalled)
            for pid in due:
                if is_late or states[pid].parent not in running:
                    if states[pid].is_stopped and pid not in signalled:
                        found_stopped.append(pid)
                    self._signal(pid, signal.SIGSTOP)
                    signalled.add(pid)
            quiet_scans = 0 if due else quiet_scans + 1
            await asyncio.sleep(max(_SHORTEST_POLL_S, waited_s / 10) if due else 0)
        self.has_run()
        return sorted(found_stopped)

    def thaw(self, stay_stopped: Collection[int] = ()) -> None:
        """Continue the processes, each before its parent."""
        states = self._states()
        children: dict[int, list[int]] = {}
        for pid, state in states.items():
            children.setdefault(state.parent if state.parent in states else 0, []).append(pid)
        order = list(children.get(0, ()))
        for pid in order:
            order += children.get(pid, ())
        for pid in reversed(order):
            if pid == _AGENT or pid not in stay_stopped:
                self._signal(pid, signal.SIGCONT)

    def has_run(self) -> bool:
        """Return whether a process has started or used the CPU since the last call. If so, stop them all again."""
        before, self._cpu_times = self._cpu_times, {(pid, one.cpu_ms) for pid, one in self._states().items()}
        if self._cpu_times <= before:
            return False
        for pid, _ in sorted(self._cpu_times):
            self._signal(pid, signal.SIGSTOP)
        return True

    def close(self) -> None:
        """Do nothing from now on, since the number of the descriptor may pass to another sandbox's /proc."""
        self._proc = None

    def _states(self) -> dict[int, ProcessState]:
        return self._proc.states() if self._proc else {}

    def _signal(self, pid: int, number: signal.Signals) -> None:
        if self._proc:
            self._proc.send_signal(str(pid), number)
