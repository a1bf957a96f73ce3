"""Settings and registries that are read and written in ways of their own. Only their changes are stored."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from firecell_guest._carry.extras import baseline
from firecell_guest._carry.extras.patches import follow
from firecell_guest._carry.extras.survey import Survey, is_kernels

# The value of an entry that has been removed.
GONE = ...


class Setting(NamedTuple):
    """How to read a module's entries, and to write one. Each function takes the module first."""

    module: str
    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, Any, Any], object]
    # Other libraries add to it as they are imported, as they will again.
    is_shared: bool = False
    # Whether an entry that has changed is the user's doing.
    counts: Callable[[Survey, Any, Any], bool] = lambda survey, key, value: not is_kernels(value)
    # The entries that a kernel starts with, if they are others at the end of the import.
    usual: dict[Any, Any] | None = None


# By name. Snapshots hold the names, and what the readers gave.
SETTINGS: dict[str, Setting] = {}

_first: dict[str, dict[Any, Any]] = {}
_before_import: dict[str, dict[Any, Any]] = {}


def start() -> None:
    baseline.BEFORE_IMPORT.append(_note_before_import)
    baseline.AFTER_IMPORT.append(_note_after_import)


def _read(name: str) -> dict[Any, Any]:
    """Read a setting. Another release of its library may not have it."""
    with contextlib.suppress(Exception):
        return dict(SETTINGS[name].read(sys.modules[SETTINGS[name].module]))
    return {}


def _note_before_import() -> None:
    _before_import.update({name: _read(name) for name in _first if SETTINGS[name].is_shared})


def _note_after_import() -> None:
    while _before_import:
        name, before = _before_import.popitem()
        for key, value in _differences(before, _read(name)).items():
            _first[name].pop(key, None) if value is GONE else _first[name].update({key: value})
    for name in [name for name, one in SETTINGS.items() if name not in _first and one.module in sys.modules]:
        _first[name] = SETTINGS[name].usual or _read(name)


def _differences(then: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    changed, gone = baseline.changes(then, now)
    different = {key: value for key, value in changed.items() if key not in then or not _is_equal(then[key], value)}
    return different | dict.fromkeys(gone, GONE)


def _is_equal(one: object, other: object) -> bool:
    try:
        return type(one) is type(other) and bool(one == other)
    except Exception:
        return False


def read_changes() -> dict[str, dict[Any, Any]]:
    imported = [name for name in SETTINGS if name in _first and SETTINGS[name].module in sys.modules]
    return {name: _differences(_first[name], _read(name)) for name in imported}


def carry_settings(survey: Survey, changes: dict[str, dict[Any, Any]]) -> None:
    for name, found in changes.items():
        if changed := {key: value for key, value in found.items() if SETTINGS[name].counts(survey, key, value)}:
            if survey.scope.refusal(changed) is None:
                survey.carry(name, restore_setting, name, changed)
                continue
            for key, value in changed.items():
                survey.carry(f"{name}[{_label(key)}]", restore_setting, name, {key: value})


def _label(key: Any) -> str:
    return ", ".join(map(_label, key)) if type(key) is tuple else str(getattr(key, "__name__", key))


def restore_setting(name: str, changed: dict[Any, Any]) -> None:
    setting = SETTINGS[name]
    module = follow(setting.module, ())
    for key, value in changed.items():
        setting.write(module, key, value)


def is_users(survey: Survey, _: object, hook: object) -> bool:
    """Count an entry only if it is or wraps the user's code."""
    return survey.is_users(hook)


def value(module: str, read: Callable[[Any], object], write: Callable[[Any, Any], object]) -> Setting:
    """Describe a setting with one value."""
    return Setting(module, lambda one: {"": read(one)}, lambda one, _, new: write(one, new))


def functions(module: str, getter: str, setter: str) -> Setting:
    return value(module, lambda one: getattr(one, getter)(), lambda one, new: getattr(one, setter)(new))


def attributes(module: str, owner: str, names: list[str]) -> Setting:
    """Describe a setting that is some attributes of an object or a class in a module."""
    return Setting(
        module,
        lambda one: {name: getattr(getattr(one, owner), name) for name in names},
        lambda one, name, new: setattr(getattr(one, owner), name, new),
    )


def mapping(module: str, find: Callable[[Any], Any], is_shared: bool = False) -> Setting:
    """Describe a setting that is a dictionary."""
    return Setting(module, find, lambda one, key, new: write_entry(find(one), key, new), is_shared)


def write_entry(entries: Any, key: object, new: object) -> None:
    if new is GONE:
        entries.pop(key, None)
    else:
        entries[key] = new
