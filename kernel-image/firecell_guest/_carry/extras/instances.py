"""Instances of the user's classes that were not written with pickle in mind.

pickle would call their `__new__` with no arguments, and their `__getattr__`, `__hash__` and `__setitem__` before they
have attributes. They are made and filled here without running any of the user's code.
"""

import functools
from collections.abc import Callable
from typing import Any

from firecell_guest._carry.extras.baseline import attributes_of
from firecell_guest._carry.objects.saving import ATOMS
from firecell_guest._carry.pickling import Pickler, Scope
from firecell_guest._carry.records import RecordWriter

_BASES = (dict, list, tuple, str, int, float, object)
_MIXINS = ("abc", "collections.abc", "typing")
_CALLED_BY_PICKLE = {"__new__", "__getattr__", "__getattribute__", "__hash__", "__iter__", "append", "extend"}
_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"}


class InstancePickler(Pickler):
    def __init__(self, writer: RecordWriter, scope: Scope) -> None:
        super().__init__(writer, scope)
        self._own_modules = {"__main__", *scope.copied_modules}

    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        reducer = super()._reducer_for(kind)
        own = [base for base in kind.__mro__ if base not in _BASES and base.__module__ not in _MIXINS]
        if reducer or not own or not all(base.__module__ in self._own_modules for base in own):
            return reducer
        defined = {name for base in own for name, part in vars(base).items() if part}
        native = next(base for base in kind.__mro__ if base in _BASES)
        needs_care = native is dict or defined & _CALLED_BY_PICKLE
        if needs_care and not defined & {"__slots__", *_PICKLING_HOOKS}:
            return functools.partial(_reduce_instance, native)
        return None


def _reduce_instance(base: Any, value: Any) -> Any:
    """Reduce an instance. Its plainest attributes come first, since a set in the others may need its hash."""
    attributes = attributes_of(value)
    early = {name: part for name, part in dict.items(attributes) if _is_plain(part)}
    content: Any = () if base in (dict, list, object) else base.__getnewargs__(value)
    items: Any = dict.items(value) if base is dict else list.__iter__(value) if base is list else ()
    return restore_instance, (type(value), base, content, early), (attributes, list(items)), None, None, restore_parts


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(type(part) in ATOMS for part in value))


def restore_instance(kind: type, base: Any, content: tuple[object, ...], attributes: dict[str, object]) -> object:
    instance = base.__new__(kind, *content)
    attributes_of(instance).update(attributes)
    return instance


def restore_parts(instance: Any, parts: tuple[dict[str, object], list[Any]]) -> None:
    attributes, items = parts
    if type(instance).__dictoffset__:
        # That very dictionary, which may be the instance itself.
        object.__setattr__(instance, "__dict__", attributes)
    if items:
        (dict.update if issubclass(type(instance), dict) else list.extend)(instance, items)
