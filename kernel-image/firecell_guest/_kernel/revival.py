"""Freeze the kernel, and give a revived copy the sockets and threads that a fork does not have.

All else stays as it was: the streams that logging handlers hold, the main loop with its tasks, and the cells' context.
"""

import asyncio
import contextlib
import functools
import os
import selectors
import signal
import threading
from typing import Any, cast

from ipykernel.subshell import SubshellThread
from ipykernel.utils import _async_in_context

from firecell_guest._interpreter.exiting import remove_kernel_exit_handlers
from firecell_guest._kernel import own_descriptors
from firecell_guest._kernel.streams import DescriptorStream
from firecell_guest._kernel.unpatched import without_patches
from firecell_guest._system import linux
from firecell_guest._undo import freezing


def freeze(app: Any, request: dict[str, Any]) -> None:
    """Fork a frozen copy. This also returns in the copy, once that is the kernel."""
    loop, (of_threads, lasting) = asyncio.get_running_loop(), own_descriptors.find(app)
    outcome = freezing.freeze(request["address"], request["oom_score"], {*of_threads, *lasting})
    if isinstance(outcome, int):
        _reap_later(app, outcome)
        return
    try:
        with without_patches():
            losses = _revive(app, loop, of_threads, outcome)
        losses = [*outcome.pools.revive(), *losses]
        if outcome.child:
            _reap_later(app, outcome.child)
        outcome.report(losses)
    except BaseException:
        os._exit(1)


def _revive(app: Any, loop: Any, of_threads: own_descriptors.Inodes, revival: freezing.Revival) -> list[str]:
    """Bring back the user's descriptors before any number is free, and then the kernel's sockets and threads."""
    for stream in DescriptorStream.by_name.values():
        stream.has_thread = False
    asyncio._set_running_loop(loop)
    asyncio.set_event_loop(loop)
    losses = revival.restore_files()
    manager, background_socket = app.shell_channel_thread.manager, app.iopub_socket
    from_shell = manager._shell_channel_to_main.to_stream
    on_message = from_shell._recv_callback
    # A call of it may be scheduled already.
    from_shell._handle_events = lambda *_: None
    from_shell.close()
    for thread in own_descriptors.kernel_threads(app):
        _dispose_of(thread)
    # In a fork, pyzmq only marks the context and its sockets as closed.
    app.context.destroy()
    own_descriptors.close_remaining(of_threads)
    _renew_selector(loop)
    kernel, streams = app.kernel, (app.kernel._stdout, app.kernel._stderr)
    app.context, app.ip = None, revival.order["address"]
    app.session.renew(revival.order["key"].encode())
    with own_descriptors.noting_new():
        app.init_sockets()
        app.init_kernel()
        kernel.debugger.stopped_queue = asyncio.Queue()
        kernel.start_again()
    remove_kernel_exit_handlers(app)
    kernel._stdout, kernel._stderr = streams
    background_socket.io_thread = app.iopub_thread
    for stream in DescriptorStream.by_name.values():
        stream.move_to(app.iopub_thread)
    new_manager = app.shell_channel_thread.manager
    # It runs each cell in the context that has their context variables, such as `decimal`'s.
    new_manager._shell_channel_to_main.on_recv(kernel.io_loop, on_message)
    for subshell_id in manager._cache:
        app.shell_channel_thread.io_loop.add_callback(_start_subshell, new_manager, subshell_id)
    return losses


def _dispose_of(thread: Any) -> None:
    """Release what a thread that is gone had. Its frames are never freed, and hold the thread and its loop."""
    loop = thread.io_loop.asyncio_loop
    # Left to the collector, they would complain on the user's stderr.
    for task in cast("set[Any]", asyncio.all_tasks(loop)):
        task._log_destroy_pending = False
        with contextlib.suppress(Exception):
            task.get_coro().close()
    for part in own_descriptors.parts_of(loop):
        part.close()
    loop._closed = True
    loop._ready.clear()
    thread.io_loop.handlers.clear()
    # Each later fork would go through it.
    vars(threading)["_dangling"].discard(getattr(thread, "thread", thread))
    vars(thread).clear()


def _renew_selector(loop: Any) -> None:
    """Give the main loop an epoll of its own. The old one has what the last kernel registered after the fork."""
    old, loop._selector = loop._selector, selectors.DefaultSelector()
    for key in old.get_map().values():
        with contextlib.suppress(OSError, ValueError):
            loop._selector.register(key.fileobj, key.events, key.data)
    old.close()
    if loop._signal_handlers:
        signal.set_wakeup_fd(loop._csock.fileno())


def _start_subshell(manager: Any, subshell_id: str) -> None:
    """Start a subshell under the id that its client knows. ipykernel's own method picks a new one."""
    thread = manager._cache[subshell_id] = SubshellThread(subshell_id, manager._context)
    on_message = _async_in_context(functools.partial(manager._on_recv_callback, subshell_id))
    thread.shell_channel_to_subshell.on_recv(thread.io_loop, on_message)
    thread.subshell_to_shell_channel.on_recv(manager._shell_channel_io_loop, manager._send_on_shell_channel)
    thread.start()


def _reap_later(app: Any, pid: int) -> None:
    """Reap a copy from the output thread, so that no cell sees a zombie."""
    with contextlib.suppress(OSError):
        handle, loop = linux.pidfd_open(pid), app.iopub_thread.io_loop.asyncio_loop
        own_descriptors.note(handle)

        def reap() -> None:
            loop.remove_reader(handle)
            own_descriptors.close(handle)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)

        loop.call_soon_threadsafe(loop.add_reader, handle, reap)
