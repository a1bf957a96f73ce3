"""Objects of everyday libraries that a finished piece of work leaves behind."""

import importlib
import io
import pickle
from typing import Any

import numpy as np

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import Reducers, Saving, parts_of, reduce_spent, refuse, restore_blank


def _reduce_workbook_writer(writer: Any, saving: Saving) -> Any:
    """Reduce pandas' `ExcelWriter`, whose `__new__` wants a path."""
    kept = {name: part for name, part in vars(writer).items() if saving.can_pickle(part)}
    if len(kept) < len(vars(writer)) and not getattr(writer._handles.handle, "closed", True):
        refuse("an open Excel writer")
    return object.__new__, (type(writer),), kept, None, None, rebuild.update_vars


class _EndedParser:
    """What pandas' reader asks of a parser that has no more rows."""

    def read(self, *_: object) -> None:
        raise StopIteration

    def close(self) -> None:
        pass


def _reduce_chunk_reader(reader: Any, saving: Saving) -> Any:
    if not getattr(getattr(reader.handles, "handle", None), "closed", False):
        refuse("a reader that is partway through a file")
    make, arguments, state, *_ = reduce_spent(reader, saving)
    return make, arguments, state | {"_engine": None}, None, None, restore_chunk_reader


def restore_chunk_reader(reader: Any, state: dict[str, object]) -> None:
    vars(reader).update(state, _engine=_EndedParser())


def _reduce_parquet_writer(writer: Any, saving: Saving) -> Any:
    return refuse("an open Parquet writer") if writer.is_open else reduce_spent(writer, saving)


def _reduce_array_archive(archive: Any, saving: Saving) -> Any:
    state = {name: part for name, part in vars(archive).items() if name != "f"}
    return restore_blank, (type(archive),), state, None, None, restore_array_archive


def restore_array_archive(archive: Any, state: dict[str, object]) -> None:
    vars(archive).update(state, f=importlib.import_module(np.load.__globals__["__name__"]).BagObj(archive))


def _reduce_universal_function(function: Any, saving: Saving) -> Any:
    """Reduce what `np.frompyfunc` made. Every other has a name."""
    if not function.__name__.endswith(" (vectorized)"):
        return NotImplemented
    return np.frompyfunc, (next(filter(callable, parts_of(function))), function.nin, function.nout)


def _reduce_image_file(image: Any, saving: Saving) -> Any:
    """Reduce an image. Pillow would try to read one whose file was closed before its pixels were needed."""
    try:
        return image.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except (AssertionError, AttributeError, ValueError):
        # What stands for the closed file raises at any look-up, as would its copy while it loads.
        kept = {name: None if type(part).__name__ == "DeferredError" else part for name, part in vars(image).items()}
        kept = {name: part if saving.can_pickle(part) else None for name, part in kept.items()}
        return restore_blank, (type(image),), kept, None, None, rebuild.update_vars


def _reduce_drawing(drawing: Any, saving: Saving) -> Any:
    state = {name: part for name, part in vars(drawing).items() if name not in ("im", "draw")}
    return type(drawing), (drawing._image, drawing.mode), state


def _reduce_font(font: Any, saving: Saving) -> Any:
    """Reduce a font that was read from memory, as Pillow's default is."""
    if not hasattr(font, "font_bytes") or isinstance(font.path, str | bytes):
        return NotImplemented
    return type(font), (io.BytesIO(font.font_bytes), font.size, font.index, font.encoding, font.layout_engine)


def _reduce_progress_bar(bar: Any, saving: Saving) -> Any:
    """Reduce a closed progress bar to its numbers and words."""
    if not bar.disable:
        refuse("a progress bar that is not closed")
    kept = {name: part if type(part) in (bool, int, float, str) else None for name, part in vars(bar).items()}
    return object.__new__, (type(bar),), kept | {"iterable": bar.iterable if saving.can_pickle(bar.iterable) else None}


REDUCERS: Reducers = {
    ("PIL", "FreeTypeFont"): _reduce_font,
    ("PIL", "ImageDraw"): _reduce_drawing,
    ("PIL", "ImageFile"): _reduce_image_file,
    ("numpy", "NpzFile"): _reduce_array_archive,
    ("numpy", "ufunc"): _reduce_universal_function,
    ("pandas", "ExcelWriter"): _reduce_workbook_writer,
    ("pandas", "TextFileReader"): _reduce_chunk_reader,
    ("pyarrow", "ParquetWriter"): _reduce_parquet_writer,
    ("tqdm", "tqdm"): _reduce_progress_bar,
}
