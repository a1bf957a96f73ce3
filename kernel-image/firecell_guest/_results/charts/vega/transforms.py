"""The Vega-Lite transforms whose result does not depend on JavaScript's ways with missing values and mixed types."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from firecell_guest._results.charts.model import Unreadable
from firecell_guest._results.charts.vega.fields import Spec, column_of

_UNREAD = "transformed data"
_COMPARISON = re.compile(
    r"""[\s(]*datum(?:\.(?P<name>\w+)|\[['"](?P<quoted>[\w ]+)['"]\])\s*(?P<sign>[<>]=?|[=!]==?)\s*"""
    r"""(?P<value>-?\d+(?:\.\d+)?|'[^'\\]*'|"[^"\\]*")[\s)]*"""
)
_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("equal", "==", "==="), operator.eq),
    **dict.fromkeys(("!=", "!=="), operator.ne),
    **dict.fromkeys(("lt", "<"), operator.lt),
    **dict.fromkeys(("lte", "<="), operator.le),
    **dict.fromkeys(("gt", ">"), operator.gt),
    **dict.fromkeys(("gte", ">="), operator.ge),
    "oneOf": pd.Series.isin,
}


def transformed(frame: pd.DataFrame, transforms: list[Spec]) -> pd.DataFrame:
    for transform in transforms:
        if "fold" in transform:
            key, value = transform.get("as", ("key", "value"))
            parts = [frame.assign(**{key: one, value: column_of(frame, {"field": one})}) for one in transform["fold"]]
            frame = pd.concat(parts, ignore_index=True)
        elif "filter" in transform:
            for name, test, wanted in _conditions(transform["filter"]):
                frame = frame[_holds(column_of(frame, {"field": name}), test, wanted)]
        else:
            raise Unreadable(_UNREAD)
    return frame


def _conditions(predicate: str | Spec) -> list[tuple[str, str, Any]]:
    """Return the field, test and value of each comparison that a row must pass."""
    if isinstance(predicate, str):
        parts = predicate.split("&&")
        found = [match for part in parts if (match := _COMPARISON.fullmatch(part))]
        if len(found) == len(parts):
            return [(one["name"] or one["quoted"], one["sign"], ast.literal_eval(one["value"])) for one in found]
    elif "field" in predicate and len(predicate) == 2:
        return [(predicate["field"], test, wanted) for test, wanted in predicate.items() if test != "field"]
    raise Unreadable(_UNREAD)


def _holds(column: "pd.Series[Any]", test: str, wanted: Any) -> Any:
    values = wanted if isinstance(wanted, list) else [wanted]
    are_numbers = column.dtype.kind in "if" and all(type(value) in (int, float) for value in values)
    # Text that starts with a digit may have been parsed as a date or a number by then.
    are_names = column.dtype.kind == "O" and all(isinstance(value, str) and not value[:1].isdigit() for value in values)
    if test not in _TESTS or column.hasnans or not (are_numbers or are_names):
        raise Unreadable(_UNREAD)
    return _TESTS[test](column, wanted)
