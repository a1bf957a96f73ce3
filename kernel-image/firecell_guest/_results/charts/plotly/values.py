"""The arrays of a Plotly specification, as numbers, dates or names."""

import base64
import html
import re
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from firecell_guest._results.charts.model import Column, Floats, Unreadable, category_names, floats

_DATE = re.compile(r"\d{4}-\d\d?(-\d\d?([ T]\d\d?(:[\d:.]+)?(Z|[+-][\d:]+)?)?)?$")
_TAG = re.compile(r"</?(b|i|em|strong|sub|sup|span|a|u|s)(\s[^>]*)?>")
_LINE_BREAK = re.compile(r"<br\s*/?>")


def is_array(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray) or (isinstance(value, dict) and "bdata" in value)


def array(value: Any) -> npt.NDArray[Any]:
    if isinstance(value, dict):
        flat = np.frombuffer(base64.b64decode(value["bdata"]), dtype=value["dtype"].removesuffix("c"))
        return flat.reshape([int(side) for side in str(value.get("shape", -1)).split(",")])
    return value if isinstance(value, np.ndarray) else np.array(value, dtype=object)


def numbers(value: Any) -> Floats:
    values = array(value)
    if values.dtype.kind in "mM":
        raise Unreadable("dates as lengths")
    return floats(pd.to_numeric(pd.Series(values.ravel()), errors="coerce")).reshape(values.shape)


def scale_of(values: npt.NDArray[Any], strict: bool) -> str:
    """Return the type that Plotly gives an axis, from the first values drawn on it."""
    sample = pd.Series(values.ravel()[:: max(1, values.size // 1000)]).dropna()
    kind = pd.api.types.infer_dtype(sample)
    if kind.startswith("date") or (kind == "string" and len(sample) and all(map(_DATE.match, sample))):
        return "datetime"
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "empty"):
        return "linear"
    return "linear" if not strict and pd.to_numeric(sample, errors="coerce").notna().all() else "category"


def on_scale(values: npt.NDArray[Any], scale: str) -> Column:
    if scale == "category":
        return category_names(values.T if values.ndim == 2 else values)
    if values.ndim != 1:
        raise Unreadable("shape")
    if scale != "datetime":
        return numbers(values)
    is_count = pd.api.types.infer_dtype(values) in ("integer", "floating")
    return pd.to_datetime(numbers(values), unit="ms") if is_count else pd.to_datetime(values, format="mixed")


def plain(title: Any) -> str | None:
    """Return the text of a title, without the little HTML that Plotly allows in it."""
    text = title.get("text") if isinstance(title, dict) else title
    return html.unescape(_TAG.sub("", _LINE_BREAK.sub("\n", str(text)))) if text else None
