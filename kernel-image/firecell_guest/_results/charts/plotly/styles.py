"""What a Plotly trace shows by the colours, sizes and other looks of its single points."""

import functools
import re
from typing import Any

import numpy as np
import pandas as pd
from PIL import ImageColor

from firecell_guest._results.charts.model import Series, Unreadable, objects
from firecell_guest._results.charts.plotly.attributes import Attributes, Trace
from firecell_guest._results.charts.plotly.subplots import Subplot
from firecell_guest._results.charts.plotly.values import Array, number, numbers, numbers_or_texts, padded, texts, varies

_CHANNELS = {
    "marker.opacity": "opacity",
    "marker.symbol": "shape",
    "marker.angle": "angle",
    "marker.line.width": "line_width",
    "marker.line.dash": "line_dash",
    "marker.pattern.shape": "pattern",
    "textfont.size": "text_size",
    "pull": "pull",
}
_COLOR_CHANNELS = {"marker.line.color": "line_color", "textfont.color": "text_color"}
_FUNCTION = re.compile(r"(rgb|hsl)a?\((.*)\)")


def add_styles(series: Series, trace: Trace, subplot: Subplot, colors: str = "marker.color", rows: Any = None) -> None:
    """Add a column for each look that varies. `rows` are the places of the series' points in the trace's arrays."""

    def column(path: str) -> Array:
        if rows is None:
            return padded(trace.array(path), series.size)
        # A point that the trace does not list has the place -1, and so takes the gap at the end.
        return np.asarray(padded(trace.array(path), max(len(trace.array(path)), rows.max(initial=0) + 1) + 1)[rows])

    if trace.has_array("marker.size"):
        series.columns["sizes"] = numbers(column("marker.size"))
    if trace.has_array(colors):
        add_colors(series, column(colors), trace, subplot, colors.rpartition(".")[0])
    for path, channel in _CHANNELS.items():
        if trace.has_array(path) and varies(own := column(path)):
            series.columns[channel] = numbers_or_texts(own)
    for path, channel in _COLOR_CHANNELS.items():
        if trace.has_array(path) and varies(own := column(path)):
            series.columns[channel] = numbers(own) if _is_mapped(own) else hex_colors(own)
    if trace.has_array("selectedpoints"):
        places = np.arange(series.size) if rows is None else rows
        series.columns["selected"] = np.isin(places, trace.numbers("selectedpoints")).astype(int)


def add_colors(series: Series, colors: Array, trace: Trace, subplot: Subplot, owner: str) -> None:
    if colors.ndim == 1 and _is_mapped(colors):
        series.columns["colors"] = numbers(colors)
        series.traits["color_label"] = color_label(trace, subplot, owner)
    elif varies(colors):
        try:
            codes, distinct = pd.factorize(
                objects(f"rgb{tuple(one.tolist())}" for one in colors) if colors.ndim > 1 else colors
            )
            hexes, alphas = zip(*map(_parse, distinct), (None, np.nan), strict=True)
        except Unreadable as unreadable:
            subplot.plot.unread.add(str(unreadable))
            return
        if len(set(hexes[:-1])) > 1 or -1 in codes:
            series.columns["hex_colors"] = objects(hexes)[codes]
        if len(set(alphas[:-1])) > 1:
            series.columns["opacity"] = np.array(alphas)[codes]


def _is_mapped(colors: Array) -> bool:
    """Tell numbers, which go through a colour scale, from the names of colours."""
    return colors.dtype != object or any(not np.isnan(number(one)) for one in pd.unique(colors) if str(one)[:1] != "#")


def color_label(trace: Trace, subplot: Subplot, owner: str = "") -> str | None:
    """Return the title of the colour bar that explains the colours of the part `owner` of a trace."""
    prefix = f"{owner}." if owner else ""
    options: Attributes = trace
    if shared := trace.get(f"{prefix}coloraxis"):
        trace.skip(f"{prefix}showscale", *trace.under(f"{prefix}colorbar."))
        options, prefix = subplot.figure.layout.part(shared), ""
    bar = f"{prefix}colorbar."
    labels, affixes = options.array(f"{bar}ticktext"), [options.text(f"{bar}tick{one}") for one in ("prefix", "suffix")]
    is_renamed = labels.size and not np.array_equal(numbers(texts(labels)), options.numbers(f"{bar}tickvals"))
    title, is_shown = options.text(f"{bar}title.text"), options.get(f"{prefix}showscale", True)
    if is_shown and (is_renamed or any(affixes)):
        subplot.plot.unread.add("colour bar labels")
    return title if is_shown else None


def hex_colors(colors: Array) -> Array:
    codes, distinct = pd.factorize(colors)
    return objects([*(_parse(one)[0] for one in distinct), None])[codes]


def is_clear(color: Any) -> bool:
    try:
        return isinstance(color, str) and _parse(color)[1] == 0
    except Unreadable:
        return False


@functools.lru_cache(256)
def _parse(color: Any) -> tuple[str | None, float]:
    """Return a CSS colour as #rrggbb, and its opacity."""
    text, alpha = str(color).strip().lower(), 1.0
    try:
        if not text:
            return None, alpha
        if function := _FUNCTION.fullmatch(text):
            parts = re.split(r"[\s,/]+", function[2].strip())
            if len(parts) == 4:
                alpha = _share(parts.pop(), 1)
            rgb = [min(255, max(0, int(_share(part, 255) + 0.5))) for part in parts]
            text = "rgb({},{},{})".format(*rgb) if function[1] == "rgb" else "hsl({},{},{})".format(*parts)
        red, green, blue, *rest = ImageColor.getrgb("#0000" if text == "transparent" else text)
    except (ValueError, IndexError):
        raise Unreadable("point colours") from None
    return f"#{red:02x}{green:02x}{blue:02x}", round(rest[0] / 255, 3) if rest else alpha


def _share(text: str, whole: float) -> float:
    return float(text[:-1]) / 100 * whole if text.endswith("%") else float(text)
