"""What a snapshot carries besides variables: the user's modules, patches to libraries, settings and registries.

Stored pickles call the functions named `restore_…`, so none of those may move or change its signature.
"""

import asyncio
import builtins
import decimal
import math
import signal
import sys
import types
import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from firecell_guest._carry import rebuild
from firecell_guest._carry.extras import baseline, library_settings, modules, settings, shell, standard_settings
from firecell_guest._carry.extras.instances import InstancePickler
from firecell_guest._carry.extras.patches import Patches, follow, refill
from firecell_guest._carry.extras.survey import Restorer, Survey
from firecell_guest._carry.extras.user_code import facts_of_cells, facts_of_module
from firecell_guest._carry.objects import duckdb, sqlite
from firecell_guest._carry.pickling import Pickler, Scope, describe_refusal
from firecell_guest._carry.records import RecordWriter
from firecell_guest._undo.pools import user_threads

_KERNEL_TASKS = ("ipykernel", "firecell_guest", "tornado", "zmq")
_MAX_SEARCHED_ITEMS = 100
_NANS = {id(np.nan): "numpy", id(math.nan): "math"}

settings.SETTINGS.update(standard_settings.SETTINGS | library_settings.SETTINGS | shell.SETTINGS)


def start_watching(hidden_modules: dict[str, Any]) -> None:
    """Note how the libraries are now, and how each later one is once imported, to tell later what the user changed."""
    standard_settings.watch_calls()
    sqlite.watch_connecting()
    baseline.WATCHERS["duckdb"] = duckdb.watch_registering
    baseline.WATCHERS["polars"] = library_settings.watch_polars_seed
    settings.start()
    baseline.start(hidden_modules)


class Extras:
    """The extras of one snapshot. Make it before anything is muted or forked, which hides filters and threads."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # By name. Those that variables need are restored before them, and the others once everything has loaded.
        self.early: dict[str, Restorer] = {}
        self.late: dict[str, Restorer] = {}
        # A phrase for each thing that is no variable and cannot be carried.
        self.losses = user_threads()
        self._scope = Scope(shell, has_user_threads=bool(self.losses))
        self.losses += _pending_work()
        self._filters = list(warnings.filters)
        self._facts = facts_of_cells(shell)
        self._settings = settings.read_changes()

    def gather(self, saved: dict[str, Any], variables: dict[str, object], skip: Collection[str]) -> None:
        """Find the extras that are not to be skipped. This adds to the `saved` settings."""
        survey = Survey(self._shell, self._scope, skip, self.losses)
        finders: dict[str, Callable[[], None]] = {
            "the user's modules": lambda: self._find_code(survey),
            "IPython's extensions": lambda: shell.carry_extensions(survey),
            "the settings of libraries": lambda: settings.carry_settings(survey, self._settings),
            "the state of modules": lambda: self._carry_modules(survey, saved, variables),
            "exit handlers and the like": lambda: standard_settings.carry_calls(survey),
            "context variables": lambda: standard_settings.carry_context(survey),
            "the filters of warnings": lambda: standard_settings.carry_warnings(survey, self._filters),
            "seeds": lambda: library_settings.name_seeds(survey),
            "open figures": lambda: library_settings.carry_open_figures(survey),
            "DuckDB's default connection": lambda: _carry_default_connection(survey),
            "the identity of `nan`": lambda: _carry_nans(survey, variables),
            "IPython's outputs": lambda: shell.carry_outputs(survey, variables),
            "widgets": lambda: shell.name_widgets(survey, variables),
        }
        for what, find in finders.items():
            try:
                find()
            except Exception as error:
                survey.lose(f"{what} ({describe_refusal(error)})")
        survey.drop_refused()
        self.early = {"firecell.anchors": self._scope.anchors, **survey.early}
        self.late = survey.late

    def _find_code(self, survey: Survey) -> None:
        survey.own_modules = own = modules.find_own_modules(self._facts.mentions("modules"))
        survey.code = [(self._facts, self._shell.user_global_ns)]
        survey.code += [(facts_of_module(modules.source_of(name, one)), vars(one)) for name, one in own.items()]
        self._scope.copied_modules = own

    def _carry_modules(self, survey: Survey, saved: dict[str, Any], variables: dict[str, object]) -> None:
        own = survey.own_modules
        values = [*variables.values(), *(value for module in own.values() for value in list(vars(module).values()))]
        Patches(survey).carry(self._anchor(survey, values))
        modules.carry_modules(survey, saved)
        if survey.mentions("modules"):
            modules.carry_stand_ins(survey)

    def pickler(self, writer: RecordWriter) -> Pickler:
        return InstancePickler(writer, self._scope)

    def _anchor(self, survey: Survey, values: list[object]) -> list[baseline.Noted]:
        """Have pickles name what each kernel has one of. Return the libraries' own among these values."""
        scope, found = self._scope, {}
        scope.anchor(vars(builtins), rebuild.attribute, "builtins", "__dict__")
        scope.anchor(self._shell.user_global_ns, rebuild.attribute, "__main__", "__dict__")
        scope.anchor(sys.path, rebuild.attribute, "sys", "path")
        scope.anchor(sys.modules, rebuild.attribute, "sys", "modules")
        scope.anchor(decimal.getcontext(), decimal.getcontext)
        for key, sentinel in baseline.SENTINELS.items():
            if sentinel.module in baseline.LIBRARY_MODULES:
                scope.singletons.setdefault(key, (follow, (sentinel.module, sentinel.steps)))
        for value in values:
            key = id(value)
            noted = baseline.noted_of(value) or baseline.CONTEXT_VARIABLES.get(key)
            if noted and noted.module not in survey.own_modules and not isinstance(value, type | types.ModuleType):
                scope.anchor(value, follow, noted.module, noted.steps)
                found[key] = noted
        scope.share_namespaces(values)
        return [noted for noted in found.values() if noted.then is not None]


def _pending_work() -> list[str]:
    losses = ["the alarm that `signal` has set"] if signal.getitimer(signal.ITIMER_REAL)[0] else []
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and not str(frame.f_globals.get("__name__")).startswith(_KERNEL_TASKS):
            losses.append(f"the asyncio task `{frame.f_code.co_qualname[:100]}`")
    return losses


def _carry_default_connection(survey: Survey) -> None:
    if (connection := duckdb.default_connection(survey.scope.saving)) is not None:
        survey.carry("duckdb.default_connection()", duckdb.restore_default_connection, connection)


def _carry_nans(survey: Survey, variables: dict[str, Any]) -> None:
    """Keep `np.nan` itself in variables and small containers, where only its identity finds it."""
    found: list[tuple[str, list[int] | None, str]] = []
    for name, value in variables.items():
        if id(value) in _NANS:
            found.append((name, None, _NANS[id(value)]))
        elif type(value) in (list, tuple, set, dict) and len(value) <= _MAX_SEARCHED_ITEMS:
            items = [*value, *value.values()] if type(value) is dict else value
            for key in _NANS.keys() & map(id, items):
                found.append((name, [place for place, one in enumerate(items) if id(one) == key], _NANS[key]))
    if found:
        survey.carry("numpy.nan", restore_nans, found)


def restore_nans(found: list[tuple[str, list[int] | None, str]]) -> None:
    namespace = vars(sys.modules["__main__"])
    for name, places, module in found:
        nan, value = sys.modules[module].nan, namespace[name]
        if places is None:
            namespace[name] = nan
            continue
        items = [*value, *value.values()] if type(value) is dict else list(value)
        # A set has come back in another order.
        is_nan = [place for place, one in enumerate(items) if type(one) is float and math.isnan(one)]
        for place in is_nan[:1] if type(value) is set else places:
            items[place] = nan
        if type(value) is tuple:
            namespace[name] = tuple(items)
        else:
            refill(value, dict(zip(items, items[len(value) :], strict=False)) if type(value) is dict else items)
