"""A chart in a few lines of numbers."""

import re
from collections.abc import Iterator, Sequence

from firecell._models.charts import Axes, Axis, Box, Chart, Coordinate, ErrorBar, Guide, Series
from firecell._models.text.fitting import format_value

_LISTED_POINTS = 8
_LISTED_CELLS = 16
_NAME_CHARS = 120
_DATE = re.compile(r"\d{4}-\d\d")


def summarise_chart(chart: Chart) -> list[str]:
    """Describe a chart, in one line for each plot and series. No line grows with the number of points."""
    lines = [f"Figure: {_short(chart.title)}"] if chart.title else []
    for axes in chart.axes:
        lines.extend(_axes_lines(axes))
    if chart.unread:
        lines.append(f"Only in the picture: {_names(chart.unread)}")
    if chart.files:
        lines.append(f"Saved as: {_names(chart.files)}")
    return lines


def _axes_lines(axes: Axes) -> Iterator[str]:
    heading = f"Chart: {_short(axes.title or 'untitled')}" if axes.twin_of is None else "On a second axis"
    has_axes = any(series.type != "pie" for series in axes.series) or axes.x.label or axes.y.label
    yield f"{heading} (x: {_axis(axes.x)}; y: {_axis(axes.y)})" if has_axes else heading
    for series in axes.series:
        yield f"  {_name(series)}: {_numbers(series)}"
    if axes.guides:
        yield f"  guide lines: {_names([_guide(guide) for guide in axes.guides])}"
    if axes.unread:
        yield f"  only in the picture: {_names(axes.unread)}"


def _guide(guide: Guide) -> str:
    position = f"{guide.axis} = {_short(guide.value)}"
    return f"{position} ({guide.label})" if guide.label else position


def _axis(axis: Axis) -> str:
    return f"{_short(axis.label)}, {_short(axis.scale)}" if axis.label else _short(axis.scale)


def _name(series: Series) -> str:
    kind = "band" if series.y2 else "step" if series.step and series.type == "line" else series.type
    words = ("stacked" if series.stacked else None, kind, series.label)
    return " ".join(_short(word) for word in words if word)


def _numbers(series: Series) -> str:
    match series.type:
        case "histogram":
            return _histogram(series)
        case "pie":
            return _pie(series)
        case "box":
            listed = [_box(box) for box in series.boxes[:_LISTED_POINTS]]
            return "; ".join(listed + _rest(series.total_points - len(listed)))
        case "heatmap":
            return _heatmap(series)
    is_short = 0 < len(series.x) == series.total_points <= _LISTED_POINTS
    if is_short and not (series.y2 or series.sizes or series.colors or series.x_error):
        return _listed(series)
    return _ranges(series)


def _listed(series: Series) -> str:
    errors = series.y_error or [None] * len(series.x)
    points = [(_short(x), _short(y) + _error(error)) for x, y, error in zip(series.x, series.y, errors, strict=False)]
    if series.base:
        points = [(x, f"{y} from {_short(base)}") for (x, y), base in zip(points, series.base, strict=False)]
    return ", ".join(f"{x} = {y}" if series.type == "bar" else f"({x}, {y})" for x, y in points)


def _error(error: ErrorBar) -> str:
    if isinstance(error, tuple):
        return "" if error == (None, None) else f" -{_short(error[0])}/+{_short(error[1])}"
    return "" if error is None else f" ±{_short(error)}"


def _ranges(series: Series) -> str:
    columns = {
        "x": series.x,
        "y": series.y,
        "other edge": series.y2,
        "base": series.base,
        "size": series.sizes,
        _short(series.color_label or "colour"): series.colors,
    }
    parts = [f"{series.total_points:,} points", *(f"{name} {_span(one)}" for name, one in columns.items() if one)]
    if not series.y2 and (ranked := _ranked(series.y)) and len(series.x) == len(series.y):
        parts.append(f"lowest at {_short(series.x[ranked[0]])}, highest at {_short(series.x[ranked[-1]])}")
        if series.type in ("line", "area"):
            parts.append(f"first {_short(series.y[0])}, last {_short(series.y[-1])}")
    if series.x_error or series.y_error:
        parts.append("with error bars")
    return ", ".join(parts)


def _histogram(series: Series) -> str:
    edges, counts = series.edges, series.counts
    text = f"{series.total_points:,} bins from {_short(edges[0])} to {_short(edges[-1])}"
    if len(counts) == series.total_points <= _LISTED_CELLS:
        return f"{text}, heights {', '.join(map(_short, counts))}"
    for peak in _ranked(counts)[-1:]:
        text += f", tallest {_short(counts[peak])} at {_short(edges[peak])} to {_short(edges[peak + 1])}"
    return text


def _pie(series: Series) -> str:
    labels = series.labels or [None] * len(series.fractions)
    largest = sorted(_ranked(series.fractions)[-_LISTED_POINTS:])
    slices = [f"{_short(labels[index] or 'unnamed')} = {float(series.fractions[index] or 0):.1%}" for index in largest]
    return ", ".join(slices + _rest(series.total_points - len(slices)))


def _box(box: Box) -> str:
    return (
        f"{_short(box.label)} = median {_short(box.median)}, quartiles {_short(box.q1)} to {_short(box.q3)}, "
        f"whiskers {_short(box.whisker_low)} to {_short(box.whisker_high)}, outliers {box.total_outliers:,}"
    )


def _heatmap(series: Series) -> str:
    rows = [row for row in series.values if isinstance(row, list)]
    cells = [cell for row in rows for cell in row]
    if 0 < len(cells) == series.total_points <= _LISTED_CELLS:
        listed = (f"{_short(name)} = {', '.join(map(_short, row))}" for name, row in zip(series.y, rows, strict=True))
        return f"columns {', '.join(map(_short, series.x))}; {'; '.join(listed)}"
    text = f"{series.total_points:,} cells, x {_span(series.x)}, y {_span(series.y)}"
    if ranked := _ranked(cells):
        for word, index in (("lowest", ranked[0]), ("highest", ranked[-1])):
            row, column = divmod(index, len(series.x))
            text += f", {word} {_short(cells[index])} at ({_short(series.x[column])}, {_short(series.y[row])})"
    return text


def _span(values: Sequence[Coordinate]) -> str:
    if ranked := _ranked(values):
        return f"{_short(values[ranked[0]])} to {_short(values[ranked[-1]])}"
    names = [value for value in values if isinstance(value, str)]
    if all(map(_DATE.match, names)):
        names.sort()
    return f"{_short(names[0])} to {_short(names[-1])}" if names else "empty"


def _ranked(values: Sequence[Coordinate]) -> list[int]:
    """Return the indices of the numbers among `values`, from the lowest number to the highest."""
    numbers = {
        index: float(value)
        for index, value in enumerate(values)
        if isinstance(value, float | int) or value in ("Infinity", "-Infinity")
    }
    return sorted(numbers, key=numbers.__getitem__)


def _names(names: list[str]) -> str:
    return ", ".join([*map(_short, names[:_LISTED_POINTS]), *_rest(len(names) - _LISTED_POINTS)])


def _rest(count: int) -> list[str]:
    return [f"and {count:,} more"] if count > 0 else []


def _short(value: Coordinate) -> str:
    text = " ".join(format_value(value).splitlines())
    return text if len(text) <= _NAME_CHARS else f"{text[:_NAME_CHARS]}…"
