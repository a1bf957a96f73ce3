"""Ending a kernel as an interpreter's exit would, as far as its files can tell."""

import atexit
import contextlib
import gc
import io
from typing import Any

from firecell_guest._system import linux


def remove_kernel_exit_handlers(app: Any) -> None:
    """Remove the exit handlers that wait for the kernel's threads and sockets."""
    atexit.unregister(app.close)
    atexit.unregister(app.iopub_thread.stop)


def prepare_exit() -> None:
    """Run the exit handlers, of which IPython's drops the variables, and flush the files that are still open."""
    # First too, since a handler may hang until the kernel is killed.
    flush_files()
    atexit._run_exitfuncs()
    gc.collect()
    flush_files()


def flush_files() -> None:
    # A real exit would also visit the whole warm heap, which takes many times as long.
    for one in gc.get_objects():
        if type(one) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                one.flush()
    linux.flush_c_streams()
