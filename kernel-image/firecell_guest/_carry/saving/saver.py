"""The fork that pickles, and the watch over it. The watcher sends its bytes, so its death cuts no chunk short."""

import _socket
import contextlib
import faulthandler
import fcntl
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

from firecell_guest._carry.saving.entries import OUT_OF_MEMORY, Job, Progress, Reducer, pickle_entries
from firecell_guest._carry.sending import ChunkSender
from firecell_guest._system import linux, procfs
from firecell_guest._undo import pools
from firecell_guest._wire.chunks import enlarge_send_buffer

# Taken before the kernel wraps it: a report would let other threads run, and this fork is no cell's doing.
_unreported_fork = os.fork

_PIPE_BYTES = 2**20
_BATCH_BYTES = 2**17
_POLL_S = 0.25
_KEEP_ALIVE_S = 5.0
# How long a saver may send nothing: while it computes, while it waits, and while it waits for Polars' threads.
_BUSY_S, _IDLE_S, _IDLE_IN_POLARS_S = 30.0, 5.0, 0.2


class Failure(NamedTuple):
    """Why a saver did not finish, and whether being a fork may be the cause."""

    reason: str
    may_be_the_forks: bool


def fork(then: Callable[[int], object] = lambda _: None) -> int:
    """Fork, and call `then` with the result before any other thread runs. Raises OSError or Unforkable.

    The child has working thread pools, except for those that cannot be stopped, in which it may hang.
    """

    def fork_now() -> int:
        then(child := _unreported_fork())
        return child

    try:
        stopped = pools.stop_pools()
    except pools.Unforkable:
        stopped = pools.StoppedPools(pools.NativePools())
    try:
        return stopped.fork(fork_now)
    finally:
        stopped.restart()


def run_saver(job: Job, progress: Progress, sender: ChunkSender, is_wanted: bool, later: ExitStack) -> Failure | None:
    """Make one pass in a fork, and send its bytes if they are wanted. Raises Unforkable.

    A saver that has finished is reaped `later`, since it takes milliseconds to end.
    """
    progress.note("start")
    with ExitStack() as opened:
        try:
            (data, data_end), (events, events_end), pipe = _socket_pair(opened), _pipe(opened), _pipe(opened)
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            if not (child := fork()):
                _be_saver(job, progress, data_end if is_wanted else None, events_end)
        except OSError as error:
            raise pools.Unforkable(str(error)) from None
        try:
            failure = _watch(child, data, pipe, events, progress, sender)
        finally:
            procfs.send_signal(child, signal.SIGKILL)
            if has_finished := progress.is_plain is not None:
                later.callback(_reap, child)
            else:
                exit_code = _reap(child)
    if has_finished:
        return None
    if failure or exit_code == -signal.SIGKILL:
        return failure or Failure(OUT_OF_MEMORY, may_be_the_forks=True)
    end = signal.strsignal(-exit_code) if exit_code < 0 else f"Exit code {exit_code}"
    return Failure(f"saving it ends the process: {str(end).lower()}", may_be_the_forks=False)


def _pipe(opened: ExitStack) -> tuple[int, int]:
    for end in (ends := os.pipe()):
        opened.callback(os.close, end)
    return ends


def _socket_pair(opened: ExitStack) -> tuple[int, int]:
    """Make a way for many bytes. For a pipe, Linux would allocate and count each page by itself."""
    # The public one would use a `socket.socket` that a cell has patched.
    reader, writer = (opened.enter_context(socket.socket(fileno=end.detach())) for end in _socket.socketpair())
    # A cell may have set a default timeout.
    writer.setblocking(True)
    enlarge_send_buffer(writer)
    return reader.fileno(), writer.fileno()


def _reap(child: int) -> int:
    # A cell may have had SIGCHLD ignored, or handled.
    with contextlib.suppress(ChildProcessError):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return 1


def _be_saver(job: Job, progress: Progress, data: int | None, events: int) -> NoReturn:
    def note(event: str, detail: object = None) -> None:
        if event == "end" and file:
            file.flush()
            # Hidden, it is not waited for when the agent stops all processes.
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
        journal.write(json.dumps([event, detail]).encode() + b"\n")
        journal.flush()

    def noting_classes(reduce: Reducer) -> Reducer:
        counts: dict[type, int] = {}

        def noting(value: Any) -> Any:
            if (count := counts.get(kind := type(value), 0)) < 2:
                # A second instance means that the first was pickled, or at least reduced.
                if count:
                    note("proof", id(kind))
                counts[kind] = count + 1
            if str(kind.__module__).startswith("polars."):
                note("polars")
            return reduce(value)

        return noting

    try:
        procfs.set_oom_score(procfs.FIRST_TO_GO)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.disable()
        journal = open(events, "wb")  # noqa: SIM115
        file = None if data is None else open(data, "wb", buffering=_BATCH_BYTES)  # noqa: SIM115
        pickle_entries(job, progress, file and file.write, note, noting_classes)  # type: ignore[arg-type]
    finally:
        os._exit(1)


def _watch(
    child: int, data: int, pipe: tuple[int, int], events: int, progress: Progress, sender: ChunkSender
) -> Failure | None:
    """Pass on a saver's bytes and note its events, until it is done, dead or stuck."""
    with open(linux.pidfd_open(child), "rb", buffering=0) as handle:
        poller = select.poll()
        for descriptor in (data, events, handle):
            poller.register(descriptor, select.POLLIN)
        unread, ticks = b"", 0
        heard_at = worked_at = time.monotonic()
        while True:
            ready = dict(poller.poll(0 if progress.is_plain is not None else 1000 * _POLL_S))
            if data in ready:
                sender.write_from_socket(data, pipe)
            if events in ready:
                *lines, unread = (unread + os.read(events, _BATCH_BYTES)).split(b"\n")
                for line in lines:
                    progress.note(*json.loads(line))
            now = time.monotonic()
            sender.keep_alive(_KEEP_ALIVE_S)
            if data in ready or events in ready:
                heard_at = worked_at = now
            elif ready or progress.is_plain is not None:
                return None
            else:
                fields = procfs.stat_fields(child)
                before, ticks = ticks, sum(map(int, fields[procfs.CPU_TICKS]))
                if ticks != before or fields[:1] != [b"S"]:
                    worked_at = now
                is_idle = now - worked_at > (_IDLE_IN_POLARS_S if progress.is_in_polars else _IDLE_S)
                if is_idle or now - heard_at > _BUSY_S:
                    return Failure("saving it does not end", may_be_the_forks=is_idle)
