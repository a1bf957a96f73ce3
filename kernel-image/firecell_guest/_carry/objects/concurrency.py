"""Threads, processes, futures and executors that are not at work, and the locks and queues around them."""

import asyncio
import importlib
import os
import queue
import sys
import threading
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import (
    Reducers,
    Saving,
    by_attributes,
    picklable_attributes,
    refuse,
)
from firecell_guest._system import procfs


def _reduce_lock(lock: Any, saving: Saving) -> Any:
    if lock.locked() and saving.has_user_threads:
        refuse("a lock that a thread may hold")
    return restore_lock, (False, int(lock.locked()))


def _reduce_reentrant_lock(lock: Any, saving: Saving) -> Any:
    depth = 0
    while lock._is_owned():
        lock.release()
        depth += 1
    if not lock.acquire(blocking=False):
        refuse("a lock that a thread holds")
    for _ in range(depth):
        lock.acquire()
    lock.release()
    return restore_lock, (True, depth)


def restore_lock(is_reentrant: bool, depth: int) -> object:
    lock = threading.RLock() if is_reentrant else threading.Lock()
    for _ in range(depth):
        lock.acquire()
    return lock


def _reduce_condition(condition: Any, saving: Saving) -> Any:
    """Reduce a condition without the threads that wait for it, whose loss is named."""
    return type(condition), (condition._lock,)


def _reduce_simple_queue(waiting: Any, saving: Saving) -> Any:
    items = [waiting.get_nowait() for _ in range(waiting.qsize())]
    for item in items:
        waiting.put(item)
    return queue.SimpleQueue, (), items or None, None, None, restore_items


def restore_items(waiting: Any, items: list[object]) -> None:
    for item in items:
        waiting.put(item)


def _reduce_local(local: Any, saving: Saving) -> Any:
    return by_attributes(local, dict(vars(local)))


def _reduce_thread(thread: Any, saving: Saving) -> Any:
    if thread is threading.main_thread():
        return threading.main_thread, ()
    if thread in saving.running_threads:
        refuse("a running thread")
    has_ended = thread.ident is not None
    insides = vars(threading.Thread()).keys() - ({"_name"} if has_ended else {"_name", "_target", "_args", "_kwargs"})
    own = {name: part for name, part in vars(thread).items() if name not in insides and "ipykernel" not in name}
    return restore_thread, (type(thread), thread.daemon, has_ended), own, None, None, rebuild.update_vars


def restore_thread(kind: type, is_daemon: bool, has_ended: bool) -> object:
    thread = threading.Thread(daemon=is_daemon)
    if has_ended:
        thread.start()
        thread.join()
    thread.__class__ = kind
    return thread


def _reduce_future(future: Any, saving: Saving) -> Any:
    if future.running():
        refuse("a future that is not done")
    # An executor's callbacks have run, and hold the executor.
    state = vars(future) | ({"_done_callbacks": [], "_waiters": []} if future.done() else {})
    return type(future), (), state


def _reduce_thread_executor(executor: Any, saving: Saving) -> Any:
    if not executor._shutdown and executor._work_queue.qsize():
        refuse("an executor with work to do")
    options = {"max_workers": executor._max_workers, "thread_name_prefix": executor._thread_name_prefix}
    fresh = {"_work_queue", "_idle_semaphore", "_threads", "_shutdown_lock"}
    state = {name: part for name, part in vars(executor).items() if name not in fresh}
    return restore_executor, (type(executor), "ThreadPoolExecutor", options, False), state


def _reduce_process_executor(executor: Any, saving: Saving) -> Any:
    if executor._pending_work_items:
        refuse("an executor with work to do")
    options = {name: getattr(executor, f"_{name}") for name in ("max_workers", "mp_context", "initializer", "initargs")}
    return restore_executor, (type(executor), "ProcessPoolExecutor", options, bool(executor._shutdown_thread))


def restore_executor(kind: type, base: str, options: dict[str, Any], is_shut_down: bool) -> object:
    make: Any = rebuild.attribute("concurrent.futures", base)
    executor = make(**options)
    if is_shut_down:
        executor.shutdown()
    executor.__class__ = kind
    return executor


def _reduce_pool(pool: Any, saving: Saving) -> Any:
    if pool._state == "RUN" or (pool._state == "CLOSE" and pool._cache):
        refuse("a pool of workers")
    return restore_ended_pool, (type(pool),)


def restore_ended_pool(kind: type) -> object:
    make: Any = rebuild.attribute("multiprocessing.pool", "ThreadPool")
    with make(1) as pool:
        pool.__class__ = kind
    return pool


def _reduce_pool_result(result: Any, saving: Saving) -> Any:
    if not result.ready():
        refuse("a result that a pool has yet to give")
    return by_attributes(result, vars(result) | {"_cache": {}})


def _reduce_pool_iterator(results: Any, saving: Saving) -> Any:
    if results._index != results._length:
        refuse("results that a pool has yet to give")
    return by_attributes(results, vars(results) | {"_cache": {}, "_pool": None})


def _reduce_process_queue(waiting: Any, saving: Saving) -> Any:
    if waiting.qsize():
        refuse("a queue between processes that is not empty")
    return restore_process_queue, (type(waiting), waiting._maxsize, waiting._closed)


def restore_process_queue(kind: Any, size: int, is_closed: bool) -> object:
    waiting = kind(size, ctx=_process_context())
    if is_closed:
        waiting.close()
    return waiting


def _reduce_process_lock(lock: Any, saving: Saving) -> Any:
    native = lock._semlock
    if not native._get_value() and native.maxvalue == 1:
        refuse("a lock between processes that is held")
    return restore_process_lock, (type(lock), native.kind, native._get_value(), native.maxvalue)


def restore_process_lock(kind: Any, *numbers: int) -> object:
    lock = kind.__new__(kind)
    sys.modules["multiprocessing.synchronize"].SemLock.__init__(lock, *numbers, ctx=_process_context())
    return lock


def _process_context() -> object:
    """Return a context without fixing the default one. Any other would start a process that tracks its locks."""
    return importlib.import_module("multiprocessing").get_context("fork")


class _EndedProcess:
    """What `multiprocessing` asks of a process that has ended."""

    def __init__(self, pid: int, exit_code: int) -> None:
        self.pid, self.returncode = pid, exit_code

    def poll(self, *_: object) -> int:
        return self.returncode

    wait = terminate = kill = close = poll


def _reduce_process(process: Any, saving: Saving) -> Any:
    ended = None
    if process._popen is not None:
        ended = (process._popen.pid, _exit_code(process._popen))
    own = {name: part for name, part in vars(process).items() if name not in ("_popen", "_config", "_parent_pid")}
    return restore_process, (type(process), process.daemon, ended), own


def restore_process(kind: Any, is_daemon: bool, ended: tuple[int, int] | None) -> object:
    process = kind.__new__(kind)
    sys.modules["multiprocessing.process"].BaseProcess.__init__(process, daemon=is_daemon)
    process._popen = ended and _EndedProcess(*ended)
    return process


def _reduce_subprocess(process: Any, saving: Saving) -> Any:
    code = _exit_code(process)
    state = picklable_attributes(process, saving)
    for name in ("stdout", "stderr"):
        if state[name] is None and getattr(process, name) is not None:
            refuse("a process whose output has not been read")
    return by_attributes(process, state | {"returncode": code})


def _exit_code(process: Any) -> int:
    """Return how a child ended, without waiting for it, which a fork of the kernel cannot."""
    if process.returncode is not None:
        return int(process.returncode)
    if not (fields := procfs.stat_fields(process.pid)):
        return 0
    return os.waitstatus_to_exitcode(int(fields[-1])) if fields[0] == b"Z" else refuse("a running process")


def _reduce_task(task: Any, saving: Saving) -> Any:
    if not task.done():
        refuse("an asyncio task or future that is not done")
    error = None if task.cancelled() else task._exception
    return restore_task, (task.cancelled(), error, task._result)


def restore_task(is_cancelled: bool, error: BaseException | None, result: object) -> object:
    future = asyncio.get_running_loop().create_future()
    if is_cancelled:
        future.cancel()
    elif error:
        future.set_exception(error)
        # Otherwise it would be logged as never retrieved.
        future.exception()
    else:
        future.set_result(result)
    return future


def _reduce_loop(loop: Any, saving: Saving) -> Any:
    if loop is saving.loop:
        return asyncio.get_running_loop, ()
    if loop.is_running() or asyncio.all_tasks(loop):
        refuse("an event loop with work to do")
    return restore_loop, (loop.is_closed(),)


def restore_loop(is_closed: bool) -> object:
    loop = asyncio.new_event_loop()
    if is_closed:
        loop.close()
    return loop


REDUCERS: Reducers = {
    ("_asyncio", "Future"): _reduce_task,
    ("_queue", "SimpleQueue"): _reduce_simple_queue,
    ("_thread", "RLock"): _reduce_reentrant_lock,
    ("_thread", "_local"): _reduce_local,
    ("_thread", "lock"): _reduce_lock,
    ("asyncio", "BaseEventLoop"): _reduce_loop,
    ("asyncio", "Future"): _reduce_task,
    ("concurrent", "Future"): _reduce_future,
    ("concurrent", "ProcessPoolExecutor"): _reduce_process_executor,
    ("concurrent", "ThreadPoolExecutor"): _reduce_thread_executor,
    ("multiprocessing", "ApplyResult"): _reduce_pool_result,
    ("multiprocessing", "BaseProcess"): _reduce_process,
    ("multiprocessing", "IMapIterator"): _reduce_pool_iterator,
    ("multiprocessing", "Pool"): _reduce_pool,
    ("multiprocessing", "Queue"): _reduce_process_queue,
    ("multiprocessing", "SemLock"): _reduce_process_lock,
    ("subprocess", "Popen"): _reduce_subprocess,
    ("threading", "Condition"): _reduce_condition,
    ("threading", "Thread"): _reduce_thread,
}
