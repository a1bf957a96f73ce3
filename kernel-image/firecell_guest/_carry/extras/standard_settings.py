"""The settings and registries of the standard library."""

import _signal  # type: ignore[import-not-found]
import contextvars
import decimal
import functools
import gc
import logging
import re
import resource
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.extras.baseline import CONTEXT_VARIABLES, Steps
from firecell_guest._carry.extras.patches import Place, follow
from firecell_guest._carry.extras.settings import GONE, Setting, functions, is_users, mapping, value
from firecell_guest._carry.extras.survey import Survey
from firecell_guest._results.charts.watching import wrap

_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_KERNEL_LOGGERS = ("IPKernelApp", "_App", "tornado", "traitlets")
_LOGGER_ATTRIBUTES = {*vars(logging.Logger("")), "manager"}
# The kernel sets the first around each cell.
_SIGNALS = sorted(set(_signal.valid_signals()) - {signal.SIGINT})
_LIMITS = [
    getattr(resource, name) for name in ("RLIMIT_AS", "RLIMIT_CPU", "RLIMIT_FSIZE", "RLIMIT_NOFILE", "RLIMIT_STACK")
]
_KERNEL_CONTEXT = ("firecell_guest", "ipykernel", "IPython", "numpy", "_pydecimal", "_py_warnings")
# What these are given cannot be read back, so their calls are noted. With each is the function that undoes it.
_NOTED_CALLS = {
    ("atexit", "register"): "unregister",
    ("codecs", "register"): "unregister",
    ("codecs", "register_error"): None,
    ("os", "register_at_fork"): None,
    ("sys", "addaudithook"): None,
}

_Call = tuple[str, str, tuple[object, ...], dict[str, object]]
# Each with the name of the module that made the call.
_calls: list[tuple[object, _Call]] = []


def _read_decimal(context: decimal.Context) -> dict[str, object]:
    signals = {"traps": dict(context.traps), "flags": dict(context.flags)}
    return {name: getattr(context, name) for name in _DECIMAL_FIELDS} | signals


def _decimal_setting(find: Callable[[], decimal.Context]) -> Setting:
    return Setting("decimal", lambda _: _read_decimal(find()), lambda _, name, new: setattr(find(), name, new))


def _read_loggers(_: object) -> dict[tuple[str, str], object]:
    """Return what is not as on a new logger."""
    found: dict[tuple[str, str], object] = {("", "disable"): logging.root.manager.disable}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if isinstance(logger, logging.Logger):
            if logger.level:
                found[name, "level"] = logger.level
            if logger.handlers:
                found[name, "handlers"] = logger.handlers.copy()
            if logger.filters:
                found[name, "filters"] = logger.filters.copy()
            if logger.disabled or not logger.propagate:
                found[name, "switches"] = (logger.disabled, logger.propagate)
            if type(logger) not in (logging.Logger, logging.RootLogger):
                found[name, "__class__"] = type(logger)
            for key in vars(logger).keys() - _LOGGER_ATTRIBUTES:
                found[name, key] = vars(logger)[key]
    return found


def _write_logger(_: object, key: tuple[str, str], new: Any) -> None:
    logger, part = logging.getLogger(key[0]), key[1]
    if part == "disable":
        logging.disable(new)
    elif part == "level":
        logger.setLevel(0 if new is GONE else new)
    elif part == "switches":
        logger.disabled, logger.propagate = (False, True) if new is GONE else new
    elif new is not GONE or part in _LOGGER_ATTRIBUTES:
        setattr(logger, part, [] if new is GONE else new)


def _write_dialect(csv: Any, name: str, dialect: Any) -> None:
    csv.unregister_dialect(name) if dialect is GONE else csv.register_dialect(name, dialect)


def _read_hooks(_: object) -> dict[str, object]:
    return {"settrace": sys.gettrace(), "setprofile": sys.getprofile()}


SETTINGS = {
    "csv.dialects": Setting(
        "csv", lambda csv: {one: csv.get_dialect(one) for one in csv.list_dialects()}, _write_dialect
    ),
    "csv.field_size_limit": functions("csv", "field_size_limit", "field_size_limit"),
    "decimal.getcontext": _decimal_setting(decimal.getcontext),
    "decimal.DefaultContext": _decimal_setting(lambda: decimal.DefaultContext),
    "gc.enable": value("gc", lambda _: gc.isenabled(), lambda one, is_on: is_on or one.disable())._replace(
        usual={"": True}
    ),
    "gc.set_debug": functions("gc", "get_debug", "set_debug"),
    "gc.set_threshold": value("gc", lambda _: gc.get_threshold(), lambda _, limits: gc.set_threshold(*limits)),
    "locale.setlocale": value(
        "locale", lambda one: one.setlocale(one.LC_ALL), lambda one, new: one.setlocale(one.LC_ALL, new)
    ),
    "logging.addLevelName": Setting(
        "logging", lambda one: one._nameToLevel, lambda one, name, level: one.addLevelName(level, name), is_shared=True
    ),
    "logging.loggers": Setting(
        "logging", _read_loggers, _write_logger, True, lambda _, key, __: not key[0].startswith(_KERNEL_LOGGERS)
    ),
    "resource.setrlimit": Setting(
        "resource",
        lambda _: {limit: resource.getrlimit(limit)[0] for limit in _LIMITS},
        lambda _, limit, soft: resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1])),
        counts=lambda survey, *_: survey.mentions("setrlimit"),
    ),
    "signal.signal": Setting(
        "signal",
        lambda _: {number: _signal.getsignal(number) for number in _SIGNALS},
        lambda _, number, handler: signal.signal(number, handler),
        counts=lambda survey, _, handler: handler == signal.SIG_IGN or callable(handler),
    ),
    "socket.setdefaulttimeout": functions("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "sqlite3.register_adapter": Setting(
        "sqlite3", lambda one: one.adapters, lambda one, key, new: new is GONE or one.register_adapter(key[0], new)
    ),
    "sqlite3.register_converter": mapping("sqlite3", lambda one: one.converters),
    "sys.set_int_max_str_digits": functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "sys.setswitchinterval": functions("sys", "getswitchinterval", "setswitchinterval"),
    "sys.settrace": Setting("sys", _read_hooks, lambda _, name, hook: getattr(sys, name)(hook), counts=is_users),
    "tracemalloc.start": value("tracemalloc", lambda one: one.is_tracing(), lambda one, is_on: is_on and one.start()),
}


def watch_calls() -> None:
    for (module, name), undoing in _NOTED_CALLS.items():
        wrap(follow(module, ()), name, functools.partial(_note_call, module, name))
        wrapper = follow(module, (name,))
        # So that pickle finds it by name.
        wrapper.__module__ = module
        if undoing:
            wrap(follow(module, ()), undoing, functools.partial(_forget_call, module))
            follow(module, (undoing,)).__module__ = module


def _note_call(module: str, name: str, call: Callable[..., Any], /, *arguments: object, **options: object) -> Any:
    result = call(*arguments, **options)
    _calls.append((sys._getframe(2).f_globals.get("__name__"), (module, name, arguments, options)))
    return result


def _forget_call(module: str, call: Callable[..., Any], function: object, /) -> None:
    call(function)
    _calls[:] = [(caller, one) for caller, one in _calls if one[0] != module or one[2][:1] != (function,)]


def carry_calls(survey: Survey) -> None:
    # A module that is imported again makes its calls again.
    callers = {"__main__", __name__, *survey.scope.copied_modules}
    for number, call in enumerate(call for caller, call in list(_calls) if caller in callers):
        survey.carry(f"{call[0]}.{call[1]}[{number}]", restore_call, *call)


def restore_call(module: str, name: str, arguments: tuple[object, ...], options: dict[str, object]) -> None:
    follow(module, (name,))(*arguments, **options)


def carry_warnings(survey: Survey, filters: list[Any]) -> None:
    """Carry all the filters, since their order matters, and those of the libraries' imports end with the load."""
    categories = {one[2] for one in filters if getattr(one[2], "__module__", None) != "builtins"}
    if refused := {one for one in categories if survey.scope.refusal(one)}:
        survey.lose("a filter of warnings (its category cannot be saved)")
    filters = [_describe_filter(one) for one in filters if one[2] not in refused]
    is_captured = vars(logging)["_warnings_showwarning"] is not None
    shown = warnings.showwarning if survey.is_users(warnings.showwarning) else None
    survey.carry("warnings.filters", restore_warnings, filters, is_captured, shown)


def _describe_filter(parts: tuple[object, ...]) -> tuple[object, ...]:
    return tuple((part.pattern, part.flags) if isinstance(part, re.Pattern) else part for part in parts)


def restore_warnings(filters: list[Any], is_captured: bool, show: Any) -> None:
    def restore() -> None:
        # A new kernel has most of them, and compiling their patterns again would slow every fork.
        known = {_describe_filter(one): one for one in warnings.filters}
        warnings.resetwarnings()
        follow("warnings", ("filters",)).extend(
            known.get(one) or tuple(re.compile(*part) if type(part) is tuple else part for part in one)
            for one in filters
        )
        if is_captured:
            vars(logging)["_warnings_showwarning"] = None
            logging.captureWarnings(True)
        warnings.showwarning = show or warnings.showwarning

    rebuild.AFTER_LOADING.append(restore)


def carry_context(survey: Survey) -> None:
    """Carry the values of the libraries' context variables. Those of the user's own go with the variables."""
    for variable, now in contextvars.copy_context().items():
        noted = CONTEXT_VARIABLES.get(id(variable))
        if noted and not noted.module.startswith(_KERNEL_CONTEXT) and noted.module not in survey.scope.copied_modules:
            survey.carry(Place(*noted[:3]).name, restore_context, noted.module, noted.steps, now, is_sure=False)


def restore_context(module: str, steps: Steps, now: object) -> None:
    follow(module, steps).set(now)
