"""A soft memory limit for hosts that allow no cgroups: read the sandbox's /proc, and kill its largest process."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NamedTuple

from firecell._backends.base import Measurement

_BUSY_INTERVAL_S = 0.02
_IDLE_INTERVAL_S = 0.25
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")
# Positions in /proc/PID/stat, counted from the field after the command's name.
_CPU_FIELDS = slice(11, 15)
_RESIDENT_FIELD = 21


class _Process(NamedTuple):
    pid: str
    cpu_ticks: int
    resident_bytes: int


class PollingMeter:
    def __init__(self, proc: int, storage: int, limit_bytes: int) -> None:
        self._proc = proc
        self._storage = storage
        self._limit_bytes = limit_bytes
        self._kills = 0
        self._peak_bytes = 0
        self._ticks_at_begin = 0
        self._timer = asyncio.get_running_loop().call_later(_IDLE_INTERVAL_S, self._poll, _IDLE_INTERVAL_S)

    def begin(self) -> None:
        self._peak_bytes = 0
        processes = self._poll(_BUSY_INTERVAL_S)
        self._ticks_at_begin = sum(process.cpu_ticks for process in processes)
        for process in processes:
            # Resets the peak that Linux keeps, which catches a spike between two polls.
            with contextlib.suppress(OSError), self._open(f"{process.pid}/clear_refs", os.O_WRONLY) as file:
                os.write(file, b"5")

    def end(self) -> Measurement:
        processes = self._poll(_IDLE_INTERVAL_S)
        ticks = sum(process.cpu_ticks for process in processes) - self._ticks_at_begin
        peaks = [self._kilobyte_field(process.pid, "status", b"VmHWM:") or 0 for process in processes]
        return Measurement(max(ticks, 0) * _TICK_MS, max([self._peak_bytes, *peaks]))

    def memory_kills(self) -> int:
        return self._kills

    def close(self) -> None:
        self._timer.cancel()

    def _poll(self, interval_s: float) -> list[_Process]:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(interval_s, self._poll, interval_s)
        processes = list(self._processes())
        disk = os.fstatvfs(self._storage)
        file_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        self._peak_bytes = max([self._peak_bytes, *(process.resident_bytes + file_bytes for process in processes)])
        # Resident sizes count shared pages many times over. The exact sum is slow, so it waits until it could matter.
        if file_bytes + sum(process.resident_bytes for process in processes) > self._limit_bytes:
            shares = {process.pid: self._share_bytes(process) for process in processes}
            if shares and file_bytes + sum(shares.values()) > self._limit_bytes:
                self._kill(max(shares, key=lambda pid: (pid != "1" or shares[pid] > self._limit_bytes, shares[pid])))
        return processes

    def _processes(self) -> Iterator[_Process]:
        for pid in filter(str.isdigit, os.listdir(self._proc)):
            # The name, which the process chooses, can hold brackets and spaces.
            if fields := self._read(f"{pid}/stat").rpartition(b")")[2].split():
                yield _Process(pid, sum(map(int, fields[_CPU_FIELDS])), int(fields[_RESIDENT_FIELD]) * _PAGE_BYTES)

    def _share_bytes(self, process: _Process) -> int:
        share = self._kilobyte_field(process.pid, "smaps_rollup", b"Pss:")
        return process.resident_bytes if share is None else share

    def _kill(self, pid: str) -> None:
        with contextlib.suppress(OSError), self._open(pid, os.O_RDONLY) as handle:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            self._kills += 1

    def _kilobyte_field(self, pid: str, name: str, label: bytes) -> int | None:
        lines = self._read(f"{pid}/{name}").split(b"\n")
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(label)), None)

    def _read(self, path: str) -> bytes:
        """Empty if the process has gone."""
        with contextlib.suppress(OSError), self._open(path, os.O_RDONLY) as file:
            return os.read(file, 8192)
        return b""

    @contextlib.contextmanager
    def _open(self, path: str, flags: int) -> Iterator[int]:
        descriptor = os.open(path, flags, dir_fd=self._proc)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
