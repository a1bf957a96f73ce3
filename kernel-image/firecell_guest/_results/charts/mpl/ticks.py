"""The labels along an axis, and whether they spell the numbers at which they stand."""

import math
import re
from typing import Any

from matplotlib import dates, ticker

from firecell_guest._results.charts.model import floats
from firecell_guest._results.charts.mpl.styles import has_text

_NUMBER = re.compile(r"([-+]?)[$€£¥₹]?([-+]?\d*\.?\d+(?:e[-+]?\d+)?)\.? ?(?!st$|nd$|rd$|th$)(\D*)")
_MATH = re.compile(r"\$\\mathdefault\{(.*)\}\$|\$(.*)\$")
_DIGIT = re.compile(r"\d")
_SLACK = 1e-6
_MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9}
_FAITHFUL_FORMATTERS = (
    *(ticker.ScalarFormatter, ticker.LogFormatter, ticker.LogitFormatter, ticker.EngFormatter, ticker.NullFormatter),
    *(dates.DateFormatter, dates.AutoDateFormatter, dates.ConciseDateFormatter),
)


def is_faithful(formatter: Any) -> bool:
    """Tell whether a formatter is known to write each position as it is."""
    home = type(formatter).__module__
    return home.startswith("pandas.") or (
        home.startswith("matplotlib.") and isinstance(formatter, _FAITHFUL_FORMATTERS)
    )


def is_listed(formatter: Any) -> bool:
    lookup = getattr(getattr(formatter, "func", None), "func", None)
    return isinstance(formatter, ticker.FixedFormatter) or getattr(lookup, "__name__", "") == "_format_with_dict"


def is_drawn(axis: Any) -> bool:
    # A 3D plot turns its flat axes off, and draws its own.
    return bool(axis.get_visible() and getattr(axis.axes, "_axis3don", axis.axes.axison))


def drawn_labels(axis: Any, minor: bool = False) -> dict[float, str]:
    """Return the labels in view by position, as they were last drawn. The user's formatter is not called again."""
    drawn = vars(axis).get("minorTicks" if minor else "majorTicks", [])
    if not is_drawn(axis) or not any(tick.label1.get_visible() or tick.label2.get_visible() for tick in drawn):
        return {}
    low, high = sorted(axis.get_view_interval())
    slack = (high - low) * 1e-10 if axis.get_scale() == "linear" else 0
    places = axis.get_minorticklocs() if minor else axis.get_majorticklocs()
    found: dict[float, str] = {}
    # The list keeps the spare ticks of earlier drawings, after those of the last.
    for tick in drawn[: len(places)]:
        label = next(filter(has_text, (tick.label1, tick.label2)), None)
        if label and tick.get_visible() and low - slack <= tick.get_loc() <= high + slack:
            found.setdefault(float(tick.get_loc()), label.get_text())
    return found


def listed_labels(axis: Any, minor: bool = False) -> dict[float, str]:
    """Return the labels that were given as a list, whether or not they have been drawn."""
    formatter = axis.get_minor_formatter() if minor else axis.get_major_formatter()
    places = floats(axis.get_minorticklocs() if minor else axis.get_majorticklocs()).tolist()
    return {place: str(formatter(place, order)) for order, place in enumerate(places) if is_listed(formatter)}


def given_names(axis: Any, minor: bool = False) -> dict[float, str]:
    """Return the names that the user gave to ticks. A label that only spells out its position is none."""
    formatter = axis.get_minor_formatter() if minor else axis.get_major_formatter()
    if axis.get_scale() != "linear" or not (is_listed(formatter) or isinstance(formatter, ticker.FuncFormatter)):
        return {}
    if is_listed(formatter):
        labels = listed_labels(axis, minor)
    else:
        labels = drawn_labels(axis, minor)
        if any(map(_DIGIT.search, labels.values())):
            return {}
    named = {place: label for place, label in labels.items() if label}
    misses = [_miss(label, place, words=False) for place, label in named.items()]
    # Some labels may be rounded. If all are, they more likely count cells, as 1 and 2 do at 0.5 and 1.5.
    return {} if max(misses, default=0) < 0.5 + _SLACK and min(misses, default=0) < _SLACK else named


def spell_positions(labels: dict[float, str]) -> bool:
    """Tell whether each label is its position, and any word after the numbers is one unit."""
    parts = (_parts(label) for label in labels.values())
    units = {part[2].removesuffix("s") for part in parts if part and part[2].upper() not in ("", *_MULTIPLES)}
    return len(units) < 2 and all(_miss(label, place, words=True) < 0.5 + _SLACK for place, label in labels.items())


def spells(text: str, value: float) -> bool:
    """Tell whether a text is just this number, perhaps rounded, or as money or a percentage."""
    return _miss(text, value, words=False) < 0.5 + _SLACK


def number_in(text: str) -> float | None:
    parts = _parts(text)
    return parts[0] if parts and not parts[2] else None


def _parts(label: str) -> tuple[float, float, str] | None:
    """Split a label into its number, the worth of that number's last digit, and what follows."""
    if math_text := _MATH.fullmatch(label := label.strip()):
        label = math_text[1] or math_text[2] or ""
    if not (match := _NUMBER.fullmatch(label.replace(",", "").replace("\N{MINUS SIGN}", "-"))):
        return None
    digits, _, exponent = match[2].partition("e")
    last_digit = float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}")
    return float(match[2]) * (-1 if match[1] == "-" else 1), last_digit, match[3]


def _miss(label: str, place: float, words: bool) -> float:
    """Return how far the number in a label is from a position, in units of its last digit."""
    if not (parts := _parts(label)) or not 0 < parts[1] < math.inf:
        return math.inf
    number, last_digit, suffix = parts
    if suffix.upper() in _MULTIPLES:
        # In lower case, m is as likely to be metres.
        units = [_MULTIPLES[suffix.upper()], *([1] if words and suffix == "m" else [])]
    else:
        units = [1, 0.01] if suffix == "%" else [1] if words or not suffix else []
    return min((abs(place / unit - number) / last_digit for unit in units), default=math.inf)
