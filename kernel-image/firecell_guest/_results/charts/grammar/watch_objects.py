"""Notes on the plots of seaborn.objects, taken from the rows that each mark is given."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from firecell_guest._results.charts.grammar.marks import (
    Converter,
    Drawn,
    Mapping,
    Marks,
    array_of,
    category_converter,
    literal_colors,
    runs,
    turn,
)
from firecell_guest._results.charts.model import Unreadable, floats, names, objects, round_off
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.axis import AxisReader
from firecell_guest._results.charts.mpl.described import by_axes, note_layer, note_legend, panel_of
from firecell_guest._results.charts.saved import with_chart
from firecell_guest._results.charts.watching import ignoring_errors, wrap

_CHANNELS = {
    "color": "colors",
    "fillcolor": "fill_color",
    "edgecolor": "edge_color",
    "pointsize": "sizes",
    "alpha": "opacity",
    "fillalpha": "fill_opacity",
    "edgealpha": "edge_opacity",
    "marker": "shape",
    "linewidth": "line_width",
    "edgewidth": "edge_width",
    "stroke": "stroke_width",
    "fontsize": "font_size",
    "linestyle": "line_style",
    "edgestyle": "edge_style",
    "fill": "fill",
}
_DRAWING_AIDS = ("Dodge", "Jitter", "Shift", "Stack")
_POSITIONS = ("x", "y", "xmin", "xmax", "ymin", "ymax")

# While a layer is drawn: the frame of each of its groups, by axes.
_groups: ContextVar[dict[Axes, list[pd.DataFrame]]] = ContextVar("groups")


def install(module: ModuleType) -> None:
    wrap(module.Plotter, "_plot_layer", _plot_layer)
    wrap(module.Plotter, "_setup_split_generator", _keep_groups)
    wrap(module.Plotter, "_make_legend", _make_legend)
    module.Plot._repr_mimebundle_ = module.Plotter._repr_mimebundle_ = _bundle


def _bundle(plot: Any, include: Any = None, exclude: Any = None) -> Any:
    def pictures() -> Any:
        if png := plot._repr_png_():
            return {"image/png": png[0]}, {"image/png": png[1]}
        return {"image/svg+xml": svg} if (svg := plot._repr_svg_()) else {}, {}

    try:
        return with_chart(pictures)
    except Exception:
        # IPython goes on to ask for the picture itself, and shows the error then.
        return None


@dataclass
class _KeepPositions:
    """A move that copies positions to columns which later moves leave alone. seaborn unscales them with the rest."""

    values_only: bool = False
    group_by_orient = False

    def __call__(self, rows: pd.DataFrame, _: object, orient: str, scales: object) -> pd.DataFrame:
        axes = [axis for axis in "xy" if axis in rows and not (self.values_only and axis == orient)]
        return rows.assign(**{f"{axis}_own": rows[axis] for axis in axes})


def _plot_layer(plot_layer: Callable[..., None], plotter: Any, plot: Any, layer: dict[str, Any]) -> None:
    moves = [] if layer["move"] is None else layer["move"] if isinstance(layer["move"], list) else [layer["move"]]
    steps: list[Any] = [_KeepPositions()] if moves else []
    for move in moves:
        steps += [move, _KeepPositions(values_only=True)] if _kind(move, "__call__") == "Norm" else [move]
    groups: dict[Axes, list[pd.DataFrame]] = defaultdict(list)
    token = _groups.set(groups)
    try:
        with notes.recording() as drawn:
            plot_layer(plotter, plot, {**layer, "move": steps})
    finally:
        _groups.reset(token)
        notes.mark(drawn, notes.Unread("seaborn plot"))
    pieces = by_axes(drawn)
    for view in plotter._subplots:
        with ignoring_errors():
            reader = _ViewReader(plotter, layer, view)
            if frames := groups.get(view["ax"]):
                found, unread = reader.read(frames, [_kind(move, "__call__") for move in moves])
                note_layer(pieces[view["ax"]], found, "seaborn plot", unread)


def _keep_groups(setup: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    split, groups = setup(*arguments, **options), _groups.get(defaultdict(list))

    def kept(*arguments: Any, **options: Any) -> Iterator[Any]:
        for keys, rows, axes in split(*arguments, **options):
            groups[axes].append(rows)
            yield keys, rows, axes

    return kept


def _make_legend(make: Callable[..., None], plotter: Any, plot: Any) -> None:
    count = len(plotter._figure.legends)
    make(plotter, plot)
    with ignoring_errors():
        for legend in plotter._figure.legends[count:]:
            note_legend(legend, [view["ax"] for view in plotter._subplots])


def _kind(thing: object, method: str) -> str | None:
    """Return the name of seaborn's class for a mark or move, unless a subclass has its own way of doing `method`."""
    kind = next(kind for kind in type(thing).__mro__ if kind.__module__.startswith("seaborn."))
    return kind.__name__ if getattr(kind, method) is getattr(type(thing), method) else None


class _ViewReader:
    """Reads what one layer drew in one subplot."""

    def __init__(self, plotter: Any, layer: dict[str, Any], view: dict[str, Any]) -> None:
        self._plotter, self._layer, self._axes = plotter, layer, view["ax"]
        self._scales = {axis: plotter._scales[view[axis]] for axis in "xy" if view[axis] in plotter._scales}
        self._converters = {axis: self._converter(axis) for axis in "xy"}

    def _converter(self, name: str) -> Converter:
        axis, scale = getattr(self._axes, f"{name}axis"), self._scales.get(name)
        panel, kind = panel_of(self._axes), type(scale).__name__
        panel.has_hidden_labels = True
        if kind in ("Nominal", "Boolean"):
            levels = {"False": 0, "True": 1} if kind == "Boolean" else axis.get_units()._mapping
            panel.scales[name] = "category"
            panel.categories[name] = {float(place): str(level) for level, place in levels.items()}
            return category_converter(panel.categories[name])
        measures, transform = AxisReader(axis).measures, getattr(scale, "trans", None)
        if kind == "Continuous":
            # To matplotlib, each of these scales is a pair of functions.
            panel.scales[name] = transform.rstrip("0123456789.") if isinstance(transform, str) else "linear"
            panel.scales[name] = "function" if isinstance(transform, tuple) else panel.scales[name].replace("ln", "log")
        return (lambda positions: measures(round_off(positions))) if transform else measures

    def read(self, frames: list[pd.DataFrame], moves: list[str | None]) -> tuple[list[Drawn], set[str]]:
        mark = self._layer["mark"]
        orient = self._layer["orient"] or mark._infer_orient(self._scales)
        frame = pd.concat(frames) if len(frames) > 1 else frames[0]
        across, along = ("x", "y") if orient == "x" else ("y", "x")
        sources = {name: {"x": across, "y": along}[name[0]] + name[1:] for name in _POSITIONS}
        rows = {name: floats(frame[source]) for name, source in sources.items() if source in frame}
        for name in rows.keys() & {"x", "y"}:
            rows[f"drawn {name}"] = rows[name]
            if moves:
                rows[name] = np.where(np.isnan(rows[name]), np.nan, floats(frame[f"{sources[name]}_own"]))
        rows["group"] = np.repeat(np.arange(len(frames)), [len(one) for one in frames])
        rows |= {name: array_of(frame[name]) for name in ("baseline", "space", "text") if name in frame}
        # Scaling heights that are already stacked or moved leaves no value of their own.
        is_scaled_late = "Norm" in moves and {"Stack", "Jitter", "Shift"} & set(moves[: moves.index("Norm")])
        if is_scaled_late or not set(moves) <= {*_DRAWING_AIDS, "Norm"}:
            raise Unreadable("seaborn plot")
        marks = Marks(rows, self._converters[across], self._converters[along], list(self._mappings(frame)))
        if "Stack" in moves:
            marks.stacked = bool(pd.Index(rows["drawn x"]).has_duplicates)
            rows["baseline"] = np.zeros(len(frame))
            if floats(mark._resolve(frame.iloc[:1, :0], "baseline") if hasattr(mark, "baseline") else 0).any():
                raise Unreadable("seaborn plot")
        # A level that a scale's order leaves out is drawn without colour.
        shown = [mapping.values >= 0 for mapping in marks.mappings if mapping.levels is not None]
        found = self._read_marks(marks.only(np.all(shown, axis=0)) if shown else marks, across)
        for one in found if orient == "y" else ():
            turn(one)
        return found, marks.all_unread()

    def _read_marks(self, marks: Marks, across: str) -> list[Any]:
        mark, rows = self._layer["mark"], marks.rows
        match _kind(mark, "_plot"):
            case "Dot" | "Dots" | "Dash":
                return marks.points()
            case "Line" | "Lines":
                return marks.sorted().lines()
            case "Path" | "Paths":
                return marks.lines()
            case "Area" if rows["baseline"].any():
                rows["ymin"], rows["ymax"] = floats(rows["baseline"]), rows["y"]
                return marks.sorted().bands()
            case "Area":
                return marks.sorted().areas()
            case "Band":
                return _with_extremes(marks).sorted().bands()
            case "Range":
                return _with_extremes(marks).ranges()
            case "Bar" | "Bars" if rows["baseline"].any():
                base = floats(rows["baseline"])
                return marks.bars(y=marks.y(rows["y"]) - marks.y(base), base=marks.y(base))
            case "Bar" | "Bars" if "space" in rows and across not in panel_of(self._axes).categories:
                scale = getattr(self._axes, f"{across}axis").get_transform()
                centres, half = scale.transform(rows["x"]), floats(rows["space"]) / 2
                rows["xmin"], rows["xmax"] = (scale.inverted().transform(centres + one) for one in (-half, half))
                return marks.histograms()
            case "Bar" | "Bars":
                return marks.bars()
            case "Text":
                texts = rows.get("text", [mark._resolve({}, "text")] * len(rows["x"]))
                return marks.texts(objects(map(str, texts)), rows["drawn y" if marks.stacked else "y"])
        raise Unreadable("seaborn plot")

    def _mappings(self, frame: pd.DataFrame) -> Iterator[Mapping]:
        layer, mark = self._layer, self._layer["mark"]
        titles = {source: title for (title, source), *_ in self._plotter._legend_contents}
        if layer["label"] is not None:
            yield Mapping("layer", titles.get(-1) or None, np.zeros(len(frame), dtype=int), names([layer["label"]]))
        for name in (name for name in _CHANNELS if name in frame):
            scale, source = self._plotter._scales[name], layer["data"].ids.get(name)
            title, kind = titles.get(source, layer["data"].names.get(name)) or None, type(scale).__name__
            is_used = isinstance(getattr(mark, name, None), sys.modules["seaborn._marks.base"].Mappable)
            has_legend = is_used and source in titles
            if kind in ("Nominal", "Boolean"):
                levels, labels = scale._legend
                values = frame[name].astype(bool) if kind == "Boolean" else frame[name]
                codes = pd.Index(levels, dtype=object).get_indexer(pd.Index(values, dtype=object))
                if is_used or (codes >= 0).all():
                    palette = scale(pd.Series(levels)) if is_used and name == "color" and not has_legend else ()
                    yield Mapping(_CHANNELS[name], title, codes, names(labels), has_legend, palette=palette)
            elif is_used and kind == "Identity" and name.endswith("color"):
                yield from literal_colors(frame[name])
            elif is_used:
                mapping = Mapping(_CHANNELS[name], title, pd.Index(frame[name]), has_legend=has_legend)
                samples, labels = scale._legend if kind == "Continuous" and has_legend else ((), ())
                yield mapping.with_samples(floats(samples), labels)


def _with_extremes(marks: Marks) -> Marks:
    """Give rows that have no range the range of their values at each position, as the mark does."""
    rows = marks.rows
    if "ymin" in rows:
        return marks
    together = runs([rows["group"], rows["drawn x"]], len(rows["x"]))
    firsts = marks.only([places[0] for places in together])
    firsts.rows["ymin"], firsts.rows["ymax"] = floats(
        [(min(rows["y"][one]), max(rows["y"][one])) for one in together]
    ).T
    return firsts
