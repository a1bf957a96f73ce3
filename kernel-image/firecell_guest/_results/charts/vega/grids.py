"""Marks that fill bins or cells: histograms and heatmaps."""

import numpy as np

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, floats, round_off
from firecell_guest._results.charts.vega.channels import is_discrete, is_measure, is_prebinned, is_time, title_of
from firecell_guest._results.charts.vega.legends import Legend
from firecell_guest._results.charts.vega.rows import Rows, column_of, places_by_key, sort_key
from firecell_guest._results.charts.vega.units import COLOURS, Unit

_MAX_BINS = 10_000
_MAX_CELLS = 2_000_000


def is_prebinned_grid(unit: Unit) -> bool:
    return all(is_prebinned(unit.channels.get(name, {})) for name in "xy" if f"{name}2" in unit.channels)


def histogram(unit: Unit, rows: Rows, ends: str, edges: Floats) -> dict[str, Column] | None:
    """Return the columns of these bars between the edges, unless they share or straddle bins."""
    places = _places(rows, unit.across, ends, edges)
    if places is None or len(set(places)) < rows.count:
        return None
    is_total = unit.channels[unit.along].get("aggregate") in ("count", "sum")
    counts = np.full(len(edges) - 1, 0 if is_total else np.nan, dtype=float)
    counts[places] = floats(rows.values[unit.along])
    return {"edges": edges, "counts": counts}


def heatmap(legend: Legend, unread: set[str]) -> Series:
    unit, rows = legend.unit, legend.rows
    name = next((name for name in COLOURS if name in (*legend.per_mark, *legend.named)), None)
    name = name or next(iter(legend.per_mark), None)
    if name is None or set(legend.named) - {name} or not all(rows.drawn.get(f"{name}_applies", ())):
        raise Unreadable(unit.type)
    unread.update(legend.left_out(rows, "cells", but=[name]))
    columns: dict[str, Column] = {}
    across, down = (_side(unit, rows, axis, columns) for axis in "xy")
    shape = len(columns["y"]), len(columns["x"])
    if shape[0] * shape[1] > _MAX_CELLS or len(set(zip(across, down, strict=True))) < rows.count:
        raise Unreadable(unit.type)
    is_number = is_measure(unit.channels[name])
    values = np.full(shape, np.nan if is_number else None)
    shown = floats(rows.values[name]) if is_number else legend.labels(rows) if legend.named else None
    values[down, across] = column_of(rows, name, unit.channels[name]).astype(str) if shown is None else shown
    return Series(
        "heatmap", None, {**columns, "values": values}, {"color_label": title_of(unit.channels[name], legend.config)}
    )


def _side(unit: Unit, rows: Rows, name: str, columns: dict[str, Column]) -> list[int]:
    """Add the columns for one side of a grid, and return the place of each mark along it."""
    if not (channel := unit.channels.get(name)):
        columns[name] = np.array([None])
        return [0] * rows.count
    ends = next((one for one in (f"{name}2", f"{name}_end") if one in rows.values), None)
    # A time without a unit has no width, so its rectangle reaches to the edge of the plot.
    if is_measure(channel) or (unit.type == "rect" and is_time(channel) and not (ends or "timeUnit" in channel)):
        raise Unreadable(unit.type)
    if ends and not is_time(channel):
        edges = columns[f"{name}_edges"] = edges_of(rows, name, ends)
        columns[name] = round_off((edges[1:] + edges[:-1]) / 2, np.abs(edges).max())
        if (places := _places(rows, name, ends, edges)) is None:
            raise Unreadable(unit.type)
        return places
    values = rows.values[name]
    order = rows.drawn[name] if is_discrete(channel) and name in rows.drawn else values
    firsts = sorted((places[0] for places in places_by_key(values).values()), key=lambda one: sort_key(order[one]))
    columns[name] = column_of(rows.only(firsts), name, channel)
    ranks = {values[first]: rank for rank, first in enumerate(firsts)}
    return [ranks[value] for value in values]


def _bounds(rows: Rows, name: str, ends: str) -> Floats:
    return floats([rows.values[name], rows.values[ends]])


def edges_of(rows: Rows, name: str, ends: str) -> Floats:
    """Return the edges of the bins that have marks, and of the empty ones between them."""
    bounds = _bounds(rows, name, ends)
    if not np.isfinite(bounds).all():
        raise Unreadable("bins")
    low, high, sizes = bounds.min(), bounds.max(), bounds[1] - bounds[0]
    steps = (bounds - low) / sizes[0]
    if sizes[0] > 0 and np.abs(steps - steps.round()).max() < 1e-6 and np.ptp(sizes) < 1e-6 * sizes[0]:
        bounds = np.linspace(low, high, round(steps.max()) + 1) if steps.max() < _MAX_BINS else bounds
    return np.unique(round_off(bounds, max(abs(low), abs(high))))


def _places(rows: Rows, name: str, ends: str, edges: Floats) -> list[int] | None:
    bounds = _bounds(rows, name, ends)
    places = np.clip(np.searchsorted(edges, bounds.mean(axis=0)) - 1, 0, max(0, len(edges) - 2))
    if len(edges) < 2 or (np.abs([edges[places], edges[places + 1]] - bounds) > 1e-6 * np.diff(edges)[places]).any():
        return None
    return list(places.tolist())
