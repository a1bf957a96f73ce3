"""Plans what a copy must do about each Python thread that it lacks, so that nothing waits for one."""

import asyncio
import contextlib
import gc
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from types import FrameType
from typing import Any, NamedTuple

from firecell_guest._undo.descriptors.socket_state import borrowed
from firecell_guest._undo.pools import leftovers

ENDED_BY_ROLLBACK = "a rollback ended this work before it was done"

# The modules of the kernel's own threads. pyzmq starts one for the first large message.
_KERNEL_THREADS = ("ipykernel", "zmq.utils.garbage")
# These are repaired with their pool or queue.
_MULTIPROCESSING_THREADS = ("multiprocessing.pool", "multiprocessing.queues", "loky.backend.queues")


class Repair(NamedTuple):
    """A step for the copy to take as it becomes the kernel, and the phrase for what is lost all the same."""

    apply: Callable[[], object]
    loss: str | None = None


def is_kernel_thread(thread: threading.Thread) -> bool:
    return getattr(thread, "is_pydev_daemon_thread", False) or type(thread).__module__.startswith(_KERNEL_THREADS)


def other_threads() -> list[threading.Thread]:
    """List the Python threads of the user's code and of its libraries."""
    current = threading.current_thread()
    return [thread for thread in _python_threads() if thread is not current and not is_kernel_thread(thread)]


def native_ids() -> set[int | None]:
    return {os.getpid(), *(thread.native_id for thread in _python_threads())}


def frames_of(thread: threading.Thread) -> Iterator[FrameType]:
    """Yield a thread's frames, innermost first. None may be kept across a fork, which frees their memory."""
    frame = _current_frames().get(thread.ident or 0)
    while frame:
        yield frame
        frame = frame.f_back


def plan_repairs() -> list[Repair]:
    unnamed = _current_frames().keys() - {thread.ident for thread in _python_threads()}
    return [
        Repair(_reset_thread_objects),
        *map(_plan_repair, other_threads()),
        *(Repair(lambda: None, "a thread that has no name") for _ in unnamed),
    ]


def fail_futures(futures: list[Future[Any]]) -> None:
    for future in futures:
        with contextlib.suppress(InvalidStateError):
            future.set_exception(BrokenExecutor(ENDED_BY_ROLLBACK))


def _current_frames() -> dict[int, FrameType]:
    # On Python 3.11, a collection in the midst of it can deadlock.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()


def _python_threads() -> list[threading.Thread]:
    # A dummy stands for a native thread that once called into Python.
    return [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]


def _plan_repair(thread: Any) -> Repair:
    loss = f"the thread `{thread.name}`"
    work = getattr(thread, "_target", None) or type(thread)
    # Another release of a library may have other insides.
    with contextlib.suppress(AttributeError, LookupError, ValueError):
        if str(work.__module__).endswith(_MULTIPROCESSING_THREADS):
            return Repair(lambda: None)
        if planner := _PLANNERS.get(f"{str(work.__module__).removeprefix('joblib.externals.')}.{work.__name__}"):
            return planner(thread, loss)
    for frame in frames_of(thread):
        if frame.f_code.co_name in ("run_forever", "serve_forever"):
            if isinstance(owner := frame.f_locals.get("self"), asyncio.BaseEventLoop):
                return _plan_for_event_loop(owner, loss)
            if frame.f_globals.get("__name__") == "socketserver":
                return _plan_for_server(owner, loss)
    return Repair(lambda: None, loss)


def _reset_thread_objects() -> None:
    """Undo what older Pythons get wrong in a fork: the main thread's id, and that unstarted threads have ended."""
    threading.main_thread()._native_id = threading.get_native_id()  # type: ignore[attr-defined]
    for thread in list(vars(threading)["_dangling"]):
        if thread.ident is None and getattr(thread, "_is_stopped", False):
            thread._is_stopped = False


def _local_of(thread: threading.Thread, function: str, name: str) -> Any:
    """Return a variable of the thread's outermost call of a function, if it has one."""
    values = [frame.f_locals.get(name) for frame in frames_of(thread) if frame.f_code.co_name == function]
    return values[-1] if values else None


def _plan_for_pool_thread(thread: Any, loss: str) -> Repair:
    reference, *others = thread._args
    (waiting,) = (one for one in others if isinstance(one, queue.SimpleQueue))
    running = _local_of(thread, "_worker", "work_item")
    executor = reference()
    # The last item in the queue of a pool that is shutting down is None.
    is_idle = running is None and (waiting.empty() or executor is None or executor._shutdown)

    def repair() -> None:
        items = [running, *(waiting.get_nowait() for _ in range(waiting.qsize()))]
        if executor:
            executor._threads.clear()
            executor._idle_semaphore, executor._work_queue = threading.Semaphore(0), queue.SimpleQueue()
        fail_futures([item.future for item in items if item])

    return Repair(repair, None if is_idle else loss)


def _plan_for_process_pool(manager: Any, loss: str) -> Repair:
    executor = manager.executor_reference()
    futures = [item.future for item in list(manager.pending_work_items.values())]

    def repair() -> None:
        manager.thread_wakeup.close()
        manager.pending_work_items.clear()
        # First, since a future's callback may submit more work.
        if executor and (settings := _settings_of(executor)):
            sys.modules[type(manager).__module__].ProcessPoolExecutor.__init__(executor, **settings)
        leftovers.free(vars(manager).values(), manager.processes.values())
        fail_futures(futures)

    return Repair(repair, "the unfinished work of a process pool" if futures else None)


def _settings_of(executor: Any) -> dict[str, Any] | None:
    """Return the arguments of a process pool, the standard library's or loky's, unless it has ended."""
    if is_loky := hasattr(executor, "_flags"):
        if executor._flags.shutdown:
            return None
    elif executor._shutdown_thread:
        return None
    names = ("context", "timeout", "env") if is_loky else ("mp_context", "max_tasks_per_child")
    settings = {name: getattr(executor, f"_{name}") for name in ("max_workers", "initializer", "initargs", *names)}
    if is_loky:
        settings.update(job_reducers=executor._call_queue._reducers, result_reducers=executor._result_queue._reducers)
        for reducer in (settings["job_reducers"] or {}).values():
            # joblib then tells the new resource tracker of the arrays that it has put in files.
            getattr(reducer, "_temporary_memmaps", set()).clear()
    return settings


def _plan_for_anyio_worker(worker: Any, loss: str) -> Repair:
    future = None if worker in worker.idle_workers else _local_of(worker, "run", "future")

    def repair() -> None:
        worker.stopping = True
        worker.workers.discard(worker)
        if worker in worker.idle_workers:
            worker.idle_workers.remove(worker)
        if future and not future.done():
            future.set_exception(BrokenExecutor(ENDED_BY_ROLLBACK))

    return Repair(repair, loss if future else None)


def _plan_for_child_watcher(thread: Any, loss: str) -> Repair:
    """Tell asyncio that its subprocess was killed. The process is the loss, and the agent names it."""
    loop, pid, callback, arguments = thread._args
    return Repair(lambda: loop.is_closed() or loop.call_soon_threadsafe(callback, pid, -signal.SIGKILL, *arguments))


def _plan_for_event_loop(loop: Any, loss: str) -> Repair:
    """Have the owner of a background loop make another, or else have calls to it fail."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    scripts = shell and shell.magics_manager.registry.get("ScriptMagics")
    runs_scripts = getattr(scripts, "event_loop", None) is loop

    def repair() -> None:
        loop._thread_id, loop._closed = None, True
        for number in loop._selector.get_map():
            _stop_listening(number)
        for part in (loop._selector, loop._ssock, loop._csock):
            part.close()
        if scripts and runs_scripts:
            scripts.event_loop = None

    # fsspec forgets its loop in a fork.
    is_replaced = runs_scripts or loop in getattr(sys.modules.get("fsspec.asyn"), "loop", ())
    return Repair(repair, None if is_replaced else loss)


def _plan_for_server(server: Any, loss: str) -> Repair:
    """Have a `socketserver` refuse its clients until it is told to serve again, and `shutdown` not wait."""

    def serve_forever(*arguments: Any, **options: Any) -> None:
        vars(server).pop("serve_forever", None)
        server._BaseServer__shutdown_request = False
        server.server_activate()
        server.serve_forever(*arguments, **options)

    def repair() -> None:
        server._BaseServer__is_shut_down.set()
        if _stop_listening(server.fileno()):
            server.serve_forever = serve_forever

    return Repair(repair, loss)


def _stop_listening(number: int) -> bool:
    """Refuse the clients of a TCP listener, who would wait for ever. Its port is then free for another."""
    with contextlib.suppress(OSError), borrowed(number) as one:
        if one.family != socket.AF_UNIX and one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            one.shutdown(socket.SHUT_RD)
            return True
    return False


_PLANNERS: dict[str, Callable[[Any, str], Repair]] = {
    "concurrent.futures.thread._worker": _plan_for_pool_thread,
    "concurrent.futures.process._ExecutorManagerThread": _plan_for_process_pool,
    "loky.process_executor._ExecutorManagerThread": _plan_for_process_pool,
    "anyio._backends._asyncio.WorkerThread": _plan_for_anyio_worker,
    "asyncio.unix_events._do_waitpid": _plan_for_child_watcher,
    # The next progress bar starts another.
    "tqdm._monitor.TMonitor": lambda monitor, _: Repair(monitor.was_killed.set),
}
