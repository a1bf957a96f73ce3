"""What the finders of extras share: whose code a value is, and the entries and losses found so far."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from firecell_guest._carry.extras.user_code import Facts
from firecell_guest._carry.pickling import Scope
from firecell_guest._carry.sending import printable

# Called in the new kernel, it puts something back.
Restorer = Callable[[], object]

_KERNEL_PACKAGES = ("firecell_guest", "ipykernel", "debugpy", "_pydev", "pydev", "matplotlib_inline")
_MAX_WRAPPED_PARTS = 200
_MAX_LOSSES = 100


class Survey:
    def __init__(self, shell: Any, scope: Scope, skip: Collection[str], losses: list[str]) -> None:
        self.shell = shell
        self.scope = scope
        self.early: dict[str, Restorer] = {}
        self.late: dict[str, Restorer] = {}
        # The facts of the cells and of each of the user's modules, with its globals.
        self.code: list[tuple[Facts, dict[str, Any]]] = []
        self.own_modules: dict[str, types.ModuleType] = {}
        self._skip = skip
        self._sure: set[str] = set()
        self._losses = losses

    def carry(
        self,
        name: str,
        restore: Callable[..., object],
        *arguments: object,
        is_early: bool = False,
        is_sure: bool = True,
    ) -> None:
        """Add an entry. If it does not pickle, it is a loss, provided that it is sure to be the user's doing."""
        if printable(name) not in self._skip:
            (self.early if is_early else self.late)[name] = functools.partial(restore, *arguments)
            self._sure.update([name] if is_sure else [])

    def drop_refused(self) -> None:
        """Drop the entries that do not pickle. Call it last, once everything is anchored."""
        for entries in (self.early, self.late):
            for name in list(entries) if self.scope.refusal(list(entries.values())) else ():
                if reason := self.scope.refusal(entries[name]):
                    del entries[name]
                    if name in self._sure:
                        self.lose(f"`{name}` ({reason})")

    def lose(self, phrase: str) -> None:
        if len(self._losses) < _MAX_LOSSES and printable(phrase) not in self._losses:
            self._losses.append(printable(phrase))

    def mentions(self, name: str) -> bool:
        return any(facts.mentions(name) for facts, _ in self.code)

    def is_defined_by_user(self, value: object) -> bool:
        if type(value) is types.FunctionType:
            return self._is_own(value.__globals__.get("__name__", "__main__"))
        return issubclass(type(value), type) and self._is_own(getattr(value, "__module__", None))

    def is_users(self, value: Any, depth: int = 3) -> bool:
        """Tell whether a value is, is an instance of, or wraps a function or class of the user's."""
        if self.is_defined_by_user(value) or self.is_defined_by_user(type(value)):
            return True
        if not depth or value is self.shell or issubclass(type(value), type | types.ModuleType):
            return False
        if type(value) is types.MethodType:
            return self.is_users(value.__func__, depth) or self.is_defined_by_user(type(value.__self__))
        parts = (value.__closure__ or ()) if type(value) is types.FunctionType else gc.get_referents(value)
        return len(parts) <= _MAX_WRAPPED_PARTS and any(self.is_users(part, depth - 1) for part in parts)

    def _is_own(self, module: object) -> bool:
        return type(module) is str and (module == "__main__" or module in self.own_modules or module not in sys.modules)


def package_of(value: Any) -> str:
    """Name the package whose code a function is, or else that of a class or of an object's class."""
    value = value.__func__ if type(value) is types.MethodType else value
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str((value if issubclass(type(value), type) else type(value)).__module__).partition(".")[0]


def is_kernels(value: object) -> bool:
    """Tell whether a value is part of the kernel, which each new kernel sets up for itself."""
    return package_of(value).startswith(_KERNEL_PACKAGES)
