"""Tells which library started each native thread, from the start routine that glibc keeps in its descriptor."""

import contextlib
import ctypes
import functools
import os
import struct
import time
from collections.abc import Collection

from firecell_guest._system import procfs

TASKS = "/proc/self/task"

_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100}
_DESCRIPTOR_WORDS = 256
_WORD = struct.Struct("P")
_FLAGS, _PF_EXITING = 6, 0x4
_START_TIMEOUT_S, _POLL_S = 0.5, 0.0002

_libc = ctypes.CDLL(None)


def native_threads(known: Collection[int | None]) -> dict[int, str]:
    """Return the path of the library of each thread whose id is not `known`. It is empty if there is no telling."""
    if not (ids := [one for one in procfs.pids(TASKS) if one not in known]):
        return {}
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            libraries = {one: _await_library(one, memory.fileno()) for one in ids}
    except (OSError, LookupError, ValueError):
        return dict.fromkeys(ids, "")
    return {one: library for one, library in libraries.items() if library is not None}


def thread_name(thread_id: int) -> str:
    with contextlib.suppress(OSError), open(f"{TASKS}/{thread_id}/comm", "rb", buffering=0) as name:
        return name.read().decode(errors="replace").strip()
    return ""


def _await_library(thread_id: int, memory: int) -> str | None:
    """Return None for a thread that is ending. Like one that has not yet run, it has no robust list."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not (head := _robust_list(thread_id)):
        fields = procfs.stat_fields(thread_id, TASKS)
        if not fields or int(fields[_FLAGS]) & _PF_EXITING:
            return None
        if time.monotonic() > deadline:
            return ""
        time.sleep(_POLL_S)
    place = head + _start_routine_offset()
    with contextlib.suppress(OSError, struct.error):
        routine, argument = struct.unpack("PP", os.pread(memory, 2 * _WORD.size, place))
        if "/libstdc++" not in (library := _library_at(routine)):
            return library
        # Each `std::thread` starts there, with an object whose virtual table is in the library that made it.
        return _library_at(*_WORD.unpack(os.pread(memory, _WORD.size, argument)))
    return "" if _robust_list(thread_id) else None


def _robust_list(thread_id: int) -> int:
    """Return the address of a thread's list of robust mutexes, which is a field of its descriptor, or 0."""
    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    _libc.syscall(_GET_ROBUST_LIST[os.uname().machine], thread_id, ctypes.byref(head), ctypes.byref(size))
    return head.value


@functools.cache
def _start_routine_offset() -> int:
    """Find how far from the robust list the start routine is, with a thread whose routine and argument are known."""
    routine, argument = ctypes.cast(_libc.labs, ctypes.c_void_p), ctypes.c_void_p(0x5EED)
    thread = ctypes.c_void_p()
    if _libc.pthread_create(ctypes.byref(thread), None, routine, argument) or not thread.value:
        raise OSError("no thread can be started")
    try:
        descriptor = ctypes.string_at(thread.value, _DESCRIPTOR_WORDS * _WORD.size)
    finally:
        _libc.pthread_join(thread, None)
    _libc.pthread_self.restype = ctypes.c_size_t
    own: int = _libc.pthread_self()
    return descriptor.index(bytes(routine) + bytes(argument)) - (_robust_list(0) - own)


@functools.cache
def _library_at(address: int) -> str:
    info = (ctypes.c_char_p * 4)()
    return os.fsdecode(info[0] or b"") if _libc.dladdr(ctypes.c_void_p(address), info) else ""


def interpreter_library() -> str:
    """Return the path of the program or library that starts Python's threads."""
    return _library_at(ctypes.cast(ctypes.pythonapi.PyThread_start_new_thread, ctypes.c_void_p).value or 0)
