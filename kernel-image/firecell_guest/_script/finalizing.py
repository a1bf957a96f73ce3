"""Finalizing a script's objects at its exit, also those that the warm interpreter's caches keep alive.

Such a cache, as of `typing`, can hold a class of the script's and so its globals.
"""

import atexit
import gc
import sys
import types
import weakref
from typing import Any

from firecell_guest._interpreter.exiting import flush_files

# A finalizer may use these, and they have none of their own.
_KEPT = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, str, bytes, int, float)

_watches: list[weakref.ref[types.ModuleType]] = []


def finalize_at_exit(folder: str) -> None:
    """Have the variables of the modules in this folder finalized at exit."""
    atexit.register(_arm, f"{folder}/")


def _arm(prefix: str) -> None:
    modules = [vars(one) for one in list(sys.modules.values()) if type(one) is types.ModuleType]
    own = [namespace for namespace in modules if str(namespace.get("__file__")).startswith(prefix)]
    # Python lets go of `__main__` after the last exit handler, when daemon threads have stopped and imports still work.
    _watches.append(weakref.ref(sys.modules["__main__"], lambda _: _finalize(own)))


def _finalize(namespaces: list[dict[str, Any]]) -> None:
    for namespace in namespaces:
        for name in reversed(list(namespace)):
            if not (name.startswith("__") or issubclass(type(namespace.get(name)), _KEPT)):
                namespace.pop(name, None)
    gc.collect()
    flush_files()
