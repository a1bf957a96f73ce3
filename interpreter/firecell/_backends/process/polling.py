"""A soft memory limit for hosts that allow no cgroups: it polls the sandbox's /proc, and kills as Linux would."""

import asyncio
import contextlib
import math
import os
import threading
import time
from typing import ClassVar

from firecell._backends.base import Measurement
from firecell._backends.procfs import ProcessStat, ProcFs
from firecell._util.threads import run_in_thread

_BUSY_INTERVAL_S = 0.02
_IDLE_INTERVAL_S = 0.25
# After each look, rest this many times as long as it took. A sandbox with many processes is looked at less often.
_REST_FACTOR = 10
_LONGEST_SUM_S = 5.0
# Sandboxes in which nothing has happened since the last look share this many looks a second.
_STILL_POLLS_PER_S = 50
_LONGEST_REST_S = 10.0


class PollingMeter:
    _open: ClassVar[set["PollingMeter"]] = set()

    def __init__(self, proc: int, storage: int, limit_bytes: int) -> None:
        self._proc = ProcFs(proc)
        self._storage = storage
        self._limit_bytes = limit_bytes
        self._kills = 0
        self._peak_bytes = 0
        self._cpu_at_begin_ms = 0.0
        self._next_sum_at = 0.0
        self._last_seen: tuple[list[ProcessStat], int] = [], 0
        self._open.add(self)
        self._timer = asyncio.get_running_loop().call_later(_IDLE_INTERVAL_S, self._poll, _IDLE_INTERVAL_S)

    def begin(self) -> None:
        self._peak_bytes = 0
        processes = self._poll(_BUSY_INTERVAL_S)
        self._cpu_at_begin_ms = sum(process.cpu_ms for process in processes)
        for process in processes:
            self._proc.reset_peak(process)

    def end(self) -> Measurement:
        # What the cell has left running may be only about to begin.
        processes = self._poll(_IDLE_INTERVAL_S, is_timed=False)
        cpu_ms = sum(process.cpu_ms for process in processes) - self._cpu_at_begin_ms
        # The peak that Linux keeps catches a spike between two polls.
        return Measurement(max(cpu_ms, 0), max([self._peak_bytes, *map(self._proc.peak_bytes, processes)]))

    def memory_kills(self) -> int:
        return self._kills

    async def free_bytes(self) -> int:
        processes, room = self._proc.processes(), self._limit_bytes - self._file_bytes()
        if (resident := sum(process.resident_bytes for process in processes)) < room / 2:
            return room - resident

        def sum_shares() -> int:
            with contextlib.closing(proc):
                return sum(map(proc.share_bytes, processes))

        proc = self._proc.duplicate()
        return room - await run_in_thread(sum_shares)

    def close(self) -> None:
        self._open.discard(self)
        self._timer.cancel()

    def _poll(self, interval_s: float, is_timed: bool = True) -> list[ProcessStat]:
        started = time.thread_time()
        processes = self._proc.processes()
        file_bytes = self._file_bytes()
        self._peak_bytes = max([self._peak_bytes, *(process.resident_bytes + file_bytes for process in processes)])
        room = self._limit_bytes - file_bytes
        # Resident sizes count shared pages many times over. The exact sum is slow, so it waits until it could matter.
        if sum(process.resident_bytes for process in processes) > room and time.monotonic() >= self._next_sum_at:
            with contextlib.suppress(OSError, RuntimeError):
                self._start_enforcing(processes, room)
        self._timer.cancel()
        rest_s = max(interval_s, _REST_FACTOR * (time.thread_time() - started))
        seen, self._last_seen = self._last_seen, (processes, file_bytes)
        if is_timed and interval_s == _IDLE_INTERVAL_S and seen == self._last_seen:
            rest_s = max(rest_s, min(len(self._open) / _STILL_POLLS_PER_S, _LONGEST_REST_S))
        self._timer = asyncio.get_running_loop().call_later(rest_s, self._poll, interval_s)
        return processes

    def _file_bytes(self) -> int:
        disk = os.fstatvfs(self._storage)
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def _start_enforcing(self, processes: list[ProcessStat], room: int) -> None:
        # The thread has its own descriptor, because the machine may close ours at any time.
        thread = threading.Thread(target=self._enforce, args=(self._proc.duplicate(), processes, room), daemon=True)
        self._next_sum_at = time.monotonic() + _LONGEST_SUM_S
        thread.start()

    def _enforce(self, proc: ProcFs, processes: list[ProcessStat], room: int) -> None:
        started = time.thread_time()
        with contextlib.closing(proc):
            shares = {process: proc.share_bytes(process) for process in processes}
            if sum(shares.values()) > room:
                victim = max(shares, key=lambda one: self._badness(proc, one, shares[one]))
                # If a fork ends in the middle of a sum, the pages that it shared are counted twice.
                if sum(map(proc.share_bytes, processes)) > room:
                    # Counted first: the news of the death can reach the event loop before this thread runs again.
                    self._kills += 1
                    proc.kill(victim)
        self._next_sum_at = time.monotonic() + _REST_FACTOR * (time.thread_time() - started)

    def _badness(self, proc: ProcFs, process: ProcessStat, share_bytes: int) -> tuple[bool, float]:
        """Rank a process as Linux does, by its memory and its adjustment. The agent is spared, unless it is the hog."""
        if share_bytes > self._limit_bytes and process.pid == "1":
            return True, math.inf
        return process.pid != "1", share_bytes + proc.oom_score_adj(process) * self._limit_bytes / 1000
