"""Files: closed ones, and open regular ones, which are opened again at their place."""

import contextlib
import fcntl
import functools
import gc
import io
import os
import select
import stat
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import (
    Reducers,
    Saving,
    in_child,
    reduce_spent,
    refuse,
)

_NEWLINES = ("", "\n", "\r", "\r\n")
_BLOCK_CHARS = 2**16
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND
_OPEN_FILE = "an open file"
# By its module, where a compressed file has the one that it reads from.
_PACKED_FILES = {"bz2": "_fp", "gzip": "fileobj", "lzma": "_fp"}


def _reduce_raw(file: Any, saving: Saving) -> Any:
    if file.closed:
        return restore_closed_raw, (getattr(file, "name", ""), file.mode)
    descriptor = file.fileno()
    status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL) & _KEPT_FLAGS
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    if path == os.devnull or _is_drained_pipe(descriptor):
        return restore_raw, (os.devnull, flags, file.name, file.mode, 0, None)
    if not stat.S_ISREG(status.st_mode) or path.startswith(("/proc/", "/sys/")):
        refuse("an open pipe or device")
    content = None
    if not (os.path.exists(path) and os.path.samestat(status, os.stat(path))):
        # It has no name, so it is not among the sandbox's files.
        content = np.fromfile(f"/proc/self/fd/{descriptor}", np.uint8)
    return restore_raw, (path, flags, file.name, file.mode, file.tell(), content)


def restore_raw(path: str, flags: int, name: object, mode: str, place: int, content: Any) -> io.FileIO:
    if content is None:
        descriptor = os.open(path, flags)
    else:
        with tempfile.TemporaryFile() as nameless:
            nameless.write(content)
            descriptor = os.dup(nameless.fileno())
    file = io.FileIO(descriptor, mode)
    if not isinstance(name, int):
        file.name = name
    file.seek(place)
    return file


def restore_closed_raw(name: object, mode: str) -> io.FileIO:
    with io.FileIO(os.devnull, mode.replace("x", "w")) as file:
        file.name = name
    return file


def _is_drained_pipe(descriptor: int) -> bool:
    watch = select.poll()
    watch.register(descriptor, select.POLLIN)
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode) and watch.poll(0) == [(descriptor, select.POLLHUP)]


def _reduce_buffered(file: Any, saving: Saving) -> Any:
    if file.closed:
        return _reduce_closed(file)
    return restore_buffered, (type(file), file.raw, *_read_once(file, file.raw, saving, file.tell))


def restore_buffered(kind: Any, raw: Any, place: int | None, unwritten: list[tuple[int, bytes]]) -> object:
    file = kind(raw)
    _go_to(file, file, place, unwritten)
    return file


def _reduce_text(file: Any, saving: Saving) -> Any:
    if file.closed:
        return _reduce_closed(file)
    raw = getattr(file.buffer, "raw", file.buffer)
    place, unwritten = _read_once(file, raw, saving, lambda: _text_place(file))
    options = {name: getattr(file, name) for name in ("encoding", "errors", "line_buffering", "write_through")}
    options["newline"] = _newline_of(file)
    return restore_text, (file.buffer, options, place, unwritten), vars(file), None, None, rebuild.update_vars


def restore_text(buffer: Any, options: dict[str, Any], place: int | None, unwritten: list[tuple[int, bytes]]) -> object:
    file = io.TextIOWrapper(buffer, **options)
    _go_to(file, buffer, place, unwritten)
    return file


def _go_to(file: Any, buffer: Any, place: int | None, unwritten: list[tuple[int, bytes]]) -> None:
    def write() -> None:
        for offset, data in unwritten:
            buffer.seek(offset)
            buffer.write(data)
        file.seek(place)

    if unwritten:
        # Earlier, it would be taken for a change that loading made, and undone.
        rebuild.AFTER_LOADING.append(write)
    elif place is not None:
        file.seek(place)


def _reduce_closed(file: Any) -> Any:
    name, mode = "", getattr(file, "mode", None)
    if not isinstance(mode, str):
        mode = "r" if isinstance(file, io.TextIOBase) else "rb"
    # A compressed file does not tell its name once it is closed.
    with contextlib.suppress(AttributeError, ValueError):
        name = file.name
    return rebuild.closed_file, (name, mode)


def _read_once(file: Any, raw: Any, saving: Saving, tell: Callable[[], int]) -> tuple[int | None, list[Any]]:
    """Return a file's place, and what it has yet to write."""

    def read() -> tuple[int | None, list[Any]]:
        if (packed := _packed_file(raw)) is not None:
            # Finding the place reads from it.
            if isinstance(packed, io.BufferedReader):
                _reduce_buffered(packed, saving)
            return tell(), []
        if not isinstance(raw, io.FileIO | io.BytesIO):
            refuse(_OPEN_FILE)
        if not raw.seekable():
            if not _is_drained_pipe(raw.fileno()) or in_child(lambda: bool(file.read(1)), "a pipe"):
                refuse("an open pipe or device")
            return None, []
        unwritten = _spare_the_kernel(raw) if saving.is_in_fork else []
        file.flush()
        return tell(), unwritten

    return saving.once(file, read)


def _spare_the_kernel(raw: Any) -> list[tuple[int, bytes]]:
    """Keep a fork from moving the kernel's place in a file, and from writing. Return what it would write."""
    unwritten: list[tuple[int, bytes]] = []

    def write(data: Any) -> int:
        unwritten.append((raw.tell(), bytes(data)))
        raw.seek(len(data), os.SEEK_CUR)
        return len(data)

    if isinstance(raw, io.FileIO):
        place, flags = raw.tell(), fcntl.fcntl(raw, fcntl.F_GETFL) & _KEPT_FLAGS
        own = os.open(f"/proc/self/fd/{raw.fileno()}", flags)
        os.dup2(own, raw.fileno())
        os.close(own)
        raw.seek(place)
        vars(raw)["write"] = write
    return unwritten


def _text_place(file: Any) -> int:
    """Return a text file's place. After `next`, `tell` gives the end of what was read ahead."""
    if not file.readable() or not any(type(part) is str and part for part in _after_settings(file)):
        return int(file.tell())
    if "\n".encode(file.encoding)[-1:] != b"\n":
        refuse(f"{_OPEN_FILE} in {file.encoding}")
    buffer, read = file.buffer, file.buffer.read1
    start = buffer.tell()
    end = start + len(buffer.readline())
    buffer.seek(start)
    vars(buffer)["read1"] = lambda size: read(min(size, end - buffer.tell()))
    try:
        ahead = _skip(file, sys.maxsize)
        file.seek(0)
        behind = _skip(file, sys.maxsize) - ahead
    finally:
        del vars(buffer)["read1"]
    file.seek(0)
    _skip(file, behind)
    return int(file.tell())


def _skip(file: Any, chars: int) -> int:
    left = chars
    while left and (block := file.read(min(left, _BLOCK_CHARS))):
        left -= len(block)
    return chars - left


def _after_settings(file: Any) -> list[object]:
    return [part for part in gc.get_referents(file) if part is not file.encoding and part is not file.errors]


def _newline_of(file: Any) -> str | None:
    """Return the `newline` that a file was opened with, which no attribute shows. It comes before any decoded text."""
    place = file.tell() if file.seekable() else None
    if place is not None and file.readable():
        file.seek(0)
    newline = next((part for part in _after_settings(file) if type(part) is str and part in _NEWLINES), None)
    if place is not None and file.readable():
        file.seek(place)
    return newline


def _packed_file(file: Any) -> Any:
    """Return the file that a compressed one reads from, if it is such a reader."""
    name = _PACKED_FILES.get(type(file).__module__)
    packed = getattr(file, name) if name and file.readable() else None
    return packed if isinstance(packed, io.BufferedReader | io.BytesIO) else None


def _reduce_compressed(file: Any, saving: Saving) -> Any:
    if file.closed:
        return reduce_if_closed(file, saving)
    if (packed := _packed_file(file)) is None:
        refuse("a compressed file that is being written, or read from a stream")
    ownership = {name: part for name, part in vars(file).items() if name in ("myfileobj", "_closefp")}
    return restore_compressed, (type(file), packed, file.tell()), ownership, None, None, rebuild.update_vars


def restore_compressed(kind: Any, packed: Any, place: int) -> object:
    packed.seek(0)
    file = kind(fileobj=packed, mode="rb") if kind.__module__ == "gzip" else kind(packed)
    file.seek(place)
    return file


def _reduce_in_memory(file: Any, saving: Saving) -> Any:
    return (restore_closed, (type(file),)) if file.closed else NotImplemented


def restore_closed(kind: Any) -> object:
    file = kind.__new__(kind)
    (io.StringIO if issubclass(kind, io.StringIO) else io.BytesIO).__init__(file)
    file.close()
    return file


def reduce_if_closed(value: Any, saving: Saving) -> Any:
    """Reduce an object of any class that says that it is `closed`, if it would not pickle as it is."""
    try:
        is_closed = value.closed is True
    except Exception:
        is_closed = False
    if not is_closed or saving.can_pickle(value):
        return NotImplemented
    if any(isinstance(getattr(type(value), name, None), types.FunctionType) for name in ("close", "__init__")):
        return reduce_spent(value, saving) if hasattr(value, "__dict__") else NotImplemented
    return restore_closed_object, (type(value).__qualname__,)


class _Closed:
    """Stands for a closed object that only native code could make."""

    closed = True

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def close(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"<closed {self._kind}>"

    def __reduce__(self) -> Any:
        return restore_closed_object, (self._kind,)


def restore_closed_object(kind: str) -> object:
    return _Closed(kind)


def _reduce_listing(listing: Any, saving: Saving) -> Any:
    def is_finished() -> bool:
        # Reading on would move the kernel's place in the folder.
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if os.path.isdir(f"/proc/self/fd/{descriptor}"):
                os.close(descriptor)
        return next(listing, None) is None

    return (
        (restore_finished_listing, ()) if in_child(is_finished, "a listing") else refuse("an open listing of a folder")
    )


def restore_finished_listing() -> object:
    with os.scandir("/") as listing:
        return listing


def _reduce_folder_entry(entry: Any, saving: Saving) -> Any:
    if not os.path.lexists(entry.path):
        refuse("an entry of a folder for a file that is gone")
    return restore_folder_entry, (os.path.dirname(entry.path), entry.name)


def restore_folder_entry(folder: str, name: str) -> object:
    return _entries_in(folder)[name]


@functools.lru_cache(4)
def _entries_in(folder: str) -> dict[str, object]:
    return {entry.name: entry for entry in os.scandir(folder)}


def _reduce_mapped_array(array: Any, saving: Saving) -> Any:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if array._mmap is None or array.mode == "c" or not (array.filename and os.path.exists(array.filename)):
        return np.ndarray.view, (np.array(array), np.memmap)
    if whole is not array:
        offset = array.ctypes.data - whole.ctypes.data
        return restore_mapped_view, (whole, array.dtype, array.shape, offset, array.strides)
    mode, order = "r" if array.mode == "r" else "r+", "C" if array.flags.c_contiguous else "F"
    return np.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)


def restore_mapped_view(whole: Any, dtype: Any, shape: tuple[int, ...], offset: int, strides: Any) -> object:
    view = np.ndarray.__new__(np.memmap, shape, dtype, whole, offset, strides)
    view.__array_finalize__(whole)
    return view


REDUCERS: Reducers = {
    ("_io", "FileIO"): _reduce_raw,
    ("_io", "BufferedReader"): _reduce_buffered,
    ("_io", "BufferedWriter"): _reduce_buffered,
    ("_io", "BufferedRandom"): _reduce_buffered,
    ("_io", "TextIOWrapper"): _reduce_text,
    ("_io", "BytesIO"): _reduce_in_memory,
    ("_io", "StringIO"): _reduce_in_memory,
    ("bz2", "BZ2File"): _reduce_compressed,
    ("gzip", "GzipFile"): _reduce_compressed,
    ("lzma", "LZMAFile"): _reduce_compressed,
    ("numpy", "memmap"): _reduce_mapped_array,
    ("posix", "DirEntry"): _reduce_folder_entry,
    ("posix", "ScandirIterator"): _reduce_listing,
}
