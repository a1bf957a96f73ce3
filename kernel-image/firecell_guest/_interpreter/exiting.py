"""Ending a kernel or a script as an interpreter's exit would, as far as its files and objects can tell."""

import atexit
import contextlib
import gc
import io
import sys
import types
import weakref
from typing import Any

from firecell_guest._system import linux

# A finalizer may use these, and they have none of their own.
_KEPT = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, str, bytes, int, float)

_watches: list[weakref.ref[types.ModuleType]] = []


def remove_kernel_exit_handlers(app: Any) -> None:
    """Remove the exit handlers that wait for the kernel's threads and sockets."""
    atexit.unregister(app.close)
    atexit.unregister(app.iopub_thread.stop)


def prepare_exit() -> None:
    """Run the exit handlers, of which IPython's drops the variables, and flush the files that are still open."""
    # First too, since a handler may hang until the kernel is killed.
    _flush_files()
    atexit._run_exitfuncs()
    gc.collect()
    _flush_files()


def _flush_files() -> None:
    # A real exit would also visit the whole warm heap, which takes many times as long.
    for one in gc.get_objects():
        if type(one) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                one.flush()
    linux.flush_c_streams()


def finalize_at_exit(folder: str) -> None:
    """Finalize the variables of this folder's modules at exit. A warm cache, as of `typing`, may keep them alive."""
    atexit.register(_arm, f"{folder}/")


def _arm(prefix: str) -> None:
    modules = [vars(one) for one in list(sys.modules.values()) if type(one) is types.ModuleType]
    own = [namespace for namespace in modules if str(namespace.get("__file__")).startswith(prefix)]
    # Python lets go of `__main__` after the last exit handler, when daemon threads have stopped and imports still work.
    _watches.append(weakref.ref(sys.modules["__main__"], lambda _: _finalize(own)))


def _finalize(namespaces: list[dict[str, Any]]) -> None:
    for namespace in namespaces:
        for name in reversed(list(namespace)):
            if not (name.startswith("__") or issubclass(type(namespace.get(name)), _KEPT)):
                namespace.pop(name, None)
    gc.collect()
    _flush_files()
