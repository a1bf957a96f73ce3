"""Start ipykernel in two halves: `prepare` in the template, `run_kernel` in each fork of it."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import zmq
from ipykernel.compiler import XCachingCompiler
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from IPython.core.application import BaseIPythonApplication
from traitlets.config import Config

from firecell_guest import _linux
from firecell_guest._kernel.identity import renew_randomness
from firecell_guest._kernel.session import BoundedSession
from firecell_guest._kernel.shell import Shell
from firecell_guest._kernel.streams import DescriptorStream

PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4}
_QUEUED_MESSAGES = 64


class Kernel(IPythonKernel):
    msg_types = [*IPythonKernel.msg_types, "firecell_environment"]  # noqa: RUF012

    async def firecell_environment(self, stream: object, ident: object, parent: dict[str, Any]) -> None:
        """Set the sandbox's variables. They come as data, because the kernel starts before they are known."""
        os.environ.update(parent["content"])
        time.tzset()

    async def execute_request(self, stream: object, ident: object, parent: dict[str, Any]) -> None:
        await super().execute_request(stream, ident, parent)
        # What sits in these buffers was written by this cell.
        _linux.flush_c_streams()
        for original in (sys.__stdout__, sys.__stderr__):
            if original is not None and not original.closed:
                original.flush()


class _App(IPKernelApp):
    def init_iopub(self, context: zmq.Context[Any]) -> None:
        # By default iopub drops messages when its reader falls behind, even the one that ends a cell.
        context.setsockopt(zmq.XPUB_NODROP, 1)
        context.setsockopt(zmq.SNDHWM, _QUEUED_MESSAGES)
        super().init_iopub(context)
        context.sockopts.clear()


def prepare() -> Shell:
    """Do the part of a kernel's start that needs no thread, socket or secret."""
    sys.argv = [""]
    config = Config()
    config.HistoryManager.enabled = False
    config.Kernel._execute_sleep = 0.0
    app = _App.instance(
        config=config,
        kernel_class=Kernel,
        outstream_class=f"{DescriptorStream.__module__}.{DescriptorStream.__name__}",
        transport="ipc",
        **{f"{name}_port": port for name, port in PORTS.items()},
    )
    BaseIPythonApplication.initialize(app, [])
    app.init_pdb()
    return Shell.instance(parent=app, profile_dir=app.profile_dir, compiler_class=XCachingCompiler)


def run_kernel(address: str, key: bytes, on_bound: Callable[[], None]) -> None:
    """Finish what `prepare` began, and serve until the kernel is told to exit."""
    renew_randomness()
    asyncio.set_event_loop(asyncio.new_event_loop())
    app = _App.instance()
    app.ip = address
    app.session = BoundedSession(parent=app, key=key)
    app.init_sockets()
    on_bound()
    app.init_io()
    app.init_kernel()
    app.init_path()
    app.init_shell()
    Shell.instance().kernel = app.kernel
    app.start()
