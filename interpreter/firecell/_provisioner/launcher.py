"""The process that a kernelspec's `argv` starts. It stands in for the kernel's process, and connects to the daemon."""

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
    daemon = DaemonClient(sys.executable, os.environ, parent or os.getpid(), note)
    loop = asyncio.get_running_loop()
    serving = asyncio.create_task(_serve(daemon, spec_folder, connection_file, parent))
    loop.add_signal_handler(signal.SIGINT, daemon.interrupt)
    for number in termination_signals():
        loop.add_signal_handler(number, serving.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    finally:
        await daemon.close()


async def _serve(daemon: DaemonClient, spec_folder: str, connection_file: str, parent: int) -> None:
    await daemon.start(spec_folder, connection_file, os.getcwd())
    while not (ended := daemon.poll()) and os.getppid() == parent:
        await _wait_until_readable(daemon.fileno())
    if ended and ended.problem:
        raise error_for_code(ended.problem)(ended.reason)


async def _wait_until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(readable.wait(), _PARENT_POLL_S)
    finally:
        loop.remove_reader(descriptor)
