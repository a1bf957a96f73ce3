"""Pillow's images. Pillow itself would pickle one frame's pixels, and nothing of the file that they came from."""

import contextlib
import ctypes
import importlib
import io
import operator
import struct
from typing import Any

from firecell_guest._carry.objects.saving import (
    Reducers,
    Saving,
    by_attributes,
    refuse,
)

# Where an image has its pixels, and the mapping of the file that those are over. The first is an older release's.
_PIXELS, _MAPPING = ("im", "_im"), "map"


def _pillow() -> Any:
    return importlib.import_module("PIL.Image")


def _reduce_image(image: Any, saving: Saving) -> Any:
    """Reduce an image as it is, with its open file. If it has a native decoder, it is read first."""

    def refused() -> list[str]:
        names = vars(image).keys() - {*_PIXELS, _MAPPING}
        return [name for name in names if not saving.can_pickle(vars(image)[name])]

    if refused():
        if getattr(image, "is_animated", False):
            refuse("an animation that is being decoded")
        with contextlib.suppress(AssertionError, AttributeError, ValueError):
            image.load()
    return by_attributes(image, vars(image) | dict.fromkeys([*refused(), _MAPPING]))


def _reduce_pixels(pixels: Any, saving: Saving) -> Any:
    palette = None
    with contextlib.suppress(ValueError):
        mode = pixels.getpalettemode()
        palette = (pixels.getpalette(mode, mode), mode)
    return restore_pixels, (pixels.mode, pixels.size, _pillow().Image()._new(pixels).tobytes(), palette)


def restore_pixels(mode: str, size: tuple[int, int], data: bytes, palette: tuple[bytes, str] | None) -> object:
    image = _pillow().frombytes(mode, size, data)
    if palette:
        image.putpalette(*palette)
        image.load()
    return image.im


def _reduce_pixel_access(access: Any, saving: Saving) -> Any:
    """Reduce what `load` returns. It shows neither of its two fields, the pixels and whether they are read-only."""
    if type(access).__basicsize__ != object.__basicsize__ + struct.calcsize("Pi0P"):
        return NotImplemented
    fields = id(access) + object.__basicsize__
    is_read_only = ctypes.c_int.from_address(fields + struct.calcsize("P")).value
    return operator.methodcaller("pixel_access", is_read_only), (ctypes.py_object.from_address(fields).value,)


def _reduce_drawing(drawing: Any, saving: Saving) -> Any:
    state = {name: part for name, part in vars(drawing).items() if name not in ("im", "draw")}
    return type(drawing), (drawing._image, drawing.mode), state


def _reduce_font(font: Any, saving: Saving) -> Any:
    """Reduce a font that was read from memory, as Pillow's default is."""
    if not hasattr(font, "font_bytes") or isinstance(font.path, str | bytes):
        return NotImplemented
    return type(font), (io.BytesIO(font.font_bytes), font.size, font.index, font.encoding, font.layout_engine)


REDUCERS: Reducers = {
    # It stands for a closed file, and raises at any look-up.
    ("PIL", "DeferredError"): lambda closed, _: (type(closed), (closed.ex,)),
    ("PIL", "FreeTypeFont"): _reduce_font,
    ("PIL", "Image"): _reduce_image,
    ("PIL", "ImageDraw"): _reduce_drawing,
    ("builtins", "ImagingCore"): _reduce_pixels,
    ("builtins", "PixelAccess"): _reduce_pixel_access,
}
