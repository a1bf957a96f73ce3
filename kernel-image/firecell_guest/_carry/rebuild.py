"""The functions that stored pickles call. Snapshots outlive releases, so no name or signature here may change."""

import functools
import importlib
import io
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The bytes of large arrays, which arrive beside the pickle.
BULK: dict[int, NDArray[np.uint8]] = {}
# The user's modules that were copied, and not imported.
COPIED_MODULES: set[str] = set()
# What is put off until all variables have loaded, and until the files are in place and nothing is muted.
AFTER_VARIABLES: list[Callable[[], object]] = []
AFTER_LOADING: list[Callable[[], object]] = []


def attribute(module: str, path: str) -> object:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def shell() -> object:
    return sys.modules["IPython"].get_ipython()


def function(code: types.CodeType, closure: tuple[types.CellType, ...] | None) -> types.FunctionType:
    return types.FunctionType(code, vars(sys.modules["__main__"]), closure=closure)


def function_in(code: types.CodeType, closure: tuple[types.CellType, ...] | None, owner: Any) -> types.FunctionType:
    """Make a function whose globals are a module's, or a dictionary."""
    return types.FunctionType(code, owner if isinstance(owner, dict) else vars(owner), closure=closure)


def empty_class(make: Callable[..., type], metaclass: type, name: str, bases: tuple[type, ...], *rest: object) -> type:
    """Make a class without running the user's `__init_subclass__`, or the user's part of its metaclass.

    Those hooks have run once, and what they did is in the snapshot. A registry would grow.
    """

    owners = [(base, "__init_subclass__") for one in bases for base in getattr(one, "__mro__", ())]
    owners += [(base, hook) for base in metaclass.__mro__ for hook in ("__prepare__", "__new__", "__init__")]
    own = {"__main__", *COPIED_MODULES}
    hooks = {(base, hook): vars(base)[hook] for base, hook in owners if base.__module__ in own and hook in vars(base)}
    try:
        for base, hook in hooks:
            type.__delattr__(base, hook)
        return make(metaclass, name, bases, *rest)
    finally:
        for (base, hook), function in hooks.items():
            type.__setattr__(base, hook, function)


def fill_enum(kind: Any, state: tuple[Callable[..., object], object, dict[str, dict[str, object]]]) -> None:
    set_state, of_class, of_members = state
    set_state(kind, of_class)
    for name, attributes in of_members.items():
        vars(kind[name]).update(attributes)


def cell() -> types.CellType:
    return types.CellType()


def set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def update_vars(target: object, attributes: dict[str, object]) -> None:
    vars(target).update(attributes)


def cached_function(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(wrapped)


def exception(kind: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def cycle(seen: list[object], rest: Iterator[object]) -> Iterator[object]:
    made = itertools.cycle(itertools.chain(seen, rest))
    for _ in seen:
        next(made)
    return made


def chain(current: list[Iterator[object]], later: Iterable[Iterable[object]]) -> Iterator[object]:
    return itertools.chain.from_iterable(itertools.chain(current, later) if current else later)


def closed_file(name: object, mode: str) -> object:
    with open(os.devnull, mode.replace("x", "w")) as file:
        binary: Any = file.buffer if isinstance(file, io.TextIOWrapper) else file
        binary.raw.name = name
    return file


def array(number: int, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any, is_writable: bool) -> NDArray[Any]:
    return view(BULK.pop(number), dtype, shape, 0, None, is_writable, order)


def view(
    base: NDArray[Any],
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    offset: int,
    strides: tuple[int, ...] | None,
    is_writable: bool,
    order: Any = None,
) -> NDArray[Any]:
    made: NDArray[Any] = np.ndarray(shape, dtype, base, offset, strides, order)
    if not is_writable:
        made.flags.writeable = False
    return made
