"""The user's changes to libraries: attributes of their modules, classes and objects, and entries in their containers.

Libraries change these too, as they fill caches, so a change counts only where the user's code or values point to it.
"""

import abc
import contextlib
import importlib
import os
import random
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from firecell_guest._carry.extras import baseline
from firecell_guest._carry.extras.baseline import CONTAINERS, CONTENTS, NAMESPACES, Noted, Steps
from firecell_guest._carry.extras.survey import Survey, is_kernels, package_of
from firecell_guest._carry.extras.user_code import Facts
from firecell_guest._carry.objects.functions import is_dispatching
from firecell_guest._carry.objects.saving import ATOMS

_LIBRARY_STATE = re.compile(r"cache|memo|^last_(exc|type|value|traceback)$|^_$|^__(slotnames|warningregistry)__$", re.I)
_REGISTERING = re.compile("register|install|patch|^add_|^enable|^init|^pandas$|^pickle$")
# `nest_asyncio` is applied again instead.
_NOT_PATCHING = ("nest_asyncio",)
_SAMPLED_ITEMS = 100


class Place(NamedTuple):
    """Something that can be reached from a module."""

    target: Any
    module: str
    steps: Steps

    @property
    def name(self) -> str:
        return self.module + "".join(f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in self.steps)


def follow(module: str, steps: Steps) -> Any:
    target: Any = importlib.import_module(module)
    for step in steps:
        target = getattr(target, step) if isinstance(step, str) else target[step[0]]
    return target


def restore_attribute(module: str, steps: Steps, name: str, values: list[object]) -> None:
    """Set an attribute, or with no value delete it."""
    target = follow(module, steps)
    if values:
        setattr(target, name, *values)
    else:
        with contextlib.suppress(AttributeError):
            delattr(target, name)


def restore_original(module: str, steps: Steps, name: str) -> object:
    """Return an attribute as its owner holds it, before any patch is applied. A descriptor is not called."""
    return baseline.attributes_of(follow(module, steps))[name]


def restore_entries(module: str, steps: Steps, added: dict[Any, Any], removed: list[Any]) -> None:
    change_entries(follow(module, steps), added, removed)


def change_entries(container: Any, added: dict[Any, Any], removed: list[Any]) -> None:
    """Change a container. The keys of a sequence's or a set's entries are their places."""
    if isinstance(container, dict):
        for key in removed:
            container.pop(key, None)
        for key, value in added.items():
            container[key] = value
        return
    for value in removed:
        if value in container:
            container.remove(value)
    for place, value in added.items():
        if isinstance(container, set):
            container.add(value)
        elif not any(one is value for one in container):
            container.insert(place, value)


def restore_contents(module: str, steps: Steps, contents: Any) -> None:
    refill(follow(module, steps), contents)


def refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        change_entries(container, contents, [])
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def restore_registrations(module: str, steps: Steps, registrations: list[tuple[Any, ...]]) -> None:
    for arguments in registrations:
        follow(module, steps).register(*arguments)


def changed_entries(noted: Noted) -> tuple[dict[Any, Any], list[Any]]:
    now = baseline.contents_of(noted.target)
    if type(now) is dict:
        return baseline.changes(noted.then, now)
    old, new = set(map(id, noted.then)), set(map(id, now))
    added = {place: value for place, value in enumerate(now) if id(value) not in old}
    return added, [value for value in noted.then if id(value) not in new]


class Patches:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        matplotlib = sys.modules.get("matplotlib")
        # These are carried in other ways.
        self._covered = {
            *map(id, (os.environ, vars(os.environ)["_data"], sys.path, sys.modules, vars(random)["_inst"])),
            *map(id, (sys.modules["pandas"].options, sys.modules["warnings"].filters)),
            id(getattr(matplotlib, "rcParams", sys.path)),
            id(sys.modules["logging"].root),
        }
        # The attributes that are set on objects which only running the code would tell.
        self._names: set[str] = set()
        self._patching_packages: set[str] = set()
        self._needs_search = False

    def carry(self, library_values: Iterable[Noted]) -> None:
        """Carry the changes. `library_values` are the libraries' objects and containers that the user has names for."""
        for noted in library_values:
            self._carry_all_of(noted, is_sure=False)
        for facts, namespace in self._survey.code:
            self._follow_code(facts, namespace)
        if self._needs_search:
            self._search()
        elif self._names:
            self._search_names()

    def _follow_code(self, facts: Facts, namespace: dict[str, Any]) -> None:
        def find(steps: Steps) -> Place | None:
            return self._find(steps, facts, namespace)

        self._names |= facts.texts
        self._needs_search |= facts.stores_by_name
        for steps, is_in_function in facts.stores:
            name = str(steps[-1])
            if place := find(steps[:-1]):
                self._carry_attribute(place, name)
            if is_in_function or (steps[0] not in facts.imports and _may_be_shared(namespace, steps[:-1])):
                self._names.add(name)
        for place in filter(None, map(find, facts.changed)):
            if (noted := baseline.noted_of(place.target)) and not _is_plain_list(place.target):
                self._carry_all_of(noted, is_sure=True)
            # An attribute that the user has set is carried whole.
            elif issubclass(type(place.target), CONTAINERS) and place.name not in self._survey.late:
                contents = baseline.contents_of(place.target)
                self._survey.carry(place.name, restore_contents, place.module, place.steps, contents)
        for steps in facts.setters:
            if place := find(steps):
                self._carry_effects_of(place, str(steps[-1]), find(steps[:-1]) if len(steps) > 1 else None)
            # A name that is no global's may be a function's own name for a library.
            is_into_library = place is not None or (steps[0] not in namespace and "register" in str(steps[-1]))
            self._needs_search |= is_into_library and bool(_REGISTERING.search(str(steps[-1])))

    def _find(self, steps: Steps, facts: Facts, namespace: dict[str, Any]) -> Place | None:
        """Follow the way that some code takes, if it leads into a library."""
        first, *rest = steps
        target = namespace.get(str(first))
        if known := baseline.noted_of(target):
            place = Place(*known[:3])
        elif (imported := facts.imports.get(str(first))) and (package := imported.partition(".")[0]) in sys.modules:
            place, rest = Place(sys.modules[package], package, ()), [*imported.split(".")[1:], *rest]
        else:
            return None
        for step in rest:
            if id(place.target) in self._covered and place.target is not sys.modules:
                return None
            try:
                # A cell that failed may name anything.
                value = getattr(place.target, step) if isinstance(step, str) else dict.get(place.target, step[0])
            except Exception:
                return None
            known = baseline.noted_of(value)
            place = Place(*known[:3]) if known else Place(value, place.module, (*place.steps, step))
        is_own = place.module in self._survey.own_modules or place.module == "__main__"
        return None if is_own or id(place.target) in self._covered or place.target is None else place

    def _carry_attribute(self, place: Place, name: str, is_sure: bool = True) -> None:
        noted, now = NAMESPACES.get(id(place.target)), baseline.attributes_of(place.target)
        if name in now:
            values = [now[name]]
            if is_kernels(now[name]) or (noted and name in noted.then and noted.then[name] is now[name]):
                return
        elif noted and name in noted.then:
            values = []
        elif isinstance(place.target, type | types.ModuleType):
            return
        else:
            # A property, or a slot.
            try:
                values = [getattr(place.target, name)]
            except Exception:
                return
            is_sure = False
        self._survey.scope.patched.add((id(place.target), name))
        # A wrapper holds what it replaced, which pickle would no longer find by its name.
        if noted and name in noted.then:
            self._survey.scope.anchor(noted.then[name], restore_original, noted.module, noted.steps, name)
        restorer = restore_attribute if is_sure or name in now else restore_property
        self._survey.carry(f"{place.name}.{name}", restorer, place.module, place.steps, name, values, is_sure=is_sure)

    def _carry_all_of(self, noted: Noted, is_sure: bool) -> None:
        if id(noted.target) in self._covered:
            return
        if id(noted.target) in CONTENTS:
            self._carry_entries(noted, *changed_entries(noted), is_sure)
            return
        changed, gone = baseline.changes(noted.then, baseline.attributes_of(noted.target))
        for name in [*changed, *gone]:
            if _may_be_set_by_user(noted, name, changed.get(name)):
                self._carry_attribute(Place(*noted[:3]), name, is_sure and not name.startswith("_"))
        if not isinstance(noted.target, types.ModuleType):
            for name, part in noted.then.items():
                if id(part) in CONTENTS and _may_be_set_by_user(noted, name, None):
                    self._carry_all_of(CONTENTS[id(part)], is_sure=False)

    def _carry_entries(self, noted: Noted, added: dict[Any, Any], removed: list[Any], is_sure: bool) -> None:
        added = {key: value for key, value in added.items() if not is_kernels(value)}
        name = Place(*noted[:3]).name
        if (added or removed) and name not in self._survey.late:
            self._survey.carry(name, restore_entries, noted.module, noted.steps, added, removed, is_sure=is_sure)

    def _carry_effects_of(self, setter: Place, name: str, owner: Place | None) -> None:
        """Carry what a function such as `set_option` has changed, as far as its code names it."""
        function = setter.target
        if _REGISTERING.search(name) and not package_of(function).startswith(_NOT_PATCHING):
            self._patching_packages.add(package_of(function))
        if type(function) is types.MethodType:
            if noted := NAMESPACES.get(id(function.__self__)):
                self._carry_all_of(noted, is_sure=False)
            function = function.__func__
        if owner and name == "register":
            self._carry_registrations(owner, lambda _: True)
        function = getattr(function, "__wrapped__", function)
        if type(function) is not types.FunctionType:
            return
        namespace = function.__globals__
        if not (module := NAMESPACES.get(id(sys.modules.get(namespace.get("__name__", ""))))):
            return
        called = [one for key in function.__code__.co_names if type(one := namespace.get(key)) is types.FunctionType]
        for key in {key for one in (function, *called) for key in one.__code__.co_names} & namespace.keys():
            value = namespace[key]
            if _may_be_set_by_user(module, key, value) and not isinstance(value, types.ModuleType):
                self._carry_attribute(Place(*module[:3]), key, is_sure=False)
                if not isinstance(value, type) and (noted := baseline.noted_of(value)):
                    self._carry_all_of(noted, is_sure=False)

    def _search_names(self) -> None:
        """Search all libraries for the attributes that the user's code names."""
        for noted in list(NAMESPACES.values()):
            now = baseline.attributes_of(noted.target)
            for name in self._names:
                if (value := now.get(name, noted)) is not noted.then.get(name, noted):
                    self._carry_if_users(noted, name, None if value is noted else value)

    def _carry_if_users(self, noted: Noted, name: str, value: object) -> None:
        survey = self._survey
        if noted.module in survey.own_modules or id(noted.target) in self._covered:
            return
        if not _may_be_set_by_user(noted, name, value):
            return
        if (name in self._names and not name.startswith("_")) or survey.is_defined_by_user(value):
            self._carry_attribute(Place(*noted[:3]), name)
        elif self._is_patch(value) or (self._is_on_show(noted, name) and survey.is_users(value)):
            self._carry_attribute(Place(*noted[:3]), name, is_sure=False)

    def _search(self) -> None:
        """Search all libraries for those attributes, and for the user's functions and classes wherever they are."""
        survey, is_registering = self._survey, self._survey.mentions("register")
        for noted in list(NAMESPACES.values()):
            changed, gone = baseline.changes(noted.then, baseline.attributes_of(noted.target))
            for name in [*changed, *gone]:
                self._carry_if_users(noted, name, changed.get(name))
            if is_registering and issubclass(type(noted.target), abc.ABCMeta):
                self._carry_registrations(Place(*noted[:3]), survey.is_defined_by_user)
        for noted in list(CONTENTS.values()):
            if noted.module not in survey.own_modules and id(noted.target) not in self._covered:
                if type(noted.target) in CONTAINERS and baseline.is_unchanged(noted.then, noted.target):
                    continue
                if not _LIBRARY_STATE.search(str(noted.steps[-1])):
                    added = {k: v for k, v in changed_entries(noted)[0].items() if self._is_users_entry(noted, k, v)}
                    self._carry_entries(noted, added, [], is_sure=False)

    def _is_on_show(self, noted: Noted, name: str) -> bool:
        return name in self._names or not name.startswith("_")

    def _is_patch(self, value: object) -> bool:
        """Tell whether a value is a function that the user had a library put in, as by `tqdm.pandas()`."""
        return type(value) is types.FunctionType and package_of(value) in self._patching_packages

    def _is_users_entry(self, noted: Noted, key: object, value: object) -> bool:
        if self._is_on_show(noted, str(noted.steps[-1])):
            return self._survey.is_users(key, 1) or self._survey.is_users(value, 2)
        # Objects of the user's classes are in many private lists, as threads and handlers are.
        parts = [part for one in (key, value) for part in (one if type(one) in (tuple, list) else [one])]  # type: ignore[attr-defined]
        return any(map(self._survey.is_defined_by_user, parts))

    def _carry_registrations(self, place: Place, counts: Callable[[object], bool]) -> None:
        """Carry the virtual subclasses of an abstract class, or the user's cases of a dispatching function."""
        found: list[tuple[Any, ...]] = []
        if isinstance(place.target, abc.ABCMeta):
            registry = importlib.import_module("_abc")._get_dump(place.target)[0]
            found = [(kind,) for one in registry if (kind := one()) and counts(kind)]
            found = [one for one in found if self._survey.scope.refusal(one) is None]
        elif is_dispatching(place.target):
            found = [case for case in place.target.registry.items() if self._survey.is_users(case)]
        if found and f"{place.name}.register" not in self._survey.late:
            self._survey.carry(f"{place.name}.register", restore_registrations, place.module, place.steps, found)


def restore_property(module: str, steps: Steps, name: str, values: list[object]) -> None:
    """Set what may be read-only, since the cell that set it may have failed."""
    with contextlib.suppress(AttributeError, TypeError):
        restore_attribute(module, steps, name, values)


def _may_be_shared(namespace: dict[str, Any], steps: Steps) -> bool:
    """Tell whether a way leads through a module or a class, which in a loop may have been any other too."""
    value = namespace.get(str(steps[0]), sys)
    for step in steps[1:]:
        if issubclass(type(value), type | types.ModuleType) or step == "__class__":
            return True
        if isinstance(step, str):
            value = dict.get(one, step) if isinstance(one := baseline.attributes_of(value), dict) else None
        elif type(value) in (list, tuple):
            return any(issubclass(type(one), type | types.ModuleType) for one in value[:_SAMPLED_ITEMS])
        else:
            value = value.get(step[0]) if type(value) is dict else None
    return issubclass(type(value), type | types.ModuleType)


def _is_plain_list(value: Any) -> bool:
    """Tell whether a value is a list of numbers or words, whose order and repeats matter."""
    return type(value) is list and all(type(one) in ATOMS for one in value)


def _may_be_set_by_user(noted: Noted, name: object, value: object) -> bool:
    is_submodule = type(value) is types.ModuleType and value.__name__ == f"{noted.module}.{name}"
    return type(name) is str and not is_submodule and not _LIBRARY_STATE.search(name)
