"""cloudpickle, corrected where an object would come back wrong. Such an object is repaired, or else refused."""

import copyreg
import enum
import functools
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from firecell_guest._carry import iterators, rebuild
from firecell_guest._carry.bulk.frames import reduce_to_attributes
from firecell_guest._carry.bulk.reducers import BulkReducers
from firecell_guest._carry.records import RecordWriter
from firecell_guest._carry.sending import describe_error, printable
from firecell_guest._wire.layout import WRITABLE_FOLDERS

# What these packages pickle is known to load again, unless a class of theirs was never meant for it.
_PLAIN_PACKAGES = {
    *("builtins", "collections", "copyreg", "datetime", "dateutil", "decimal", "fractions", "pathlib", "re", "uuid"),
    *("cloudpickle", "firecell_guest", "numpy", "pandas", "pyarrow", "random", "zoneinfo"),
}
_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"}
# Each process has one of these, and a copy would no longer be the one that is used.
_SINGLETONS = {
    "dataclasses": ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY"),
    "matplotlib": ("rcParams", "rcParamsDefault", "rcParamsOrig"),
    "numpy.random": ("mtrand._rand",),
    "os": ("environ",),
    "pandas": ("options",),
    "random": ("_inst",),
    "sys": ("stdin", "stdout", "stderr"),
}
# By the package and the name of a class or a base. These pickle, and what they stand for is left behind.
_REFUSED = {
    ("builtins", "memoryview"): "a view of another object's memory",
    ("comm", "BaseComm"): "a line to a Jupyter client",
    ("ipywidgets", "Widget"): "a widget",
    ("multiprocessing", "BaseProxy"): "a proxy for another process's object",
    ("multiprocessing", "BaseProcess"): "a process",
    ("multiprocessing", "_ConnectionBase"): "a connection",
    ("numpy", "memmap"): "an array that is mapped to a file",
}
_REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    # It holds all the globals.
    ("annotationlib", "ForwardRef"): lambda one: (
        functools.partial(one.__class__, module=one.__forward_module__),
        (one.__forward_arg__,),
    ),
    ("numpy", "finfo"): lambda limits: (np.finfo, (limits.dtype,)),
    ("tempfile", "_TemporaryFileWrapper"): reduce_to_attributes,
}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_FUNCTION_ATTRIBUTES = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict")
# Where a class has its annotations since Python 3.14. cloudpickle would lose them.
_LAZY_ANNOTATIONS = ("__annotate__", "__annotate_func__", "__annotations_cache__")
_CachedFunction = type(functools.cache(len))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler of a kernel's variables. `is_plain` stays true while nothing suggests that they may not load."""

    def __init__(self, writer: RecordWriter, shell: Any, variables: Iterable[object]) -> None:
        self._bulk = BulkReducers(writer)
        super().__init__(writer, protocol=5)
        self.persistent_id = self._bulk.persistent_id
        self.is_plain = True
        self._namespace = shell.user_global_ns
        self._by_type: dict[type, Callable[[Any], Any] | None] = {
            types.FunctionType: self._reduce_function,
            types.CellType: _reduce_cell,
            types.CodeType: _reduce_code,
            types.ModuleType: self._reduce_module,
            functools.cached_property: _reduce_cached_property,
            _CachedFunction: self._reduce_cached_function,
            **iterators.REDUCERS,
        }
        self._singletons: dict[int, Any] = {id(shell): (rebuild.shell, ())} | {
            id(rebuild.attribute(module, path)): (rebuild.attribute, (module, path))
            for module, paths in _SINGLETONS.items()
            for path in paths
        }

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._singletons:
            return self._singletons[id(value)]
        if (kind := type(value)) not in self._by_type:
            self._by_type[kind] = self._reducer_for(kind)
        reducer = self._by_type[kind]
        return reducer(value) if reducer else NotImplemented

    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        if issubclass(kind, type):
            return self._reduce_class
        if issubclass(kind, _FILES):
            return _reduce_file
        # Cython's functions, by which pandas rebuilds its objects, are pickled by name.
        is_known = _package(kind) in _PLAIN_PACKAGES or kind.__name__ == "cython_function_or_method"
        self.is_plain &= is_known and not _may_not_load(kind)
        for base in kind.__mro__:
            if what := _REFUSED.get(key := (_package(base), base.__name__)):
                raise pickle.PicklingError(f"it is or holds {what}")
            if key in _REDUCERS:
                return _REDUCERS[key]
        if issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__:
            return _reduce_exception
        return self._bulk.for_class(kind)

    def _reduce_definition(self, definition: Any) -> Any:
        reduced = super().reducer_override(definition)
        self.is_plain &= reduced is NotImplemented and _is_installed(sys.modules.get(definition.__module__))
        return reduced

    def _reduce_class(self, kind: type) -> Any:
        """Reduce a class. cloudpickle would sort its attributes, drop those equal to a base's, and lose its slots."""
        reduced = self._reduce_definition(kind)
        if reduced is not NotImplemented and issubclass(kind, enum.Enum):
            return _with_whole_members(kind, reduced)
        if reduced is NotImplemented or reduced[0].__name__ != "_make_skeleton_class":
            return reduced
        make, (metaclass, name, bases, namespace, *tracking), (attributes, more), *rest = reduced
        own = dict(vars(kind))
        attributes = {key: value for key, value in attributes.items() if key not in _LAZY_ANNOTATIONS}
        slots = {"__slots__": own["__slots__"]} if "__slots__" in own else {}
        namespace = {**namespace, "__qualname__": kind.__qualname__, **slots}
        in_order = {
            key: value
            for key, value in own.items()
            if key in attributes or not (key.startswith("__") or isinstance(value, types.MemberDescriptorType))
        }
        if any(own.get(key) for key in _LAZY_ANNOTATIONS):
            in_order["__annotations__"] = _annotations(kind)
        # As a base it would make the class anew, from fields that only its state has.
        bases = tuple(tuple if base is NamedTuple else base for base in bases)
        arguments = (make, metaclass, name, bases, namespace, *tracking)
        return rebuild.empty_class, arguments, (in_order | attributes, more), *rest

    def _reduce_module(self, module: types.ModuleType) -> Any:
        self.is_plain &= _is_installed(module)
        return NotImplemented

    def _reduce_function(self, function: types.FunctionType) -> Any:
        """Reduce a function. cloudpickle would give it a copy of the globals that it uses, and cells of its own."""
        if function.__globals__ is not self._namespace:
            return self._reduce_definition(function)
        state = {f"__{name}__": getattr(function, f"__{name}__") for name in _FUNCTION_ATTRIBUTES}
        state["__annotations__"] = _annotations(function)
        return rebuild.function, (function.__code__, function.__closure__), state, None, None, rebuild.set_attributes

    def _reduce_cached_function(self, cached: Any) -> Any:
        if cached.__module__ == "__main__":
            state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
            return rebuild.cached_function, (cached.__wrapped__, cached.cache_parameters()), state
        self.is_plain &= _is_installed(sys.modules.get(cached.__module__))
        return NotImplemented


def describe_refusal(error: BaseException) -> str:
    return printable(str(error)) if isinstance(error, pickle.PicklingError | TypeError) else describe_error(error)


def _annotations(definition: Any) -> Any:
    """Return annotations, as text for `typing` if they name what is not yet defined, as Python 3.14 allows."""
    try:
        return definition.__annotations__
    except Exception:
        annotationlib = importlib.import_module("annotationlib")
        return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)


def _with_whole_members(kind: type[enum.Enum], reduced: Any) -> Any:
    """Keep an enum's members whole. cloudpickle keeps only their values, and no alias or named set of flags."""
    make, (bases, name, qualname, _, *rest), (attributes, more), _, _, set_state = reduced
    members = kind.__members__
    if any(isinstance(one, int | float | str | bytes) and one != one._value_ for one in members.values()):
        raise pickle.PicklingError("it is or holds an enum whose members do not equal their values")
    values = {key: one._value_ for key, one in members.items()}
    attributes = {key: value for key, value in attributes.items() if key not in members}
    of_members = {
        key: {field: value for field, value in vars(one).items() if not (field[0] == field[-1] == "_")}
        for key, one in members.items()
    }
    state = (set_state, (attributes, more), of_members)
    return make, (bases, name, qualname, values, *rest), state, None, None, rebuild.fill_enum


def _reduce_code(code: types.CodeType) -> Any:
    """Marshal code. cloudpickle would drop the name of its cell, and with it the source in tracebacks."""
    return marshal.loads, (marshal.dumps(code),)


def _reduce_cell(cell: types.CellType) -> Any:
    try:
        return rebuild.cell, (), {"cell_contents": cell.cell_contents}, None, None, rebuild.set_attributes
    except ValueError:
        return rebuild.cell, ()


def _reduce_cached_property(cached: Any) -> Any:
    """Reduce a `cached_property` without the lock that it holds before Python 3.12."""
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


def _reduce_exception(error: BaseException) -> Any:
    """Reduce an exception. pickle would call `__init__` with `args`, which a user's class seldom takes."""
    if not isinstance(type(error).__init__, types.FunctionType):
        return NotImplemented
    return rebuild.exception, (type(error), error.args), vars(error)


def _reduce_file(file: Any) -> Any:
    """Refuse an open file, and reduce a closed one, which every `with open(...) as file` leaves."""
    if not file.closed:
        raise pickle.PicklingError("it is or holds an open file")
    return rebuild.closed_file, (getattr(file, "name", ""), getattr(file, "mode", "r"))


def _may_not_load(kind: type) -> bool:
    """Tell whether a class may fail to unpickle.

    Left to itself, pickle calls `__new__` with no arguments, and looks for attributes on an object that has none.
    """
    if kind in copyreg.dispatch_table:
        return False
    defined = {name for base in kind.__mro__ if _package(base) != "builtins" for name in vars(base)}
    return not defined & _PICKLING_HOOKS and bool(defined & {"__new__", "__getattr__", "__getattribute__"})


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_installed(module: types.ModuleType | None) -> bool:
    """Tell whether a module is sure to import again: it was not made in memory, and the user cannot change it."""
    origin = getattr(getattr(module, "__spec__", None), "origin", None)
    if not isinstance(origin, str):
        return False
    return origin.startswith((sys.prefix, sys.base_prefix)) or not origin.startswith(WRITABLE_FOLDERS)
