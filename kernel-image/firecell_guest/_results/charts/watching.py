"""Watching a library's calls as they happen, without changing what they do."""

import contextlib
import functools
import importlib.abc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from firecell_guest._results import quiet


@contextlib.contextmanager
def ignoring_errors() -> Iterator[None]:
    """Keep any text, warning or failure of the block from the cell, which did nothing wrong."""
    with contextlib.suppress(Exception), quiet.quietly(), np.errstate(all="ignore"):
        yield


def wrap(owner: type | ModuleType, name: str, around: Callable[..., Any]) -> None:
    """Have `around(method, *arguments, **options)` called in place of a method, if this version has it."""
    if (method := getattr(owner, name, None)) is None:
        return

    @functools.wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return around(method, *arguments, **options)

    setattr(owner, name, wrapped)


@functools.cache
def parameter_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)


class ImportWatcher(importlib.abc.MetaPathFinder):
    """A finder that calls a function once the user has imported a module, so that nobody else pays for that import."""

    def __init__(self, watchers: dict[str, Callable[[ModuleType], None]]) -> None:
        self._watchers = watchers

    def install(self) -> None:
        for name in self._watchers.keys() & sys.modules.keys():
            self._watchers.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._watchers:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                with ignoring_errors():
                    self._watchers[module.__name__](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
