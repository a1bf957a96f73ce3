"""Takes thread and process pools across a frozen fork, which has only the thread that made it."""

import contextlib
import functools
from collections.abc import Callable

from firecell_guest._undo import pools_locks, pools_native, pools_processes, pools_threads
from firecell_guest._undo.pools_native import Unforkable
from firecell_guest._undo.pools_processes import is_pool_process, track_subprocesses
from firecell_guest._undo.pools_threads import Repair, is_kernel_thread

__all__ = [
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

    def __init__(self, native: pools_native.NativePools) -> None:
        self._native = native
        self._repairs: list[Repair] = []

    def fork(self, fork: Callable[[], int]) -> int:
        """Call `fork` at an instant when no other thread is at work in native code, or raise Unforkable."""
        # This releases the GIL.
        repairs = pools_processes.plan_repairs()
        has_threads = bool(pools_threads.other_threads())
        with pools_locks.holding_still(self._native.is_busy) if has_threads else contextlib.nullcontext():
            repairs += pools_threads.plan_repairs()
            if any(repair.loss for repair in repairs):
                threads = pools_threads.other_threads()
                idents, named = {thread.ident for thread in threads}, pools_locks.named_by(threads)
                # First, since the other repairs take locks.
                repairs.insert(0, Repair(functools.partial(pools_locks.release_locks, idents, named)))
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
    native = pools_native.NativePools()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(native.restart)
        # To stop a pool that another thread is using would wait for that thread.
        pools_locks.await_rest(native.is_busy)
        native.stop()
        on_failure.pop_all()
    return StoppedPools(native)


def user_threads() -> list[str]:
    """Name the threads, and the work in pools, that a copy of the kernel would lack."""
    return [repair.loss for repair in (*pools_processes.plan_repairs(), *pools_threads.plan_repairs()) if repair.loss]
