"""Frees the pipes and semaphores of a process pool in a copy. The frames of its lost threads hold them for ever."""

import sys
from collections.abc import Iterable
from typing import Any


def free(parts: Iterable[Any], workers: Iterable[Any]) -> None:
    """Close a pool's queues and locks, among its `parts`, and the handles on its workers."""
    util, parts = sys.modules["multiprocessing.util"], list(parts)
    for end in (getattr(part, name, None) for part in parts for name in ("_reader", "_writer")):
        if end is not None:
            end.close()
    parts += [getattr(part, name, None) for part in parts for name in ("_rlock", "_wlock", "_sem")]
    parts += [getattr(worker, name, None) for worker in workers for name in ("_popen", "_worker_exit_lock")]
    locks = [part for part in parts if hasattr(part, "_semlock")]
    freed = {id(part) for part in parts if hasattr(part, "_semlock") or hasattr(part, "sentinel")}
    for finalizer, owner in finalizers():
        if id(owner) in freed:
            finalizer()
    for key, owner in list(util._afterfork_registry.items()):
        if id(owner) in freed:
            del util._afterfork_registry[key]
    for lock in locks:
        # This unmaps it.
        vars(lock).clear()


def finalizers() -> list[tuple[Any, Any]]:
    """List the finalizers of `multiprocessing`, each with its object or None."""
    registered = list(sys.modules["multiprocessing.util"]._finalizer_registry.values())
    return [(one, one._weakref() if getattr(one, "_weakref", None) else None) for one in registered]
