"""Draw the data of Plotly and Altair charts, which the report has no script to show as they are."""

import base64
import contextlib
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from firecell._eval.compare.charts import specification
from firecell._sources.notebooks import Json

_MAX_SERIES = 12
_MAX_POINTS = 2000
_MAX_NAMES = 50
_MAX_NAME_CHARS = 30


class _Series(NamedTuple):
    kind: str
    name: str
    x: list[Any]
    y: list[Any]


def previews_of(bundles: list[Json]) -> list[Json] | None:
    """Draw a picture of each chart, on the same axes. Return None unless all are charts that have values to draw."""
    # A specification can hold anything, and matplotlib refuses it in many ways.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        charts = [_series_of(spec) if (spec := specification(bundle)) else [] for bundle in bundles]
        return _drawn(charts) if all(charts) else None
    return None


def _series_of(spec: Json) -> list[_Series]:
    found = _of_vega_lite(spec, spec) if "datasets" in spec else map(_of_plotly, spec["data"])
    # Layers share their rows, so the later ones must not even be read.
    return list(itertools.islice((one for one in found if one.y), _MAX_SERIES))


def _of_plotly(trace: Json) -> _Series:
    kind, x, y = trace.get("type", "scatter"), trace.get("x", trace.get("labels")), trace.get("y", trace.get("values"))
    if trace.get("orientation") == "h" or y is None:
        x, y = y, x
    if kind.startswith("scatter") and "lines" in trace.get("mode", "lines"):
        kind = "line"
    y = y or [value for row in trace.get("z", ()) if isinstance(row, list) for value in row]
    return _Series("bar" if kind == "pie" else kind, trace.get("name") or "", x or list(range(len(y))), y)


def _of_vega_lite(view: Json, top: Json) -> Iterator[_Series]:
    if parts := [part for key in ("layer", "concat", "hconcat", "vconcat") for part in view.get(key, ())]:
        for part in parts:
            yield from _of_vega_lite({"data": view.get("data")} | part, top)
        return
    data, view = view.get("data") or {}, view.get("spec", view)
    rows = data.get("values") or top["datasets"][int(data["name"].split()[-1]) - 1]
    fields = {channel: one.get("field") for channel, one in view["encoding"].items() if isinstance(one, dict)}
    x, y = (
        [row.get(fields.get(one) or fields.get(other)) for row in rows]
        for one, other in (("x", "color"), ("y", "theta"))
    )
    if not any(isinstance(value, int | float) for value in y):
        x, y = y, x
    kind = view["mark"]["type"] if isinstance(view["mark"], dict) else view["mark"]
    is_aggregated = any("aggregate" in one for one in view["encoding"].values())
    yield _Series("scatter" if is_aggregated else kind, "", list(range(len(y))) if None in x else x, y)


def _drawn(charts: list[list[_Series]]) -> list[Json]:
    # Only now, because the import takes most of a second.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figures = [Figure((5, 3.2), 130, layout="constrained") for _ in charts]
        first = None
        for figure, chart in zip(figures, charts, strict=True):
            axes = figure.add_subplot(sharex=first, sharey=first)
            first = first or axes
            for series in chart:
                step = 1 + len(series.y) // _MAX_POINTS
                x, y = ([_plain(value) for value in values[::step]] for values in (series.x, series.y))
                label = series.name[:_MAX_NAME_CHARS]
                if series.kind == "bar" and len(x) <= _MAX_NAMES:
                    axes.bar(x, y, label=label, alpha=0.7)
                else:
                    axes.plot(x, y, "-" if series.kind in ("line", "area") else ".", label=label)
            axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
            if any(series.name for series in chart):
                axes.legend()
        files = [io.BytesIO() for _ in figures]
        for figure, file in zip(figures, files, strict=True):
            figure.savefig(file, format="png")
    return [{"image/png": base64.b64encode(file.getvalue()).decode()} for file in files]


def _plain(value: object) -> Any:
    if value is None:
        return float("nan")
    return value if isinstance(value, int | float) else str(value)[:_MAX_NAME_CHARS]
