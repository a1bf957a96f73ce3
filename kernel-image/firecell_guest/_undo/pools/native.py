"""Stops the thread pools of native libraries before a fork, and refuses any thread that is not known to be safe."""

import contextlib
import ctypes
import functools
import gc
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from firecell_guest._undo.pools import glibc
from firecell_guest._undo.pools.threads import native_ids

# These have handlers for a fork, by which they end their threads or start new ones in the child.
_HANDLE_FORKS = re.compile(r"lib\w*openblas|pypocketfft|pyduccfft|workqueue\.cpython")
_OPENMP = re.compile(r"lib[gi]?omp5?\b")
# jemalloc does without its threads in a child. Polars starts the other as it is imported, and never waits for it.
_DISPENSABLE_NAMES = ("jemalloc_bg_thd", "polars-ooc-clea")
_TITLES = {"_polars": "Polars", "polars": "Polars", "_duckdb": "DuckDB", "libzmq": "ZeroMQ", "libpython": "Python"}
_THREADS_OF_A_ZMQ_CONTEXT = 2
_OMP_PAUSE_SOFT = 1
_ARROW_POOLS = ("_ZN5arrow8internal16GetCpuThreadPoolEv", "_ZN5arrow2io8internal15GetIOThreadPoolEv")
_ARROW_COUNT_TASKS = "_ZN5arrow8internal10ThreadPool11GetNumTasksEv"
_SETTLE_TIMEOUT_S, _POLL_S = 0.25, 0.0005

# Those through which DuckDB's threads were last stopped. To find them takes a pass over the heap.
_connections: weakref.WeakSet[Any] = weakref.WeakSet()


class Unforkable(Exception):
    """A copy of the kernel might hang. The message is a phrase that says why."""


class NativePools:
    def __init__(self) -> None:
        self._restarts: list[Callable[[], object]] = []
        self._arrow: set[str] = set()

    def stop(self) -> None:
        libraries = _threads_by_library()
        # Before anything is stopped in vain.
        stops = {library: self._choose_stop(library, threads) for library, threads in libraries.items()}
        for library, stop in stops.items():
            try:
                is_stopped = not stop or stop(library)
            except Exception:
                is_stopped = False
            if not is_stopped:
                raise _refusal(library)

    def restart(self) -> None:
        while self._restarts:
            # A pool that cannot get its threads still works, on the caller's.
            with contextlib.suppress(Exception):
                self._restarts.pop()()

    def is_busy(self) -> bool:
        """Tell whether Arrow has tasks, which it forgets in a child. This never releases the GIL."""
        return any(count_tasks() for library in self._arrow for count_tasks in _arrow_task_counters(library))

    def _choose_stop(self, library: str, threads: list[int]) -> Callable[[str], bool] | None:
        name = os.path.basename(library)
        if name.startswith("libarrow."):
            return self._await_arrow
        if _HANDLE_FORKS.match(name) or (name.startswith("libtbb") and "numba.np.ufunc.tbbpool" in sys.modules):
            return None
        if library == glibc.interpreter_library():
            # A Python thread is unknown to `threading` for a moment as it starts and ends.
            return _await_end
        if name.startswith("libzmq") and len(threads) <= _THREADS_OF_A_ZMQ_CONTEXT * _count_own_zmq_contexts():
            return None
        if _OPENMP.match(name):
            return self._stop_openmp
        if _are_dispensable(threads):
            return None
        if name.startswith(("_duckdb", "duckdb")):
            return self._stop_duckdb
        if "/numexpr/" in library:
            return self._stop_numexpr
        if "/highspy/" in library or "/_highspy/" in library:
            return _stop_highs
        raise _refusal(library)

    def _await_arrow(self, library: str) -> bool:
        self._arrow.add(library)
        return _comes_true(lambda: not self.is_busy())

    def _stop_openmp(self, library: str) -> bool:
        """End this thread's team, which its next parallel region starts again. Another's is never used again."""
        runtime = _loaded(library)
        if not hasattr(runtime, "kmp_set_blocktime"):
            return bool(runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0)
        # LLVM's and Intel's start anew in a child, with their first settings.
        self._restarts.append(functools.partial(runtime.omp_set_num_threads, runtime.omp_get_max_threads()))
        return True

    def _stop_numexpr(self, library: str) -> bool:
        numexpr = sys.modules["numexpr"]
        self._restarts.append(functools.partial(numexpr.set_num_threads, numexpr.set_num_threads(1)))
        return _has_stopped(library)

    def _stop_duckdb(self, library: str) -> bool:
        """Take each database down to the caller's thread. A child that joined dead threads would hang or crash."""
        for connection in _duckdb_connections():
            # It may be closed, or its configuration locked.
            with contextlib.suppress(sys.modules["duckdb"].Error):
                if self._stop_database(connection):
                    _connections.add(connection)
                    if _has_stopped(library):
                        return True
        return _has_stopped(library)

    def _stop_database(self, connection: Any) -> bool:
        # A cursor is a connection of its own, so the user's transaction and pending rows are left alone.
        cursor = connection.cursor()
        idle = {"threads": 1, "async_threads": 0} if _has_async_threads() else {"threads": 1}
        found = cursor.execute("SELECT " + ", ".join(f"current_setting('{name}')" for name in idle)).fetchone()
        if not (changed := {name: count for name, count in zip(idle, found, strict=True) if count != idle[name]}):
            return False
        self._restarts.append(lambda: cursor.execute(_set_statements(changed)).close())
        cursor.execute(_set_statements({name: idle[name] for name in changed}))
        return True


def _threads_by_library() -> dict[str, list[int]]:
    libraries: dict[str, list[int]] = {}
    for thread, library in glibc.native_threads(native_ids()).items():
        libraries.setdefault(library, []).append(thread)
    return libraries


def _refusal(library: str) -> Unforkable:
    name = re.split(r"[-.]", os.path.basename(library))[0]
    package = re.search(r"-packages/(\w+)", library)
    title = next((title for prefix, title in _TITLES.items() if name.startswith(prefix)), None)
    title = title or (f"`{package[1] if package else name}`" if name else "a native library")
    return Unforkable(f"{title} has threads that a fork cannot restart")


def _are_dispensable(threads: list[int]) -> bool:
    return all(glibc.thread_name(thread) in _DISPENSABLE_NAMES for thread in threads)


def _has_stopped(library: str) -> bool:
    return _are_dispensable(_threads_by_library().get(library, []))


def _await_end(library: str) -> bool:
    return _comes_true(lambda: _has_stopped(library))


def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _SETTLE_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


@functools.cache
def _loaded(library: str) -> ctypes.PyDLL:
    return ctypes.PyDLL(library, os.RTLD_NOLOAD)


def _stop_highs(library: str) -> bool:
    """End the scheduler of HiGHS, which its next run starts again."""
    module = "highspy._core" if "/highspy/" in library else "scipy.optimize._highspy._core"
    sys.modules[module]._Highs.resetGlobalScheduler(True)
    return _await_end(library)


@functools.cache
def _arrow_task_counters(library: str) -> list[Callable[[], int]]:
    arrow = _loaded(library)
    pools = [ctypes.PYFUNCTYPE(ctypes.c_void_p)((name, arrow))() for name in _ARROW_POOLS]
    return [functools.partial(arrow[_ARROW_COUNT_TASKS], ctypes.c_void_p(pool)) for pool in pools]


def _count_own_zmq_contexts() -> int:
    """Count the kernel's context, and the one that pyzmq makes for the first large message."""
    collector = getattr(sys.modules.get("zmq.utils.garbage"), "gc", None)
    return 2 if collector and collector.is_alive() else 1


def _duckdb_connections() -> Iterator[Any]:
    duckdb = sys.modules["duckdb"]
    known = list(_connections)
    yield from known
    kind = duckdb.DuckDBPyConnection
    # Before version 2, the collector does not track connections.
    candidates = (*gc.get_referrers(kind), *vars(sys.modules["__main__"]).values())
    yield from [one for one in candidates if type(one) is kind and one not in known]
    yield duckdb.default_connection()


def _has_async_threads() -> bool:
    return int(sys.modules["duckdb"].__version__.partition(".")[0]) >= 2


def _set_statements(settings: dict[str, int]) -> str:
    return "; ".join(f"SET {name} = {count}" for name, count in settings.items())
