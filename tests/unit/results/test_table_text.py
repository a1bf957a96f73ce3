"""Tables, typed or in HTML, as text for a model."""

import re

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.iolib.table import SimpleTable
from statsmodels.regression.linear_model import OLS

from firecell import Column, Table
from firecell._models.text.markup import html_to_text
from firecell._models.text.table_cells import value_cells
from firecell._models.text.tables import prefers_own_text, table_text
from support.table import table_of

RANDOM = np.random.default_rng(0)
COUNTED = pd.DataFrame({"n": range(300)})


def text_of(value, room=None):
    return table_text(table_of(value), room)


def numbers_in(text):
    return [int(found) for found in re.findall(r"^\| (\d+) \|", text, re.MULTILINE)]


@pytest.mark.parametrize(
    "frame",
    [
        COUNTED,
        pd.Series(RANDOM.random(300)),
        pd.DataFrame(RANDOM.normal(size=(400, 60))),
        pd.DataFrame(RANDOM.integers(0, 2, (400, 15))),
        pd.DataFrame({"day": pd.date_range("2024", periods=300), "words": "many words " * 50}),
    ],
)
def test_a_long_frame_costs_at_most_twice_pandas_own_text(frame):
    with pd.option_context("display.max_columns", 20):
        text = text_of(frame)
        assert len(text) <= 2 * len(repr(frame))
    assert f"{len(frame) - 10} middle rows" in text


def test_a_long_frame_shows_its_ends_unless_its_rows_were_asked_for():
    assert numbers_in(text_of(COUNTED)) == [0, 1, 2, 3, 4, 295, 296, 297, 298, 299]
    assert numbers_in(text_of(COUNTED[:102])) == [0, 1, 2, 3, 4, 97, 98, 99, 100, 101]
    assert numbers_in(text_of(COUNTED.head(100))) == list(range(100))
    for most in (300, None):
        with pd.option_context("display.max_rows", most):
            assert numbers_in(text_of(COUNTED)) == list(range(300))
    with pd.option_context("display.min_rows", 40):
        assert numbers_in(text_of(COUNTED)) == [*range(20), *range(280, 300)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 300), st.sampled_from([60, 250, None]), st.integers(0, 2500))
def test_the_rows_shown_and_the_rows_cut_add_up(count, most, room):
    with pd.option_context("display.max_rows", most):
        text = text_of(COUNTED[:count], room)
    assert len(text) <= room
    if shown := numbers_in(text):
        head = len(numbers_in(text.partition("| … |")[0]))
        assert shown == [*range(head), *range(count - len(shown) + head, count)]
        assert len(shown) + sum(map(int, re.findall(r"(\d+) (?:middle|more) rows", text))) == count


def test_a_long_and_wide_frame_shows_its_last_columns_too():
    frame = pd.DataFrame(np.arange(2400).reshape(300, 8)).rename_axis("row")
    with pd.option_context("display.max_columns", 4):
        lines = text_of(frame).splitlines()
    assert (lines[2], lines[-3]) == ("| row | 0 | 1 | … | 6 | 7 |", "| 299 | 2392 | 2393 | … | 2398 | 2399 |")
    assert lines[-1] == "[firecell: 290 middle rows, 4 middle columns cut]"


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        (pd.Series({0: 5, 1: 6}), ["| 0 | 5 |", "| 1 | 6 |"]),
        (pd.DataFrame({"n": {0: 5, 1: 6}}).style, ["| 0 | 5 |", "| 1 | 6 |"]),
        (pd.Series(range(5, 305)), ["| 298 | 303 |", "| 299 | 304 |", "", "[firecell: 290 middle rows cut]"]),
        (pd.DataFrame({"n": [5, 6]}).style.hide(), ["| 5 |", "| 6 |"]),
        (pd.DataFrame({"n": [4, 5, 6]}).style.hide([0]), ["| 1 | 5 |", "| 2 | 6 |"]),
        (pa.table({"n": [5, 6]}), ["| 5 |", "| 6 |"]),
    ],
)
def test_rows_have_the_numbers_that_their_library_shows(value, rows):
    assert text_of(value).splitlines()[-len(rows) :] == rows


def test_a_short_table_that_does_not_fit_keeps_its_totals():
    crossed = pd.crosstab(np.arange(80), np.arange(80) % 30, margins=True)
    lines = text_of(crossed, 600).splitlines()
    assert re.fullmatch(r"\| All \| 3 .* … .* \| 80 \|", lines[-3])


def test_a_small_budget_goes_to_values_before_more_labels():
    series = pd.Series(["v" * 30] * 9, index=[f"label {n}" for n in range(9)])
    assert f"| label 0 | {'v' * 30} |" in text_of(series, 220)


def test_the_heading_counts_types_that_repeat_and_names_an_encoding():
    frame = pd.DataFrame(np.ones((1, 8))).assign(a=1, b=2, c=[b"x"])
    assert text_of(frame).splitlines()[0].endswith("(8 x float, integer, integer, binary as base64)")


def test_rows_too_large_to_send_still_leave_the_last_few():
    with pd.option_context("display.max_rows", None):
        table = table_of(pd.Series([f"{n:1000}" for n in range(700)]))
    assert [int(value) for (value,) in table.last_rows] == [695, 696, 697, 698, 699]


def test_an_array_keeps_its_own_text_where_a_table_would_cost_more():
    values = [np.arange(3), xr.DataArray(np.zeros((4, 4, 4))), xr.DataArray(np.eye(3)), pd.Series([1])]
    assert [prefers_own_text(table_of(value), repr(value)) for value in values] == [True, True, False, False]


def test_floats_are_rounded_only_to_save_room_and_it_is_declared():
    frame = pd.DataFrame({"x": np.arange(30) + 1 / 3})
    whole = text_of(frame)
    assert "| 0.3333333333333333 |" in whole
    assert text_of(frame, len(whole) - 1).endswith("| 29.333333 |\n\n[firecell: floats rounded]")


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        ([1.23456789e-9, 123456789.123456789], ["1.23457e-09", "123456789.123457"]),
        ([0.99999999, 5.00000001], ["0.99999999", "5.00000001"]),
        ([0.12345671, 0.12345672], ["0.12345671", "0.12345672"]),
    ],
)
def test_rounding_makes_no_value_zero_or_whole_or_equal_to_another(values, cells):
    assert value_cells(Column(name="x", type="float"), values, is_short=True)[0] == cells


def test_spaces_and_invisible_characters_can_be_seen():
    text = text_of(pd.DataFrame({"wait ": [" a", "a\u200b", "a\xa0", "a\t", "", "null", None, "12", 12, "é"]}))
    assert [line[:-2].split(" | ")[1] for line in text.splitlines()[2:] if "---" not in line] == [
        *('"wait "', '" a"', r"a\u200b", r"a\u00a0", r"a\t", '""', '"null"', "null", '"12"', "12", "é")
    ]


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.text(' "\\|n1.\n\u200b', max_size=3) | st.sampled_from([None, "null", 1, 1.0, True, "true"])))
def test_different_values_never_look_alike(values):
    cells, _ = value_cells(Column(name="x", type="object"), values, is_short=False)
    assert len({cell.strip() for cell in cells}) == len(set(map(repr, values)))


def test_the_caption_and_the_column_axis_are_shown():
    crossed = pd.crosstab(pd.Series(["x"], name="shop"), pd.Series([0], name="churned"))
    assert text_of(crossed.style.set_caption("In 2019")).splitlines()[1:3] == [
        "Caption: In 2019",
        "Columns are values of: churned",
    ]


@pytest.mark.filterwarnings("ignore")
def test_a_summary_shows_all_its_parts_and_no_p_value_of_zero():
    x = np.arange(30.0)
    table = table_of(OLS(x + x % 2, x).fit().summary())
    text = table_text(table)
    assert "| index | coef | std err | t | P>\\|t\\| | [0.025 | 0.975] |" in text
    assert all(part in text for part in ("| 0.000 |", "| Model | OLS |", "| Durbin-Watson |", "[2] Standard Errors"))
    assert all(len(table_text(table, room)) <= room for room in range(0, len(text), 37))
    assert "| 0.000 |" in table_text(table, 400)


@pytest.mark.parametrize(
    ("html", "lines"),
    [
        (SimpleTable([[1]], ["P>|t|"], ["x"]).as_html(), ["| | P>\\|t\\| |", "|---|---|", "| x | 1 |"]),
        (
            "<table><caption>Sales</caption><tr><th rowspan=2>g<th colspan=2>v<tr><th>min<th>max"
            "<tr><th rowspan=2>a<td>1<br>kg<td>2<tr><td colspan=2>none<tr><td>b</table>after",
            [
                *("Sales", "| g | v | v |", "| g | min | max |", "|---|---|---|"),
                *("| a | 1 kg | 2 |", "| a | none | |", "| b | | |", "after"),
            ],
        ),
        ("<table><tr><td><table><tr><td>1<td>2</table><td>3", ["| 1 2 | 3 |"]),
    ],
)
def test_an_html_table_is_lined_up(html, lines):
    assert html_to_text(html)[0].splitlines() == lines


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<table><tr><td>10<sup>3</sup> CO<sub>2</sub><td><s>9</s>5</table>", "| 10^(3) CO_(2) | ~~9~~5 |"),
        ("<pre>if a:\n    b  <b>c</b>\n</pre>d\n  e", "if a:\n    b  c\nd e"),
        ("<ol><li>1<li>2</ol>3<hr>4<details><summary>5</summary>6</details>", "1\n2\n3\n4\n5\n6"),
        ('<img alt="a cat"><img src="x.png">', "[image: a cat] [image]"),
    ],
)
def test_html_does_not_run_together(html, text):
    assert html_to_text(html)[0] == text


@pytest.mark.parametrize("row", ["<tr><th colspan=9999 rowspan=9999>" + "x" * 50, "<tr><td colspan=9999><td>x"])
def test_spans_cannot_make_a_huge_text(row):
    assert len(html_to_text("<table>" + row * 1000)[0]) < 500_000


@pytest.mark.parametrize("fields", [{"last_rows": [[1]]}, {"last_rows": [[]], "total_rows": 0}, {"related": "nested"}])
def test_a_table_that_contradicts_itself_is_refused(fields):
    blank = {"columns": [], "rows": [], "total_rows": 5, "total_columns": 0, "index_columns": 0, "truncated": True}
    assert msgspec.convert(blank | {"related": [blank], "last_rows": [[]]}, Table)
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(blank | ({"related": [blank | {"related": [blank]}]} if "related" in fields else fields), Table)
