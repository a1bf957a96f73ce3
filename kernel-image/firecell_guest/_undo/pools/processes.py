"""Plans what a copy must do about the objects that stand for the kernel's child processes, which are all killed."""

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import weakref
from concurrent.futures import BrokenExecutor
from typing import Any

from firecell_guest._undo.pools import leftovers
from firecell_guest._undo.pools.threads import ENDED_BY_ROLLBACK, Repair

_HELPER = re.compile(
    r"(import sys; )?from (multiprocessing|[\w.]*loky\.backend)\.(resource_tracker|forkserver) import main\b"
    r"|[\w.]*loky\.backend\.popen_loky_posix$"
)
_TRACKERS = (
    "multiprocessing.resource_tracker",
    "loky.backend.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
)
_KILLED = -int(signal.SIGKILL)

_subprocesses: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()


def is_pool_process(command_line: list[str]) -> bool:
    """Tell whether a process is a helper that its library starts again when it needs one."""
    return any(option in ("-c", "-m") and _HELPER.match(value) for option, value in itertools.pairwise(command_line))


def track_subprocesses() -> None:
    """Note each `Popen` from now on. In a copy it cannot wait for its process, and takes that for a success."""
    get_handles = vars(subprocess.Popen)["_get_handles"]

    @functools.wraps(get_handles)
    def tracking(process: subprocess.Popen[Any], *arguments: Any) -> Any:
        with contextlib.suppress(TypeError):
            _subprocesses.add(process)
        return get_handles(process, *arguments)

    subprocess.Popen._get_handles = tracking  # type: ignore[attr-defined]


def plan_repairs() -> list[Repair]:
    repairs = [
        Repair(functools.partial(setattr, process, "returncode", _final_status(process.pid)))
        for process in list(_subprocesses)
        if process.returncode is None and process.pid
    ]
    if "psutil" in sys.modules:
        repairs.append(Repair(functools.partial(_follow_kernel, os.getpid())))
    if "multiprocessing.util" in sys.modules:
        repairs += [Repair(_forget_helpers), Repair(_reset_queues_and_locks), *_plan_for_processes()]
        repairs += map(_plan_for_pool, _pools())
    return repairs


def _follow_kernel(old_pid: int) -> None:
    """Point each `psutil.Process` of the kernel at the copy, which has another pid."""
    kind = getattr(sys.modules["psutil"], "Process", None)
    for one in gc.get_referrers(kind) if kind else ():
        if type(one) is kind and one.pid == old_pid:
            one.__init__()


def _final_status(pid: int) -> int:
    """Return the status that a child has after a rollback, without reaping it."""
    with contextlib.suppress(ChildProcessError):
        if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return _KILLED


def _plan_for_processes() -> list[Repair]:
    module = sys.modules["multiprocessing.process"]
    running, old_pid = module.active_children(), os.getpid()

    def adopt() -> None:
        for process in running:
            process._popen.returncode = _KILLED
        module._children.difference_update(running)
        for process in list(module._dangling):
            process._parent_pid = os.getpid()
        # Under another pid, these would never free their semaphores and shared memory.
        for finalizer, _ in leftovers.finalizers():
            if finalizer._pid == old_pid:
                finalizer._pid = os.getpid()
        if heap := sys.modules.get("multiprocessing.heap"):
            heap.BufferWrapper._heap._lastpid = os.getpid()

    # To the agent, these look like the fork server itself.
    unseen = [process.name for process in running if getattr(process._popen, "method", None) == "forkserver"]
    return [Repair(adopt), *(Repair(lambda: None, f"the process `{name}`") for name in sorted(unseen))]


def _forget_helpers() -> None:
    """Have the resource trackers and the fork server start anew, without a warning that they died."""
    for name in sys.modules.keys() & _TRACKERS:
        _forget(tracker := sys.modules[name]._resource_tracker, "_fd", "_pid")
        tracker._send = functools.partial(_send_to_new_tracker, tracker, set())
    if module := sys.modules.get("multiprocessing.forkserver"):
        _forget(module._forkserver, "_forkserver_alive_fd", "_forkserver_pid", "_forkserver_address")


def _send_to_new_tracker(tracker: Any, known: set[tuple[str, ...]], command: str, *resource: str) -> None:
    """Register what only the last tracker knew before releasing it, or this one would print a traceback."""
    if command != "REGISTER" and resource not in known:
        type(tracker)._send(tracker, "REGISTER", *resource)
    (known.add if command == "REGISTER" else known.discard)(resource)
    type(tracker)._send(tracker, command, *resource)


def _forget(helper: object, descriptor: str, *others: str) -> None:
    with contextlib.suppress(OSError, TypeError):
        os.close(getattr(helper, descriptor))
    vars(helper).update(dict.fromkeys((descriptor, *others)))


def _reset_queues_and_locks() -> None:
    """Have each queue start another feeder thread, and release the locks that killed processes held."""
    for one in list(sys.modules["multiprocessing.util"]._afterfork_registry.values()):
        if getattr(one, "_thread", None) and hasattr(one, "_reset") and not one._closed:
            unsent = list(one._buffer)
            one._reset()
            if unsent:
                one._buffer.extend(unsent)
                one._start_thread()
        elif type(one).__name__ in ("Lock", "RLock") and one._semlock._is_zero() and not one._semlock._is_mine():
            ctypes.CDLL(None).sem_post(ctypes.c_void_p(one._semlock.handle))


def _pools() -> list[Any]:
    if not (module := sys.modules.get("multiprocessing.pool")):
        return []
    return [owner for _, owner in leftovers.finalizers() if isinstance(owner, module.Pool)]


def _plan_for_pool(pool: Any) -> Repair:
    """Fail the unfinished work of a `Pool` or `ThreadPool`, and have its next use start new workers."""
    module = sys.modules["multiprocessing.pool"]

    def start_again() -> None:
        del pool._check_running
        module.Pool.__init__(
            pool, pool._processes, pool._initializer, pool._initargs, pool._maxtasksperchild, pool._ctx
        )

    def repair() -> None:
        if pool._state == module.RUN:
            pool._check_running = start_again
        pool._state = module.TERMINATE
        pool._terminate.cancel()
        leftovers.free([pool._inqueue, pool._outqueue, pool._change_notifier], pool._pool)
        for result in list(pool._cache.values()):
            error = BrokenExecutor(ENDED_BY_ROLLBACK)
            if isinstance(result, module.IMapIterator):
                result._items.append((False, error))
                result._length = result._index
            elif not result.ready():
                result._success, result._value = False, error
                result._event.set()
                if result._error_callback:
                    result._error_callback(error)

    return Repair(repair, f"the unfinished work of a `{type(pool).__name__}`" if pool._cache else None)
