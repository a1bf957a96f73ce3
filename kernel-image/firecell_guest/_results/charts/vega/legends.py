"""What a unit shows beside positions: groups of marks that a legend names, and further values for each mark."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from firecell_guest._results.charts.model import Column, Series, Unreadable, floats, objects, round_off
from firecell_guest._results.charts.vega.channels import (
    Spec,
    is_discrete,
    is_literal,
    source_of,
    title_of,
)
from firecell_guest._results.charts.vega.rows import Rows, column_of, in_user_terms, places_by_key, sort_key
from firecell_guest._results.charts.vega.units import COLOURS, PATH_CHANNELS, PATHS, POINTS, Unit

_POSITIONS = ("x", "y", "x2", "y2", "xError", "yError", "xError2", "yError2", "theta", "text")
_COLUMNS = {
    **dict.fromkeys(COLOURS, "colors"),
    **dict.fromkeys(("opacity", "fillOpacity", "strokeOpacity"), "opacity"),
    "size": "sizes",
    "strokeWidth": "line_width",
    "strokeDash": "line_style",
    "xOffset": "x_offset",
    "yOffset": "y_offset",
}
_TITLES = {"colors": "color_label", "sizes": "size_label"}
_STYLES = ("opacity", "fillOpacity", "strokeOpacity", "size", "strokeWidth", "strokeDash", "shape", "angle")


@dataclass
class Group:
    label: str | None
    rows: Rows


@dataclass
class Legend:
    """The channels of a unit that are no positions. `renamed` has the labels that an expression gives, by channel."""

    unit: Unit
    rows: Rows
    config: Spec
    renamed: dict[str, dict[Any, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        channels, kind = self.unit.channels, self.unit.type
        others = [name for name in channels if name not in _POSITIONS and not self._is_literal_colour(name)]
        # A colour that only repeats the categories is mere colouring.
        places = [self.unit.across] if kind in ("bar", "boxplot", "errorbar") else []
        seen = {source_of(channels[name]) for name in places if name in channels and self._is_grouping(name)}
        keys, self.per_mark = [], []
        for name in sorted(others, key=lambda name: (name not in COLOURS, _is_unnamed(name))):
            is_repeat = source_of(channels[name]) in seen and self._always_applies(name)
            if self._is_grouping(name) and not is_repeat:
                keys.append(name)
            elif not self._is_grouping(name) and not name.startswith("detail"):
                self.per_mark.append(name)
            if self._is_grouping(name) and self._always_applies(name):
                seen.add(source_of(channels[name]))
        self.per_mark = [name for name in self.per_mark if source_of(channels[name]) not in seen]
        self.named = [name for name in keys if not _is_unnamed(name)] or keys
        self.per_mark += [name for name in keys if name not in self.named and name.endswith("Offset")]
        paths = [name for name in channels if name.rstrip("0123456789") in PATH_CHANNELS and kind in PATHS]
        self._paths = [
            name for name in paths if "aggregate" not in channels[name] and (name, kind) != ("size", "trail")
        ]
        self.title = ", ".join(filter(None, (title_of(channels[name], self.config) for name in self.named))) or None
        self._varied = [name for name in ("fill", "stroke", *_STYLES) if self._varies_by_itself(name)]

    def groups(self) -> Iterator[Group]:
        rows = self.rows
        keys = [self._shown(rows, name) for name in self.named]
        if self.unit.type in PATHS:
            keys += [rows.drawn["path"]] if "path" in rows.drawn and self.unit.type != "errorband" else []
            keys += [rows.values[name] for name in self._paths]
        if not keys:
            yield Group(None, rows)
            return
        places = places_by_key(zip(*keys, strict=True))
        for key in sorted(places, key=lambda key: tuple(map(sort_key, key))):
            some = rows.only(places[key])
            yield Group(self.labels(some.only([0]))[0], some)

    def labels(self, rows: Rows) -> list[str | None]:
        names = [self._names(rows, name) for name in self.named]
        return [", ".join(filter(None, some)) or None for some in zip(*names, strict=True)] or [None] * rows.count

    def describe(self, series: Series, rows: Rows, label: str | None = None, but: Collection[str] = ()) -> Series:
        """Give a series its name, and a column for each further value of its marks."""
        series.label = label
        if label is not None:
            series.traits["legend_title"] = self.title
        for name, (column, title) in self.further(rows, but).items():
            series.columns[name] = column
            if name in _TITLES:
                series.traits[_TITLES[name]] = title
            else:
                series.titles[name] = title
        return series

    def further(self, rows: Rows, but: Collection[str] = ()) -> dict[str, tuple[Column, str | None]]:
        """Return the columns of further values, with their titles."""
        found: dict[str, tuple[Column, str | None]] = {}
        for name in self.per_mark:
            channel, column = self.unit.channels[name], _COLUMNS.get(name, name)
            if name not in but and any(rows.drawn.get(f"{name}_applies", [1])):
                shown = Rows({**rows.values, name: self._shown(rows, name)})
                found[name if column in found else column] = (
                    column_of(shown, name, channel),
                    title_of(channel, self.config),
                )
        for name in self._varied:
            values = rows.drawn[name]
            if name in COLOURS:
                found.setdefault("hex_colors", (objects(map(_hex, values)), None))
            else:
                is_text = any(isinstance(value, str) for value in values)
                found.setdefault(_COLUMNS.get(name, name), (objects(values) if is_text else floats(values), None))
        return found

    def left_out(self, rows: Rows, marks: str, but: Collection[str] = ()) -> set[str]:
        """Name the further values as unread, for marks that have no room for them."""
        words = {"colors": "colours", "hex_colors": "colours"}
        return {f"{words.get(name, name).replace('_', ' ')} of {marks}" for name in self.further(rows, but)}

    def has_unused_legend(self) -> bool:
        """Say whether a legend is drawn for a field whose condition holds for no mark."""
        return any(
            not any(self.rows.drawn.get(f"{name}_applies", [1])) and channel.get("legend", {}) is not None
            for name, channel in self.unit.channels.items()
            if name in (*COLOURS, *_STYLES)
        )

    def _is_grouping(self, name: str) -> bool:
        channel, kind = self.unit.channels[name], self.unit.type
        if "datum" in channel:
            return True
        if kind in PATHS:
            is_constant = "aggregate" not in channel and (name, kind) != ("size", "trail")
            return is_constant and name not in ("shape", "angle") and (is_discrete(channel) or _is_unnamed(name))
        is_size = name in ("size", "radius", "angle") and kind in (*POINTS, "arc")
        return bool(is_discrete(channel) or channel.get("bin") or "timeUnit" in channel) and not is_size

    def _is_literal_colour(self, name: str) -> bool:
        return name in COLOURS and is_literal(self.unit.channels[name])

    def _always_applies(self, name: str) -> bool:
        return all(self.rows.drawn.get(f"{name}_applies", ()))

    def _varies_by_itself(self, name: str) -> bool:
        """Say whether marks differ in a property that no field explains, as they do by a condition or an expression."""
        values = self.rows.drawn.get(name, ())
        channels = (name, "color") if name in COLOURS else (name, "size") if name == "strokeWidth" else (name,)
        for channel in channels:
            if channel in self.unit.channels and not self._is_literal_colour(channel):
                applies = self.rows.drawn.get(f"{channel}_applies", [1] * len(values))
                values = [value for value, is_mapped in zip(values, applies, strict=True) if not is_mapped]
                break
        return len(set(map(str, values))) > 1

    def _shown(self, rows: Rows, name: str) -> list[Any]:
        applies = rows.drawn.get(f"{name}_applies")
        if applies is None:
            return rows.values[name]
        return [value if is_shown else None for value, is_shown in zip(rows.values[name], applies, strict=True)]

    def _names(self, rows: Rows, name: str) -> list[str | None]:
        values, channel = rows.values[name], self.unit.channels[name]
        if ends := rows.values.get(f"{name}_end"):
            bounds = round_off(floats([values, ends])).T
            if np.isnan(bounds).any():
                raise Unreadable("bins")
            names = [f"{low:.12g} \N{EN DASH} {high:.12g}" for low, high in bounds]
        else:
            column = in_user_terms(values, channel)
            names = ["null" if one is None else _printed(one) for one in column]
        renamed, applies = self.renamed.get(name, {}), rows.drawn.get(f"{name}_applies", [1] * rows.count)
        return [
            renamed.get(value, one) if shown else None for value, one, shown in zip(values, names, applies, strict=True)
        ]


def _printed(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _is_unnamed(name: str) -> bool:
    return name.startswith("detail") or name.endswith("Offset")


def _hex(colour: Any) -> str | None:
    from PIL import ImageColor

    try:
        return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(colour))
    except (ValueError, TypeError, AttributeError):
        return None
