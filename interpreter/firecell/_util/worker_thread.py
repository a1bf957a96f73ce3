"""A thread for blocking work. Unlike an executor's, it still works while `atexit` ends a program's sandboxes."""

import asyncio
import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

# A fork waits for the running job. Otherwise its copy of one of SQLite's mutexes could stay locked for good.
_working = threading.Lock()
os.register_at_fork(before=_working.acquire, after_in_parent=_working.release, after_in_child=_working.release)


class WorkerThread:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    async def run(self, job: Callable[[], Value]) -> Value:
        outcome: concurrent.futures.Future[Value] = concurrent.futures.Future()
        self._jobs.put((job, outcome))
        return await asyncio.wrap_future(outcome)

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while item := self._jobs.get():
            job, outcome = item
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(_without_forks(job))
                except Exception as error:
                    outcome.set_exception(error)
            del item, job, outcome


def _without_forks(job: Callable[[], Value]) -> Value:
    with _working:
        return job()
