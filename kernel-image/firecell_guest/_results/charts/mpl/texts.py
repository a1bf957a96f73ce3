"""Text among the data, and the arrows that go with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.offsetbox import AnnotationBbox, OffsetBox, OffsetImage
from matplotlib.patches import Rectangle
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox, BboxTransformTo, Transform

from firecell_guest._results.charts.model import floats
from firecell_guest._results.charts.mpl import geometry, shapes
from firecell_guest._results.charts.mpl.marks import Mark
from firecell_guest._results.charts.mpl.notes import SOURCE_DATA, SourceData
from firecell_guest._results.charts.mpl.styles import is_shown, shown_text


@dataclass(eq=False)
class Caption:
    """A piece of text, with its position on each axis that places it."""

    text: str
    place: dict[str, float] = field(default_factory=dict)
    has_arrow: bool = False
    # The label of the slice that it was written for, which the cell may have reworded.
    slice_label: str | None = None


def read_text(axes: Any, text: Any, unread: set[str]) -> tuple[list[Caption], list[Mark]]:
    """Return a text's caption, and its arrow if the caption's place does not say where that points."""
    words = shown_text(text)
    if not isinstance(text, Annotation):
        if hasattr(text, "get_position_3d"):
            given = zip(axes._axis_map.items(), text.get_position_3d(), strict=True)
            place = {name: floats(axis.convert_units(value)).item() for (name, axis), value in given}
        else:
            place = _place(axes, text.get_unitless_position(), text.get_transform())
        return [Caption(text.get_text(), place, slice_label=SOURCE_DATA.get(text, SourceData()).label)], []
    target = _located(text, text.xy, text.xycoords)
    # matplotlib leaves out an annotation whose point is out of view.
    can_check = target and isinstance(text.xycoords, str) and not geometry.has_own_scale(axes)
    if can_check and not text._check_xy(renderer=object()):  # type: ignore[attr-defined]
        return [], []
    is_offset = any("offset" in str(one) for one in np.ravel(np.array(text.anncoords, dtype=object)))
    can_start = target and not (
        is_offset and (not isinstance(text.xycoords, str | Transform) or geometry.has_own_scale(axes))
    )
    start = _located(text, text.xyann, text.anncoords) if can_start else None
    place = _place(axes, *target) if target else {}
    if text.arrow_patch is None or not is_shown(text.arrow_patch):
        if not is_offset:
            place = _place(axes, *start) if start else {}
        return [Caption(words, place)] if words else [], []
    if words and place:
        return [Caption(words, place, has_arrow=True)], []
    # A place on the page depends on the layout, and is none among the data.
    is_on_page = any(isinstance(one, str) and "figure" in one for one in (text.xycoords, text.anncoords))
    if not (target and start) or is_on_page or axes.name == "3d":
        unread.add("arrow")
        return [Caption(words, has_arrow=True)] if words else [], []
    ends = np.concatenate([geometry.to_data(*end, axes) for end in (start, target)])
    captions = [Caption(words, dict(zip("xy", ends[0].tolist(), strict=True)), has_arrow=True)] if words else []
    return captions, [shapes.arrow(text.arrow_patch, ends)] if np.ptp(ends, axis=0).any() else []


def read_box(axes: Any, box: Any) -> tuple[list[Caption], set[str]]:
    """Return the text in an offset box, and the names of what else it holds."""
    target = _located(box, box.xy, box.xycoords) if axes and isinstance(box, AnnotationBbox) else None
    captions, unread, pending = [], set(), [box.offsetbox if isinstance(box, AnnotationBbox) else box]
    while pending:
        if not is_shown(part := pending.pop()):
            continue
        if isinstance(part, Text):
            captions.append(Caption(part.get_text(), _place(axes, *target) if target else {}))
        elif isinstance(part, OffsetBox) and not isinstance(part, OffsetImage):
            pending += reversed(part.get_children())
        else:
            unread.add("image" if isinstance(part, OffsetImage) else "shape")
    return captions, unread


def _located(annotation: Any, point: Any, coordinates: Any) -> tuple[tuple[float, float], Any] | None:
    """Return a point of an annotation with its transform, unless finding that takes a function or a renderer."""
    # `bar_label` centres its text with a function of the bar.
    is_bar_label = getattr(coordinates, "__qualname__", "").startswith("Axes.bar_label.")
    anchor = coordinates.__defaults__[0] if is_bar_label else coordinates
    if isinstance(anchor, Rectangle):
        return point, BboxTransformTo(
            Bbox(np.sort(anchor.get_bbox().get_points(), axis=0))
        ) + anchor.get_data_transform()
    systems = coordinates if isinstance(coordinates, tuple) else (coordinates, coordinates)
    if not all(isinstance(one, str | Transform) for one in systems):
        return None
    converters = annotation.convert_xunits, annotation.convert_yunits
    x, y = (
        floats(convert(value) if system == "data" else value).item()
        for convert, value, system in zip(converters, point, systems, strict=True)
    )
    return (x, y), annotation._get_xy_transform(None, coordinates)


def _place(axes: Any, point: Any, transform: Any) -> dict[str, float]:
    if axes.name == "3d" or not (placed := geometry.data_axes(transform, axes)):
        return {}
    (position,) = geometry.to_data(point, transform, axes).tolist()
    return {name: position["xy".index(name)] for name in placed}
