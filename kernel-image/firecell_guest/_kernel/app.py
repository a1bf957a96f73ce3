"""ipykernel's start in two halves: `prepare` in the template, and `run_kernel` in each fork of it."""

import asyncio
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import zmq
from ipykernel.kernelapp import IPKernelApp
from IPython.core.application import BaseIPythonApplication
from traitlets.config import Config

from firecell_guest._interpreter.exiting import remove_kernel_exit_handlers
from firecell_guest._interpreter.randomness import renew_randomness
from firecell_guest._interpreter.startup import START
from firecell_guest._kernel import named_as_its_base, own_descriptors
from firecell_guest._kernel.iopub import OutputThread
from firecell_guest._kernel.kernel import ForkableKernel
from firecell_guest._kernel.packages import set_up_packages
from firecell_guest._kernel.process_reports import report_started_processes
from firecell_guest._kernel.session import BoundedSession
from firecell_guest._kernel.shell import Shell
from firecell_guest._undo.pools import track_subprocesses

PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4}
_QUEUED_MESSAGES = 64
_LINGER_MS = 1000


@named_as_its_base
class _App(IPKernelApp):
    def init_iopub(self, context: zmq.Context[Any]) -> None:
        iopub = context.socket(zmq.XPUB)
        # By default iopub drops messages when its reader falls behind, even the one that ends a cell.
        iopub.set(zmq.XPUB_NODROP, 1)
        iopub.set(zmq.SNDHWM, _QUEUED_MESSAGES)
        iopub.set(zmq.LINGER, _LINGER_MS)
        self._bind_socket(iopub, self.iopub_port)
        self.iopub_thread = OutputThread(iopub, pipe=True, pipe_address=f"ipc://{self.ip}-forks", session=self.session)
        self.iopub_thread.start()
        self.iopub_socket = self.iopub_thread.background_socket


def prepare() -> ForkableKernel:
    """Do the part of a kernel's start that needs no thread, socket or secret."""
    sys.argv = [""]
    # Left to find its folder by writing a test file, tempfile would fail every cell once the disk is full.
    tempfile.tempdir = os.environ.get("TMPDIR") or "/tmp"
    config = Config()
    config.HistoryManager.enabled = False
    # Jedi's cache is cold in every sandbox, so it would take seconds, and JupyterLab waits for one.
    config.IPCompleter.use_jedi = False
    config.Kernel._execute_sleep = 0.0
    app = _App.instance(
        config=config,
        kernel_class=ForkableKernel,
        outstream_class="firecell_guest._kernel.streams.DescriptorStream",
        transport="ipc",
        **{f"{name}_port": port for name, port in PORTS.items()},
    )
    BaseIPythonApplication.initialize(app, [])
    # Its handler would drop the rest, but only after each record has been made.
    app.log.setLevel(logging.WARNING)
    app.configure_tornado_logger()
    app.init_pdb()
    app.session = BoundedSession(parent=app)
    parts = {"session": app.session, "log": app.log, "profile_dir": app.profile_dir, "shell_class": Shell}
    app.kernel = kernel = ForkableKernel.instance(parent=app, **parts)
    app.init_shell()
    if not START.is_cold:
        app.init_extensions()
    return kernel


def run_kernel(address: str, key: bytes, on_bound: Callable[[], None]) -> None:
    """Finish what `prepare` began, and serve until the kernel is told to exit."""
    renew_randomness()
    # If an image's warm-up has imported multiprocessing, it has noted the template's folder for its workers.
    if processes := sys.modules.get("multiprocessing.process"):
        vars(processes)["ORIGINAL_DIR"] = os.getcwd()
    asyncio.set_event_loop(asyncio.new_event_loop())
    app = _App.instance()
    app.ip = address
    app.session.renew(key)
    with own_descriptors.noting_new():
        app.init_sockets()
        on_bound()
        app.init_io()
        app.init_kernel()
    app.init_path()
    set_up_packages(app.shell)
    report_started_processes()
    track_subprocesses()
    remove_kernel_exit_handlers(app)
    # Libraries take it for a sign of Jupyter. ipykernel has read it by now.
    os.environ.setdefault("JPY_PARENT_PID", "1")
    if START.is_cold:
        app.init_gui_pylab()
        app.init_extensions()
        app.init_code()
    app.start()
