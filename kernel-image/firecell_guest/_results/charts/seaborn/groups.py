"""Which group of rows each of seaborn's artists draws."""

from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from firecell_guest._results.charts.grammar.marks import has_highlights, runs
from firecell_guest._results.charts.model import Floats, floats, round_off
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.notes import ORIGINS, PlotCall, source_data_of, watch
from firecell_guest._results.charts.watching import ignoring_errors, wrap

_GROUPINGS = ("hue", "size", "style")


@dataclass
class Group:
    keys: dict[str, Any]
    rows: pd.DataFrame
    drawn: list[Any]
    label: str | None
    # Its colour, if that sets some unnamed categories apart from the others.
    highlight: Hashable


# The groups that a plotter drew, or else those that it last went through.
GROUPS: WeakKeyDictionary[Any, list[Group]] = WeakKeyDictionary()
# What to call with a plotter and each further group that it draws.
ON_DRAWN: WeakKeyDictionary[Any, Callable[[Any, Group], None]] = WeakKeyDictionary()
# The column of each variable of the latest relplot.
_grid_names: ContextVar[dict[str, Any]] = ContextVar("grid_names")


def install(seaborn: ModuleType) -> None:
    wrap(seaborn._base.VectorPlotter, "iter_data", _iterate_groups)
    wrap(seaborn.relational._RelationalPlotter, "assign_variables", _assign_variables)
    watch(seaborn.relational._ScatterPlotter, "plot", "scatter", _note_scatter)


def title_of(plotter: Any, *variables: str) -> str | None:
    """Return the names of the columns that are mapped to these variables."""
    given = ((variable, plotter.variables.get(variable)) for variable in variables)
    # relplot draws each facet with a plotter of its own, from renamed columns.
    named = (_grid_names.get({}).get(variable) if name == f"_{variable}" else name for variable, name in given)
    return ", ".join(dict.fromkeys(str(name) for name in named if name is not None)) or None


def unscaled(axes: Any, axis: str, positions: Any) -> Floats:
    """Undo an axis's scale. seaborn works on the logarithms of what it draws on a log axis."""
    transform = getattr(axes, f"{axis}axis").get_transform()
    return floats(positions) if transform.is_affine else round_off(transform.inverted().transform(floats(positions)))


def _assign_variables(assign: Callable[..., Any], plotter: Any, data: Any = None, variables: Any = None) -> Any:
    result = assign(plotter, data, variables or {})
    if variables and "col" in variables:
        _grid_names.set(dict(plotter.variables))
    return result


def _iterate_groups(iterate: Callable[..., Any], plotter: Any, /, *arguments: Any, **options: Any) -> Iterator[Any]:
    """Note what each group of rows draws, which is all that appears before seaborn asks for the next."""
    groups: list[Group] = []
    call, highlights = object(), {}
    with ignoring_errors():
        highlights = _highlights(plotter)
    if not any(group.drawn for group in GROUPS.get(plotter, ())):
        GROUPS[plotter] = groups
    for keys, rows in iterate(plotter, *arguments, **options):
        with notes.recording() as drawn:
            yield keys, rows
        with notes.noting(drawn, "seaborn plot"):
            label = _label(plotter, keys) if _is_named(plotter) else None
            groups.append(group := Group(keys, rows, drawn, label, highlights.get(keys.get("hue"))))
            if drawn:
                _note_group(plotter, group, call)
            if drawn and plotter in ON_DRAWN:
                ON_DRAWN[plotter](plotter, group)
            _refuse_lost_values(plotter, rows, drawn)


def _refuse_lost_values(plotter: Any, rows: pd.DataFrame, drawn: list[Any]) -> None:
    """Mark artists as unread if they are of negative values on a log axis, which seaborn turns into zeros."""
    for axis in ("x", "y"):
        is_log = drawn and axis in rows and getattr(drawn[0].axes, f"get_{axis}scale")() == "log"
        if is_log and (pd.to_numeric(plotter.plot_data[axis], errors="coerce") < 0).any():
            notes.mark(drawn, notes.Unread("negative values on a log axis"))


def _is_categorical(plotter: Any) -> bool:
    return hasattr(plotter, "plot_strips")


def _is_named(plotter: Any) -> bool:
    """Tell whether the hue names groups. One that only repeats the categories is mere colouring."""
    return not (_is_categorical(plotter) and (plotter._redundant_hue or plotter.input_format == "wide"))


def _highlights(plotter: Any) -> dict[Any, Hashable]:
    colors = {} if _is_named(plotter) else plotter._hue_map.lookup_table or {}
    return {level: to_rgba(color) for level, color in colors.items()} if has_highlights(colors.values()) else {}


def _label(plotter: Any, keys: dict[str, Any]) -> str | None:
    """Join the levels of a group. A column that is both hue and style gives its level once."""
    levels = ((title_of(plotter, name), str(keys[name])) for name in _GROUPINGS if name in keys)
    return ", ".join(level for _, level in dict.fromkeys(levels)) or None


def _note_group(plotter: Any, group: Group, call: object) -> None:
    keys, drawn, label, is_categorical = group.keys, group.drawn, group.label, _is_categorical(plotter)
    slots = (plotter.orient, _slots(plotter, keys, drawn[0])) if is_categorical else None
    title = title_of(plotter, *(name for name in _GROUPINGS if name in keys)) if label else None
    for artist in drawn:
        source_data = source_data_of(artist)
        source_data.label, source_data.legend_title, source_data.slots = label, title, slots
        if isinstance(ORIGINS.get(artist), notes.Boxes):
            source_data.call = call, group.highlight
        elif is_categorical and not isinstance(artist, Line2D):
            source_data.call = call
        if isinstance(artist, PathCollection) and is_categorical and _is_named(plotter) and not label:
            _note_hue(plotter, group.rows, source_data)
        if hasattr(plotter, "err_style") and not label and not isinstance(artist, Line2D):
            # A band goes by its line's name.
            source_data.label = drawn[0].get_label()


def _slots(plotter: Any, keys: dict[str, Any], artist: Any) -> Floats:
    orient = plotter.orient
    places = floats([keys[orient]] if orient in keys else plotter.comp_data[orient].dropna().unique())
    if plotter.var_types[orient] == "categorical":
        return np.arange(places.min(), places.max() + 1)
    return unscaled(artist.axes, orient, places)


def _note_hue(plotter: Any, rows: pd.DataFrame, source_data: notes.SourceData) -> None:
    groupings = [name for name in _GROUPINGS if name in rows]
    if "hue" in rows and plotter._hue_map.map_type == "numeric":
        source_data.colors, source_data.color_label = floats(rows["hue"]), title_of(plotter, "hue")
        groupings.remove("hue")
    if "size" in rows:
        is_numeric = plotter._size_map.map_type == "numeric"
        source_data.sizes = floats(rows["size"]) if is_numeric else rows["size"].astype(str).to_numpy(dtype=object)
        source_data.size_label = title_of(plotter, "size")
        groupings.remove("size")
    if not groupings:
        return
    labels, shown = np.empty(len(rows), dtype=object), np.ones(len(rows), dtype=bool)
    for places in runs([pd.factorize(rows[name])[0] for name in groupings], len(rows)):
        keys = {name: rows[name].iloc[places[0]] for name in groupings}
        labels[places] = _label(plotter, keys)
        # Points of a level that `hue_order` leaves out are drawn without colour.
        shown[places] = "hue" not in keys or keys["hue"] in plotter._hue_map.levels
    source_data.groups, source_data.shown, source_data.legend_title = labels, shown, title_of(plotter, *groupings)


def _note_scatter(call: PlotCall) -> None:
    for dots in call.of_type(PathCollection)[:1]:
        _note_hue(call.owner, call.owner.comp_data.dropna(), source_data_of(dots))
        _refuse_lost_values(call.owner, call.owner.comp_data, [dots])
