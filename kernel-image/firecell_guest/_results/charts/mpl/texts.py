"""Text among the data: labels of points, annotations and tables."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.offsetbox import AnnotationBbox, OffsetBox, OffsetImage
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Transform

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, floats, objects
from firecell_guest._results.charts.mpl import geometry, shapes, styles, ticks
from firecell_guest._results.charts.mpl.marks import Mark
from firecell_guest._results.charts.mpl.styles import is_shown, shown_text

_MAX_NEIGHBOURS = 20


@dataclass(eq=False)
class Caption:
    """A piece of text, with its position on each axis that places it."""

    text: str
    place: dict[str, float] = field(default_factory=dict)
    has_arrow: bool = False


def read_text(axes: Any, text: Any) -> tuple[list[Caption], list[Mark]]:
    """Return a text's caption, and its arrow if the caption's place does not say where that points."""
    words = shown_text(text)
    if not isinstance(text, Annotation):
        if hasattr(text, "get_position_3d"):
            given = zip(axes._axis_map.items(), text.get_position_3d(), strict=True)
            place = {name: floats(axis.convert_units(value)).item() for (name, axis), value in given}
        else:
            place = _place(axes, text.get_unitless_position(), text.get_transform())
        return [Caption(text.get_text(), place)], []
    target = _located(text, text.xy, text.xycoords)
    if target and not text._check_xy(renderer=object()):  # type: ignore[attr-defined]
        return [], []
    start = _located(text, text.xyann, text.anncoords) if target else None
    place = _place(axes, *target) if target else {}
    if text.arrow_patch is None or not is_shown(text.arrow_patch):
        if not any("offset" in str(one) for one in np.ravel(np.array(text.anncoords, dtype=object))):
            place = _place(axes, *start) if start else {}
        return [Caption(words, place)] if words else [], []
    if (words and place) or not (target and start) or axes.name == "3d":
        if not words:
            raise Unreadable("arrow")
        return [Caption(words, place, has_arrow=True)], []
    ends = np.concatenate([geometry.to_data(*end, axes) for end in (start, target)])
    captions = [Caption(words, dict(zip("xy", ends[0].tolist(), strict=True)), has_arrow=True)] if words else []
    return captions, [shapes.arrow(text.arrow_patch, ends)]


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


def read_table(table: Any, has_headings: bool) -> Mark:
    cells = {place: cell for place, cell in table.get_celld().items() if cell.get_visible()}
    rows, places = (sorted({place[side] for place in cells}) for side in (0, 1))
    headings = rows.pop(0) if has_headings else None
    columns: dict[str, Column] = {}
    titles: dict[str, str | None] = {}
    fills: dict[str, Column] = {}
    for place in places:
        name = "labels" if place < 0 else f"column {place + 1}"
        body = [cells.get((row, place)) for row in rows]
        columns[name] = objects(cell and shown_text(cell.get_text()) for cell in body)
        titles[name] = shown_text(cells[headings, place].get_text()) if (headings, place) in cells else None
        if place >= 0:
            faces = [cell.get_facecolor() if cell else (0, 0, 0, 0) for cell in body]
            fills[f"{name} color"] = styles.hex_colors(styles.packed(faces))
    is_painted = len({color for column in fills.values() for color in column}) > 1
    return Mark(Series("table", None, columns | (fills if is_painted else {}), titles=titles))


def without_repeats(captions: list[Caption], marks: list[Mark]) -> list[Caption]:
    """Drop the text that only repeats the value at which it stands, and make labels of a text at each point."""
    for mark in marks:
        placed = [one for one in captions if not one.has_arrow and one.place.keys() == {"x", "y"}]
        if not placed:
            break
        if mark.series.type == "pie":
            used = _on_slices(mark, placed)
        elif mark.series.type == "heatmap" and mark.elements:
            used = _in_cells(mark, placed)
        elif levels := mark.series.traits.get("levels"):
            texts = {text.get_text() for piece in mark.pieces for text in getattr(piece, "labelTexts", ())}
            used = {one for one in placed if one.text in texts and any(ticks.spells(one.text, at) for at in levels)}
        elif mark.points is not None and len(mark.points) <= 100 * len(placed):
            used = _at_points(mark, mark.points, placed)
        else:
            continue
        captions = [one for one in captions if one not in used]
    return captions


def _on_slices(mark: Mark, captions: list[Caption]) -> set[Caption]:
    labels, values, shares = (mark.series.columns[name] for name in ("labels", "values", "fractions"))
    used = set()
    for wedge, label, value, share in zip(mark.elements, labels, values, shares, strict=True):
        for one in captions:
            angle = np.degrees(np.arctan2(one.place["y"] - wedge.center[1], one.place["x"] - wedge.center[0]))
            is_beside = abs((angle - (wedge.theta1 + wedge.theta2) / 2 + 180) % 360 - 180) < 1e-3
            numbers = (share,) if "%" in one.text else (value, 100 * share)
            if is_beside and (one.text == label or any(ticks.spells(one.text, number) for number in numbers)):
                used.add(one)
    return used


def _in_cells(mark: Mark, captions: list[Caption]) -> set[Caption]:
    columns, rows = ({at: place for place, at in enumerate(mark.elements[name].tolist())} for name in "xy")
    cells = ((one, rows.get(one.place["y"]), columns.get(one.place["x"])) for one in captions)
    values: Any = mark.series.columns["values"]
    return {
        one for one, row, column in cells if None not in (row, column) and ticks.spells(one.text, values[row, column])
    }


def _at_points(mark: Mark, points: Floats, captions: list[Caption]) -> set[Caption]:
    series = mark.series
    across, along = "yx" if series.traits.get("orientation") == "horizontal" else "xy"
    places, tips = (points[:, "xy".index(name)].tolist() for name in (across, along))
    values = series.columns["counts" if series.type == "histogram" else "y"]
    captions = sorted((one for one in captions if np.isfinite(one.place[across])), key=lambda one: one.place[across])
    order = [one.place[across] for one in captions]
    repeats: set[Caption] = set()
    labels: dict[int, list[Caption]] = defaultdict(list)
    for point, (place, tip) in enumerate(zip(places, tips, strict=True)):
        reach = 1e-12 * abs(place) + (0 if mark.widths is None else mark.widths[point] / 2)
        first = bisect.bisect_left(order, place - reach)
        for one in captions[first : min(bisect.bisect_right(order, place + reach), first + _MAX_NEIGHBOURS)]:
            if values.dtype.kind == "f" and ticks.spells(one.text, values[point]):
                repeats.add(one)
            elif abs(one.place[along] - tip) <= 1e-12 * abs(tip):
                labels[point].append(one)
    found = [some[0] for some in labels.values() if len(some) == 1]
    if len(set(found)) < len(places) or series.type == "histogram" or "labels" in series.columns:
        return repeats
    series.columns["labels"] = objects(one.text for one in found)
    return repeats | set(found)


def _located(annotation: Any, point: Any, coordinates: Any) -> tuple[tuple[float, float], Any] | None:
    """Return a point of an annotation with its transform, unless finding that takes a function or a renderer."""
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
