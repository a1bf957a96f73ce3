"""What a sandbox's processes and files take at this moment."""

import asyncio
import contextlib
import os
import time

from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.layout import HOME

# Linux counts CPU time in hundredths of a second, so a rate needs a span to be read over.
_SPAN_S = 0.1
# In /proc/PID/stat, counted from the field after the command's name. Those of reaped children are among the times.
_TIMES, _RESIDENT_PAGES = slice(11, 15), 21


async def serve(stream: FrameStream, request: object) -> None:
    started, (ticks_before, _) = time.monotonic(), _totals()
    await asyncio.sleep(_SPAN_S)
    ticks, pages = _totals()
    disk = os.statvfs(HOME)
    value = {
        "cpus_busy": max(0, ticks - ticks_before) / os.sysconf("SC_CLK_TCK") / (time.monotonic() - started),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "disk_bytes": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    }
    await stream.write_json(Kind.REPLY, {"value": value})


def _totals() -> tuple[int, int]:
    """The agent's time counts, since it holds that of the commands that have ended. Its memory does not."""
    ticks = pages = 0
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as status:
            fields = status.read(2048).rpartition(b")")[2].split()
            ticks += sum(map(int, fields[_TIMES]))
            pages += int(fields[_RESIDENT_PAGES]) * (pid != "1")
    return ticks, pages
