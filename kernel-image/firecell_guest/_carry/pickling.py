"""cloudpickle, corrected where an object would come back wrong. Such an object is repaired, or else refused."""

import argparse
import contextlib
import copyreg
import enum
import functools
import importlib
import marshal
import pickle
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from firecell_guest._carry import objects, rebuild
from firecell_guest._carry.bulk.frames import reduce_to_attributes
from firecell_guest._carry.bulk.reducers import BulkReducers
from firecell_guest._carry.objects import files, functions
from firecell_guest._carry.objects.saving import ATOMS, Saving
from firecell_guest._carry.records import RecordWriter
from firecell_guest._carry.sending import describe_error, printable
from firecell_guest._wire.layout import WRITABLE_FOLDERS

# What these packages pickle is known to load again, unless a class of theirs was never meant for it.
_PLAIN_PACKAGES = {
    *("builtins", "collections", "copyreg", "datetime", "dateutil", "decimal", "fractions", "pathlib", "re", "uuid"),
    *("cloudpickle", "firecell_guest", "numpy", "pandas", "pyarrow", "random", "zoneinfo"),
    *("_contextvars", "_csv", "_thread", "contextvars", "functools", "itertools", "logging", "threading", "types"),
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
    "sys": ("__stdin__", "__stdout__", "__stderr__"),
}
# By the package and the name of a class or a base. These pickle, and what they stand for is left behind.
_REFUSED = {
    ("builtins", "memoryview"): "a view of another object's memory",
    ("comm", "BaseComm"): "a line to a Jupyter client",
    ("ipywidgets", "Widget"): "a widget",
    ("multiprocessing", "BaseProxy"): "a proxy for another process's object",
    ("multiprocessing", "_ConnectionBase"): "a connection",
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
_FUNCTION_ATTRIBUTES = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict")
# Where a class has its annotations since Python 3.14. cloudpickle would lose them.
_LAZY_ANNOTATIONS = ("__annotate__", "__annotate_func__", "__annotations_cache__")
_CachedFunction = type(functools.cache(len))


class _Anchor:
    """Stands in a pickle for something that the new kernel has of its own."""

    def __init__(self, target: object, find: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self.target, self._reduced = target, (find, arguments)

    def __reduce__(self) -> Any:
        return self._reduced


class Scope:
    """What all the picklers of one save share."""

    def __init__(self, shell: Any, has_user_threads: bool) -> None:
        self.saving = Saving(has_user_threads, self._can_pickle)
        self.namespace = shell.user_global_ns
        # The modules that are pickled by value.
        self.copied_modules: dict[str, types.ModuleType] = {}
        # By its id, a dictionary of globals that is no imported module's, or the module that has it.
        self.namespaces: dict[int, object] = {}
        self.singletons: dict[int, Any] = {id(shell): (rebuild.shell, ())} | {
            id(rebuild.attribute(module, path)): (rebuild.attribute, (module, path))
            for module, paths in _SINGLETONS.items()
            if module in sys.modules
            for path in paths
        }
        for name in ("stdout", "stderr"):
            self.singletons[id(getattr(shell.kernel, f"_{name}"))] = (rebuild.attribute, ("sys", name))
        # The attributes that the user has set in libraries, by the id of their owner.
        self.patched: set[tuple[int, str]] = set()
        # argparse tells this string by its identity.
        self.anchored = {id(argparse.SUPPRESS): _Anchor(argparse.SUPPRESS, rebuild.attribute, ("argparse", "SUPPRESS"))}
        # Once a pickler has dumped this, it names each anchored object. It is called like any extra, to no effect.
        self.anchors = functools.partial(len, self.anchored)
        self._tested: dict[int, tuple[object, bool]] = {}

    def anchor(self, target: object, find: Callable[..., object], *arguments: object) -> bool:
        """Have a call stand for an object, even for a plain `dict` or `list`. Return whether none did yet."""
        if type(target) in ATOMS or id(target) in self.anchored:
            return False
        self.anchored[id(target)] = _Anchor(target, find, arguments)
        return True

    def is_anchored(self, value: object) -> bool:
        return id(value) in self.anchored

    def share_namespaces(self, values: Iterable[Any]) -> None:
        """Have functions keep their globals if those are among these values, as after `exec(code, namespace)`."""
        for value in values:
            if type(value) is dict and "__builtins__" in value:
                self.namespaces[id(value)] = value
            elif type(value) is types.ModuleType and not _is_imported(value):
                self.namespaces[id(vars(value))] = value

    def refusal(self, value: object) -> str | None:
        """Return why a value cannot be pickled, if it cannot."""
        pickler = _TestPickler(RecordWriter(lambda _: None), self)
        pickler.memo = {key: (place, one.target) for place, (key, one) in enumerate(self.anchored.items())}
        try:
            pickler.dump(value)
        except (Exception, SystemExit) as error:
            return describe_refusal(error)
        return None

    def _can_pickle(self, value: object) -> bool:
        if type(value) not in ATOMS and id(value) not in self._tested:
            # The value may hold the object that asks.
            self._tested[id(value)] = (value, True)
            self._tested[id(value)] = (value, self.refusal(value) is None)
        return type(value) in ATOMS or self._tested[id(value)][1]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler of a kernel's variables. `is_plain` stays true while nothing suggests that they may not load."""

    def __init__(self, writer: RecordWriter, scope: Scope) -> None:
        self._bulk = BulkReducers(writer)
        super().__init__(writer, protocol=5)
        self.persistent_id = self._bulk.persistent_id
        self.is_plain = True
        self._scope = scope
        self._by_type: dict[type, Callable[[Any], Any] | None] = {
            types.FunctionType: self._reduce_function,
            types.CellType: _reduce_cell,
            types.CodeType: _reduce_code,
            typing.TypeVar: self._reduce_type_variable,
            functools.cached_property: _reduce_cached_property,
            _CachedFunction: self._reduce_cached_function,
        }

    def dump(self, value: object) -> None:
        super().dump(value)
        if value is self._scope.anchors:
            # The unpickler's memo now has each real object where the pickler's has its anchor.
            memo = self.memo.copy()  # type: ignore[has-type]
            for key, anchor in self._scope.anchored.items():
                place, _ = memo.pop(id(anchor))
                # An entry that is replaced keeps its place, since the next one is the number of entries.
                memo |= {id(anchor): memo[key]} if key in memo else {}
                memo[key] = (place, anchor.target)
            self.memo = memo

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._scope.singletons:
            return self._scope.singletons[id(value)]
        if (kind := type(value)) not in self._by_type:
            self._by_type[kind] = self._reducer_for(kind)
        reducer = self._by_type[kind]
        return reducer(value) if reducer else NotImplemented

    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        if issubclass(kind, type):
            return self._reduce_class
        if issubclass(kind, types.ModuleType):
            return self._reduce_module
        # Cython's functions, by which pandas rebuilds its objects, are pickled by name.
        is_known = _package(kind) in _PLAIN_PACKAGES or kind.__name__ == "cython_function_or_method"
        self.is_plain &= is_known and not _may_not_load(kind)
        for base in kind.__mro__:
            if what := _REFUSED.get(key := (_package(base), base.__name__)):
                raise pickle.PicklingError(f"it is or holds {what}")
            if key in _REDUCERS:
                return _REDUCERS[key]
            if key in objects.REDUCERS:
                return functools.partial(self._reduce_object, objects.REDUCERS[key])
        if (reducer := self._bulk.for_class(kind)) is None and hasattr(kind, "closed"):
            return functools.partial(self._reduce_object, files.reduce_if_closed)
        return reducer

    def _reduce_object(self, reduce: Callable[[Any, Saving], Any], value: Any) -> Any:
        if _package(type(value)) == "typing" and self._is_found_by_name(value):
            return NotImplemented
        return reduce(value, self._scope.saving)

    def _is_found_by_name(self, value: Any) -> bool:
        """Tell whether the new kernel will have a value in a module that it imports."""
        if value.__module__ == "__main__" or value.__module__ in self._scope.copied_modules:
            return False
        found = sys.modules.get(value.__module__)
        for name in getattr(value, "__qualname__", getattr(value, "__name__", "")).split("."):
            found = None if (id(found), name) in self._scope.patched else getattr(found, name, None)
        return found is value

    @contextlib.contextmanager
    def _by_value_if_copied(self, definition: Any) -> Iterator[None]:
        module = self._scope.copied_modules.get(definition.__module__)
        is_ours = module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        if is_ours:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            if is_ours:
                cloudpickle.unregister_pickle_by_value(module)

    def _reduce_type_variable(self, variable: Any) -> Any:
        with self._by_value_if_copied(variable):
            return self.dispatch_table[typing.TypeVar](variable)

    def _reduce_definition(self, definition: Any) -> Any:
        with self._by_value_if_copied(definition):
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
        if not _is_imported(module):
            self._scope.namespaces[id(vars(module))] = module
            return types.ModuleType, (module.__name__,), dict(vars(module)), None, None, rebuild.update_vars
        self.is_plain &= _is_installed(module) or module.__name__ in ("__main__", *self._scope.copied_modules)
        return importlib.import_module, (module.__name__,)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        """Reduce a function. cloudpickle would give it a copy of the globals that it uses, and cells of its own."""
        namespace, parts = function.__globals__, (function.__code__, function.__closure__)
        module = sys.modules.get(namespace.get("__name__", ""))
        if namespace is self._scope.namespace:
            made: Any = (rebuild.function, parts)
        elif self._is_found_by_name(function):
            return self._reduce_definition(function)
        elif functions.is_dispatching(function):
            return functions.reduce_dispatching(function)
        elif getattr(module, "__dict__", None) is namespace:
            made = (rebuild.function_in, (*parts, module))
        elif id(namespace) in self._scope.namespaces:
            made = (rebuild.function_in, (*parts, self._scope.namespaces[id(namespace)]))
        else:
            return self._reduce_definition(function)
        state = {f"__{name}__": getattr(function, f"__{name}__") for name in _FUNCTION_ATTRIBUTES}
        state["__annotations__"] = _annotations(function)
        return *made, state, None, None, rebuild.set_attributes

    def _reduce_cached_function(self, cached: Any) -> Any:
        if not self._is_found_by_name(cached):
            return functions.reduce_cached(cached, self._scope.saving)
        self.is_plain &= _is_installed(sys.modules.get(cached.__module__))
        return NotImplemented


class _TestPickler(Pickler):
    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        """Pass over Polars' objects, which may hang in a fork. Only the real pass is ready for that."""
        return (lambda _: (int, ())) if _package(kind) == "polars" else super()._reducer_for(kind)


def _is_imported(module: types.ModuleType) -> bool:
    return sys.modules.get(getattr(module, "__name__", "")) is module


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


def _may_not_load(kind: type) -> bool:
    """Tell whether a class may fail to unpickle.

    Left to itself, pickle calls `__new__` with no arguments, and looks for attributes on an object that has none.
    """
    if kind in copyreg.dispatch_table:
        return False
    namespaces = [vars(base) for base in kind.__mro__ if _package(base) != "builtins"]

    def defines(names: Iterable[str]) -> bool:
        return any(name in namespace for name in names for namespace in namespaces)

    return not defines(_PICKLING_HOOKS) and defines(("__new__", "__getattr__", "__getattribute__"))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_installed(module: types.ModuleType | None) -> bool:
    """Tell whether a module is sure to import again: it was not made in memory, and the user cannot change it."""
    origin = getattr(getattr(module, "__spec__", None), "origin", None)
    if not isinstance(origin, str):
        return False
    return origin.startswith((sys.prefix, sys.base_prefix)) or not origin.startswith(WRITABLE_FOLDERS)
