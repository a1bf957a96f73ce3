"""What a sandbox's processes and files take at this moment."""

import asyncio
import os
import time

from firecell_guest._system import procfs
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.layout import HOME

# Linux counts CPU time in hundredths of a second, so a rate needs a span to be read over.
_SPAN_S = 0.1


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
    """Return the CPU ticks and resident pages of all processes.

    The agent's time counts, since it holds that of the commands that have ended. Its memory does not.
    """
    ticks = pages = 0
    for pid in procfs.pids():
        if fields := procfs.stat_fields(pid):
            ticks += sum(map(int, fields[procfs.CPU_TICKS]))
            pages += int(fields[procfs.RESIDENT_PAGES]) * (pid != 1)
    return ticks, pages
