"""Labels of frames and Stylers, and arrays and summaries as tables."""

import functools
import gc
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.iolib.summary2 import Summary
from statsmodels.iolib.table import SimpleTable
from statsmodels.regression.linear_model import OLS
from xarray.backends import BackendArray
from xarray.core.indexing import LazilyIndexedArray

from firecell_gateway._e2b.results import lacks_data
from firecell_gateway._e2b.results import result_of as e2b_result_of
from firecell_guest._agent.languages.r_tables import table_from_r
from firecell_guest._results.tables.exports import parquet_pieces
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._results.tables.libraries import tables_in
from support.table import names, page_of, result_of, table_of

FRAME = pd.DataFrame({"v": [10, 20, 30]})
NESTED = pd.DataFrame({"v": [1, 2, 3]}, pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["g", "n"]))
GRID = xr.DataArray([[1, 2, 3], [4, 5, 6]], {"shop": ["p", "q"], "year": [7, 8, 9]}, ("shop", "year"), name="sold")


def fitted():
    return OLS([1, 2, 4, 4], [[1, 1], [1, 2], [1, 3], [1, 4]]).fit()


def downloaded(table):
    return pq.read_table(io.BytesIO(b"".join(parquet_pieces(HANDLES.get(table.handle))))).to_pydict()


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        (FRAME.groupby(np.array([2, 0, 1])).max(), [[0, 20], [1, 30], [2, 10]]),
        (pd.Series([0, 0, 1]).value_counts(), [[0, 2], [1, 1]]),
        (FRAME.rename_axis("step")[:2], [[0, 10], [1, 20]]),
        (FRAME[FRAME.v > 10], [[1, 20], [2, 30]]),
        (FRAME[::-1], [[2, 30], [1, 20], [0, 10]]),
        (FRAME[:2], [[10], [20]]),
        (FRAME[FRAME.v > 10].reset_index(drop=True), [[20], [30]]),
    ],
)
def test_an_index_is_dropped_only_when_it_counts_rows(value, rows):
    assert table_of(value).rows == rows


def test_the_columns_keep_the_names_of_their_axis():
    crossed = pd.crosstab(pd.Series(["x", "y"], name="shop"), pd.Series([0, 1], name="churned"))
    assert table_of(crossed).column_axis == ["churned"]
    assert table_of(NESTED.unstack()).column_axis == [None, "n"]
    assert table_of(FRAME).column_axis == []


def test_a_styler_gives_its_labels_and_caption():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": 0, "c": [7, 8, 9]})
    styler = frame.style.hide(["b"], axis=1).hide([1]).relabel_index(["Revenue", "R&amp;D"], axis=1)
    table = table_of(styler.relabel_index(["first", "<b>row {}</b>"]).set_caption(("EUR, <i>2019</i>", "short")))
    assert (names(table), table.caption) == (["index", "Revenue", "R&D"], "EUR, 2019")
    assert downloaded(table) == {"index": ["first", "row 2"], "Revenue": [1, 3], "R&D": [7, 9]}
    assert list(frame.columns) == ["a", "b", "c"]


def test_a_stylers_formatter_runs_no_more_than_in_jupyter():
    seen = []
    styler = NESTED.style.format_index(lambda label: seen.append(label) or label.upper(), level="g")
    table = table_of(styler.format_index_names(str.upper))
    assert (names(table), table.rows) == (["G", "N", "v"], [["A", 1, 1], ["A", 2, 2], ["B", 1, 3]])
    ours = len(seen)
    DisplayFormatter().format(styler)
    assert len(seen) == 2 * ours


def test_a_users_formatter_with_a_precision_is_not_taken_for_pandas_own():
    percent = functools.partial(lambda share, precision: f"{share:.{precision}%}", precision=0)
    assert table_of(pd.DataFrame({"v": [1]}, [0.25]).style.format_index(percent)).rows == [["25%", 1]]


def test_a_styler_too_large_to_draw_has_its_labels():
    table = table_of(pd.DataFrame({"a": range(60_000)}).style.relabel_index(["Count"], axis=1))
    assert (names(table), table.last_rows[-1]) == (["Count"], [59_999])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(("count", "first_of_last"), [(100, 100), (102, 100), (300, 295)])
def test_a_preview_has_the_last_rows(make, count, first_of_last):
    table = table_of(make({"n": list(range(count))}))
    assert (len(table.rows), table.last_rows) == (100, [[n] for n in range(first_of_last, count)])


def test_rows_past_the_first_hundred_from_r_are_the_last():
    column = {"name": "n", "type": "integer", "values": [str(n) for n in [*range(100), 298, 299]]}
    shape = {"shown_rows": 102, "total_rows": 300, "total_columns": 1, "index_columns": 0}
    table = table_from_r({"columns": [column], **shape})
    assert (table["rows"][-1], table["last_rows"], table["truncated"]) == ([99], [[298], [299]], True)


@pytest.mark.parametrize(
    ("array", "columns", "rows"),
    [
        (np.array([0.1, np.nan], "f4"), {"value": "float"}, [[0.1], [None]]),
        (np.array([[1, 2], [3, 4]], ">i2").T, {"0": "integer", "1": "integer"}, [[1, 3], [2, 4]]),
        (np.ma.array([1, 2], mask=[0, 1]), {"value": "integer"}, [[1], [None]]),
        (np.ma.array([(1, "a")], dtype="i4,U1", mask=[(0, 1)]), {"f0": "integer", "f1": "string"}, [[1, None]]),
        (np.array([([1, 2],)], [("at", "i4", 2)]), {"at": "object"}, [["[1, 2]"]]),
        (np.array(["2024-02", "NaT"], "M8[M]"), {"value": "date"}, [["2024-02-01"], [None]]),
        (np.array(["2024-02-03T04"], "M8[h]"), {"value": "datetime"}, [["2024-02-03T04:00:00"]]),
        (np.array([3], "m8[10m]"), {"value": "duration"}, [["P0DT0H30M0S"]]),
        (np.array([2], "m8[Y]"), {"value": "string"}, [["2 years"]]),
        (np.array([None, 2**70]), {"value": "integer"}, [[None], [str(2**70)]]),
    ],
)
def test_an_array_is_a_table(array, columns, rows):
    table = table_of(array)
    assert ({one.name: one.type for one in table.columns}, table.rows, table.origin) == (columns, rows, "numpy")


def test_other_arrays_stay_text():
    class Metres(np.ndarray):
        pass

    assert [table_of(one) for one in (np.array(1), np.zeros((1, 1, 1)), np.zeros(2).view(Metres))] == [None] * 3


def test_an_array_is_fetched_as_it_was_displayed():
    array = np.arange(6000).reshape(300, 20)
    table = table_of(array)
    array[:] = 0
    assert (table.total_rows, table.total_columns, table.truncated) == (300, 20, True)
    assert page_of(table, offset=299, column_offset=18).rows == [[5998, 5999]]
    assert downloaded(table)["1"] == list(range(1, 6000, 20))


@pytest.mark.parametrize(("size", "is_kept"), [(8, True), (2**18, True), (2**21 + 8, False)])
@pytest.mark.parametrize("wrapped", [np.asarray, xr.DataArray, lambda array: xr.DataArray(array.reshape(-1, 2))])
def test_displaying_an_array_leaves_it_free_to_change(size, is_kept, wrapped):
    array = np.ones(size)
    table = table_of(wrapped(array))
    array[:] = 7
    gc.collect(0)
    array.resize(size + 1)
    assert (table.rows[0][-1], bool(table.handle)) == (1, is_kept)
    assert not is_kept or page_of(table, offset=table.total_rows - 1).rows[0][-1] == 1


def test_an_array_of_objects_over_the_budget_is_neither_kept_nor_watched(monkeypatch):
    monkeypatch.setattr(HANDLES, "budget_bytes", 2**20)
    array = np.array(["x" * 2**21], dtype=object)
    table = table_of(array)
    array.resize(2)
    assert table.handle is None


def test_a_data_array_of_two_dimensions_is_a_matrix():
    table = table_of(GRID.assign_coords(country="NO").assign_attrs(units="kg"))
    assert (names(table), table.rows) == (["shop", "7", "8", "9"], [["p", 1, 2, 3], ["q", 4, 5, 6]])
    assert (table.caption, table.column_axis) == ("sold", ["year"])
    assert table.notes == ["Dimensions: shop (2), year (3)", "country = NO", "units: kg"]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=3, max_size=3), st.permutations("abc"), st.integers(1, 3), st.booleans())
def test_a_dataset_has_the_rows_that_xarray_gives_it(shape, order, count, is_stacked):
    first = xr.DataArray(np.arange(np.prod(shape)).reshape(shape), dims=list("abc"))
    second = first.transpose(*order).sum(order[count:]) / 2
    data = xr.Dataset({"first": first, "second": second}, {"a": list("xyz")[: shape[0]]})
    data = data.stack(both=("b", "c")) if is_stacked else data
    expected = data.unstack().to_dataframe(dim_order=list("abc")).reset_index()
    assert downloaded(table_of(data)) == expected.to_dict("list")


def test_variables_over_unrelated_dimensions_are_not_multiplied():
    table = table_of(xr.Dataset({"sold": GRID, "age": ("clerk", [30, 40])}))
    assert [(names(one), one.total_rows) for one in (table, *table.related)] == [
        (["shop", "year", "sold"], 6),
        (["clerk", "age"], 2),
    ]


def test_lazy_data_is_not_loaded():
    class Remote(BackendArray):
        shape, dtype = (5,), np.dtype(float)

        def __getitem__(self, key):
            raise AssertionError("it was loaded")

    data = xr.Dataset({"far": xr.Variable("x", LazilyIndexedArray(Remote())), "near": ("x", np.arange(5))})
    assert tables_in(data, "") == tables_in(data["far"], "") == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["summary", "summary2"])
def test_a_summary_keeps_every_table_and_note(method):
    table = table_of(getattr(fitted(), method)())
    model, residuals = (dict(one.rows) for one in table.related)
    assert [row[:2] for row in table.rows] == [["const", pytest.approx(0, abs=1e-9)], ["x1", pytest.approx(1.1)]]
    assert (model["Model"], model["No. Observations"], model["R-squared"]) == ("OLS", 4, 0.896)
    assert (residuals["Durbin-Watson"], table.caption is not None) == (2.9, True)
    assert table.notes[1].startswith("[1] Standard Errors assume")
    assert dict(page_of(table.related[0]).rows) == model


def test_each_outcome_of_a_multinomial_model_has_a_table():
    table = table_of(MNLogit([0, 0, 0, 0, 1, 1, 2], np.ones(7)).fit(disp=False).summary())
    outcomes = {names(one)[0]: one.rows[0][1] for one in (table, table.related[-1])}
    assert outcomes == {"y=1": round(np.log(2 / 4), 4), "y=2": round(np.log(1 / 4), 4)}


def test_a_summarys_blank_lines_are_no_tables():
    summary = Summary()
    summary.add_dict({"": ""})
    summary.add_df(FRAME)
    table = table_of(summary)
    assert (table.rows, table.related) == ([["0", 10], ["1", 20], ["2", 30]], [])


def test_a_simple_table_keeps_text_that_is_not_quite_a_number():
    table = table_of(SimpleTable([["007", " 1.50"], ["8", ""]], ["code", "rate"], ["a", "b"], title="Rates"))
    assert (table.rows, table.caption) == ([["a", "007", 1.5], ["b", "8", None]], "Rates")


@pytest.mark.parametrize("value", [np.arange(3), np.arange(5000), SimpleTable([[1]], ["a"])])
def test_only_the_table_is_added_to_what_jupyter_and_e2b_give(value):
    result = result_of(value)
    assert (result.kind, result.mime) == ("table", DisplayFormatter().format(value)[0])
    assert ("data" in e2b_result_of(result), lacks_data(result)) == (False, False)
