"""Takes thread and process pools across a frozen fork, which has only the thread that made it."""

import contextlib
import functools
from collections.abc import Callable

from firecell_guest._undo.pools import locks, processes, threads
from firecell_guest._undo.pools.native import NativePools, Unforkable
from firecell_guest._undo.pools.processes import is_pool_process, track_subprocesses
from firecell_guest._undo.pools.threads import Repair, is_kernel_thread

__all__ = [
    "NativePools",
    "StoppedPools",
    "Unforkable",
    "is_kernel_thread",
    "is_pool_process",
    "stop_pools",
    "track_subprocesses",
    "user_threads",
]


class StoppedPools:
    """The native pools that were stopped for a fork, and the repairs that the copy will need."""

    def __init__(self, native: NativePools) -> None:
        self._native = native
        self._repairs: list[Repair] = []

    def fork(self, fork: Callable[[], int]) -> int:
        """Call `fork` at an instant when no other thread is at work in native code, or raise Unforkable."""
        # This releases the GIL.
        repairs = processes.plan_repairs()
        has_threads = bool(threads.other_threads())
        with locks.holding_still(self._native.is_busy) if has_threads else contextlib.nullcontext():
            repairs += threads.plan_repairs()
            if any(repair.loss for repair in repairs):
                others = threads.other_threads()
                idents, named = {thread.ident for thread in others}, locks.named_by(others)
                # First, since the other repairs take locks.
                repairs.insert(0, Repair(functools.partial(locks.release_locks, idents, named)))
            self._repairs = repairs
            return fork()

    def restart(self) -> None:
        """In the kernel that forked, start the pools again."""
        self._native.restart()

    def revive(self) -> list[str]:
        """In the copy that becomes the kernel, make every pool work again, and name what is lost."""
        self._native.restart()
        repairs, self._repairs = self._repairs, []
        losses = []
        for repair in repairs:
            try:
                repair.apply()
            except Exception as error:
                losses.append(repair.loss or f"a thread or process pool ({type(error).__name__} as it was restarted)")
            else:
                losses += [repair.loss] if repair.loss else []
        return losses


def stop_pools() -> StoppedPools:
    """Stop the native pools that a fork would break, or raise Unforkable with all of them running as before."""
    native = NativePools()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(native.restart)
        # To stop a pool that another thread is using would wait for that thread.
        locks.await_rest(native.is_busy)
        native.stop()
        on_failure.pop_all()
    return StoppedPools(native)


def user_threads() -> list[str]:
    """Name the threads, and the work in pools, that a copy of the kernel would lack."""
    return [repair.loss for repair in (*processes.plan_repairs(), *threads.plan_repairs()) if repair.loss]
