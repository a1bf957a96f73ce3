"""One mark of a specification with its encoding, which Vega-Lite calls a unit."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from firecell_guest._results.charts.model import Unreadable
from firecell_guest._results.charts.vega.channels import Spec, is_literal, is_measure, is_prebinned, source_of, type_of

PATHS = ("line", "trail", "area", "errorband")
POINTS = ("point", "circle", "square", "tick")
COMPOSITES = ("boxplot", "errorbar", "errorband")
COLOURS = ("color", "fill", "stroke")
# These make a path of their own for each value.
PATH_CHANNELS = (*COLOURS, "opacity", "fillOpacity", "strokeOpacity", "strokeDash", "strokeWidth", "size", "detail")

_MARKS = (*PATHS, *POINTS, "bar", "rect", "arc", "rule", "text", "boxplot", "errorbar")
_UNSEEN = ("tooltip", "href", "description", "key", "order")
# Vega-Lite ignores these channels on other marks.
_ONLY_ON = {
    "size": (*POINTS, "rule", "bar", "text", "line", "trail"),
    "strokeDash": (*POINTS, "rule", "bar", "rect", "line"),
    "shape": ("point", "line", "trail", "rule"),
    "angle": ("point", "square", "text"),
    "text": ("text",),
    "url": ("image",),
    **dict.fromkeys(("theta", "theta2", "radius", "radius2"), ("text", "arc")),
}
FACETS = ("row", "column", "facet")
_NO_LAYERS = ("tooltip", "x", "y", "x2", "y2", "xOffset", "yOffset", "theta", "radius", "theta2", "radius2")
_GEOGRAPHIC = {"longitude": "x", "latitude": "y", "longitude2": "x2", "latitude2": "y2"}
_RANGES = {"ci": ("ci0", "ci1"), "iqr": ("q1", "q3")}
_CHANCE = re.compile(r"\b(random|sample(Normal|LogNormal|Uniform))\s*\(")


@dataclass(eq=False)
class Unit:
    """`spec` is its part of the specification, and `mark` has the defaults from the configuration too.

    `transforms` include those that it inherits. `channels` are those that show data, and `unread` names why it cannot
    be read, if that is plain from the specification.
    """

    spec: Spec
    mark: Spec
    data: Spec | None
    transforms: list[Spec]
    channels: dict[str, Spec] = field(default_factory=dict)
    unread: str | None = None

    def __post_init__(self) -> None:
        self.type: str = self.mark["type"]
        self.encoding: Spec = self.spec["encoding"]
        self.is_geographic = bool(self.encoding.keys() & _GEOGRAPHIC.keys())
        for name, given in self.encoding.items():
            for place, one in enumerate(given if isinstance(given, list) else [given]):
                if (shown := _data_definition(one)) and self._shows(name, shown):
                    self.channels[f"{_GEOGRAPHIC.get(name, name)}{place or ''}"] = shown
        self._settle_positions()
        self.is_horizontal = self._is_horizontal()
        self.across, self.along = ("y", "x") if self.is_horizontal else ("x", "y")
        if self.type == "boxplot" and str(self.channels.get(self.across, {}).get("sort")).lstrip("-") == self.along:
            # The parts of a box disagree on this order, so Vega-Lite keeps its usual one.
            self.channels[self.across] = self.encoding[self.across] = {
                **self.channels[self.across],
                "sort": "ascending",
            }
        self.axis_channels = dict(self.channels)
        if self.type in COMPOSITES and (measure := self.channels.get(self.along)):
            # These name their axis as firmly as a title does.
            self.axis_channels[self.along] = {"title": measure.get("field"), **measure}
        try:
            self._check()
            if self.type in ("errorbar", "errorband"):
                self._aggregate_errors()
        except Unreadable as unreadable:
            self.unread = str(unreadable)

    @property
    def stack(self) -> str | None:
        """How the values pile up: from `zero`, about the `center`, to `normalize` them, or not at all."""
        channel = self.channels.get(self.along)
        if not channel or not is_measure(channel) or f"{self.along}2" in self.encoding:
            return None
        if self.type in (*COMPOSITES, "rect"):
            return None
        given = channel.get("stack", self.type in ("bar", "area"))
        return ("zero" if given is True else given) if given and self.can_stack else None

    @functools.cached_property
    def can_stack(self) -> bool:
        """Aggregates are stacked only if something other than a tooltip tells them apart at one place."""
        fields = [
            (name, shown)
            for name, given in self.encoding.items()
            for one in (given if isinstance(given, list) else [given])
            if (shown := _data_definition(one))
            and "datum" not in shown
            and (name in _UNSEEN or self._shows(name, shown))
        ]
        places = [one for name, one in fields if name in (self.across, f"{self.across}Offset")]
        placed = [(source_of(one), one.get("bin")) for one in places]
        return not any("aggregate" in one for _, one in fields) or any(
            name not in _NO_LAYERS and "aggregate" not in one and (source_of(one), one.get("bin")) not in placed
            for name, one in fields
        )

    def _shows(self, name: str, channel: Spec) -> bool:
        if name == "color":
            is_filled = self.mark.get("filled", self.type not in ("point", "line", "rule"))
            return ("fill" if is_filled else "stroke") not in self.encoding
        if name in ("x2", "y2") and self.type in (*POINTS, "text", "trail"):
            return is_prebinned(self.encoding.get(name[0], {}))
        if (name, self.type) == ("size", "line") and "aggregate" in channel:
            return False
        if name in ("radius", "radius2") and self.type == "arc" and "datum" in channel:
            return False
        return name not in (*_UNSEEN, *FACETS) and (
            self.type in COMPOSITES or self.type in _ONLY_ON.get(name, (self.type,))
        )

    def _settle_positions(self) -> None:
        for name in ("x", "y"):
            if name in self.channels and self.is_geographic:
                self.channels[name] = {**self.channels[name], "type": "quantitative"}
            if (first := self.channels.get(name)) and (second := self.channels.get(f"{name}2")):
                self.channels[f"{name}2"] = {**second, "type": type_of(first)}
            if is_measure(self.channels.get(f"{name}Offset")) and self.type in POINTS:
                # Jitter.
                del self.channels[f"{name}Offset"]

    def _is_horizontal(self) -> bool:
        x, y = self.channels.get("x", {}), self.channels.get("y", {})
        has_x2, has_y2 = (bool(self.encoding.keys() & {f"{name}2", f"{name}Error"}) for name in "xy")
        if self.type == "trail":
            return False
        if self.type in ("bar", "area", "rule") and is_prebinned(x) != is_prebinned(y):
            return is_prebinned(y)
        if self.type in ("bar", "text") and x and y and ("aggregate" in x) != ("aggregate" in y):
            return "aggregate" in x
        if has_x2 != has_y2 and (self.type != "bar" or "orient" not in self.mark):
            return has_x2
        if self.type in (*POINTS, "text") and bool(x.get("stack")) != bool(y.get("stack")):
            return bool(x.get("stack"))
        if "orient" in self.mark:
            return bool(self.mark["orient"] == "horizontal")
        if is_measure(x or None) or is_measure(y or None):
            return not is_measure(y or None)
        return type_of(x) != type_of(y) and type_of(x if self.type in COMPOSITES else y) == "temporal"

    def _check(self) -> None:
        if self.type not in _MARKS:
            raise Unreadable(self.type)
        sources = [self.data, *(one["from"].get("data") for one in self.transforms if "lookup" in one)]
        if any(source and "url" in source for source in sources):
            raise Unreadable("external data")
        if "time" in self.channels:
            raise Unreadable("animation")
        if any(is_literal(self.channels[name]) for name in self.channels.keys() & {"x", "y"}):
            raise Unreadable("positions in pixels")
        self._check_combinations()
        for name in self._left_to_chance():
            is_jitter = name in ("x", "y") and self.type in POINTS and _has_no_labels(self.channels[name])
            if not is_jitter and not name.endswith("Offset"):
                raise Unreadable("random values")
            del self.channels[name]

    def _check_combinations(self) -> None:
        """Refuse what Vega-Lite draws in a way of its own."""
        kind, channels = self.type, self.channels
        if kind in COMPOSITES and (channels.keys() & _ONLY_ON.keys() or channels.get(self.across, {}).get("bin")):
            raise Unreadable(kind)
        if "shape" in channels and kind != "point":
            # The shapes are points over the path, with aggregates of their own.
            paths = [source_of(channels[name]) for name in channels.keys() & set(PATH_CHANNELS)]
            is_divided = (
                any("aggregate" in one for one in channels.values()) and source_of(channels["shape"]) not in paths
            )
            if kind == "rule" or is_divided or self.stack:
                raise Unreadable("shape")
        if kind in PATHS and any(is_measure(channels.get(f"{name}Offset")) for name in "xy"):
            raise Unreadable(f"offset {kind}")
        is_plain_stack = kind in ("bar", "area") or (self.across in channels and kind in ("line", "text"))
        is_plain_stack |= kind in ("point", "circle", "square") and self.stack == "zero" and self.across in channels
        is_sideways = is_measure(channels.get(self.across)) and channels[self.across].get("stack")
        # Vega-Lite stacks the aggregate, even if an area points the other way.
        aggregated = [name for name in "xy" if "aggregate" in channels.get(name, {})]
        is_plain_stack &= kind != "area" or aggregated != [self.across]
        # A field that is stacked against itself makes one pile of all rows.
        x, y = channels.get("x", {}), channels.get("y", {})
        is_plain_stack &= source_of(x) != source_of(y) or bool(x.get("bin") or y.get("bin"))
        if (self.stack and not is_plain_stack) or is_sideways:
            raise Unreadable(f"stacked {kind}")

    def _left_to_chance(self) -> list[str]:
        """Return the channels that differ each time that the chart is drawn."""
        fields: list[str] = []
        for transform in self.transforms:
            text = str(transform)
            is_chance = _CHANCE.search(text) or any(re.search(rf"[.'\"]{re.escape(one)}\b", text) for one in fields)
            if "sample" in transform or (is_chance and "calculate" not in transform):
                raise Unreadable("random values")
            if is_chance:
                fields.append(transform["as"])
        return [
            name
            for name, channel in self.channels.items()
            if channel.get("field") in fields or _CHANCE.search(str(channel.get("datum")))
        ]

    def _aggregate_errors(self) -> None:
        """Spell out the aggregates that an error bar or band takes of raw values."""
        along, channels = self.along, self.channels
        if along not in channels:
            raise Unreadable(self.type)
        if channels.keys() & {f"{along}2", f"{along}Error"}:
            for name in channels.keys() & {f"{along}Error", f"{along}Error2"}:
                channels[name] = {**channels[name], "type": "quantitative"}
            self.axis_channels.pop(f"{along}2", None)
            return
        raw = channels[along]
        extent = self.mark.get("extent") or ("iqr" if self.mark.get("center") == "median" else "stderr")
        first, second = _RANGES.get(extent) or (self.mark.get("center", "mean"), extent)
        channels[along] = {**raw, "aggregate": first}
        channels[along + ("2" if extent in _RANGES else "Error")] = {**raw, "aggregate": second}


def _data_definition(given: Any) -> Spec | None:
    """Return the part of a channel that shows data, which may be in its condition."""
    if not isinstance(given, dict):
        return None
    for one in (given, given.get("condition")):
        if isinstance(one, dict) and one.keys() & {"field", "aggregate", "datum"}:
            return {**one, "bin": True} if one.get("bin") == {} else one
    return None


def _has_no_labels(channel: Spec) -> bool:
    axis = channel.get("axis", {})
    return axis is None or axis.get("labels") is False
