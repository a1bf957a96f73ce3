"""The choice of passes that saves as much as can be saved, and the report of the rest."""

import contextlib
import itertools
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable

from firecell_guest._carry.saving import saver
from firecell_guest._carry.saving.entries import OUT_OF_MEMORY, Job, Progress, without_collections
from firecell_guest._carry.saving.in_kernel import run_in_kernel
from firecell_guest._carry.sending import ChunkSender, printable, send_report
from firecell_guest._system import linux, procfs
from firecell_guest._undo import pools
from firecell_guest._wire.chunks import ChunkKind

_MAX_REFUSALS = 1000
_MAX_SAVERS = 64
_FULL = "its memory is too full"
# What a fork takes before it can be told apart from the kernel: a little, and its page tables.
_FORK_BYTES, _BYTES_PER_BYTE_OF_TABLES = 2**21, 400


def send_variables(host: socket.socket, job: Job, on_end: Callable[[bool], None]) -> None:
    """Send the variables and a report, and call `on_end` with whether they are whole.

    If the user has threads, a fork takes the kernel's place, which stays stopped until the agent has the files.
    """
    sender = ChunkSender(host, ChunkKind.VARIABLES)

    def finish(progress: Progress) -> None:
        sender.flush()
        _send_report(host, progress)
        on_end(not (progress.refused or progress.failure))

    def try_in_forks() -> Progress | None:
        """Finish, or return what the kernel needs to know to do so."""
        with contextlib.ExitStack() as later:
            with procfs.sparing_others():
                if _run_savers(job, progress := Progress(), sender, later):
                    return progress
            finish(progress)
        return None

    has_threads = bool(pools.user_threads())
    fork_bytes = _FORK_BYTES + procfs.anonymous_bytes(os.getpid()) / _BYTES_PER_BYTE_OF_TABLES
    if job.free_bytes < (1 + has_threads) * fork_bytes:
        finish(Progress(failure=_FULL))
        return
    with without_collections():
        if progress := _with_kernel_stopped(try_in_forks) if has_threads else try_in_forks():
            sender.start_again()
            with procfs.sparing_others():
                try:
                    run_in_kernel(job, progress, sender)
                except MemoryError:
                    progress.refused |= progress.doubtful
                    progress.failure = None if progress.refused else _FULL
            finish(progress)


def _run_savers(job: Job, progress: Progress, sender: ChunkSender, later: contextlib.ExitStack) -> bool:
    """Run savers until every entry is settled. Return whether the kernel itself has to make another pass."""
    is_wanted = True
    for _ in range(_MAX_SAVERS):
        try:
            failure = saver.run_saver(job, progress, sender, is_wanted, later)
        except pools.Unforkable:
            return not progress.refused
        if not failure:
            return not (is_wanted or progress.refused)
        if (name := progress.current) is None:
            if progress.extras_failure:
                break
            progress.extras_failure = failure.reason
            if is_wanted:
                sender.start_again()
            continue
        is_wanted = False
        # The entries before it may have taken the memory, so it gets a saver of its own.
        if failure.reason != OUT_OF_MEMORY or progress.begun == 1:
            (progress.doubtful if failure.may_be_the_forks else progress.refused)[name] = failure.reason
            progress.settled.add(name)
    progress.failure = _FULL if progress.extras_failure == OUT_OF_MEMORY else "too many attempts failed"
    return False


def _with_kernel_stopped(work: Callable[[], Progress | None]) -> Progress | None:
    """Do work in a fork while the kernel is stopped. The fork continues it for a result, and else the agent does."""
    kernel = os.getpid()
    with contextlib.suppress(pools.Unforkable), open(linux.memfd_create("progress"), "w+b") as result:
        try:
            child = saver.fork(then=lambda child: os.kill(kernel, signal.SIGSTOP) if child else None)
        except OSError:
            return Progress()
        if not child:
            try:
                if progress := work():
                    pickle.dump(progress, result)
                    result.flush()
                    while procfs.stat_fields(kernel)[:1] not in ([b"T"], []):
                        time.sleep(0.001)
                    os.kill(kernel, signal.SIGCONT)
            finally:
                os._exit(0)
        with contextlib.suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        result.seek(0)
        return pickle.loads(data) if (data := result.read()) else None
    return Progress()


def _send_report(host: socket.socket, progress: Progress) -> None:
    losses = list(progress.losses)
    if progress.extras_failure:
        losses.append(printable(f"the state of modules and libraries ({progress.extras_failure})"))
    refused = dict(itertools.islice(progress.refused.items(), _MAX_REFUSALS))
    python = sys.implementation.cache_tag
    is_plain = bool(progress.is_plain)
    send_report(host, error=progress.failure, refused=refused, losses=losses, is_plain=is_plain, python=python)
