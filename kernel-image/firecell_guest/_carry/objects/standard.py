"""Everyday objects of the standard library: matches, views, weak references, exceptions and the like."""

import contextlib
import contextvars
import csv
import itertools
import logging
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import (
    Reducers,
    Saving,
    by_attributes,
    parts_of,
    reduce_whole,
    refuse,
    restore_blank,
    spent_if,
)

_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")
_FACTS_OF_SYS = ("flags", "float_info", "version_info")
_MAX_TRACEBACK_FRAMES = 200
_UNSET = object()


def _reduce_match(match: Any, saving: Saving) -> Any:
    """Reduce a match to a call that finds it again."""
    (start, end), first, last = match.span(), match.pos, match.endpos
    calls = [("search", first, last), ("fullmatch", first, last), ("match", start, last), ("fullmatch", start, end)]
    for method, *limits in calls:
        if (again := getattr(match.re, method)(match.string, *limits)) and again.regs == match.regs:
            return restore_match, (match.re, method, match.string, *limits)
    return refuse("a match in text that has changed")


def restore_match(pattern: re.Pattern[Any], method: str, text: object, start: int, end: int) -> object:
    return getattr(pattern, method)(text, start, end)


def _options_of(dialect: Any) -> dict[str, object]:
    return {name: getattr(dialect, name) for name in (*_DIALECT, "strict")}


def restore_dialect(options: dict[str, Any]) -> object:
    return csv.reader((), **options).dialect


def _reduce_csv_reader(reader: Any, saving: Saving) -> Any:
    lines = next(part for part in parts_of(reader) if hasattr(part, "__next__"))
    return restore_csv_reader, (lines, reader.dialect, reader.line_num)


def restore_csv_reader(lines: Iterator[str], dialect: Any, line_number: int) -> object:
    reader = csv.reader(itertools.chain(itertools.repeat("", line_number), lines), dialect)
    deque(itertools.islice(reader, line_number), maxlen=0)
    return reader


def _reduce_csv_writer(writer: Any, saving: Saving) -> Any:
    return restore_csv_writer, (next(filter(callable, parts_of(writer))), writer.dialect)


def restore_csv_writer(write: Callable[[str], object], dialect: Any) -> object:
    return csv.writer(types.SimpleNamespace(write=write), dialect)


def _reduce_generator(generator: Any, saving: Saving) -> Any:
    if generator.gi_frame is not None:
        refuse("a generator")
    return restore_finished, (False, generator.__name__, generator.__qualname__)


def _reduce_coroutine(coroutine: Any, saving: Saving) -> Any:
    if coroutine.cr_frame is not None:
        refuse("a coroutine")
    return restore_finished, (True, coroutine.__name__, coroutine.__qualname__)


def restore_finished(is_coroutine: bool, name: str, qualified_name: str) -> object:
    async def nothing() -> None:
        pass

    made: Any = nothing() if is_coroutine else (None for _ in ())
    made.close()
    made.__name__, made.__qualname__ = name, qualified_name
    return made


def _reduce_async_generator(generator: Any, saving: Saving) -> Any:
    if generator.ag_frame is not None:
        refuse("a generator")
    return restore_finished_async_generator, ()


def restore_finished_async_generator() -> object:
    async def nothing() -> AsyncIterator[None]:
        yield

    made = nothing()
    with contextlib.suppress(StopIteration):
        made.aclose().send(None)  # type: ignore[attr-defined]
    return made


def _reduce_view(view: Any, saving: Saving) -> Any:
    """Reduce a dictionary's view, which cloudpickle would detach from the dictionary."""
    (mapping,) = parts_of(view)
    prefix, _, method = type(view).__name__.partition("_")
    return getattr(OrderedDict if prefix == "odict" else dict, method), (mapping,)


def _reduce_mapping_proxy(proxy: Any, saving: Saving) -> Any:
    return restore_mapping_proxy, tuple(parts_of(proxy))


def restore_mapping_proxy(mapping: Any) -> object:
    return types.MappingProxyType(mapping)


def _reduce_weak_reference(reference: Any, saving: Saving) -> Any:
    if type(reference) not in (weakref.ref, weakref.WeakMethod):
        return NotImplemented
    if (target := reference()) is None:
        return weakref.ref, (set(),)
    return type(reference), (target, None if isinstance(reference, weakref.WeakMethod) else reference.__callback__)


def _reduce_weak_mapping(mapping: Any, saving: Saving) -> Any:
    if type(mapping).__module__ != "weakref":
        return NotImplemented
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _reduce_context_variable(variable: Any, saving: Saving) -> Any:
    empty, value = contextvars.Context(), variable.get(_UNSET)
    try:
        default = {"default": empty.run(variable.get)}
    except LookupError:
        default = {}
    state = None if value is _UNSET else [value]
    return restore_context_variable, (variable.name, default), state, None, None, restore_context_value


def restore_context_variable(name: str, default: dict[str, Any]) -> object:
    return contextvars.ContextVar(name, **default)


def restore_context_value(variable: Any, values: list[object]) -> None:
    variable.set(*values)


def _reduce_token(token: Any, saving: Saving) -> Any:
    return restore_token, (token.var, [] if token.old_value is token.MISSING else [token.old_value])


def restore_token(variable: Any, old_values: list[object]) -> object:
    """Make a token that resets a variable to its old value. One that had none keeps the value that it has."""
    now = variable.get(_UNSET)
    for old in old_values:
        variable.set(old)
    token = variable.set(now)
    if now is _UNSET:
        variable.reset(token)
    return token


def _reduce_logger(logger: Any, saving: Saving) -> Any:
    if logger is logging.root:
        return logging.getLogger, ()
    is_registered = logging.root.manager.loggerDict.get(logger.name) is logger
    return (logging.getLogger, (logger.name,)) if is_registered else reduce_whole(logger, saving)


def _reduce_handler(handler: Any, saving: Saving) -> Any:
    if handler is logging.lastResort:
        return rebuild.attribute, ("logging", "lastResort")
    return restore_handler, (type(handler), handler.name), {**vars(handler), "lock": None}, None, None, restore_handling


def restore_handler(kind: Any, name: str | None) -> object:
    handler = kind.__new__(kind)
    logging.Handler.__init__(handler)
    handler.name = name
    return handler


def restore_handling(handler: Any, attributes: dict[str, object]) -> None:
    vars(handler).update(attributes | {"lock": handler.lock})


def _reduce_exception(error: Any, saving: Saving) -> Any:
    """Reduce an exception with its history. pickle would call `__init__` with `args`, which few classes take."""
    kind: Any = type(error)
    make: Any
    arguments: Any
    if kind.__reduce__ is BaseException.__reduce__ and isinstance(kind.__init__, types.FunctionType):
        make, arguments, state = rebuild.exception, (kind, error.args), vars(error)
    else:
        make, arguments, state = [*error.__reduce_ex__(5), None][:3]
    history = {name: one for name in ("__cause__", "__context__") if saving.can_pickle(one := getattr(error, name))}
    history |= {"__suppress_context__": error.__suppress_context__, "__traceback__": error.__traceback__}
    return make, arguments, (state, history), None, None, restore_exception


def restore_exception(error: Any, parts: tuple[object, dict[str, object]]) -> None:
    state, history = parts
    if state:
        error.__setstate__(state)
    for name, value in history.items():
        getattr(BaseException, name).__set__(error, value)


def _reduce_traceback(traceback: Any, saving: Saving) -> Any:
    """Reduce a traceback to its places, without the frames' variables."""
    places = []
    while traceback:
        code = traceback.tb_frame.f_code
        places.append((code.co_filename, code.co_name, traceback.tb_lineno or 1))
        traceback = traceback.tb_next
    return restore_traceback, (places[-_MAX_TRACEBACK_FRAMES:],)


def restore_traceback(places: list[tuple[str, str, int]]) -> object:
    traceback = None
    for file, name, line in reversed(places):
        code = compile("frame()", file, "eval").replace(co_name=name, co_firstlineno=line)
        frame = eval(code, {"frame": sys._getframe})
        traceback = types.TracebackType(traceback, frame, -1, line)
    return traceback


def _reduce_socket(connection: Any, saving: Saving) -> Any:
    if connection.fileno() != -1:
        refuse("an open socket")
    return restore_closed_socket, ()


def restore_closed_socket() -> object:
    make: Any = rebuild.attribute("socket", "socket")
    with make() as connection:
        return connection


def _reduce_default_dict(mapping: Any, saving: Saving) -> Any:
    """Reduce a subclass of `defaultdict`, as openpyxl has. pickle would misuse its `__init__`."""
    kind: Any = type(mapping)
    if kind.__reduce__ is not defaultdict.__reduce__ or not hasattr(mapping, "__dict__"):
        return NotImplemented
    state = (mapping.default_factory, dict(mapping), vars(mapping))
    return restore_blank, (type(mapping),), state, None, None, restore_default_dict


def restore_default_dict(mapping: Any, state: tuple[object, dict[object, object], dict[str, object]]) -> None:
    mapping.default_factory, items, attributes = state
    dict.update(mapping, items)
    vars(mapping).update(attributes)


def _reduce_json_decoder(decoder: Any, saving: Saving) -> Any:
    state = {name: part for name, part in vars(decoder).items() if name != "scan_once"}
    return by_attributes(decoder, state, restore_json_decoder)


def restore_json_decoder(decoder: Any, state: dict[str, object]) -> None:
    vars(decoder).update(state)
    decoder.scan_once = sys.modules["json.scanner"].make_scanner(decoder)


def _reduce_mock(mock: Any, saving: Saving) -> Any:
    """Reduce a mock, which has a class of its own for its magic methods, and makes up any attribute."""
    kind = type(mock)
    return restore_blank_mock, (kind.__name__, kind.__bases__), (dict(vars(kind)), vars(mock)), None, None, restore_mock


def _reduce_mock_call(call: Any, saving: Saving) -> Any:
    return tuple.__new__, (type(call), tuple(call)), vars(call), None, None, rebuild.update_vars


def restore_blank_mock(name: str, bases: tuple[type, ...]) -> object:
    return object.__new__(type(name, bases, {}))


def restore_mock(mock: Any, state: tuple[dict[str, object], dict[str, object]]) -> None:
    rebuild.set_attributes(type(mock), state[0])
    vars(mock).update(state[1])


REDUCERS: Reducers = {
    ("_contextvars", "ContextVar"): _reduce_context_variable,
    ("_contextvars", "Token"): _reduce_token,
    ("_csv", "Dialect"): lambda dialect, _: (restore_dialect, (_options_of(dialect),)),
    ("_csv", "reader"): _reduce_csv_reader,
    ("_csv", "writer"): _reduce_csv_writer,
    ("_struct", "Struct"): lambda layout, _: (type(layout), (layout.format,)),
    ("builtins", "BaseException"): _reduce_exception,
    ("builtins", "async_generator"): _reduce_async_generator,
    ("builtins", "coroutine"): _reduce_coroutine,
    ("builtins", "generator"): _reduce_generator,
    ("builtins", "mappingproxy"): _reduce_mapping_proxy,
    ("builtins", "traceback"): _reduce_traceback,
    **{
        ("builtins", f"{kind}_{part}"): _reduce_view
        for kind in ("dict", "odict")
        for part in ("keys", "values", "items")
    },
    ("codecs", "StreamReaderWriter"): spent_if(lambda file: file.closed),
    ("collections", "defaultdict"): _reduce_default_dict,
    ("json", "JSONDecoder"): _reduce_json_decoder,
    ("logging", "Handler"): _reduce_handler,
    ("logging", "Logger"): _reduce_logger,
    ("random", "SystemRandom"): lambda generator, _: (type(generator), ()),
    ("re", "Match"): _reduce_match,
    ("socket", "socket"): _reduce_socket,
    **{("sys", name): lambda one, _: (rebuild.attribute, ("sys", type(one).__name__)) for name in _FACTS_OF_SYS},
    ("tarfile", "TarFile"): spent_if(lambda archive: archive.closed),
    ("unittest", "NonCallableMock"): _reduce_mock,
    ("unittest", "_Call"): _reduce_mock_call,
    ("weakref", "ReferenceType"): _reduce_weak_reference,
    ("weakref", "WeakKeyDictionary"): _reduce_weak_mapping,
    ("weakref", "WeakValueDictionary"): _reduce_weak_mapping,
    ("zipfile", "ZipExtFile"): spent_if(lambda member: member.closed or member._eof),
    ("zipfile", "ZipFile"): spent_if(lambda archive: archive.fp is None),
}
