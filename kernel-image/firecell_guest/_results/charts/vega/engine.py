"""The rows of every unit as Vega itself works them out, for charts with transforms, time units or conditions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from firecell_guest._results.charts.vega import child
from firecell_guest._results.charts.vega.channels import Spec, is_discrete, is_prebinned, is_time
from firecell_guest._results.charts.vega.renderer import TAG
from firecell_guest._results.charts.vega.rows import Cell, Rows, name_of
from firecell_guest._results.charts.vega.units import COMPOSITES, PATHS, POINTS, Unit
from firecell_guest._results.charts.vega.views import Layout

_FIELD_KEYS = ("field", "aggregate", "timeUnit", "type")
# Vega-Lite's most bins by default. A tooltip has as many as a position.
_MAX_BINS = {"x": 10, "y": 10, "theta": 10, "radius": 10, "text": 10, "detail": 10, "angle": 10, "strokeDash": 4}
_SIZES = {**dict.fromkeys(POINTS, "size"), "text": "fontSize", "trail": "size"}


@dataclass
class Evaluation:
    """`labels` has what expressions call each value, by unit, channel and cell. `texts` has the titles' expressions."""

    rows: dict[Unit, dict[Cell, Rows]] = field(default_factory=dict)
    labels: dict[tuple[Unit, str, Cell], dict[Any, str]] = field(default_factory=dict)
    texts: dict[str, Any] = field(default_factory=dict)


def evaluate(layout: Layout, expressions: list[str]) -> Evaluation:
    """Evaluate the units and some expressions. This rewrites `layout.spec`."""
    units = layout.units
    requests = [_prepare(unit, number) for number, unit in enumerate(units)]
    spec = {**layout.spec, "config": {**layout.config, "customFormatTypes": True, "aria": False}}
    found = child.render({"spec": spec, "units": requests, "expressions": expressions})
    cells: list[dict[Cell, Rows]] = [{} for _ in units]
    for path, mark in enumerate(found["marks"]):
        rows = _visible(units[mark["unit"]], Rows(mark["values"], mark["drawn"], mark["count"]), path)
        if rows.count:
            _append(cells[mark["unit"]].setdefault(_cell(mark["cell"]), Rows({})), rows)
    evaluation = Evaluation(dict(zip(units, cells, strict=True)))
    evaluation.texts = dict(zip(expressions, found["values"], strict=True))
    for cell, number, name, value, label in found["labels"]:
        evaluation.labels.setdefault((units[number], name, _cell(cell)), {})[value] = _text(label)
    return evaluation


def _cell(headings: list[Any]) -> Cell:
    return tuple((place, "null" if heading is None else _text(heading)) for place, heading in headings)


def _text(value: Any) -> str:
    return "\n".join(map(_text, value)) if isinstance(value, list) else name_of(value) or ""


def _prepare(unit: Unit, number: int) -> Spec:
    """Tag a unit and its channels, so that they can be found in what Vega-Lite compiles."""
    if unit.unread:
        return {}
    given = unit.spec["mark"]
    mark = {"type": given} if isinstance(given, str) else dict(given)
    encoding = {name: _with_tagged_labels(channel, name, number) for name, channel in unit.encoding.items()}
    if unit.type in COMPOSITES:
        # Vega-Lite takes these apart into several marks, but a point has the same rows.
        mark = {"type": "point", **{key: mark[key] for key in mark.keys() & {"opacity", "color"}}}
        dropped = ("size", "xError", "yError", "xError2", "yError2", "tooltip" if unit.type == "boxplot" else "")
        encoding = {name: one for name, one in encoding.items() if name not in dropped}
        encoding[unit.along] = _with_tagged_labels(unit.channels[unit.along], unit.along, number)
    # Rounded stacks would be drawn in groups, which hide their places.
    mark.update({key: 0 for key in unit.mark if key.startswith("cornerRadius")})
    styles = mark.get("style", [])
    mark["style"] = [*(styles if isinstance(styles, list) else [styles]), f"{TAG}{number}"]
    # The fields of a tooltip also divide aggregates.
    tooltip = encoding.get("tooltip", [])
    kept = [one for one in (tooltip if isinstance(tooltip, list) else [tooltip]) if one.keys() & {"field", "aggregate"}]
    encoding["tooltip"] = [*kept, *_tagged_fields(unit)]
    unit.spec.update(mark=mark, encoding=encoding)
    datums = {name: channel.get("datum") for name, channel in unit.channels.items()}
    return {
        "kinds": {name: _kind(channel) for name, channel in unit.channels.items()},
        "expressions": {name: one["expr"] for name, one in datums.items() if isinstance(one, dict) and "expr" in one},
        "conditional": [name for name in unit.channels if "condition" in unit.encoding.get(name, {})],
    }


def _kind(channel: Spec) -> str:
    return "time" if is_time(channel) else "name" if is_discrete(channel) and not channel.get("bin") else "number"


def _tagged_fields(unit: Unit) -> Iterator[Spec]:
    for name, channel in unit.channels.items():
        if "datum" in channel and "field" not in channel:
            continue
        tagged = {key: channel[key] for key in _FIELD_KEYS if key in channel}
        if (bins := channel.get("bin")) and not is_prebinned(channel):
            bins = {} if bins is True else bins
            tagged["bin"] = bins if bins.keys() & {"maxbins", "step"} else {**bins, "maxbins": _MAX_BINS.get(name, 6)}
        yield {**tagged, "title": f"{TAG}{name}", "format": name, "formatType": TAG}


def _with_tagged_labels(channel: Any, name: str, number: int) -> Any:
    for guide in ("axis", "legend"):
        if isinstance(channel, dict) and (expression := (channel.get(guide) or {}).get("labelExpr")):
            tagged = f"['{TAG}', {number}, '{name}', isDate(datum.value) ? time(datum.value) : datum.value, "
            return {**channel, guide: {**channel[guide], "labelExpr": f"{tagged}({expression})]"}}
    return channel


def _visible(unit: Unit, rows: Rows, path: int) -> Rows:
    """Keep the marks that can be seen, and describe how each is drawn."""
    given, count = rows.drawn, rows.count

    def column(name: str, default: Any = None) -> list[Any]:
        values = [default if one is None else one for one in given.get(name, [None] * count)]
        # A path is drawn as its first point says.
        return values[:1] * count if unit.type in PATHS and name != "size" else values

    fills, strokes = (
        [
            colour if colour not in (None, "", "transparent", "none") and opacity and width else None
            for colour, opacity, width in zip(column(name), column(f"{name}Opacity", 1), widths, strict=True)
        ]
        for name, widths in (("fill", [1] * count), ("stroke", column("strokeWidth", 1)))
    )
    rows.drawn = {
        **{name: given.get(name, [None] * count) for name in "xy"},
        "path": [path] * count,
        "text": [_text(one) for one in column("text")],
        "fill": fills,
        "stroke": strokes,
        "size": column(_SIZES.get(unit.type, "size")),
        "strokeDash": [_text(one).replace("\n", " ") for one in column("strokeDash")],
        **{name: column(name, 1) for name in ("opacity", "fillOpacity", "strokeOpacity")},
        **{name: column(name) for name in ("strokeWidth", "shape", "angle")},
    }
    for name in unit.channels:
        rows.drawn[f"{name}_applies"] = rows.values.pop(f"{name}_applies", [1] * count)
    drawn = rows.drawn
    mapped = {name: drawn.get(f"{name}_applies", [0] * count) for name in ("opacity", "size")}
    # An aggregate of no values leaves the rest of its stack without a place, and a map has none for some points.
    may_lack_place = (unit.stack or unit.is_geographic) and unit.type not in PATHS
    placing = "endAngle" if unit.type == "arc" else unit.along if may_lack_place else None
    places = given.get(placing, [None] * count) if placing else [0] * count
    if unit.stack and unit.type in PATHS and unit.along in rows.values:
        pairs = zip(rows.values[unit.along], drawn[unit.along], strict=True)
        rows.values[unit.along] = [None if pixel is None else value for value, pixel in pairs]
    # A mark that a scale makes faint or small still has its value.
    seen = [
        place
        for place in range(count)
        if (fills[place] or strokes[place])
        and places[place] is not None
        and (drawn["opacity"][place] or mapped["opacity"][place])
        and (drawn["size"][place] != 0 or mapped["size"][place])
        and (unit.type != "text" or drawn["text"][place].strip())
    ]
    if (
        not seen
        and unit.type in PATHS
        and (unit.mark.get("point") or unit.mark.get("line") or "shape" in unit.channels)
    ):
        unit.unread = f"marks over a hidden {unit.type}"
    return rows if len(seen) == count else rows.only(seen)


def _append(whole: Rows, more: Rows) -> None:
    for columns, added in ((whole.values, more.values), (whole.drawn, more.drawn)):
        for name, column in added.items():
            columns.setdefault(name, []).extend(column)
    whole.count += more.count
