"""The process that a kernelspec's `argv` starts. It lives and takes signals as a kernel would, and holds the line."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable

from firecell._errors import error_for_code
from firecell._provisioner.daemon_client import DaemonClient
from firecell._util.signals import termination_signals

_PARENT_POLL_S = 0.5


async def launch(spec_folder: str, connection_file: str, note: Callable[[str], None]) -> None:
    parent = os.getppid()
    line = DaemonClient(sys.executable, os.environ, parent or os.getpid(), note)
    loop = asyncio.get_running_loop()
    serving = asyncio.create_task(_serve(line, spec_folder, connection_file, parent))
    loop.add_signal_handler(signal.SIGINT, line.interrupt)
    for number in termination_signals():
        loop.add_signal_handler(number, serving.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    finally:
        await line.close()


async def _serve(line: DaemonClient, spec_folder: str, connection_file: str, parent: int) -> None:
    await line.start(spec_folder, connection_file, os.getcwd())
    while not (ended := line.poll()) and os.getppid() == parent:
        await _wait_for_news(line.fileno())
    if ended and ended.problem:
        raise error_for_code(ended.problem)(ended.reason)


async def _wait_for_news(descriptor: int) -> None:
    loop, news = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, news.set)
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(news.wait(), _PARENT_POLL_S)
    finally:
        loop.remove_reader(descriptor)
