"""Run blocking work in a thread, so that it does not hold up the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")


def run_in_daemon_thread(work: Callable[[], Value]) -> Future[Value]:
    """Start work that may last for minutes. An executor's thread would keep a program from ending, even on Ctrl-C."""
    outcome: Future[Value] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="firecell-data", daemon=True).start()
    return outcome


def run_in_thread(work: Callable[[], Value]) -> asyncio.Future[Value]:
    """Start short work. Once a program's main thread has ended, no executor takes any, so it is done at once."""
    loop = asyncio.get_running_loop()
    try:
        return loop.run_in_executor(None, work)
    except RuntimeError as error:
        # After any other refusal the work is still queued, and would be done twice.
        if "shutdown" not in str(error):
            raise
    outcome = loop.create_future()
    outcome.set_result(work())
    return outcome
