"""Tracebacks as the user should see them: without the kernel's frames, and with the line of the cell."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Callable, Container, Iterator
from types import TracebackType
from typing import Any

_OUR_PACKAGES = ("firecell_guest", "ipykernel", "IPython", "matplotlib_inline")
# The names under which %%time runs the rest of its cell.
_TIMED = ("<timed exec>", "<timed eval>")
# IPython finds bad indentation while it looks for magics, before the cell has a name. Python 3.12 changed the name.
_TOKENIZED = ("<tokenize>", "<string>")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")


@contextlib.contextmanager
def without_our_frames(error: BaseException) -> Iterator[None]:
    """Hide the kernel's frames for a block. The errors get them back afterwards, as the user's code may hold them."""
    originals = [(one, one.__traceback__) for one in _linked(error)]
    try:
        for one, frames in originals:
            one.__traceback__ = _filtered(frames)
        yield
    finally:
        for one, frames in originals:
            one.__traceback__ = frames


@contextlib.contextmanager
def in_no_module(error: BaseException, cell_files: Container[str]) -> Iterator[None]:
    """Tell `inspect` that cells belong to no module. It would search them all, twice for each frame."""
    by_file = vars(inspect)["modulesbyfile"]
    files = {frame.f_code.co_filename for one in _linked(error) for frame, _ in traceback.walk_tb(one.__traceback__)}
    added = {name: "" for name in files if name in cell_files and name not in by_file}
    by_file.update(added)
    try:
        yield
    finally:
        for name in added:
            by_file.pop(name, None)


def corrected_records(get_records: Callable[..., list[Any]], frames: TracebackType, *options: Any) -> list[Any]:
    """Get IPython's records of frames, each with the line at which the error passed through it.

    For a cell or a very long file, IPython takes the line at which the frame ended, which may be in `except` or
    `finally`. It also numbers the source of a comprehension as if the function around it began there.
    """
    records, entries = get_records(frames, *options), traceback.walk_tb(frames)
    for record in records:
        if record.frame is None:
            continue
        number = next((number for frame, number in entries if frame is record.frame), None)
        if number and hasattr(record, "raw_lines"):
            record.lineno = number
            if record.code.co_name in _COMPREHENSIONS and (lines := linecache.getlines(record.filename)):
                record.raw_lines = lines[record.code.co_firstlineno - 1 :]
    return records


def has_group(error: BaseException) -> bool:
    return any(isinstance(one, BaseExceptionGroup) for one in _linked(error))


def line_in_cell(error: BaseException, cell_file: str) -> int | None:
    """Return the innermost line of the cell that was running, counted from 1."""
    if isinstance(error, SyntaxError) and error.filename == cell_file:
        return error.lineno
    line, came_from_cell = None, False
    for frame, number in traceback.walk_tb(error.__traceback__):
        name = frame.f_code.co_filename
        if name == cell_file:
            line, came_from_cell = number, "run_cell_magic" in frame.f_code.co_names
        elif name in _TIMED and line and came_from_cell:
            line, came_from_cell = line + number, False
    if line is None and isinstance(error, SyntaxError) and error.filename in _TOKENIZED:
        return error.lineno
    return line


def _linked(error: BaseException) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (one := waiting.pop()) is not None and id(one) not in found:
            found[id(one)] = one
            members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
            waiting += [one.__cause__, one.__context__, *members]
    return list(found.values())


def _filtered(frames: TracebackType | None) -> TracebackType | None:
    kept = []
    while frames:
        if str(frames.tb_frame.f_globals.get("__name__")).partition(".")[0] not in _OUR_PACKAGES:
            kept.append(frames)
        frames = frames.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
