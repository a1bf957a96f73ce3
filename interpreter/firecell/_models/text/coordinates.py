"""A chart's numbers, dates and names as text, and what can truly be said of a list of them."""

import contextlib
import datetime
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeGuard

import msgspec

from firecell._models.text.fitting import format_value

_NAME_CHARS = 120
_LISTED_NAMES = 8
_USUAL_DIGITS = 6
_TRUSTED_DIGITS = 12
_DATE = re.compile(r"\d{4}-\d\d")
_SEPARATOR = re.compile(r"[,;=] |^\s|\s$|^$|^null$")
_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}


def plain(value: object) -> str:
    """Format a title or a name on one line."""
    text = " ".join(format_value(value).splitlines())
    return text if len(text) <= _NAME_CHARS else f"{text[:_NAME_CHARS]}…"


def item(value: object) -> str:
    """Format an item of a list, quoting a name that could be taken for several."""
    text = plain(value)
    return json.dumps(text, ensure_ascii=False) if isinstance(value, str) and _SEPARATOR.search(text) else text


def formatter(values: Sequence[object]) -> Callable[[object], str]:
    """Return a formatter with enough digits to show how these values differ."""
    numbers = [value for value in values if isinstance(value, float) and math.isfinite(value)]
    if not numbers or not 0 < (spread := max(numbers) - min(numbers)) < math.inf:
        return item
    digits = 3 + math.ceil(math.log10(max(map(abs, numbers)) / spread))
    if digits <= _USUAL_DIGITS:
        return item
    return lambda value: f"{value:.{min(digits, 17)}g}" if _has_fraction(value) else item(value)


def items(values: Sequence[object]) -> list[str]:
    """Format a list. Numbers that rounding would make alike get more digits, short of those that are only noise."""
    texts = list(map(formatter(values), values))
    finer = {value: f"{value:.{_TRUSTED_DIGITS}g}" for value in values if _has_fraction(value)}
    meanings: defaultdict[str, set[str]] = defaultdict(set)
    for value, text in zip(values, texts, strict=True):
        if isinstance(value, float | int):
            meanings[text].add(finer.get(value, text))
    return [
        finer.get(value, text) if isinstance(value, float) and len(meanings[text]) > 1 else text
        for value, text in zip(values, texts, strict=True)
    ]


def some_of(texts: Sequence[str], separator: str = ", ", most: int = _LISTED_NAMES) -> str:
    rest = [f"and {len(texts) - most:,} more"] if len(texts) > most else []
    return separator.join([*texts[:most], *rest])


def magnitudes(values: Sequence[object]) -> dict[int, float]:
    """Return the size of each number or duration, by its index. There are none if any value is a name or a date."""
    sizes = {}
    for index, value in enumerate(values):
        if isinstance(value, float | int):
            sizes[index] = value
        elif isinstance(value, str):
            if (size := _INFINITIES.get(value, _seconds(value))) is None:
                return {}
            sizes[index] = size
    return sizes


def span(values: Sequence[object]) -> str:
    """Give the range of numbers, dates or durations. Names have no range, so give the first few."""
    if sizes := magnitudes(values):
        ends = [values[min(sizes, key=sizes.__getitem__)], values[max(sizes, key=sizes.__getitem__)]]
    else:
        distinct = list(dict.fromkeys(plain(value) for value in values if value is not None))
        if not (distinct and all(map(_DATE.match, distinct))):
            return f"({some_of(list(map(item, distinct)), most=4)})" if distinct else "missing"
        ends = [min(distinct), max(distinct)]
    return " to ".join(dict.fromkeys(items(ends)))


def _has_fraction(value: object) -> TypeGuard[float]:
    return isinstance(value, float) and not (value.is_integer() and abs(value) < 1e15)


def _seconds(text: str) -> float | None:
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(text, datetime.timedelta).total_seconds() if "DT" in text else None
    return None
