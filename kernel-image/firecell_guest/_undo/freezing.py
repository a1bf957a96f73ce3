"""Fork a frozen copy of the kernel, which waits until the agent drops it or makes it the kernel."""

import contextlib
import gc
import json
import os
import random
import signal
import socket
import sys
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from firecell_guest._system import linux, procfs
from firecell_guest._undo import descriptors
from firecell_guest._undo.descriptors import Descriptors
from firecell_guest._undo.pools import StoppedPools, stop_pools, user_threads

MAX_PACKET_BYTES = 2**16
# Taken before the kernel wraps it, since these forks are no cell's doing.
_unreported_fork = os.fork
# A copy is the kernel's child at first, for which a cell's `os.wait` would wait. To leave costs another fork.
_DETACH_AFTER_S = 0.05
_POLL_S = 0.1
_MAX_LOSSES, _MAX_LOSS_CHARS = 25, 200
_SIGNALS = signal.valid_signals()
# The public one makes an enum of each signal, which is slow in a kernel that has just forked.
_set_mask = sys.modules["_signal"].pthread_sigmask


class Revival(NamedTuple):
    """A copy that is to be the kernel. `child` is the copy that stays frozen in its place, if there is one."""

    order: dict[str, Any]
    agent: socket.socket
    child: int | None
    pools: StoppedPools
    descriptors: Descriptors
    folder: str | None

    def restore_files(self) -> list[str]:
        """Open again what the undone cells may have replaced. Return what could not be brought back."""
        if self.folder:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        return self.descriptors.restore()

    def report(self, losses: list[str]) -> None:
        with self.agent:
            self.agent.send(json.dumps({"pid": os.getpid(), "child": self.child, "losses": bounded(losses)}).encode())


def freeze(address: str, oom_score: int, own_descriptors: Collection[int]) -> int | Revival:
    """Return the copy's pid in the kernel, once the agent has the files. In the copy it returns only to revive."""
    with _connect(address) as agent, _connect(address) as control:
        held = descriptors.capture({*own_descriptors, agent.fileno(), control.fileno()})
        threads, folder = user_threads(), _working_folder()
        pools = stop_pools()
        pid = None
        try:
            with _as_a_copy(oom_score) as is_in_copy:
                if not (pid := pools.fork(_fork)):
                    is_in_copy.append(True)
                    agent.close()
                    return Revival(*_stay_frozen(control, held), pools, held, folder)
            control.close()
            report = {"pid": pid, "has_threads": bool(threads), "is_urgent": held.is_urgent}
            with contextlib.suppress(OSError):
                agent.send(json.dumps(report).encode())
        finally:
            if pid != 0:
                pools.restart()
        # Tasks on this loop must not run before the agent has the files.
        with contextlib.suppress(OSError):
            agent.recv(1)
        return pid


def bounded(losses: list[str]) -> list[str]:
    more = [f"{len(losses) - _MAX_LOSSES:,} more"] if len(losses) > _MAX_LOSSES else []
    return [loss[:_MAX_LOSS_CHARS].encode(errors="replace").decode() for loss in losses[:_MAX_LOSSES]] + more


def _working_folder() -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


def _connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(None)
        connection.connect(f"\0{address}")
    except OSError:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def _as_a_copy(oom_score: int) -> Iterator[list[bool]]:
    """Take on what a copy must have from its first instant: it is hidden, deaf to signals, and runs no finalizer."""
    is_in_copy: list[bool] = []
    own_score, was_collecting, generator = procfs.oom_score(), gc.isenabled(), random.getstate()
    procfs.set_oom_score(oom_score)
    gc.disable()
    blocked = _set_mask(signal.SIG_BLOCK, _SIGNALS)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    try:
        yield is_in_copy
    finally:
        linux.prctl(linux.PR_SET_DUMPABLE, 1)
        procfs.set_oom_score(own_score)
        if is_in_copy:
            # Each fork has reseeded it.
            random.setstate(generator)
            while signal.sigtimedwait(_SIGNALS, 0):
                pass
        _set_mask(signal.SIG_SETMASK, blocked)
        if was_collecting:
            gc.enable()


def _fork() -> int:
    if sys.version_info < (3, 12):
        return _unreported_fork()
    # Python warns of a fork beside threads.
    with warnings.catch_warnings(action="ignore"):
        return _unreported_fork()


def _stay_frozen(control: socket.socket, held: Descriptors) -> tuple[dict[str, Any], socket.socket, int | None]:
    """Wait for the order to revive. The copy ends when the agent hangs up, and on any failure."""
    try:
        held.release()
        if held.is_urgent:
            control.send(b".")
        while True:
            order, agent = _await_order(control, held)
            child = None
            if order["stays"]:
                # At the limit of processes, this is the last rollback that the copy serves.
                with contextlib.suppress(OSError):
                    child = _fork()
            if child != 0:
                return order, agent, child
            agent.close()
    except BaseException:
        os._exit(0)


def _await_order(control: socket.socket, held: Descriptors) -> tuple[dict[str, Any], socket.socket]:
    os.setsid()
    is_detached = False
    while True:
        control.settimeout(_DETACH_AFTER_S if not is_detached else _POLL_S if held.wants_polling else None)
        try:
            packet, (agent,), _, _ = socket.recv_fds(control, MAX_PACKET_BYTES, 1)
            return json.loads(packet), socket.socket(fileno=agent)
        except TimeoutError:
            if held.wants_polling:
                held.poll()
        if not is_detached:
            is_detached = True
            with contextlib.suppress(OSError):
                if _fork():
                    os._exit(0)
                os.setsid()
