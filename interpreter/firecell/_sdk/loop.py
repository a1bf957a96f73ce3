"""The thread whose event loop does all of the SDK's work, so that the caller may have a loop of its own or none."""

import asyncio
import atexit
import concurrent.futures
import os
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from firecell._util.clock import discount_stalls
from firecell._util.tasks import TaskScope

Value = TypeVar("Value")

_EXIT_WAIT_S = 30.0


class BackgroundLoop:
    """An event loop on a daemon thread, with what the process shares and must close at its exit."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        # Not epoll: a fork shares that, and its clean-up at exit would unregister this process's sockets.
        self._loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self._loop.set_exception_handler(self._report)
        self._loop.call_soon(discount_stalls, self._loop)
        self._shared: dict[object, asyncio.Task[Any]] = {}
        # Whoever awaits a shared task gets its error.
        self._tasks = TaskScope("the SDK's set-up", expected=(Exception,))
        self._closers: list[Callable[[], Coroutine[Any, Any, None]]] = []
        threading.Thread(target=self._loop.run_forever, name="firecell", daemon=True).start()
        atexit.register(self._close)

    @property
    def is_ours(self) -> bool:
        """Whether this process has the loop's thread. A fork has only the loop's objects."""
        return self._pid == os.getpid()

    def submit(self, work: Coroutine[Any, Any, Value]) -> concurrent.futures.Future[Value]:
        if not self.is_ours:
            work.close()
            raise RuntimeError("a sandbox cannot be used in a fork of the process that opened it; open another")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Run `work` on the loop and block for its result. Ctrl-C cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def wait_async(self, work: Coroutine[Any, Any, Value]) -> Value:
        return await asyncio.wrap_future(self.submit(work))

    async def shared(self, key: object, make: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        """Make something once for this process. A failure is not remembered."""
        task = self._shared.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._shared[key] = self._tasks.spawn(make())
        return cast(Value, await asyncio.shield(task))

    def at_exit(self, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._closers.append(close)

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if self.is_ours:
            loop.default_exception_handler(context)

    def _close(self) -> None:
        if self.is_ours:
            for close in self._closers:
                self.submit(close()).result(_EXIT_WAIT_S)


# By pid: a fork must leave its parent's loop alone, even to the garbage collector.
_loops: dict[int, BackgroundLoop] = {}
_making = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release)


def background_loop() -> BackgroundLoop:
    with _making:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = BackgroundLoop()
        return _loops[os.getpid()]
