"""What Vega-Lite's encodings make of the rows: typed, binned and aggregated columns, one for each channel."""

from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Axis, Column, Unreadable, category_names, floats
from firecell_guest._results.charts.statistics import Bins, vega_bins

Spec = dict[str, Any]

_AGGREGATES = {
    **{name: name for name in ("sum", "mean", "median", "min", "max")},
    "count": "size",
    "average": "mean",
    "valid": "count",
    "stdev": "std",
    "variance": "var",
    "stderr": "sem",
}
_PERIODS = {"year": "Y", "yearquarter": "Q", "yearmonth": "M", "yearmonthdate": "D"}


def mark_of(unit: Spec) -> Spec:
    return {"type": unit["mark"]} if isinstance(unit["mark"], str) else dict(unit["mark"])


def text_of(title: Any) -> str | None:
    text = title.get("text") if isinstance(title, dict) else title
    return "\n".join(text) if isinstance(text, list) else text if isinstance(text, str) and text else None


def channels_of(unit: Spec) -> dict[str, Spec]:
    """Return the channels that show a field. Nothing is selected yet, so a selection's condition always holds."""
    channels = {}
    for name, given in unit.get("encoding", {}).items():
        for place, one in enumerate(given if isinstance(given, list) else [given]):
            condition = one.get("condition")
            shown = condition if isinstance(condition, dict) and "field" in condition else one
            if shown.keys() & {"field", "aggregate"}:
                channels[f"{name}{place or ''}"] = shown
    return channels


def is_measure(channel: Spec | None) -> bool:
    return channel is not None and _type(channel) == "quantitative" and not channel.get("bin")


def is_discrete(channel: Spec) -> bool:
    return _type(channel) in ("nominal", "ordinal")


def axis_of(units: list[Spec], name: str) -> Axis:
    channels = [channel for unit in units if (channel := channels_of(unit).get(name))]
    if not channels:
        return Axis()
    first = channels[0]
    scale = (
        "datetime" if _type(first) == "temporal" or "timeUnit" in first else "category" if is_discrete(first) else ""
    )
    given = next(filter(None, ((one.get("scale") or {}).get("type") for one in channels)), "linear")
    titled = [one for one in channels if "title" in one or "title" in (one.get("axis") or {})]
    titles = dict.fromkeys(filter(None, map(title_of, titled[:1] or channels)))
    return Axis(", ".join(titles) or None, scale or given)


def title_of(channel: Spec) -> str | None:
    for holder in (channel.get("axis") or {}, channel.get("legend") or {}, channel):
        if "title" in holder:
            return text_of(holder["title"])
    aggregate = channel.get("aggregate")
    if aggregate == "count":
        return "Count of Records"
    return f"{aggregate.capitalize()} of {channel['field']}" if isinstance(aggregate, str) else channel.get("field")


def column_of(frame: pd.DataFrame, channel: Spec) -> "pd.Series[Any]":
    name = channel["field"].replace("\\", "")
    # To Vega-Lite, a bare dot or bracket is a path into a nested object.
    is_path = name == channel["field"] and any(sign in name for sign in ".[")
    if is_path or name not in frame:
        raise Unreadable(f"field {name}")
    return frame[str(name)]


def bins_of(whole: pd.DataFrame, channel: Spec) -> Bins:
    given = {} if channel["bin"] is True else channel["bin"]
    if not isinstance(given, dict) or _type(channel) == "temporal":
        raise Unreadable("histogram")
    return vega_bins(floats(column_of(whole, channel).dropna()), given)


def evaluate(channels: dict[str, Spec], frame: pd.DataFrame, whole: pd.DataFrame) -> pd.DataFrame:
    """Compute a row for each mark. A binned channel holds the number of the bin, of those that cover `whole`."""
    table = pd.DataFrame({name: _typed(channel, frame, whole) for name, channel in channels.items()})
    aggregates = {name: channel["aggregate"] for name, channel in channels.items() if "aggregate" in channel}
    if not aggregates:
        return table
    if any(not isinstance(how, str) or how not in _AGGREGATES for how in aggregates.values()):
        raise Unreadable("aggregate")
    keys: Any = [name for name in channels if name not in aggregates] or np.zeros(len(table))
    groups = table.groupby(keys, sort=False, dropna=False)
    return groups.agg({name: _AGGREGATES[how] for name, how in aggregates.items()}).reset_index()


def in_user_terms(column: "pd.Series[Any]", channel: Spec) -> Column:
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        index: pd.Index[Any] = pd.Index(column)
        return index
    return category_names(column) if is_discrete(channel) else floats(column)


def _type(channel: Spec) -> str:
    is_numeric = channel.keys() & {"aggregate", "bin"}
    implied = "quantitative" if is_numeric else "temporal" if "timeUnit" in channel else "nominal"
    return str(channel.get("type", implied))


def _typed(channel: Spec, frame: pd.DataFrame, whole: pd.DataFrame) -> "pd.Series[Any]":
    if channel.get("aggregate") == "count":
        return pd.Series(1, index=frame.index)
    column = column_of(frame, channel)
    if channel.get("bin"):
        bins, values = bins_of(whole, channel), floats(column)
        # The last bin includes its far edge.
        places = pd.Series(bins.places(np.minimum(values, bins.stop - bins.size), 1e-14), index=frame.index)
        return places.where((values >= bins.start) & (values <= bins.stop))
    if _type(channel) == "temporal" or "timeUnit" in channel:
        moments = pd.to_datetime(column, **({"unit": "ms"} if column.dtype.kind in "if" else {"format": "ISO8601"}))  # type: ignore[call-overload]
        if "timeUnit" in channel:
            # Other units, and the day of a zoned time, depend on the browser.
            if str(channel["timeUnit"]) not in _PERIODS or moments.dt.tz or column.dtype.kind in "if":
                raise Unreadable("time unit")
            moments = moments.dt.to_period(_PERIODS[channel["timeUnit"]])
        return pd.Series(moments)
    return pd.to_numeric(column, errors="coerce") if is_measure(channel) else column
