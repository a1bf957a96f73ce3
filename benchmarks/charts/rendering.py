"""Check a chart against what matplotlib draws: each value must lie on ink, and all ink must be accounted for."""

import re
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pandas as pd
from ink import Ink
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.contour import ContourSet
from matplotlib.legend import Legend
from matplotlib.offsetbox import OffsetBox
from matplotlib.patches import Wedge
from matplotlib.text import Text
from mpl_toolkits.axes_grid1.inset_locator import BboxConnector
from mpl_toolkits.mplot3d import proj3d
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial import cKDTree

PIXELS = 0.75
# The parts of a box or a violin stand to the side of its position.
BODY_PIXELS = 400
_NUMBER = re.compile(r"(\$\\mathdefault\{.*\}\$|[-−+$€£(\s]*[\d.,]+(e[-−+]?\d+)?[\s%°kKM)]*)")  # noqa: RUF001


@dataclass
class Faults:
    false: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


class Picture:
    def __init__(self, figure):
        figure.set_layout_engine("none")
        FigureCanvasAgg(figure).draw()
        self._figure, self._texts = figure, Ink(figure, figure.dpi).texts
        self._plots = [PlotCheck(axes) for axes in _plots(figure)]

    def check(self, chart):
        """Return the chart's false statements, and what it neither gives nor declares unread."""
        faults, waiting = Faults(), list(self._plots)
        for plot in chart.axes[: len(waiting)]:
            match, found = _best_match(plot, waiting)
            waiting.remove(match)
            faults.false += found.false
            faults.left_out += [] if plot.unread else found.left_out
        if not (chart.unread or any(plot.unread for plot in chart.axes)):
            loose = (*self._figure.lines, *self._figure.images)
            faults.left_out += ["a plot" for one in waiting if one.inks] + self._missing_texts(chart)
            faults.left_out += [type(one).__name__ for one in loose if one.get_visible()]
        return Faults(faults.false + self._invented_texts(chart), [] if chart.unread else faults.left_out)

    def _missing_texts(self, chart):
        axes = self._figure.findobj(Axis)
        ticks = [text.get_text() for axis in axes for text in (*axis.get_ticklabels(which="both"), axis.offsetText)]
        said = _words([*_strings(msgspec.to_builtins(chart)), *ticks])
        return [f"the text {text!r}" for text in self._texts if not _NUMBER.fullmatch(text) and _words([text]) - said]

    def _invented_texts(self, chart):
        # Text with a path effect is drawn as outlines.
        outlined = (text for text in self._figure.findobj(Text) if text.get_visible() and text.get_path_effects())
        drawn = _words([*self._texts, *(text.get_text() for text in outlined)])
        said = [chart.title, *(text for plot in chart.axes for text in (plot.title, plot.x.label, plot.y.label))]
        return [f"the text {text!r}" for text in said if text and (words := _words([text])) and not words & drawn]


def _best_match(plot, candidates):
    """Find the axes that a plot describes. It is usually the next, but readers differ in where they put insets."""
    tried = []
    for candidate in candidates[:8]:
        found = candidate.check(plot)
        if not (found.false or (found.left_out and not plot.unread)):
            return candidate, found
        tried.append((candidate, found))
    return min(tried, key=lambda pair: len(pair[1].false + pair[1].left_out))


def _plots(figure):
    found = [axes for axes in figure.axes if axes.get_visible()]
    for axes in found:
        found += [one for one in (*axes.child_axes, *getattr(axes, "parasites", ())) if one.get_visible()]
    return [axes for axes in found if not hasattr(axes, "_colorbar")]


def _strings(value):
    if isinstance(value, dict):
        value = [one for name, one in value.items() if name not in ("type", "scale", "unread", "channel")]
    if isinstance(value, list):
        return {text for one in value if not isinstance(one, float | int) for text in _strings(one)}
    return {value} if isinstance(value, str) else set()


def _words(texts):
    return {word for text in texts for word in re.findall(r"\w+", text)}


class PlotCheck:
    def __init__(self, axes):
        self.axes = axes
        shown = (
            artist
            for artist in axes._children
            if artist.get_visible() and not isinstance(artist, Text | Legend | OffsetBox)
        )
        baselines = [getattr(container, "baseline", None) for container in axes.containers]
        data = (one for one in shown if one not in baselines and not isinstance(one, BboxConnector))
        # An annotation's arrow may be given as a shape, or as the point of its text.
        self._arrows = [
            one.arrow_patch for one in axes.texts if getattr(one, "arrow_patch", None) and one.get_visible()
        ]
        inks = (Ink(artist, axes.figure.dpi) for artist in (*data, *self._arrows))
        self.inks = [ink for ink in inks if ink.has_cells or (len(ink.points) and self._has_area(ink))]
        outlines = [
            (number, outline, colours)
            for number, ink in enumerate(self.inks)
            for outline, colours in zip(ink.outlines, ink.colours, strict=True)
        ]
        self._owners = np.array([number for number, _, _ in outlines], dtype=int)
        self._outlines, self._colours = [one for _, one, _ in outlines], [one for _, _, one in outlines]
        self._points = np.concatenate([np.empty((0, 2)), *self._outlines])
        self._outline_of = np.repeat(np.arange(len(outlines)), list(map(len, self._outlines)))
        self._trees = {}

    def check(self, plot):
        self._plot, self._faults, self._touched = plot, Faults(), set()
        for series in plot.series:
            self._series, self._hit = series, set()
            getattr(self, f"_check_{series.type}", self._check_points)(series)
            self._touched |= {self._owners[outline] for outline in self._hit}
            self._check_name(series)
        self._series, self._hit = None, set()
        for guide in plot.guides:
            self._expect(f"the guide at {guide.value}", **{guide.axis: [guide.value]})
        for shape in plot.shapes:
            sides = {name: values for name in "xyz" if (values := getattr(shape, name))}
            for some in [{name: one} for name, one in sides.items()] if shape.type == "ellipse" else [sides]:
                # An arrow is drawn short of its ends, and a curve has its vertices where the renderer likes.
                self._expect(f"the {shape.type}", pixels=PIXELS if shape.type in ("span", "rectangle") else 100, **some)
        self._touched |= {self._owners[outline] for outline in self._hit}
        self._touch(lambda ink: ink.artist in self._arrows)
        untouched = (ink for number, ink in enumerate(self.inks) if number not in self._touched)
        self._faults.left_out += [type(ink.artist).__name__ for ink in untouched if self._is_in_view(ink)]
        return self._faults

    def _check_points(self, series):
        places = {name: values for name in "xyz" if (values := getattr(series, name))}
        if series.type == "table":
            self._touched |= set(range(len(self.inks)))
        elif series.type in ("mesh", "vector", "surface", "hierarchy"):
            # These are drawn as cells or arrows around their points, or from a sample of them.
            self._touch(lambda ink: ink.has_cells or not hasattr(ink.artist, "get_marker"))
        elif series.stacked:
            self._expect_one_of([{"x": series.x, "y": top} for top in self._tops(series, "y")])
        elif series.type == "hexbin":
            # On a log scale, empty hexagons are left blank.
            filled = np.array(series.colors, dtype=float) != 0
            self._expect("hexagons", **{name: np.array(values)[filled] for name, values in places.items()})
        elif series.type == "rug" and len(places) == 2:
            # An event is a line across its place.
            if not any(self._are_drawn(places, wide=name) for name in "xy"):
                self._false("events")
        elif places:
            # Jitter moves points aside, along an axis that has only a few values.
            jittered = [name for name, values in places.items() if len(set(values)) <= len(values) / 4]
            are_drawn = any(self._are_drawn(places, wide=name) for name in (None, *jittered))
            # Error bars can be drawn without their points.
            if not (are_drawn or (series.type == "scatter" and (series.x_error or series.y_error))):
                self._false("points")
        if series.type == "segments" and not series.z:
            self._expect("ends", x=series.x2, y=series.y2)
        self._check_errors(series, places)

    def _check_errors(self, series, places, names="xy"):
        for name, errors in zip(names, (series.x_error, series.y_error), strict=True):
            if errors and all(isinstance(one, float | int | None) for one in places[name]):
                pairs = np.array([one if isinstance(one, tuple) else (one, one) for one in errors], dtype=float)
                for end in (np.array(places[name], dtype=float)[:, np.newaxis] + pairs * (-1, 1)).T:
                    self._expect("error bars", **places | {name: end})

    def _check_area(self, series):
        across, along = _sides(series)
        # Steps and stacks on a moving baseline put vertices elsewhere, so an area may also match by its thickness.
        if series.stacked and self._has_thickness(series, across, along):
            return
        for edge in [series.y, series.y2] if series.y2 else [series.y]:
            tops = self._tops(series, "y") if series.stacked else [edge]
            self._expect_one_of([{along: top} | ({} if series.step else {across: series.x}) for top in tops])

    def _check_bar(self, series):
        across, along = _sides(series)
        if self._plot.projection == "3d" or not all(isinstance(one, float | int | None) for one in series.y):
            self._touch(lambda ink: not ink.has_cells)
            return
        places, slack = self._positions(across, series.x)
        if not self._has_bars(across, places, slack, np.array(series.y, dtype=float)):
            tops = [np.add(series.base, series.y)] if series.base else self._tops(series, "y")
            self._expect_one_of([{across: series.x, along: top} for top in tops])
        if not series.stacked and not series.base:
            self._check_errors(series, {across: series.x, along: series.y}, (across, along))
        self._touch(
            lambda ink: bool(series.x_error or series.y_error) and len(ink.outlines) != 0 and not _is_patch(ink)
        )

    def _check_histogram(self, series):
        across, along = _sides(series)
        edges, _ = self._positions(across, series.edges)
        if not self._has_bars(across, edges[:-1] + np.diff(edges) / 2, np.abs(np.diff(edges)) / 2, series.counts):
            centres = self._middles(across, edges)
            options = [{across: at, along: top} for top in self._tops(series, "counts") for at in (edges[:-1], centres)]
            self._expect_one_of(options)

    def _check_box(self, series):
        across, along = _sides(series)
        for box in series.boxes:
            numbers = [box.whisker_low, box.q1, box.median, box.q3, box.whisker_high, *box.outliers]
            numbers += [one for one in (box.mean, box.notch_low, box.notch_high) if one is not None]
            self._expect(f"the box {box.label}", wide=across, **{along: numbers, across: [box.label] * len(numbers)})

    def _check_violin(self, series):
        across, along = _sides(series)
        for violin in series.violins:
            drawn = (violin.low, violin.q1, violin.median, violin.mean, violin.q3, violin.high)
            numbers = [*violin.values, *(one for one in drawn if one is not None)]
            places = {along: numbers, across: [violin.label] * len(numbers)}
            self._expect(f"the violin {violin.label}", wide=across, **places)

    def _check_pie(self, series):
        wedges = [ink.artist for ink in self.inks if isinstance(ink.artist, Wedge)]
        turns = np.array([0, *((wedge.theta2 - wedge.theta1) / 360 for wedge in wedges)])
        if any(np.abs(turns - share).min() > 1e-4 for share in series.fractions):
            self._false("shares")
        self._touch(lambda ink: type(ink.artist).__name__ in ("Wedge", "Shadow"))

    def _check_heatmap(self, series):
        (x, _), (y, _) = self._positions("x", series.x), self._positions("y", series.y)
        values = np.array([[np.nan if isinstance(one, str) else one for one in row] for row in series.values], float)
        pixels = self._to_pixels({"x": np.tile(x, len(y)), "y": np.repeat(y, len(x))})
        seen = self._are_in_view(pixels) & np.isfinite(values.ravel())
        painters = [ink.artist for ink in self.inks if getattr(ink.artist, "get_array", lambda: None)() is not None]
        self._touch(lambda ink: ink.has_cells or ink.artist in painters or len(ink.outlines) >= seen.sum() > 1)
        # Smaller cells are blended with their neighbours, as are all by some kinds of interpolation.
        is_blended = any(getattr(one, "_interpolation", "auto") not in ("auto", "nearest", "none") for one in painters)
        if painters and seen.any() and not is_blended and values.size * 25 < np.prod(self.axes.bbox.size):
            shares = (_share_painted(one, pixels[seen], values.ravel()[seen]) for one in painters)
            if max(shares) < 0.8:
                self._false("cells")

    def _check_contour(self, series):
        self._touch(lambda ink: isinstance(ink.artist, ContourSet) or hasattr(ink.artist, "get_paths"))
        sets = [ink.artist for ink in self.inks if isinstance(ink.artist, ContourSet)]
        if not sets or self._plot.projection or isinstance(series.x[0], str) or isinstance(series.y[0], str):
            return
        values = np.array(series.values, dtype=float)
        height = RegularGridInterpolator((series.y, series.x), values, bounds_error=False)
        misses = []
        for contours in sets:
            points = np.concatenate([path.vertices for path in contours.get_paths()])
            # Filled contours also run along the edge of the grid.
            points = points[((points > points.min(axis=0)) & (points < points.max(axis=0))).all(axis=1)]
            gaps = np.abs(height(points[:, ::-1])[:, np.newaxis] - np.array(series.levels, dtype=float)).min(axis=1)
            misses.append(np.nanquantile(gaps, 0.25) if len(gaps) else 0)
        if min(misses) > 0.01 * (np.nanmax(values) - np.nanmin(values)):
            self._false("levels")

    def _check_name(self, series):
        """Check that a series has the colour of its entry in the legend."""
        legends = [one for one in (self.axes.get_legend(), *self.axes.figure.legends) if one and one.get_visible()]
        entries = (pair for one in legends[:1] for pair in zip(one.legend_handles, one.get_texts(), strict=False))
        handles = [handle for handle, text in entries if handle and text.get_text() == series.label]
        wanted = [one for handle in handles for some in Ink(handle, 72).colours for one in some]
        drawn = [colour for outline in self._hit for colour in self._colours[outline]]
        if wanted and drawn and not (series.colors or series.hex_colors):
            distances = np.abs(np.array(wanted)[:, np.newaxis] - np.unique(drawn, axis=0)).max(axis=2)
            if distances.min() > 0.02:
                self._false("the name")

    def _expect(self, what, pixels=PIXELS, wide=None, **places):
        if not self._are_drawn(places, pixels, wide):
            self._false(what)

    def _expect_one_of(self, options):
        if not any(self._are_drawn(places) for places in options):
            self._false("values")

    def _are_drawn(self, places, pixels=PIXELS, wide=None):
        """Tell whether each point that is in view lies on a vertex or a marker. A missing coordinate fits any."""
        found = {name: self._positions(name, values) for name, values in places.items()}
        positions = {name: at for name, (at, _) in found.items() if np.isfinite(at).any()}
        if not positions:
            return True
        at, reach = self._to_pixels(positions), np.full(2, pixels, dtype=float)
        for axis, name in enumerate("xy"):
            if name not in positions:
                reach[:] = [
                    np.inf if self._plot.projection or other == axis else one for other, one in enumerate(reach)
                ]
            elif name == wide or found[name][1]:
                moved = self._to_pixels(positions | {name: positions[name] + found[name][1]})
                slack = np.nanmax(np.abs(moved - at), axis=0, initial=0)
                reach = np.maximum(reach, slack + pixels)
                reach[axis] = reach[axis] if found[name][1] else BODY_PIXELS
        at = at[self._are_in_view(at)]
        if not len(at) or not len(self._points):
            return not len(at)
        if (key := tuple(reach)) not in self._trees:
            self._trees[key] = cKDTree(self._points / reach)
        near = self._trees[key].query(at / reach, k=8, p=np.inf, distance_upper_bound=1)[1]
        are_near = near < len(self._points)
        if are_near[:, 0].all():
            self._hit |= set(self._outline_of[near[are_near]].tolist())
            self._hit |= set(
                self._outline_of[cKDTree(at / reach).query(self._points / reach, p=np.inf)[0] <= 1].tolist()
            )
        return are_near[:, 0].all()

    def _has_bars(self, across, places, slack, lengths):
        """Tell whether each bar of any length is an outline of that length at its place."""
        if not self._outlines:
            return False
        flip, back = (1 if across == "x" else -1), self.axes.transData.inverted()
        corners = [back.transform(outline)[:, ::flip] for outline in self._outlines]
        if self._plot.projection == "polar":
            # An angle comes back within one turn, and has none at the centre.
            corners = [np.array([[-np.inf, one[:, 1].min()], [np.inf, one[:, 1].max()]]) for one in corners]
        low, high = (np.array([end(one, axis=0) for one in corners]) for end in (np.min, np.max))
        lengths, hit = np.array(lengths, dtype=float), set()
        for place, reach, length in zip(places, np.broadcast_to(slack, len(places)), np.abs(lengths), strict=True):
            margin = reach + 1e-6 * (1 + abs(place))
            is_there = np.isnan(place) | ((low[:, 0] - margin <= place) & (place <= high[:, 0] + margin))
            fits = np.isclose(high[:, 1] - low[:, 1], length, rtol=2e-3, atol=1e-9) | np.isclose(high[:, 1], length)
            if length > 0 and not (is_there & fits).any():
                return False
            hit |= set(np.flatnonzero(is_there & fits).tolist())
        self._hit |= hit
        return True

    def _has_thickness(self, series, across, along):
        places, _ = self._positions(across, series.x)
        wanted = np.abs(np.nan_to_num(np.array(series.y, dtype=float)))
        for number, outline in enumerate(self._outlines):
            points = pd.DataFrame(self.axes.transData.inverted().transform(outline), columns=["x", "y"])
            heights = points[along].groupby(points[across].round(9))
            thickness = heights.max() - heights.min()
            if np.allclose(np.interp(places, thickness.index, thickness), wanted, atol=1e-3 * wanted.max(initial=0)):
                self._hit |= {number}
                self._are_drawn({name: points[name] for name in "xy"})
                return True
        return False

    def _tops(self, series, name):
        """Return a series' own values, and its running totals in either order of its stack."""
        count = len(getattr(series, name))
        stack = [one for one in self._plot.series if one.type == series.type and len(getattr(one, name)) == count]
        if not series.stacked:
            return [getattr(series, name)]
        layers = np.nan_to_num(np.array([getattr(one, name) for one in stack], dtype=float))
        at = next(at for at, one in enumerate(stack) if one is series)
        return [layers[at], layers[: at + 1].sum(axis=0), layers[at:].sum(axis=0)]

    def _positions(self, name, values):
        """Return where values belong on an axis, and how far aside they may be drawn. Unknown names are NaN."""
        axis = getattr(self.axes, f"{name}axis")
        if not any(isinstance(value, str) and "Infinity" not in value for value in values):
            # plotnine draws a transformed scale on a linear axis.
            scale = getattr(self._plot, name).scale if axis.get_scale() == "linear" else None
            with np.errstate(all="ignore"):
                return {"log": np.log10, "sqrt": np.sqrt}.get(scale, np.asarray)(np.array(values, dtype=float)), 0
        siblings = [axis, *axis._get_shared_axis()]
        ticks = {}
        for one in siblings:
            places = one.get_majorticklocs()
            labels = one.get_major_formatter().format_ticks(places)
            ticks |= {name: at if labels.count(name) == 1 else np.nan for name, at in zip(labels, places, strict=True)}
        if any(value in ticks for value in values):
            spacing = min(np.diff(np.unique(places)), default=1)
            return np.array(
                [ticks.get(one, np.nan) if isinstance(one, str) else one for one in values], float
            ), spacing / 2
        moments = pd.to_datetime(pd.Series(values, dtype=object), format="ISO8601", errors="coerce", utc=True)
        dated = next((one for one in siblings if "Date" in type(one.get_converter()).__name__), None)
        positions = np.full(len(values), np.nan)
        if dated and moments.notna().any():
            positions[moments.notna()] = dated.convert_units(moments.dropna().dt.tz_localize(None).to_numpy())
        return positions, 0

    def _middles(self, name, edges):
        scale = getattr(self.axes, f"{name}axis").get_transform()
        scaled = scale.transform(edges)
        return scale.inverted().transform((scaled[1:] + scaled[:-1]) / 2)

    def _to_pixels(self, positions):
        count = len(next(iter(positions.values())))
        middle = self.axes.transData.inverted().transform(self.axes.transAxes.transform((0.5, 0.5)))
        x, y = (positions.get(name, np.full(count, centre)) for name, centre in zip("xy", middle, strict=True))
        if self.axes.name == "3d":
            scales = (axis.get_transform() for axis in (self.axes.xaxis, self.axes.yaxis, self.axes.zaxis))
            sides = zip(scales, (x, y, positions.get("z", np.zeros(count))), strict=True)
            x, y, _ = proj3d.proj_transform(*(scale.transform(side) for scale, side in sides), self.axes.M)
        with np.errstate(all="ignore"):
            pixels = self.axes.transData.transform(np.column_stack([x, y]))
        return np.where(np.isfinite(np.column_stack([x, y])), pixels, np.nan)

    def _are_in_view(self, pixels):
        box = self.axes.bbox.padded(0.01)
        return ((pixels >= box.min) & (pixels <= box.max)).all(axis=1)

    def _is_in_view(self, ink):
        return ink.has_cells or self._are_in_view(ink.points).any()

    def _has_area(self, ink):
        """Tell a drawn patch from a bar of no length, or a stand-in for a legend."""
        return not _is_patch(ink) or np.ptp(ink.points, axis=0).min() > 1e-6

    def _touch(self, belongs):
        self._touched |= {number for number, ink in enumerate(self.inks) if belongs(ink)}

    def _false(self, what):
        owner = f" of the {self._series.type} {self._series.label or ''}".rstrip() if self._series else ""
        self._faults.false.append(what + owner)


def _sides(series):
    return "yx" if series.orientation == "horizontal" else "xy"


def _is_patch(ink):
    return hasattr(ink.artist, "get_patch_transform")


def _share_painted(artist, pixels, values):
    """Return the share of points at which an artist, drawn alone, has the colour of the value."""
    renderer = RendererAgg(*map(int, artist.figure.figure.bbox.size), artist.figure.dpi)
    artist.draw(renderer)
    picture = np.asarray(renderer.buffer_rgba())[::-1] / 255
    columns, rows = np.clip(pixels.astype(int), 0, np.array(picture.shape[1::-1]) - 1).T
    painted, wanted = picture[rows, columns], artist.to_rgba(values)
    return np.mean((np.abs(painted - wanted)[:, :3].max(axis=1) < 0.1) | (painted[:, 3] + wanted[:, 3] == 0))
