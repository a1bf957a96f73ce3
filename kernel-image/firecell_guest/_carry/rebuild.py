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


def attribute(module: str, path: str) -> object:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def shell() -> object:
    return sys.modules["IPython"].get_ipython()


def function(code: types.CodeType, closure: tuple[types.CellType, ...] | None) -> types.FunctionType:
    return types.FunctionType(code, vars(sys.modules["__main__"]), closure=closure)


def empty_class(make: Callable[..., type], metaclass: type, name: str, bases: tuple[type, ...], *rest: object) -> type:
    """Make a class without running the `__init_subclass__` of bases from cells.

    Those hooks have run once, and what they did is in the snapshot. A registry would grow.
    """

    def passing_on(base: Any) -> object:
        return classmethod(lambda kind: super(base, kind).__init_subclass__())

    from_cells = [base for one in bases for base in getattr(one, "__mro__", ()) if base.__module__ == "__main__"]
    hooks = {base: vars(base)["__init_subclass__"] for base in from_cells if "__init_subclass__" in vars(base)}
    try:
        for base in hooks:
            type.__setattr__(base, "__init_subclass__", passing_on(base))
        return make(metaclass, name, bases, *rest)
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, "__init_subclass__", hook)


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
