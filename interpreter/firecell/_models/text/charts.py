"""A chart as text, with every value that there is room for, and summaries of the rest."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from firecell._models.charts import Annotation, Axes, Axis, Chart, Guide, Series, Shape, Tick
from firecell._models.text.coordinates import item, items, plain, some_of, span
from firecell._models.text.fitting import fit_lines
from firecell._models.text.series import listing, series_name, summary, value_count

_LISTED_VERTICES = 8
# With its separator, no value is shorter.
_CHARS_IN_VALUE = 3


@dataclass
class _Line:
    """A line in its short form. `whole` makes the form with all its `values`, if there is one."""

    text: str
    whole: Callable[[], str | None] = lambda: None
    values: int = 0


def chart_text(chart: Chart, room: int) -> str:
    """Describe a chart in `room` characters. The shortest series are the first to be given in full."""
    lines = list(_chart_lines(chart))
    wholes = [(line, whole) for line in _candidates(lines, room) if (whole := line.whole())]
    spare = room + 1 - sum(len(line.text) + 1 for line in lines)
    for line, whole in sorted(wholes, key=lambda pair: len(pair[1]) - len(pair[0].text)):
        if (more := len(whole) - len(line.text)) <= max(spare, 0):
            line.text, spare = whole, spare - more
    return fit_lines([line.text for line in lines], room, "lines of this chart")


def _candidates(lines: list[_Line], room: int) -> Iterator[_Line]:
    """Yield the lines that might fit in full, so that the work is bounded by the room and not by the chart."""
    for line in sorted(lines, key=lambda line: line.values):
        if (room := room - line.values * _CHARS_IN_VALUE) >= 0:
            yield line


def _chart_lines(chart: Chart) -> Iterator[_Line]:
    if chart.title:
        yield _Line(f"Figure: {plain(chart.title)}")
    if chart.files:
        yield _Line(f"Saved as: {some_of(items(chart.files))}")
    if chart.unread:
        yield _Line(f"Only in the picture: {some_of(items(chart.unread))}")
    yield from _list_line("Text", list(map(_annotation, chart.annotations)))
    hosts = set(map(_host, chart.axes))
    for index in _reading_order(chart.axes):
        lines = list(_axes_lines(chart.axes[index]))
        # Grids are filled up with empty plots.
        if len(lines) > 1 or lines[0].text != "Chart" or len(chart.axes) == 1 or index in hosts:
            yield from lines


def _host(axes: Axes) -> int | None:
    return axes.inset_of if axes.twin_of is None else axes.twin_of


def _reading_order(plots: list[Axes]) -> list[int]:
    """Put each plot's second axes and then its insets right after it, since nothing else says whose they are."""
    guests: defaultdict[int | None, list[int]] = defaultdict(list)
    for index in sorted(range(len(plots)), key=lambda index: plots[index].twin_of is None):
        guests[_host(plots[index])].append(index)
    order, waiting = [], guests[None][::-1]
    while waiting:
        order.append(index := waiting.pop())
        waiting += reversed(guests[index])
    return order + sorted(set(range(len(plots))).difference(order))


def _axes_lines(axes: Axes) -> Iterator[_Line]:
    titles = {series.legend_title for series in axes.series if series.label}
    legend = titles.pop() if len(titles) == 1 else None
    yield _Line(_heading(axes, legend))
    # Ahead of the series, so that no cut can make the rest look complete.
    if axes.unread:
        yield _Line(f"  only in the picture: {some_of(items(axes.unread))}")
    for name, axis, ticks in (("x", axes.x, axes.x_ticks), ("y", axes.y, axes.y_ticks)):
        if axis.ticks_differ or ("tick labels" in axes.unread and axis.scale != "datetime"):
            yield from _list_line(f"  {name} ticks", list(map(_tick, ticks)))
    yield from (_series_line(series, with_title=not legend) for series in axes.series)
    yield from _list_line("  guide lines", list(map(_guide, axes.guides)))
    yield from _list_line("  shapes", list(map(_shape, axes.shapes)), "; ")
    yield from _list_line("  text", list(map(_annotation, axes.annotations)))


def _heading(axes: Axes, legend: str | None) -> str:
    word = "On a second axis" if axes.twin_of is not None else "Chart" if axes.inset_of is None else "Inset"
    title = f"{word}: {plain(axes.title)}" if axes.title else word
    names = {"polar": ("x, the angle", "y, the radius"), "geo": ("x, longitude", "y, latitude")}
    x, y = names.get(axes.projection or "", ("x", "y"))
    described = {name: _axis(axis) for name, axis in ((x, axes.x), (y, axes.y), ("z", axes.z)) if axis}
    parts = [f"{name}: {text}" if text else name for name, text in described.items() if text or len(name) > 1]
    if axes.projection:
        parts.insert(0, plain(axes.projection))
    if legend:
        parts.append(f"legend: {plain(legend)}")
    return f"{title} ({'; '.join(parts)})" if parts else title


def _axis(axis: Axis) -> str:
    scale = None if axis.scale in ("linear", "category", "datetime") else f"{axis.scale} scale"
    words = (axis.label, scale, axis.unit, "ticks differ from the values" if axis.ticks_differ else None)
    return ", ".join(plain(word) for word in words if word)


def _series_line(series: Series, with_title: bool) -> _Line:
    name = f"  {series_name(series, with_title)}: "

    def whole() -> str | None:
        return (values := listing(series)) and name + values

    return _Line(name + summary(series), whole, value_count(series))


def _list_line(name: str, texts: list[str], separator: str = ", ") -> Iterator[_Line]:
    if texts:
        whole = f"{name}: {separator.join(texts)}"
        yield _Line(f"{name}: {some_of(texts, separator, most=3)}", lambda: whole, len(texts))


def _tick(tick: Tick) -> str:
    return f"{_quoted(tick.label)} at {item(tick.value)}"


def _guide(guide: Guide) -> str:
    position = f"{guide.axis} = {item(guide.value)}"
    return f"{position} ({plain(guide.label)})" if guide.label else position


def _annotation(annotation: Annotation) -> str:
    place = {name: item(value) for name in "xyz" if (value := getattr(annotation, name)) is not None}
    if len(place) == 1:
        return "".join(f"{_quoted(annotation.text)} at {name} = {value}" for name, value in place.items())
    return _quoted(annotation.text) + (f" at ({', '.join(place.values())})" if place else "")


def _shape(shape: Shape) -> str:
    colour = shape.hex_color if shape.color is None else f"(colour {item(shape.color)})"
    name = " ".join(plain(word) for word in (shape.type, shape.label, colour) if word)
    sides = {axis: values for axis in "xyz" if (values := getattr(shape, axis))}
    if shape.type in ("span", "rectangle", "ellipse"):
        return f"{name} " + ", ".join(f"{axis} {' to '.join(items(values[:2]))}" for axis, values in sides.items())
    if sides.keys() == {"x", "y"} and max(shape.total_points, len(shape.x)) <= _LISTED_VERTICES:
        return f"{name} " + " to ".join(f"({x}, {y})" for x, y in zip(items(shape.x), items(shape.y), strict=False))
    return f"{name} within " + ", ".join(f"{axis} {span(values)}" for axis, values in sides.items())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
