"""What the definition of one encoding channel says: its kind, its title, and the axis that it makes."""

import re
from typing import Any

from firecell_guest._results.charts.model import Axis

Spec = dict[str, Any]

_GUIDES = ("axis", "legend", "header")
_TIME_UNITS = "year|quarter|month|week|dayofyear|day|date|hours|minutes|milliseconds|seconds"


def type_of(channel: Spec) -> str:
    if "type" in channel:
        return str(channel["type"])
    if "datum" in channel:
        datum = channel["datum"]
        is_time = isinstance(datum, dict) and "expr" not in datum
        return "nominal" if isinstance(datum, str | bool) else "temporal" if is_time else "quantitative"
    is_numeric = channel.get("bin") or isinstance(channel.get("aggregate"), str)
    return "temporal" if "timeUnit" in channel else "quantitative" if is_numeric else "nominal"


def is_measure(channel: Spec | None) -> bool:
    return channel is not None and type_of(channel) == "quantitative" and not channel.get("bin")


def is_discrete(channel: Spec) -> bool:
    return type_of(channel) in ("nominal", "ordinal")


def is_time(channel: Spec) -> bool:
    return type_of(channel) == "temporal" or "timeUnit" in channel


def is_prebinned(channel: Spec) -> bool:
    given = channel.get("bin")
    return given == "binned" or (isinstance(given, dict) and bool(given.get("binned")))


def is_literal(channel: Spec) -> bool:
    """Say whether the values are colours or pixels already, with no scale between them and the picture."""
    return channel.get("scale", {}) is None


def source_of(channel: Spec) -> tuple[str, ...]:
    """Return what two channels have in common if they show the same values."""
    return tuple(str(channel.get(key)) for key in ("field", "datum", "aggregate", "timeUnit"))


def time_units(channel: Spec) -> list[str]:
    given = channel.get("timeUnit") or ""
    name = given.get("unit", "") if isinstance(given, dict) else given
    # Times that are binned already stay as they are.
    if "binned" in str(given):
        return []
    return re.findall(_TIME_UNITS, name)


def text_of(title: Any) -> str | None:
    text = title.get("text") if isinstance(title, dict) else title
    return "\n".join(map(str, text)) if isinstance(text, list) else text if isinstance(text, str) and text else None


def title_of(channel: Spec, config: Spec) -> str | None:
    for holder in _title_holders(channel):
        return text_of(holder["title"])
    field, aggregate, style = channel.get("field"), channel.get("aggregate"), config.get("fieldTitle")
    if style == "plain":
        return field
    if aggregate == "count":
        return str(config.get("countTitle", "Count of Records"))
    if channel.get("bin") and not is_prebinned(channel):
        return f"{field} (binned)"
    if units := time_units(channel):
        return f"{field} ({'-'.join(units)})"
    if isinstance(aggregate, dict):
        ((name, other),) = aggregate.items()
        return f"{field} for {name.removeprefix('arg')} {other}"
    return f"{aggregate.capitalize()} of {field}" if aggregate else field


def axis_of(name: str, layers: list[dict[str, Spec]], config: Spec) -> Axis:
    """Describe the axis `x` or `y` that these layers share."""
    channels = [layer[name] for layer in layers if name in layer]
    if not channels:
        return Axis()
    first = next((one for one in channels if "field" in one), channels[0])
    scale = next(filter(None, ((one.get("scale") or {}).get("type") for one in channels)), "linear")
    if is_time(first):
        scale = "datetime" if is_calendar_time(first) else "category"
    elif is_discrete(first) and not first.get("bin"):
        scale = "category"
    defaults = {**config.get("axis", {}), **config.get(f"axis{name.upper()}", {})}
    if not next((one["axis"] is not None for one in channels if "axis" in one), not defaults.get("disable")):
        return Axis(None, scale)
    guide = {**defaults, **(first.get("axis") or {})}
    unit = "$" if is_measure(first) and guide.get("labels", True) and "$" in str(guide.get("format")) else None
    layers = [layer for layer in layers if name in layer][: 1 if has_two_sides(name, layers) else None]
    ends = [layer[end] for layer in layers for end in (name, f"{name}2") if end in layer]
    titled = [one for one in ends if _title_holders(one)]
    if not titled and "title" in defaults:
        return Axis(text_of(defaults["title"]), scale, unit)
    titles = [title_of(one, config) for one in titled or ends]
    if titled and None in titles:
        return Axis(None, scale, unit)
    return Axis(", ".join(dict.fromkeys(filter(None, titles))) or None, scale, unit)


def has_two_sides(name: str, layers: list[dict[str, Spec]]) -> bool:
    """Say whether layers that share a scale have axes for it on opposite sides, each with its own title."""
    return len({(layer[name].get("axis") or {}).get("orient") for layer in layers if name in layer} - {None}) > 1


def is_calendar_time(channel: Spec) -> bool:
    """Say whether a time is one moment or period, unlike a month of any year."""
    units = time_units(channel)
    whole = ("year", "month", "date", "hours", "minutes", "seconds", "milliseconds")
    return units == list(whole[: len(units)]) or units in (["year", "quarter"], ["year", "quarter", "month"])


def title_expression(channel: Spec) -> str | None:
    title = next((holder["title"] for holder in _title_holders(channel)), None)
    return title.get("expr") if isinstance(title, dict) else None


def with_title(channel: Spec, title: Any) -> Spec:
    return {
        **channel,
        **{guide: {**channel[guide], "title": title} for guide in _GUIDES if channel.get(guide)},
        "title": title,
    }


def _title_holders(channel: Spec) -> list[Spec]:
    holders = (*(channel.get(guide) or {} for guide in _GUIDES), channel)
    return [holder for holder in holders if "title" in holder]
