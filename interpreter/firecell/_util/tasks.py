"""Ownership of asyncio tasks that outlive the call which starts them, and waiting for a condition."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

Value = TypeVar("Value")

_log = logging.getLogger("firecell")


class TaskScope:
    """Owns a set of tasks: it keeps them alive, hears of their failures, and cancels and awaits them.

    Unlike `asyncio.TaskGroup`, it is not tied to a block, and one task's failure does not cancel the others.
    """

    def __init__(
        self,
        name: str,
        on_failure: Callable[[BaseException], None] | None = None,
        expected: tuple[type[BaseException], ...] = (),
    ) -> None:
        """A failure is logged under `name` and given to `on_failure`, unless it is one of the `expected` errors."""
        self._name = name
        self._on_failure = on_failure
        self._expected = expected
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(list(self._tasks))

    def spawn(
        self, work: Coroutine[Any, Any, Value], context: contextvars.Context | None = None
    ) -> asyncio.Task[Value]:
        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def join(self) -> None:
        """Wait until every task has ended, those spawned meanwhile too. A task may call this on its own scope."""
        while others := self._others():
            await asyncio.wait(others)

    async def close(self) -> None:
        """Cancel every task but the caller's, and wait for them."""
        while others := self._others():
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    def _others(self) -> list[asyncio.Task[Any]]:
        return [task for task in self._tasks if not task.done() and task is not asyncio.current_task()]

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, self._expected):
            _log.error("%s failed", self._name, exc_info=error)
            if self._on_failure:
                self._on_failure(error)


class Notifier:
    """A condition variable without a lock, which code on one event loop does not need."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self, _: object = None) -> None:
        """Wake every waiter. It can serve as a task's done callback."""
        self._event.set()
        self._event.clear()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()

    async def run_unless(self, work: Coroutine[Any, Any, Value], failure: Callable[[], Exception | None]) -> Value:
        """Run the work. If `failure` gives an error before it is done, cancel it and raise that."""
        task = asyncio.create_task(work)
        task.add_done_callback(self.notify)
        try:
            await self.wait_for(lambda: task.done() or failure())
        finally:
            if task.cancel():
                await asyncio.wait([task])
        if task.cancelled() and (error := failure()):
            raise error
        return task.result()
