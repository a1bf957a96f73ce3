"""Starting tasks, waiting for descriptors, and pacing long work, all on the agent's one thread."""

import asyncio
import socket
import sys
import traceback
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")
Step = TypeVar("Step")

_STEPS_BETWEEN_PAUSES = 256
# The loop holds only weak references to tasks.
_running: set[asyncio.Task[Any]] = set()


def start_task(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Start a task that is kept until it ends, and whose failure is printed on the agent's stderr."""
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_on_done)
    return task


def _on_done(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        print("a task of the agent failed:", file=sys.stderr)
        traceback.print_exception(error)


async def first_readable(*sources: int | socket.socket) -> int | socket.socket:
    """Wait until one of these descriptors or sockets is readable, and return it."""
    loop, readable = asyncio.get_running_loop(), asyncio.Queue[int | socket.socket]()
    for source in sources:
        loop.add_reader(source, readable.put_nowait, source)
    try:
        return await readable.get()
    finally:
        for source in sources:
            loop.remove_reader(source)


async def paced(steps: Iterable[Step]) -> AsyncIterator[Step]:
    """Yield each step, and let other tasks run from time to time, so that work on files never stalls the relay."""
    for count, step in enumerate(steps, 1):
        yield step
        if count % _STEPS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)


async def run_paced(steps: Iterable[object]) -> None:
    async for _ in paced(steps):
        pass
