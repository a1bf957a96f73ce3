"""The user's own modules.

They are copied, as cells' definitions are, so their source may have changed or gone. If an import made something that
cannot be copied, such as a client of some service, all are imported again instead, and then given their data.
"""

import abc
import enum
import functools
import gc
import importlib.machinery
import importlib.util
import os
import sys
import types
import typing
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.extras import baseline
from firecell_guest._carry.extras.baseline import CONTAINERS, CONTENTS, NAMESPACES, OWN_SOURCES, OwnSource, Steps
from firecell_guest._carry.extras.patches import Place, follow, restore_attribute, restore_contents, restore_entries
from firecell_guest._carry.extras.survey import Survey
from firecell_guest._carry.objects.saving import ATOMS
from firecell_guest._wire.layout import WRITABLE_FOLDERS

# More than this is some project's source tree, which was written to be imported.
_MAX_COPIED_MODULES = 100
_MADE_BY_IMPORT = ("__builtins__", "__loader__", "__path__", "__spec__", "__warningregistry__", "__annotate__")
_COPYABLE_METACLASSES = {type, abc.ABCMeta, enum.EnumType, type(typing.Protocol), type(typing.TypedDict("_", {}))}  # type: ignore[operator]
_DEFINITIONS = (type, types.FunctionType, types.ModuleType, property, classmethod, staticmethod)


def find_own_modules(are_some_made_by_hand: bool) -> dict[str, types.ModuleType]:
    found = {}
    _installed_in.cache_clear()
    for name in [name for name in list(sys.modules) if name not in baseline.LIBRARY_MODULES or name in OWN_SOURCES]:
        if type(name) is str and isinstance(module := sys.modules.get(name), types.ModuleType):
            attributes = baseline.attributes_of(module)
            is_by_hand = are_some_made_by_hand and "__file__" not in attributes and id(module) not in NAMESPACES
            if attributes.get("__name__") == name and (is_by_hand or baseline.is_own_file(attributes.get("__file__"))):
                found[name] = module
    # A folder with no `__init__.py`.
    for name in [parent for one in found for parent in _parents(one) if parent not in found]:
        if any(folder.startswith(WRITABLE_FOLDERS) for folder in getattr(sys.modules.get(name), "__path__", ())):
            found[name] = sys.modules[name]
    return {name: module for name, module in found.items() if not _is_installed_by_pip(name, module)}


def _parents(name: str) -> list[str]:
    return [name[:place] for place, character in enumerate(name) if character == "."]


def _is_installed_by_pip(name: str, module: types.ModuleType) -> bool:
    """Tell whether `pip install --target` put a module where it is."""
    if not (file := vars(module).get("__file__")):
        return False
    levels = name.count(".") + 1 + file.endswith("__init__.py")
    return name.partition(".")[0] in _installed_in(os.path.normpath(file + "/.." * levels))


@functools.lru_cache(1)
def _installed_in(folder: str) -> set[str]:
    names: set[str] = set()
    for entry in os.listdir(folder) if os.path.isdir(folder) else ():
        if entry.endswith(".dist-info"):
            lines = baseline.read_source(f"{folder}/{entry}/RECORD").splitlines()
            names |= {line.partition(",")[0].partition("/")[0].removesuffix(".py") for line in lines}
    return names


def source_of(name: str, module: types.ModuleType) -> str:
    """Return the source that a module ran. Of one that was reloaded, or run by hand, only the file is known."""
    known = OWN_SOURCES.get(name)
    if known and known.spec is vars(module).get("__spec__"):
        return known.text
    return baseline.read_source(file) if (file := vars(module).get("__file__")) else ""


def carry_modules(survey: Survey, settings: dict[str, Any]) -> None:
    modules, scope = survey.own_modules, survey.scope
    imported = {name: module for name, module in modules.items() if getattr(module, "__spec__", None)}
    if _must_be_imported(survey, imported) and all(_can_be_imported(name, one) for name, one in imported.items()):
        modules = {name: module for name, module in modules.items() if name not in imported}
        scope.copied_modules = modules
        places = [
            place for name, module in imported.items() for place in _anchor_parts(survey, Place(module, name, ()))
        ]
        for place in places:
            _carry_data(survey, place)
    settings["own_modules"] = {name: _describe(name, module) for name, module in modules.items()}
    for name, module in modules.items():
        scope.anchor(vars(module), rebuild.attribute, name, "__dict__")
        for key, value in _globals_of(module).items():
            survey.carry(f"{name}.{key}", rebuild.update_vars, module, {key: value}, is_early=True)


def carry_stand_ins(survey: Survey) -> None:
    """Carry what code has put in `sys.modules` that is no module of that name, such as an alias or a stub."""
    for name in [name for name in list(sys.modules) if name not in baseline.LIBRARY_MODULES]:
        entry = sys.modules.get(name)
        if not (isinstance(entry, types.ModuleType) and baseline.attributes_of(entry).get("__name__") == name):
            survey.carry(f"sys.modules[{name!r}]", restore_entries, "sys", ("modules",), {name: entry}, [])


def _globals_of(module: object) -> dict[str, object]:
    return {key: value for key, value in list(vars(module).items()) if key not in _MADE_BY_IMPORT}


def _describe(name: str, module: types.ModuleType) -> dict[str, Any]:
    path = vars(module).get("__path__")
    return {
        "file": vars(module).get("__file__"),
        "has_spec": vars(module).get("__spec__") is not None,
        "path": None if path is None else [str(folder) for folder in path],
        "source": source_of(name, module),
    }


def make_modules(described: dict[str, dict[str, Any]]) -> None:
    """Put an empty module in the place of each that is copied."""
    for name, one in described.items():
        module = types.ModuleType(name)
        if one["has_spec"]:
            loader = one["file"] and importlib.machinery.SourceFileLoader(name, one["file"])
            spec = importlib.machinery.ModuleSpec(name, loader, origin=one["file"])
            spec.has_location, spec.submodule_search_locations = bool(one["file"]), one["path"]
            module = importlib.util.module_from_spec(spec)
        elif one["path"] is not None:
            module.__path__ = one["path"]
        vars(module)["__builtins__"] = vars(sys.modules["builtins"])
        sys.modules[name] = module
        OWN_SOURCES[name] = OwnSource(module.__spec__, one["source"])
    rebuild.COPIED_MODULES.update(described)


def _must_be_imported(survey: Survey, modules: dict[str, types.ModuleType]) -> bool:
    if len(modules) > _MAX_COPIED_MODULES:
        return True
    for module in modules.values():
        then = noted.then if (noted := NAMESPACES.get(id(module))) else {}
        for key, value in _globals_of(module).items():
            # A library's metaclass may build from the class's body, or note the class somewhere.
            metaclasses = {*type(value).__mro__[:-1]} - _COPYABLE_METACLASSES if isinstance(value, type) else ()
            if survey.is_defined_by_user(value) and not all(map(survey.is_defined_by_user, metaclasses)):
                return True
            if then.get(key) is value and not _has_changed(value) and survey.scope.refusal(value):
                return True
    return False


def _has_changed(value: object) -> bool:
    if noted := CONTENTS.get(id(value)):
        return not baseline.is_unchanged(noted.then, baseline.contents_of(value))
    return isinstance(value, types.GeneratorType)


def _can_be_imported(name: str, module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return not file or (os.path.exists(file) and baseline.read_source(file) == source_of(name, module))


def _anchor_parts(survey: Survey, place: Place) -> list[Place]:
    """Have pickles name what the import makes. Return the module, and its classes and objects, which all hold data."""
    places = [place]
    for key, value in _globals_of(place.target).items():
        if _is_from_import(place, key, value) and type(value) not in ATOMS:
            steps = (*place.steps, key)
            is_own = survey.is_defined_by_user(value) or survey.is_defined_by_user(type(value))
            is_holder = is_own and hasattr(value, "__dict__") and not isinstance(value, enum.Enum | enum.EnumType)
            if is_holder or type(value) is object or isinstance(value, CONTAINERS) or survey.scope.refusal(value):
                is_new = not key.startswith("__") and survey.scope.anchor(value, follow, place.module, steps)
                if is_new and is_holder and not place.steps:
                    places += _anchor_parts(survey, Place(value, place.module, steps))
    return places


def _is_from_import(place: Place, key: str, value: Any) -> bool:
    if not place.steps and isinstance(value, type | types.FunctionType) and value.__qualname__ == key:
        return bool(
            value.__module__ == place.module and getattr(value, "__globals__", vars(place.target)) is vars(place.target)
        )
    noted = NAMESPACES.get(id(place.target))
    return (
        key in noted.then and noted.then[key] is value if noted else callable(value) or isinstance(value, _DEFINITIONS)
    )


def _carry_data(survey: Survey, place: Place) -> None:
    def carry_contents(container: object, steps: Steps) -> None:
        name, contents = Place(None, place.module, steps).name, baseline.contents_of(container)
        survey.carry(name, restore_contents, place.module, steps, contents, is_sure=_has_changed(container))

    noted = NAMESPACES.get(id(place.target))
    for key in noted.then.keys() - vars(place.target).keys() if noted else ():
        survey.carry(f"{place.name}.{key}", restore_attribute, place.module, place.steps, key, [])
    for key, value in _globals_of(place.target).items():
        is_from_import = _is_from_import(place, key, value)
        if key.startswith(("__", "_abc_")) and (is_from_import or not callable(value)):
            continue
        if is_from_import and isinstance(value, CONTAINERS):
            carry_contents(value, (*place.steps, key))
        elif not is_from_import or _has_changed(value) or not _is_remade(survey, value):
            if is_from_import and _has_changed(value):
                survey.lose(f"`{place.name}.{key}` (it is a generator, which would start again)")
            else:
                survey.carry(f"{place.name}.{key}", restore_attribute, place.module, place.steps, key, [value])
    if type(place.target) is types.FunctionType:
        for number, default in enumerate(place.target.__defaults__ or ()):
            if isinstance(default, CONTAINERS):
                carry_contents(default, (*place.steps, "__defaults__", (number,)))
        for number, cell in enumerate(place.target.__closure__ or ()):
            for value in [one for one in gc.get_referents(cell) if not callable(one)]:
                steps = (*place.steps, "__closure__", (number,))
                name = Place(None, place.module, steps).name
                survey.carry(name, restore_attribute, place.module, steps, "cell_contents", [value], is_sure=False)


def _is_remade(survey: Survey, value: object) -> bool:
    """Tell whether what the import makes is as good as this, which the same import made."""
    is_descriptor = hasattr(type(value), "__get__")
    return (
        isinstance(value, _DEFINITIONS)
        or type(value) in (*ATOMS, object)
        or is_descriptor
        or survey.scope.is_anchored(value)
    )
