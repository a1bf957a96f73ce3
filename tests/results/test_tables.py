import datetime
import decimal

import pandas as pd
import pytest

from firecell import Sandbox
from support import only_result

IMPORTS = "import datetime, decimal, numpy as np, pandas as pd"


@pytest.fixture(scope="module")
def table_of(backend):
    with Sandbox(backend=backend) as box:
        box.run(IMPORTS)
        yield lambda code: only_result(box, code).table


def names(table):
    return [column.name for column in table.columns]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ("['a', None]", "string", ["a", None]),
        ("[True, False]", "boolean", [True, False]),
        ("pd.array([True, None])", "boolean", [True, None]),
        ("pd.array([1, None])", "integer", [1, None]),
        ("[2**53, 2**60 + 1]", "integer", [2**53, str(2**60 + 1)]),
        ("[-(2**70), 1]", "integer", [str(-(2**70)), 1]),
        ("[0.1, np.nan, np.inf, -np.inf]", "float", [0.1, None, "Infinity", "-Infinity"]),
        ("np.array([0.1], dtype='float32')", "float", [0.1]),
        ("pd.to_datetime(['2024-01-02 03:04', None])", "datetime", ["2024-01-02T03:04:00", None]),
        ("[pd.Timestamp('2024-07-01', tz='Europe/Paris')]", "datetime", ["2024-07-01T00:00:00+02:00"]),
        ("[datetime.date(2024, 2, 29), pd.NaT]", "date", ["2024-02-29", None]),
        ("[datetime.time(1, 2)]", "time", ["01:02:00"]),
        ("pd.to_timedelta(['1 days 2s', None])", "duration", ["P1DT0H0M2S", None]),
        ("[decimal.Decimal('1.10'), None]", "decimal", ["1.10", None]),
        ("pd.Categorical(['b', None])", "category", ["b", None]),
        ("pd.to_timedelta(['-1.5s'])", "duration", ["-P0DT0H0M1.5S"]),
        ("[datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 2)]", "object", ["2024-01-01", "2024-01-02T00:00:00"]),
        ("[1, 'a', [2]]", "object", [1, "a", "[2]"]),
    ],
)
def test_columns_have_true_types_and_exact_values(table_of, values, kind, expected):
    table = table_of(f"pd.DataFrame({{'v': {values}}})")
    assert (table.columns[0].type, [value for (value,) in table.rows]) == (kind, expected)
    assert len(table.to_pandas()) == len(expected)


def test_to_pandas_restores_the_types(table_of):
    source = """pd.DataFrame({
        'text': ['a', None], 'big': [2**60 + 1, 2], 'gaps': pd.array([1, None]), 'real': [float('inf'), None],
        'flag': [True, False], 'day': [datetime.date(2024, 1, 2), None], 'money': [decimal.Decimal('1.10'), None],
        'zoned': pd.to_datetime(['2024-07-01', None]).tz_localize('Europe/Paris'),
        'naive': pd.to_datetime(['2024-07-01', None]), 'kind': pd.Categorical(['x', 'y']),
        'span': pd.to_timedelta(['-1 days 2s', None]),
    })"""
    expected = eval(source, {"pd": pd, "datetime": datetime, "decimal": decimal})
    restored = table_of(source).to_pandas()
    assert [dtype.kind for dtype in restored.dtypes] == [dtype.kind for dtype in expected.dtypes]
    pd.testing.assert_frame_equal(restored.astype(expected.dtypes), expected)
    assert restored["big"][0] == 2**60 + 1
    assert str(restored["zoned"].dt.tz) == "Europe/Paris"


@pytest.mark.parametrize(
    ("code", "columns", "rows", "index_columns"),
    [
        ("pd.DataFrame({'a': [5, 6]})", ["a"], [[5], [6]], 0),
        ("pd.DataFrame({'a': [5, 6]}).iloc[1:]", ["index", "a"], [[1, 6]], 1),
        ("pd.DataFrame({'a': [5], 'b': [6]}).set_index('a')", ["a", "b"], [[5, 6]], 1),
        ("pd.Series([7], index=['x'])", ["index", "value"], [["x", 7]], 1),
        ("pd.DataFrame([[1, 2]], columns=['a', 'a'])", ["a", "a"], [[1, 2]], 0),
        ("pd.DataFrame({'g': ['x']}).groupby('g').g.count()", ["g_index", "g"], [["x", 1]], 1),
        ("pd.DataFrame(columns=['a'])", ["a"], [], 0),
        ("pd.DataFrame()", [], [], 0),
    ],
)
def test_an_index_that_says_something_leads(table_of, code, columns, rows, index_columns):
    table = table_of(code)
    assert (names(table), table.rows, table.index_columns, table.truncated) == (columns, rows, index_columns, False)
    assert list(table.to_pandas().columns) == columns


@pytest.mark.parametrize(
    ("zone", "name"),
    [
        ("'Asia/Tokyo'", "Asia/Tokyo"),
        ("'UTC'", "UTC"),
        ("tz.tzoffset('x', 7200)", "+02:00"),
        ("tz.tzlocal()", "UTC"),
    ],
)
def test_a_timezone_means_the_same_on_any_machine(table_of, zone, name):
    table = table_of(f"from dateutil import tz; pd.Series([pd.Timestamp(0, tz='UTC').tz_convert({zone})])")
    assert table.columns[0].timezone == name
    assert table.to_pandas()["value"][0] == pd.Timestamp(0, tz="UTC")


def test_hierarchies_keep_both_levels(table_of):
    table = table_of(
        "pd.DataFrame({'a': ['x', 'x'], 'b': [1, 1], 'v': [3, 4]}).groupby(['a', 'b']).agg(['min', 'max'])"
    )
    assert (names(table), table.rows) == (["a", "b", "v.min", "v.max"], [["x", 1, 3, 4]])
    assert table.columns[2].levels == ["v", "min"]


@pytest.mark.parametrize(("rows", "columns"), [(10, 10_000), (2_000_000, 5)])
def test_a_huge_frame_gives_a_preview_with_its_true_shape(table_of, rows, columns):
    table = table_of(f"pd.DataFrame(np.zeros(({rows}, {columns})))")
    assert (table.total_rows, table.total_columns, table.truncated) == (rows, columns, True)
    with pytest.warns(UserWarning, match="preview"):
        assert table.to_pandas().shape == (min(rows, 100), min(columns, 100))


def test_a_long_cell_is_clipped_and_declared(table_of):
    table = table_of("pd.DataFrame({'a': ['x' * 5000]})")
    assert (table.rows, table.truncated) == ([["x" * 999 + "…"]], True)
