"""The text that a Plotly trace draws at each of its points."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import numpy as np

from firecell_guest._results.charts.d3_format import formatted
from firecell_guest._results.charts.model import Column, Plot, Unreadable, objects
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.subplots import Subplot
from firecell_guest._results.charts.plotly.values import Array, blanked, number, numbers, padded, plain, spelled, texts

_FIELD = re.compile(r"%\{([^\s%{}:|]*)([:|][^}]*)?\}")
_ITEM = re.compile(r"customdata\[(\d+)\]")
_PUNCTUATION = re.compile(r"[\s(),:;=/|\[\]-]*")
# What plotly.js works out from the values that a series has.
_DERIVED = re.compile(r"percent\w*|value|label|delta|initial|final|parent|root|entry|currentPath|marker\.(color|size)")
# Larger numbers are written with a separator, or with a prefix such as k.
_LARGEST_PLAIN_NUMBER = 999
_AXIS_FORMATS = ("tickformat", "hoverformat", "tickprefix", "ticksuffix", "labelalias")


@contextlib.contextmanager
def or_unread(plot: Plot, name: str) -> Iterator[None]:
    """Name a part of a plot as unread if reading it fails, and go on with the rest."""
    try:
        yield
    except Unreadable as unreadable:
        plot.unread.add(str(unreadable))
    except Exception:
        plot.unread.add(name)


def point_labels(
    trace: Trace, subplot: Subplot, shape: tuple[int, ...], own: Mapping[str, Column], is_whole: bool = True
) -> Array | None:
    """Return the text at each point, in rows if there are any, unless it only repeats the points' `own` values.

    Unless it `is_whole`, the text is left without the numbers that plotly.js adds to it.
    """
    template = trace.get("texttemplate", "")
    if trace.has_array("texttemplate"):
        return _by_point(trace, shape)
    if not template and "text" not in trace:
        return None
    pieces = _FIELD.split(template or "%{text}")
    literals, fields = pieces[::3], list(zip(pieces[1::3], pieces[2::3], strict=True))
    given = {name: _field(trace, name, shape) for name, _ in fields if name not in own and not _DERIVED.fullmatch(name)}
    trace.skip("text")
    words = plain("".join(literals)) or ""
    is_repeat = all(any(_equal(column, other) for other in own.values()) for column in given.values())
    if is_repeat and _PUNCTUATION.fullmatch(words) and "$" not in template:
        return None
    has_letters = any(map(str.isalpha, words))
    if not (is_whole or has_letters):
        fields = [field for field in fields if field[0] in given]
        literals = ["", *["\n"] * (len(fields) - 1), ""]
    try:
        if is_repeat and not fields and not is_whole and not has_letters:
            return None
        if any(name not in given and not form for name, form in fields) and _has_formats(trace, subplot):
            raise Unreadable("text")
        columns = [_written(given.get(name), own.get(name), form) for name, form in fields]
    except Unreadable:
        if is_repeat and not has_letters:
            return None
        raise
    return _joined(literals, columns, int(np.prod(shape)))


def _has_formats(trace: Trace, subplot: Subplot) -> bool:
    """Tell whether the axes write a point's own values in a way of their own."""
    on_axes = any(name in scale.options for scale in subplot.scales.values() for name in _AXIS_FORMATS)
    return on_axes or any(f"{name}hoverformat" in trace for name in "xyz")


def skip_labels(trace: Trace) -> None:
    trace.skip("text", "texttemplate", "textinfo", *trace.under("textfont."))


def _by_point(trace: Trace, shape: tuple[int, ...]) -> Array:
    templates = _field(trace, "texttemplate", shape)
    if any("%{" in (one or "%{") for one in templates):
        raise Unreadable("text")
    trace.skip("text")
    return texts(templates)


def _field(trace: Trace, name: str, shape: tuple[int, ...]) -> Array:
    item = _ITEM.fullmatch(name)
    path = "customdata" if item else name
    if path not in ("text", "customdata", "hovertext", "texttemplate") or path not in trace:
        raise Unreadable("text")
    if not trace.has_array(path):
        return np.full(shape, trace[path], dtype=object).ravel()
    given = trace.array(path)[..., int(item[1])] if item else trace.array(path)
    if given.ndim != len(shape) or given.shape[1:] != shape[1:]:
        raise Unreadable("text")
    return padded(given, shape[0]).ravel()


def _equal(given: Array, own: Column) -> bool:
    if own.dtype.kind != "f":
        return own.dtype == object and np.array_equal(texts(given), own)
    if len(given) and np.isnan(number(given[0])) != np.isnan(own[0]):
        return False
    # A numeral with a sign such as $ says more than the number.
    is_bare = given.dtype != object or not any(isinstance(one, str) and one.strip("-.,0123456789") for one in given)
    return is_bare and np.array_equal(numbers(given), own, equal_nan=True)


def _written(given: Array | None, own: Column | None, form: str | None) -> Array:
    column = np.asarray(own) if given is None and own is not None else given
    if column is None or (column.dtype.kind in "mM" and given is None):
        raise Unreadable("text")
    if form:
        if form[0] != ":" or form[-1] not in "f%d":
            raise Unreadable("text")
        return objects(formatted(number(one), form[1:]) for one in column)
    if given is None and column.dtype.kind == "f" and ((column % 1 != 0) | (abs(column) > _LARGEST_PLAIN_NUMBER)).any():
        raise Unreadable("text")
    return column


def _joined(literals: list[str], columns: list[Array], count: int) -> Array | None:
    if literals == ["", ""]:
        labels = texts(columns[0])
    else:
        pattern = "{}".join(one.replace("{", "{{").replace("}", "}}") for one in literals)
        rows = zip(*columns, strict=True) if columns else [()] * count
        labels = texts(objects(pattern.format(*(spelled(one) or "" for one in row)) for row in rows))
    return blanked(labels, labels == "") if any(labels) else None
