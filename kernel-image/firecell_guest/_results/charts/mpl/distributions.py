"""Histograms, pies, boxes and violins, whose numbers were noted as they were drawn."""

from typing import Any

import numpy as np
from matplotlib.patches import Rectangle, StepPatch

from firecell_guest._results.charts.model import (
    BOX_NUMBERS,
    Column,
    Floats,
    Series,
    Unreadable,
    box_columns,
    direction,
    floats,
    names,
    objects,
    violin_columns,
)
from firecell_guest._results.charts.mpl import notes, styles
from firecell_guest._results.charts.mpl.axis import AxisReader, nearest
from firecell_guest._results.charts.mpl.dodging import Dodge
from firecell_guest._results.charts.mpl.geometry import vertices
from firecell_guest._results.charts.mpl.marks import Mark, MarkReader, measure, unless_redrawn
from firecell_guest._results.charts.mpl.notes import SourceData
from firecell_guest._results.charts.mpl.styles import is_shown


def histogram(reader: MarkReader, pieces: list[Any], origin: notes.Histogram, source_data: SourceData) -> Mark:
    across, _ = reader.across_and_along(origin.horizontal)
    counts, edges = origin.counts, origin.edges
    mark = Mark(Series("histogram", None, {}, {**direction(origin.horizontal), "stacked": origin.stacked}), source_data)
    if isinstance(pieces[0], Rectangle):
        if len(pieces) != len(counts):
            raise Unreadable("histogram")
        starts, widths, bases, lengths = measure(pieces, origin.horizontal)
        centres = starts + widths / 2
        # With `align`, a bar is centred on an edge of its bin.
        if (np.abs(centres - (edges[1:] + edges[:-1]) / 2) > np.diff(edges)).any():
            raise Unreadable("histogram")
        counts = np.where([bar.get_visible() for bar in pieces], unless_redrawn(counts, lengths, bases), np.nan)
        tips = np.column_stack([centres, bases + lengths])
        mark.points, mark.bases, mark.widths = tips[:, ::-1] if origin.horizontal else tips, bases, np.abs(widths)
        mark.elements, mark.style = objects(pieces), styles.style_of_patches(pieces)
    mark.series.columns = {"edges": across.measures(edges), "counts": counts}
    if not across.categories:
        return mark
    # Bins over names count each name, if no two names share one.
    places = floats([place for place in across.categories if edges[0] <= place <= edges[-1]])
    bins = np.searchsorted(edges[1:-1], places, side="right")
    if len(set(bins)) < len(bins):
        raise Unreadable("histogram")
    series = Series("bar", None, {"x": across.points(places), "y": counts[bins]}, mark.series.traits)
    return Mark(series, source_data, style={name: values[bins] for name, values in mark.style.items()})


def stairs(reader: MarkReader, patch: StepPatch, source_data: SourceData) -> Mark:
    counts, edges, baseline = patch.get_data()
    origin = notes.Histogram(floats(edges), floats(counts), patch.orientation == "horizontal", stacked=False)
    mark = histogram(reader, [patch], origin, source_data)
    if baseline is not None and np.any(baseline):
        mark.series.columns["baseline"] = np.broadcast_to(floats(baseline), len(counts))
    return mark


def pie(wedges: list[Any], labels: list[str | None]) -> Mark:
    slices: list[Any] = [notes.ORIGINS[wedge] for wedge in wedges]
    fractions, values = floats([(one.fraction, one.value) for one in slices]).T
    if not np.allclose([(wedge.theta2 - wedge.theta1) / 360 for wedge in wedges], fractions, atol=1e-5):
        raise Unreadable("pie")
    series = Series("pie", None, {"labels": names(labels), "fractions": fractions, "values": values})
    if np.ptp(radii := floats([wedge.r for wedge in wedges])):
        series.columns["radius"] = radii
    return Mark(series, elements=objects(wedges), style=styles.style_of_patches(wedges))


def boxes(
    reader: MarkReader, pieces: list[Any], origin: notes.Boxes, source_data: SourceData, dodge: Dodge | None
) -> Mark:
    across, along = reader.across_and_along(origin.horizontal)
    count, parts = len(origin.places), dict(zip(origin.parts, pieces, strict=bool(origin.parts)))
    seen = {part for part, piece in zip(origin.parts, pieces, strict=False) if is_shown(piece)}
    places = origin.places
    if parts:
        places = floats([vertices(parts["whiskers", box])[0, int(origin.horizontal)] for box in range(count)])
    homes = None if source_data.slots else across.group_places(places, dodge)
    columns = box_columns(
        _labels(across, places, source_data) if homes is None else homes, origin.numbers, origin.outliers
    )
    numbers = {name: floats(columns[name]) for name in BOX_NUMBERS} | origin.extras
    if "mean" in numbers:
        numbers["mean"] = np.where([("means", box) in seen for box in range(count)], numbers["mean"], np.nan)
    columns |= {name: along.measures(values) for name, values in numbers.items()}
    for box, outliers in enumerate(origin.outliers):
        are_drawn = ("fliers", box) in seen if parts else origin.shows_outliers
        np.asarray(columns["outliers"])[box] = along.measures(outliers if are_drawn else outliers[:0])
    mark = Mark(Series("box", None, columns, direction(origin.horizontal)), source_data)
    if parts:
        bodies = [parts.get(("boxes", box), parts["medians", box]) for box in range(count)]
        mark.elements, mark.style = objects(bodies), styles.stacked_styles(bodies)
        mark.shown = np.isin(range(count), [box for _, box in seen])
    return mark


def violins(reader: MarkReader, pieces: list[Any], origin: notes.Violins, source_data: SourceData) -> Mark:
    across, along = reader.across_and_along(origin.horizontal)
    bodies, lines = pieces[: len(origin.places)], pieces[len(origin.places) :]
    for body, place in zip(bodies, origin.places, strict=True):
        sides = vertices(body)[:, int(origin.horizontal)]
        if len(sides) and abs(sides.mean() - place) > np.ptp(sides):
            raise Unreadable("violin")
    labels = _labels(across, origin.places, source_data)
    columns = violin_columns(labels, [along.measures(values) for values in origin.values], origin.widths)
    drawn = zip(origin.statistics.items(), lines, strict=True)
    columns |= {name: along.measures(values) for (name, values), line in drawn if is_shown(line)}
    series, shown = Series("violin", None, columns, direction(origin.horizontal)), np.array(list(map(is_shown, bodies)))
    if any(map(is_shown, lines)) and not shown.all():
        raise Unreadable("violin")
    return Mark(series, source_data, shown=shown, elements=objects(bodies), style=styles.stacked_styles(bodies))


def _labels(across: AxisReader, places: Floats, source_data: SourceData) -> Column:
    return across.points(nearest(source_data.slots[1], places)) if source_data.slots else across.places(places)
