"""Running vl-convert in a process of its own, which lasts for one chart.

In the kernel, its threads would prevent the forks that undo a cell, and its crash would lose every variable.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import time
from typing import Any

from firecell_guest._results.charts.model import Unreadable
from firecell_guest._system import linux, procfs
from firecell_guest._system.renderer_command import RENDERER_COMMAND

MAX_SECONDS = 15
MAX_BYTES = 512 * 2**20

_ENVIRONMENT = {"TZ": "UTC", "TOKIO_WORKER_THREADS": "1"}
_POLL_S = 0.05
_MAX_SHARED_BYTES = 2**30
_FAILED = "transformed data"


def render(request: dict[str, Any]) -> Any:
    """Return what `renderer.render` does, or raise Unreadable."""
    found = importlib.util.find_spec("vl_convert")
    if not (found and found.origin and found.submodule_search_locations):
        raise Unreadable(f"{_FAILED} (needs vl-convert-python)")
    request = {**request, "packages": os.path.dirname(os.path.dirname(found.origin)), "seconds": MAX_SECONDS}
    try:
        # A file, unlike a pipe, needs no feeding while the child is watched.
        with open(linux.memfd_create("chart", os.MFD_CLOEXEC), "w+b") as given, procfs.sparing_others():
            given.write(f"{_shared_bytes()}\n{json.dumps(request)}".encode())
            given.seek(0)
            return json.loads(_output(given.fileno()))
    except (OSError, ValueError):
        raise Unreadable(_FAILED) from None


def _shared_bytes() -> int:
    """Return a bound on the part of this kernel's resident size that does not count against its sandbox's limit."""
    pages = procfs.stat_fields(os.getpid())[procfs.RESIDENT_PAGES :][:1]
    return min(int(pages[0]) * os.sysconf("SC_PAGE_SIZE"), _MAX_SHARED_BYTES) if pages else 0


def _output(stdin: int) -> bytes:
    deadline, pipe, null = time.monotonic() + MAX_SECONDS, subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(RENDERER_COMMAND, stdin=stdin, stdout=pipe, stderr=null, cwd="/", env=_ENVIRONMENT) as child:
        try:
            procfs.set_oom_score(procfs.FIRST_TO_GO, child.pid)
            while time.monotonic() < deadline and procfs.anonymous_bytes(child.pid) < MAX_BYTES:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return child.communicate(timeout=_POLL_S)[0]
            raise Unreadable(_FAILED)
        finally:
            child.kill()
            child.wait()
