"""Keeps a copy from waiting for a lock that was held by a thread that it lacks."""

import contextlib
import ctypes
import dis
import functools
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from firecell_guest._undo.pools.glibc import TASKS
from firecell_guest._undo.pools.native import Unforkable
from firecell_guest._undo.pools.threads import frames_of, other_threads

# The difference is the time that is left for the fork, before a thread asks for the GIL.
_LONG_SWITCH_S, _REST_TIMEOUT_S = 0.25, 0.15
_POLL_US = 100
_STAT_BYTES = 64
_ATTRIBUTE_DEPTH = 3
_Lock, _RLock = type(threading.Lock()), type(threading.RLock())
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_HAVE_LOCKS = {_RLock, threading.Condition, *_BUFFERED}
# Their objects have locks that only native code can release, and that it holds as it waits for the GIL.
_HIDE_LOCKS = {"duckdb", "_duckdb", "duckdb.duckdb", "zlib", "_bz2", "_lzma", "_hashlib"}
_STATEMENT_ENDS = ("POP_", "STORE_", "JUMP", "RESUME")

# Its calls keep the GIL.
_libc = ctypes.PyDLL(None)


@contextlib.contextmanager
def holding_still(is_pool_busy: Callable[[], bool]) -> Iterator[None]:
    """Keep the GIL, once each thread sleeps or waits for it. A copy could not release the locks of native code."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(max(interval, _LONG_SWITCH_S))
    try:
        # Those that wait for the GIL learn of the new interval.
        time.sleep(_POLL_US / 1e6)
        await_rest(is_pool_busy)
        yield
    finally:
        sys.setswitchinterval(interval)


def await_rest(is_pool_busy: Callable[[], bool]) -> None:
    """Return once no thread is at work outside the interpreter, or raise Unforkable."""
    deadline = time.monotonic() + _REST_TIMEOUT_S
    while (busy := next(filter(_is_busy, other_threads()), None)) or is_pool_busy():
        if time.monotonic() > deadline:
            raise Unforkable(f"the thread `{busy.name}` is at work in a library" if busy else "Arrow is at work")
        if busy and _is_midway(busy):
            time.sleep(_POLL_US / 1e6)
        _libc.usleep(_POLL_US)


def named_by(threads: list[threading.Thread]) -> list[object]:
    """List the locks that the threads' running functions name. A plain lock does not know who holds it."""
    found = {}
    for frame in (frame for thread in threads for frame in frames_of(thread)):
        # A thread's own machinery has locks that are held for as long as it runs.
        if frame.f_globals is vars(threading) and isinstance(frame.f_locals.get("self"), threading.Thread):
            continue
        values = _values_of(frame, [*frame.f_locals, *frame.f_code.co_names])
        found.update({id(one): one for one in values if type(one) is _Lock or type(one) in _HAVE_LOCKS})
    return list(found.values())


def release_locks(owners: Collection[int | None], named: list[object]) -> None:
    """In a copy, release the locks of the threads that had these idents, and forget that they were waiting."""
    found: list[Any] = [*named, *(one for one in gc.get_objects() if type(one) in _HAVE_LOCKS)]
    for one in found:
        if type(one) is threading.Condition:
            # A dead waiter would use up a notification.
            vars(one)["_waiters"].clear()
            one = vars(one)["_lock"]
        if type(one) is _Lock or (type(one) is _RLock and _is_owned(one, owners)):
            one._at_fork_reinit()  # type: ignore[union-attr]
        elif type(one) in _BUFFERED and _is_owned(one, owners):
            with contextlib.suppress(OSError, ValueError):
                one.__init__(one.raw)


def _is_busy(thread: threading.Thread) -> bool:
    return _is_running(thread) or _is_midway(thread)


def _is_running(thread: threading.Thread) -> bool:
    stat = ctypes.create_string_buffer(_STAT_BYTES)
    if (descriptor := _libc.open(f"{TASKS}/{thread.native_id}/stat".encode(), os.O_RDONLY | os.O_CLOEXEC)) >= 0:
        _libc.read(descriptor, stat, _STAT_BYTES)
        _libc.close(descriptor)
    return stat.raw.rpartition(b") ")[2][:1] in (b"R", b"D")


def _is_midway(thread: threading.Thread) -> bool:
    """Tell whether a thread is in an import, a write to a `multiprocessing.Queue` or a call with a hidden lock."""
    frames = list(frames_of(thread))
    functions = [frame.f_code.co_name for frame in frames]
    if "_find_and_load" in functions or (thread.name == "QueueFeederThread" and functions[:1] != ["wait"]):
        return True
    return any(
        type(one).__module__ in _HIDE_LOCKS or (type(one) is ModuleType and one is sys.modules.get("duckdb"))
        for frame in frames[:1]
        for one in _values_of(frame, _names_in_statement(frame.f_code, frame.f_lasti))
    )


@functools.lru_cache
def _names_in_statement(code: CodeType, offset: int) -> list[str]:
    """List the names that the statement at an instruction has loaded so far."""
    names: list[str] = []
    for one in dis.get_instructions(code):
        if one.offset > offset:
            break
        if one.opname.startswith(_STATEMENT_ENDS):
            names = []
        if "LOAD_" in one.opname and "CONST" not in one.opname:
            # From Python 3.13, one instruction can load two.
            names += one.argval if isinstance(one.argval, tuple) else [one.argval]
    return names


def _values_of(frame: FrameType, names: list[str]) -> Iterator[object]:
    """Yield what the names stand for in a frame, as variables and as the attributes of those."""
    scopes = [frame.f_locals, frame.f_globals]
    for _ in range(_ATTRIBUTE_DEPTH):
        values = [scope[name] for scope in scopes for name in names if name in scope]
        yield from values
        scopes = list(map(_attributes, values))


def _attributes(value: object) -> dict[str, Any]:
    """Return an object's attributes, without running any code of its own."""
    with contextlib.suppress(AttributeError, TypeError):
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return attributes
    return {}


def _is_owned(holder: object, owners: Collection[int | None]) -> bool:
    """Tell whether a field of a reentrant lock or a buffered file has one of the idents. Neither tells its owner."""
    fields = memoryview(ctypes.string_at(id(holder), type(holder).__basicsize__)).cast("P")
    return any(field in owners for field in fields)
