"""A table's preview, made from the columns that `setup.R` sends as text."""

import contextlib
import datetime
import math
import zoneinfo
from typing import Any

from firecell_guest._results.tables.cells import clip, iso_duration
from firecell_guest._results.values import Value, number_to_json, to_json

_Json = dict[str, Any]

_MAX_ROWS = 100
_CELL_CHARS = 1000
_MAX_CHARS = 2_000_000
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def table_from_r(sent: _Json) -> _Json:
    columns = [[None if text is None else _value(one, text) for text in one.pop("values")] for one in sent["columns"]]
    # Any rows past the first hundred are the table's last.
    given = list(zip(*columns, strict=True)) if columns else [()] * min(sent["shown_rows"], _MAX_ROWS)
    last_rows = [[clip(value, _CELL_CHARS) for value in row] for row in given[_MAX_ROWS:]]
    rows, chars, cut_values = [], 0, 0
    for row in given[:_MAX_ROWS]:
        lengths = [len(value) for value in row if isinstance(value, str)]
        if (chars := chars + sum(lengths)) > _MAX_CHARS:
            break
        cut_values += sum(length > _CELL_CHARS for length in lengths)
        rows.append([clip(value, _CELL_CHARS) for value in row])
    totals = {name: sent[name] for name in ("total_rows", "total_columns", "index_columns")}
    is_whole = (len(rows), len(columns), cut_values) == (sent["total_rows"], sent["total_columns"], 0)
    cuts = {"truncated": not is_whole, "cut_values": cut_values}
    return {"columns": sent["columns"], "rows": rows, "last_rows": last_rows, **totals, **cuts}


def _value(column: _Json, text: str) -> Value:
    if column["type"] == "integer":
        return to_json(int(text))
    if column["type"] == "boolean":
        return text == "TRUE"
    if column["type"] not in ("float", "date", "datetime", "duration"):
        return text
    if column["type"] == "float" or not math.isfinite(number := float(text)):
        return number_to_json(float(text))
    if column["type"] == "duration":
        return iso_duration(round(number * 10**6) * 1000)
    # Outside Python's years, it stays R's own number.
    with contextlib.suppress(OverflowError):
        if column["type"] == "date":
            return (_EPOCH + datetime.timedelta(days=math.floor(number))).date().isoformat()
        return (_EPOCH + datetime.timedelta(seconds=number)).astimezone(_zone(column)).isoformat()
    return text


def _zone(column: _Json) -> datetime.tzinfo:
    with contextlib.suppress(LookupError, ValueError, OSError):
        return zoneinfo.ZoneInfo(column["timezone"])
    column["timezone"] = "UTC"
    return datetime.UTC
