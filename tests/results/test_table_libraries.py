"""What goes into each table library is what comes back, by preview, page and file."""

import csv
import datetime
import decimal
import io
import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firecell import Column, RequestTooLarge, Sandbox, Table, TableNotFound
from support import only_result, stdout_of

SHOWN = {
    "pandas": "data.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), "
    "pa.int8(): pd.Int8Dtype(), pa.bool_(): pd.BooleanDtype()}.get)",
    "pandas on Arrow": "data.to_pandas(types_mapper=pd.ArrowDtype)",
    "polars": "pl.from_arrow(data)",
    "pyarrow": "data",
    "duckdb": "duckdb.from_arrow(data)",
}
MOMENTS = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
KINDS = [
    ("integer", pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    ("integer", pa.uint64(), st.integers(0, 2**64 - 1)),
    ("integer", pa.int8(), st.integers(-128, 127)),
    ("float", pa.float64(), st.floats(allow_nan=False)),
    ("float", pa.float32(), st.floats(allow_nan=False, width=32)),
    ("boolean", pa.bool_(), st.booleans()),
    ("string", pa.string(), st.text(max_size=12)),
    ("binary", pa.binary(), st.binary(max_size=12)),
    ("date", pa.date32(), st.dates()),
    ("time", pa.time64("us"), st.times()),
    ("datetime", pa.timestamp("us"), MOMENTS),
    ("datetime", pa.timestamp("us", "Europe/Paris"), MOMENTS),
    ("duration", pa.duration("us"), st.timedeltas(datetime.timedelta(-9999), datetime.timedelta(9999))),
    ("decimal", pa.decimal128(20, 4), st.decimals(-(10**15), 10**15, places=4)),
]


@pytest.fixture(scope="module")
def box(backend):
    with Sandbox(backend=backend) as sandbox:
        stdout_of(sandbox, "import datetime, decimal, duckdb, numpy as np, pandas as pd, polars as pl, pyarrow as pa")
        yield sandbox


@st.composite
def tables(draw):
    """A column has at least one value, since pandas keeps no type for one of missing objects."""
    height = draw(st.integers(0, 5))
    kinds = draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=8))
    columns = [
        pa.array([*draw(st.lists(st.none() | values, min_size=height, max_size=height)), draw(values)], kind)
        for _, kind, values in kinds
    ]
    names = [f"{draw(st.text('aé 字', max_size=3))}{place}" for place in range(len(kinds))]
    return pa.table(columns, names), [name for name, _, _ in kinds]


def comparable(values):
    """Python compares times in two zones as unequal during an hour that occurs twice."""
    present = (None if pd.isna(value) else value for value in values)
    return [one.astimezone(datetime.UTC) if getattr(one, "tzinfo", None) else one for one in present]


@pytest.mark.parametrize("library", SHOWN)
@settings(max_examples=20)
@given(case=tables(), offset=st.integers(0, 7), limit=st.integers(1, 7))
def test_generated_tables_come_back_as_they_went_in(box, library, case, offset, limit):
    data, types = case
    with pa.ipc.new_file(sink := io.BytesIO(), data.schema) as writer:
        writer.write_table(data)
    box.files.write("data.arrow", sink.getvalue())
    table = only_result(box, f"data = pa.ipc.open_file('data.arrow').read_all()\n{SHOWN[library]}").table

    assert [(column.name, column.type) for column in table.columns] == list(zip(data.column_names, types, strict=True))
    assert (table.total_rows, table.total_columns, table.truncated) == (*data.shape, False)
    assert all(abs(value) <= 2**53 for row in table.rows for value in row if type(value) is int)
    assert box.tables.page(table, offset=offset, limit=limit).rows == table.rows[offset : offset + limit]
    restored, stored = table.to_pandas(), pq.read_table(io.BytesIO(box.tables.read(table)))
    for name in data.column_names:
        expected = comparable(data[name].to_pylist())
        assert comparable(restored[name].tolist()) == expected
        assert comparable(stored[name].to_pylist()) == expected


@pytest.mark.parametrize(
    ("code", "kind", "values"),
    [
        ("pl.Series([2**100, None], dtype=pl.Int128)", "integer", [str(2**100), None]),
        ("pl.Series([range(2)], dtype=pl.Object)", "object", ["range(0, 2)"]),
        ("pl.Series([float('nan'), None, -float('inf')])", "float", [None, None, "-Infinity"]),
        ("pl.Series(['b', None], dtype=pl.Categorical)", "category", ["b", None]),
        ("pl.Series([[1, None], None])", "list", ["[1, null]", None]),
        ("pl.Series([{'d': datetime.date(2024, 1, 2)}])", "struct", ['{"d": "2024-01-02"}']),
        ("pl.Series([1], dtype=pl.Int64).cast(pl.Time)", "time", ["00:00:00.000000001"]),
        ("pl.Series([None])", "object", [None]),
        ("pa.record_batch({'v': pa.array(['a'], pa.string_view())})", "string", ["a"]),
        ("pa.table({'v': pa.array(np.array([0.5], 'float16'))})", "float", [0.5]),
        ("pa.table({'v': pa.array([2**40], pa.timestamp('s'))})", "datetime", ["36812-02-20T00:36:16"]),
        ("pa.table({'v': pa.array([1], pa.timestamp('ns'))})", "datetime", ["1970-01-01T00:00:00.000000001"]),
        ("pa.table({'v': pa.compute.run_end_encode(pa.array([7, 7]))})", "integer", [7, 7]),
        ("duckdb.sql('select sum(range) from range(4)')", "integer", [6]),
        ("duckdb.sql(\"select 'infinity'::date\")", "date", ["Infinity"]),
        ("duckdb.sql('select interval 36 hour')", "duration", ["P1DT12H0M0S"]),
        ("duckdb.sql('select interval 2 month')", "object", ["P2M0DT0S"]),
        ("duckdb.sql(\"select '101'::bit\")", "string", ["101"]),
        ("duckdb.sql(\"select map {'a': 1}\")", "list", ['[{"key": "a", "value": 1}]']),
        ("duckdb.sql('select union_value(n := 2)')", "object", [2]),
        ("duckdb.sql('select 0::decimal(12, 9)')", "decimal", ["0.000000000"]),
        (f"duckdb.sql('select {2**128 - 1}::uhugeint')", "integer", [str(2**128 - 1)]),
        ("duckdb.sql('select 1 where false')", "integer", []),
        ("pd.Series(pd.period_range('2024-01', periods=1, freq='M'))", "object", ["2024-01"]),
        ("pd.Series(pd.cut([1], [0, 2, 4]))", "category", ["(0, 2]"]),
        ("pd.Series(pd.arrays.SparseArray([0, 3]))", "integer", [0, 3]),
        ("pd.Series([1 + 2j])", "object", ["(1+2j)"]),
        ("pd.Series([np.nan, pd.NA, None, np.inf], dtype=object)", "float", [None, None, None, "Infinity"]),
        ("pd.Series(['a\\ud800'], dtype=object)", "string", ["a?"]),
        ("pd.Series([[1], [2, 3]])", "object", ["[1]", "[2, 3]"]),
        ("pd.Series([(1,), {'a': [set(), {2}]}, ()])", "object", ["(1,)", "{'a': [set(), {2}]}", "()"]),
        ("pd.Series([np.array([['a']]), np.float32([0.1]), np.ones(0)])", "object", ["[['a']]", "[0.1]", "[]"]),
        ("pd.Series(['a', 'b']).groupby([0, 0]).unique().reset_index(drop=True)", "object", ["['a', 'b']"]),
        ("pd.DataFrame({'v': [1.25], 'w': 2}).style.format('{:.0f}').hide(['w'], axis=1)", "float", [1.25]),
        ("pd.DataFrame({'v': [1, 2]}, ['a', 'b']).style.hide(['a']).hide()", "integer", [2]),
    ],
)
def test_a_librarys_own_types_are_true_and_can_be_downloaded(box, code, kind, values):
    table = only_result(box, code).table
    assert ([column.type for column in table.columns], table.rows) == ([kind], [[value] for value in values])
    lines = list(csv.reader(io.StringIO(box.tables.read(table, "csv").decode("utf-8-sig"))))
    stored = pq.read_table(io.BytesIO(box.tables.read(table)))
    assert (len(table.to_pandas()), len(stored), len(lines) - 1) == (len(values),) * 3


def test_to_pandas_restores_widths_units_and_the_order_of_categories(box):
    source = """pd.DataFrame({
        'small': np.array([1, 2], 'int8'), 'huge': np.array([1, 2**64 - 1], 'uint64'), 'single': np.float32(0.1),
        'nullable': pd.array([2**60 + 1, None]), 'full': pd.array([1, 2], 'UInt16'), 'real': pd.array([1.5, None]),
        'flag': pd.array([True, False]), 'text': pd.array(['a', None], 'string'), 'plain': ['a', None],
        'size': pd.Categorical(['L', None], ['S', 'M', 'L'], ordered=True),
        'second': np.array(['2024-01-01', 'NaT'], 'M8[s]'), 'never': np.array(['NaT', 'NaT'], 'M8[us]'),
        'nano': pd.to_datetime([1, 2]).tz_localize('Asia/Kolkata'), 'span': np.array([-1, 2], 'm8[ms]'),
    })"""
    expected = eval(source, {"pd": pd, "np": np})
    table = only_result(box, source).table
    pd.testing.assert_frame_equal(table.to_pandas(), expected)
    assert box.tables.page(table, offset=2).to_pandas().dtypes.equals(expected.dtypes)
    assert pd.read_parquet(io.BytesIO(box.tables.read(table)))["nullable"][0] == 2**60 + 1


@pytest.mark.parametrize(
    "code",
    [
        "pd.DataFrame({'n': range(2_000_000)})",
        "pd.DataFrame({'n': range(2_000_000)}).style",
        "pl.DataFrame({'n': np.arange(2_000_000)})",
        "pa.table({'n': np.arange(2_000_000)})",
        "duckdb.sql('select range as n from range(2000000)')",
    ],
)
def test_a_long_table_has_its_true_shape_and_its_last_page(box, code):
    table = only_result(box, code).table
    assert (len(table.rows), table.total_rows, table.total_is_lower_bound) == (100, 2_000_000, False)
    last = box.tables.page(table, offset=1_999_998).to_pandas()
    assert last["n"].to_dict() == {1_999_998: 1_999_998, 1_999_999: 1_999_999}


def test_an_endless_query_is_shown_without_being_counted(box):
    result = only_result(box, "duckdb.sql('from range(1000000000000000)')")
    assert (result.table.total_is_lower_bound, result.table.rows[99]) == (True, [99])
    assert "at least" in result.text
    assert box.tables.page(result.table, offset=20_000, limit=1).rows == [[20_000]]
    with pytest.raises(RequestTooLarge, match="write it to a file"):
        box.tables.read(result.table)


def test_only_the_users_own_run_of_a_query_shows_duckdbs_progress_bar(box):
    stdout_of(box, "eager = duckdb.connect(); _ = eager.execute('set progress_bar_time = 0')")
    *bars, result = box.run("eager.sql('from range(20_000_000)')").results
    assert result.table.total_rows >= 10_000
    assert len(bars) <= 1


def test_a_short_query_runs_once_and_a_bad_one_fails_its_cell(box):
    table = only_result(box, "duckdb.sql('create sequence runs'); duckdb.sql(\"select nextval('runs')\")").table
    assert table.rows == box.tables.page(table).rows == [[1]]
    assert only_result(box, "duckdb.sql(\"select nextval('runs')\")").table.rows == [[2]]
    assert "no good" in box.run("duckdb.sql(\"select error('no good')\")").error.message


def test_displaying_a_query_leaves_an_open_transaction_usable(box):
    run = box.run(
        "with duckdb.connect() as connection:\n"
        "    connection.begin()\n"
        "    connection.sql(\"create table t as select if(range < 3000000, '1', 'x') as s from range(3000001)\")\n"
        "    display(connection.sql('from t where s::int = 1'))\n"
        "    connection.commit()\n"
        "    print(connection.sql('select count(*) from t').fetchall())"
    )
    assert (run.status, run.stdout, run.results[0].table.total_is_lower_bound) == ("ok", "[(3000001,)]\n", True)


def test_a_query_that_shrinks_while_it_is_counted_has_no_exact_count(box):
    table = only_result(
        box,
        "calls = iter(range(10**9))\n"
        "duckdb.create_function('is_early', lambda n: next(calls) < 11_000, ['BIGINT'], 'BOOLEAN', side_effects=True)\n"
        "duckdb.sql('from range(12000) where is_early(range)')",
    ).table
    assert (table.total_rows, table.total_is_lower_bound) == (10_001, True)


def test_a_query_that_cannot_run_again_is_not_found(box):
    table = only_result(box, "with duckdb.connect() as connection: display(connection.sql('from range(20000)'))").table
    with pytest.raises(TableNotFound, match="closed"):
        box.tables.page(table)


def test_an_interrupted_query_is_not_run_again(box):
    """DuckDB does not always notice a real signal, so its report of one is raised here."""
    run = box.run(
        "from unittest.mock import patch\n"
        "with patch.object(duckdb.DuckDBPyRelation, 'to_arrow_table', side_effect=RuntimeError('Query interrupted')):\n"
        "    display(duckdb.sql('select 1'))"
    )
    assert (run.error.name, run.results) == ("KeyboardInterrupt", [])


def test_a_styler_with_added_rows_stays_html(box):
    result = only_result(box, "part = pd.DataFrame({'a': [111, 222]}); part.style.concat(part.agg(['sum']).style)")
    assert (result.kind, "333" in result.mime["text/html"]) == ("html", True)


def test_a_huge_nested_value_is_clipped(box):
    table = only_result(box, "pl.DataFrame({'n': np.arange(5_000_000)}).select(pl.col('n').implode())").table
    assert (table.rows, table.cut_values) == ([[json.dumps(list(range(999)))[:999] + "…"]], 1)


@pytest.mark.parametrize("wrapped", ["vector", "[vector]"])
def test_an_array_in_a_cell_is_exact_or_declared_cut(box, wrapped):
    table = only_result(box, f"vector = np.arange(1536) / 7; pd.Series([{wrapped}])").table
    text = json.dumps(eval(wrapped, {"vector": [n / 7 for n in range(1536)]}))
    assert (table.rows, table.cut_values) == ([[text[:999] + "…"]], 1)
    assert box.tables.page(table).rows == [[text]]
    assert box.tables.read(table, "csv").decode().splitlines()[1] == f'"{text}"'


def test_a_column_of_objects_is_judged_beyond_the_rows_shown(box):
    table = only_result(box, "pd.Series([*range(500), decimal.Decimal(1), 'end'])").table
    assert table.columns[0].type == "object"
    assert pq.read_table(io.BytesIO(box.tables.read(table)))["value"].to_pylist()[-3:] == ["499", "1", "end"]


def test_objects_of_one_kind_keep_their_type_in_parquet(box):
    code = "pd.DataFrame({'m': [None] * 140_000 + [decimal.Decimal('10.5')], 'n': [1] * 140_000 + [0.5]}, dtype=object)"
    stored = pq.read_table(io.BytesIO(box.tables.read(only_result(box, code).table)))
    assert stored.slice(140_000).to_pylist() == [{"m": decimal.Decimal("10.5"), "n": 0.5}]
    assert math.fsum(stored["n"].to_pylist()) == 140_000.5


@pytest.mark.parametrize(
    ("values", "is_text"),
    [
        ("[[datetime.date(2020, 1, 1)], [datetime.datetime(2020, 1, 1, 5)]]", True),
        ("[{'a': [1.5]}, {'a': [True]}]", True),
        ("[['a'], [b'b']]", True),
        ("[{'a': [1.5, None], 'b': 'x'}, {'a': [], 'b': None}]", False),
    ],
)
def test_parquet_coerces_nothing_inside_lists_and_dicts(box, values, is_text):
    stored = pq.read_table(io.BytesIO(box.tables.read(only_result(box, f"pd.Series({values})").table)))
    assert stored["value"].to_pylist() == [str(one) if is_text else one for one in eval(values)]


def test_reading_a_table_prints_nothing_and_cannot_fail_the_cell(box):
    stdout_of(
        box,
        "class Loud:\n"
        "    def __str__(self): print('noise'); display('noise'); raise ValueError\n"
        "loud = pd.DataFrame({'v': [1] * 50 + [Loud()] + [1] * 50})\n"
        "before = set(globals())",
    )
    run = box.run("display(loud); print(sorted(name for name in set(globals()) - before if name[0] != '_'))")
    assert (run.status, run.stdout, run.stderr) == ("ok", "['before']\n", "")
    assert [result.table.rows[50] for result in run.results] == [["<unprintable Loud>"]]


@pytest.mark.parametrize("zone", ["Europe", "../up", "x" * 300], ids=["folder", "outside", "long"])
def test_a_zone_that_a_sandbox_made_up_leaves_the_values_as_text(zone):
    columns, rows = [Column(name="at", type="datetime", timezone=zone)], [["2024-01-01T00:00:00+00:00"]]
    table = Table(columns=columns, rows=rows, total_rows=1, total_columns=1, index_columns=0, truncated=False)
    assert table.to_pandas()["at"].tolist() == rows[0]
