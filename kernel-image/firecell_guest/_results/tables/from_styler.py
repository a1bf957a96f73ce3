"""pandas' Styler: the values that it does not hide, under the labels and the caption that it shows."""

import functools
import html
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.tables.fields import Shown
from firecell_guest._results.tables.from_pandas import PandasSource, axis_names

_HEADING = re.compile(r'<th [^<>]*?class="([^"<>]*)"[^<>]*>((?:[^<]++|<(?!/th>|th ))*+)</th>')
_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_TAG = re.compile(r"</?[a-zA-Z][^<>]*>")

_Formatter = Callable[[Any], object]


def read_styler(styler: Any, drawn: str) -> list[Shown]:
    """Read a Styler. Its labels are taken from `drawn`, its HTML, so that no formatter of the user's runs twice."""
    # The rows that `concat` adds, such as totals, are in no frame of the Styler's own.
    if styler.concatenated:
        return []
    frame = _visible(styler)
    frame.index, frame.columns = (_Axis(styler, drawn, is_rows).labels() for is_rows in (True, False))
    caption = styler.caption if isinstance(styler.caption, str | None) else styler.caption[0]
    source = PandasSource(frame, hide_index=all(styler.hide_index_)).detach()
    shown = Shown(
        source,
        has_row_numbers=source.has_row_numbers,
        caption=_plain(caption or "") or None,
        column_axis=() if styler.hide_column_names or all(styler.hide_columns_) else axis_names(frame.columns),
        display_rows=(pd.get_option("styler.render.max_rows") or len(frame)) if drawn else None,
    )
    return [shown]


def visible_part(styler: Any) -> PandasSource:
    """Return the visible values under their own labels, which takes no formatter."""
    frame = _visible(styler)
    if any(styler.hide_index_) and not all(styler.hide_index_):
        frame = frame.droplevel([level for level, hidden in enumerate(styler.hide_index_) if hidden])
    return PandasSource(frame, hide_index=all(styler.hide_index_))


def _visible(styler: Any) -> pd.DataFrame:
    frame: pd.DataFrame = styler.data.copy(deep=False)
    if len(styler.hidden_columns):
        frame = frame.iloc[:, np.delete(np.arange(frame.shape[1]), styler.hidden_columns)]
    if len(styler.hidden_rows):
        frame = frame.iloc[np.delete(np.arange(len(frame)), styler.hidden_rows)]
    return frame


class _Axis:
    def __init__(self, styler: Any, drawn: str, is_rows: bool) -> None:
        self._css, self._drawn, self._is_rows = styler.css, drawn, is_rows
        self._original = styler.data.index if is_rows else styler.data.columns
        self._hidden = styler.hidden_rows if is_rows else styler.hidden_columns
        self._hidden_levels = styler.hide_index_ if is_rows else styler.hide_columns_
        formatters = styler._display_funcs_index if is_rows else styler._display_funcs_columns
        self._formatters = {key if is_rows else key[::-1]: one for key, one in _chosen(formatters).items()}
        names = "_display_funcs_index_names" if is_rows else "_display_funcs_column_names"
        self._name_formatters = _chosen(getattr(styler, names, {}))

    def labels(self) -> "pd.Index[Any]":
        """Return the visible labels as they are shown. If every level is hidden, they stay as they are."""
        visible: pd.Index[Any] = self._original.delete(self._hidden) if len(self._hidden) else self._original
        levels = [level for level, is_hidden in enumerate(self._hidden_levels) if not is_hidden]
        if not levels or (len(levels) == visible.nlevels and not self._formatters and not self._name_formatters):
            return visible
        headings = self._headings()
        arrays = [self._level(visible.get_level_values(level), level, headings) for level in levels]
        return arrays[0] if len(arrays) == 1 else pd.MultiIndex.from_arrays(arrays)

    def _level(self, values: "pd.Index[Any]", level: int, headings: dict[str, str]) -> "pd.Index[Any]":
        css, side = self._css, "row" if self._is_rows else "col"
        name = values.name
        if name is not None and (formatter := self._name_formatters.get(level)):
            text = headings.get(f"{css['index_name']} {css['level']}{level}")
            name = _plain(formatter(name) if text is None else text)
        if not any(key[1] == level for key in self._formatters):
            return values.rename(name)
        labels: list[str] = []
        places = np.delete(np.arange(len(self._original)), self._hidden).tolist()
        for number, (place, value) in enumerate(zip(places, values, strict=True)):
            text = headings.get(f"{css[side + '_heading']} {css['level']}{level} {css[side]}{place}")
            # A label that spans several rows is drawn once.
            if text is None and headings and number and self._original.nlevels > 1 and value == values[number - 1]:
                labels.append(labels[-1])
            else:
                labels.append(_plain(self._formatters.get((place, level), str)(value) if text is None else text))
        return pd.Index(labels, name=name)

    def _headings(self) -> dict[str, str]:
        """Return this axis's cells of the HTML by their classes. Its names are on the same rows as its labels."""
        rows = [row for row in self._drawn.split("<tr>") if (f'"{self._css["col_heading"]} ' in row) != self._is_rows]
        return {" ".join(found[1].split()[:3]): found[2] for row in rows for found in _HEADING.finditer(row)}


def _chosen(formatters: dict[Any, _Formatter]) -> dict[Any, _Formatter]:
    return {key: one for key, one in formatters.items() if not _is_default(one)}


def _is_default(formatter: _Formatter) -> bool:
    """Recognise the formatter that pandas fills in while it draws. It has a precision, and no other option."""
    if not isinstance(formatter, functools.partial) or formatter.keywords.keys() != {"precision"}:
        return False
    return formatter.func is sys.modules["pandas.io.formats.style_render"]._default_formatter


def _plain(markup: object) -> str:
    return html.unescape(_TAG.sub("", _BREAK.sub(" ", str(markup))))
