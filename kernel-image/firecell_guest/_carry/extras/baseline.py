"""What each module, and the classes, objects and containers in it, held when its import ended."""

import contextlib
import itertools
import operator
import os
import sys
import threading
import types
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from firecell_guest._wire.layout import PREFIX, WRITABLE_FOLDERS

CONTAINERS = (dict, list, set, deque)
_MAX_NOTED_ITEMS = 2000
_GUEST_FOLDER = str(Path(__file__).parents[2])
_IMMUTABLE_TYPE = 1 << 8
_NOT_NOTED = ("__main__", "__mp_main__", "firecell_guest", "cloudpickle", "debugpy", "_pydev", "pydev", "zmq")
# Most values are of these types, which hold nothing to note.
_LEAVES = frozenset(
    {types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.NoneType, types.GetSetDescriptorType}
    | {types.MemberDescriptorType, str, int, float, bool, bytes, tuple, frozenset, property, classmethod, staticmethod}
)

# A step is an attribute's name, or a key in a tuple.
Steps = tuple[str | tuple[object], ...]


class Noted(NamedTuple):
    """A module, class, object or container, the way to it from a module, and a shallow copy of what it held."""

    target: Any
    module: str
    steps: Steps
    then: Any


class OwnSource(NamedTuple):
    spec: ModuleSpec | None
    text: str


# Each by the id of its target.
NAMESPACES: dict[int, Noted] = {}
CONTENTS: dict[int, Noted] = {}
CONTEXT_VARIABLES: dict[int, Noted] = {}
SENTINELS: dict[int, Noted] = {}
# The names in `sys.modules` that a library's import added.
LIBRARY_MODULES: set[str] = set()
OWN_SOURCES: dict[str, OwnSource] = {}
# Called before and after each import of a library that is not part of another.
BEFORE_IMPORT: list[Callable[[], None]] = []
AFTER_IMPORT: list[Callable[[], None]] = []
# Each is called with the module of that name before it is noted.
WATCHERS: dict[str, Callable[[Any], None]] = {}

_seen: set[str] = set()
_depth: dict[int, int] = {}


class _Initializing:
    """Stands for `ModuleSpec._initializing`, which importlib sets around a module's code.

    A finder or a loader would add frames to tracebacks and warnings. With no `__get__`, reading is as quick as before.
    """

    def __bool__(self) -> bool:
        return False

    def __set__(self, spec: ModuleSpec, is_starting: bool) -> None:
        vars(spec)["_initializing"] = is_starting
        with contextlib.suppress(Exception):
            if not is_own_file(spec.origin):
                _follow_library(is_starting)
            elif not is_starting and spec.name in sys.modules:
                OWN_SOURCES[spec.name] = OwnSource(spec, read_source(spec.origin))
                _seen.add(spec.name)
                _note_module(spec.name, sys.modules[spec.name])


def start(hidden_modules: dict[str, Any]) -> None:
    """Note the modules that are imported, and from now on each one as its import ends."""
    _note_libraries(sys.modules | hidden_modules)
    ModuleSpec._initializing = _Initializing()  # type: ignore[attr-defined]


def noted_of(value: object) -> Noted | None:
    return CONTENTS.get(id(value)) or NAMESPACES.get(id(value))


def is_own_file(path: object) -> bool:
    """Tell whether a module's file is the user's own, and not one of an installed package."""
    if not isinstance(path, str) or not path.endswith(".py"):
        return False
    path = os.path.abspath(path)
    is_installed = path.startswith((PREFIX, f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")) or "-packages/" in path
    return path.startswith(WRITABLE_FOLDERS) and not is_installed and not path.startswith(_GUEST_FOLDER)


def read_source(path: Any) -> str:
    try:
        return decode_source(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ""


def _follow_library(is_starting: bool) -> None:
    thread = threading.get_ident()
    depth = _depth.pop(thread, 0)
    if is_starting:
        _depth[thread] = depth + 1
        if not depth:
            # What has come since the last import was put there by hand.
            _seen.update(sys.modules)
            for callback in BEFORE_IMPORT:
                callback()
    elif depth > 1:
        _depth[thread] = depth - 1
    else:
        _note_libraries(sys.modules)


def _note_libraries(modules: dict[str, Any]) -> None:
    for name in [name for name in WATCHERS if name in modules]:
        WATCHERS.pop(name)(modules[name])
    for name in list(itertools.filterfalse(_seen.__contains__, modules.copy())):
        _seen.add(name)
        LIBRARY_MODULES.add(name)
        if isinstance(name, str) and not name.startswith(_NOT_NOTED) and id(modules.get(name)) not in NAMESPACES:
            _note_module(name, modules.get(name))
    for callback in AFTER_IMPORT:
        callback()


def _note_module(name: str, module: object) -> None:
    if not issubclass(type(module), types.ModuleType):
        return
    for key, value in _note_namespace(module, name, ()).items():
        if (kind := type(value)) in _LEAVES or type(key) is not str or key.startswith("__"):
            continue
        if known := noted_of(value):
            _shorten(known, name, key)
        elif issubclass(kind, CONTAINERS):
            _note_contents(value, name, (key,))
        elif kind is ContextVar:
            CONTEXT_VARIABLES.setdefault(id(value), Noted(value, name, (key,), None))
        elif kind is object:
            SENTINELS.setdefault(id(value), Noted(value, name, (key,), None))
        elif _can_change(value, kind):
            for inner, part in _note_namespace(value, name, (key,)).items():
                is_container = type(part) not in _LEAVES and issubclass(type(part), CONTAINERS)
                if is_container and id(part) not in CONTENTS and type(inner) is str and not inner.startswith("__"):
                    _note_contents(part, name, (key, inner))


def _can_change(value: Any, kind: type) -> bool:
    if issubclass(kind, type):
        return not value.__flags__ & _IMMUTABLE_TYPE
    return bool(kind.__dictoffset__) and not issubclass(kind, types.ModuleType) and "__get__" not in vars(kind)


def _shorten(known: Noted, module: str, key: str) -> None:
    """Prefer the way through a package to that through its insides, which another release may not have."""
    if known.module.startswith(f"{module}.") and not key.startswith("_"):
        table = NAMESPACES if id(known.target) in NAMESPACES else CONTENTS
        table[id(known.target)] = Noted(known.target, module, (key,), known.then)


def _note_namespace(target: object, module: str, steps: Steps) -> dict[Any, Any]:
    then: dict[Any, Any] = attributes_of(target).copy()
    NAMESPACES[id(target)] = Noted(target, module, steps, then)
    return then


def _note_contents(container: Any, module: str, steps: Steps) -> None:
    base: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    if base.__len__(container) <= _MAX_NOTED_ITEMS:
        CONTENTS[id(container)] = Noted(container, module, steps, contents_of(container))


def attributes_of(target: object) -> Any:
    """Return `vars(target)` without running its code, as that of a module which loads on first use."""
    if issubclass(type(target), type):
        return type.__dict__["__dict__"].__get__(target)
    try:
        return object.__getattribute__(target, "__dict__")
    except AttributeError:
        return {}


def contents_of(container: Any) -> Any:
    """Copy a container into a dictionary or a list, without running its code."""
    if issubclass(type(container), dict):
        return dict(dict.items(container)) if type(container) is not dict else container.copy()
    base: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    return list(base.__iter__(container))


def is_unchanged(then: Any, now: Any) -> bool:
    if len(then) != len(now):
        return False
    if type(then) is dict:
        return all(map(operator.is_, then.values(), now.values())) and all(map(operator.is_, then, now))
    return all(map(operator.is_, then, now))


def changes(then: dict[Any, Any], now: Any) -> tuple[dict[Any, Any], list[Any]]:
    """Return the entries that are new or have another value, and the keys that are gone."""
    if is_unchanged(then, now):
        return {}, []
    now = now.copy()
    changed = {key: value for key, value in now.items() if key not in then or then[key] is not value}
    return changed, [key for key in then if key not in now]
