import pytest

from support import stdout_of


def described(box):
    return {
        one.name: (one.type, one.shape, one.dtype or (one.columns and [(c.name, c.type) for c in one.columns]))
        for one in box.variables()
    }


def test_variables_have_their_types_shapes_and_columns(any_box):
    assert any_box.variables() == []
    any_box.run(
        "import numpy as np, pandas as pd, pyarrow as pa\n"
        "count, _private, open, words, grid = 1, 2, 3, ['a', 'b'], np.zeros((2, 3), 'float32')\n"
        "frame = pd.DataFrame({'day': pd.to_datetime(['2024-01-01']), 'mixed': [b'']}, pd.Index(['a'], name='key'))\n"
        "series, arrow = pd.Series([1.5], name='eur'), pa.table({'n': [1, 2]})\n"
        "def double(x): ...\n"
        "frame"
    )
    assert described(any_box) == {
        "arrow": ("pyarrow.Table", [2, 1], [("n", "integer")]),
        "count": ("int", None, None),
        "double": ("function", None, None),
        "frame": ("pandas.DataFrame", [1, 2], [("key", "string"), ("day", "datetime"), ("mixed", "binary")]),
        "grid": ("numpy.ndarray", [2, 3], "float32"),
        "open": ("int", None, None),
        "series": ("pandas.Series", [1], [("eur", "float")]),
        "words": ("list", [2], None),
    }
    assert (any_box.run("_.shape").results[0].text, len(any_box.executions.list())) == ("(1, 2)", 2)


def test_sparse_and_categorical_arrays_have_shapes(box):
    stdout_of(box, "import pandas as pd, scipy.sparse as sp\ngrid, kinds = sp.eye(2, 3), pd.Categorical(['a'])")
    assert [(one.shape, one.dtype) for one in box.variables()] == [([2, 3], "float64"), ([1], "category")]


def test_listing_runs_no_query_and_none_of_the_users_code(box):
    stdout_of(
        box,
        """
import duckdb, polars as pl
calls = []
class Proxy:
    def __getattribute__(self, name): calls.append(name)
    def __len__(self): calls.append('len')
    def __repr__(self): calls.append('repr')
class Rows(list):
    def __len__(self): calls.append('len')
proxy, rows, numbers = Proxy(), Rows([1]), (calls.append(n) for n in range(3))
eager = pl.DataFrame({'n': [1]})
lazy = eager.lazy().map_batches(calls.append)
duckdb.sql('create sequence runs')
query = duckdb.sql("select nextval('runs') as run, 'a' as word")
with duckdb.connect() as connection: closed = connection.sql('select 1')
""",
    )
    found = described(box)
    assert found["query"] == ("duckdb.DuckDBPyRelation", [None, 2], [("run", "integer"), ("word", "string")])
    assert found["lazy"] == ("polars.LazyFrame", [None, None], None)
    assert found["eager"] == ("polars.DataFrame", [1, 1], [("n", "integer")])
    assert (found["proxy"], found["rows"]) == (("Proxy", None, None), ("Rows", [1], None))
    assert {"closed", "numbers"} <= found.keys()
    assert stdout_of(box, "print(calls, query.fetchall())") == "[] [(1, 'a')]"


def test_a_listing_waits_for_earlier_cells_and_declares_its_cut(box):
    box.submit("import time; time.sleep(0.2); globals().update({f'v{n}': n for n in range(2500)})")
    with pytest.warns(UserWarning, match="first 2,000 of 2,500"):
        assert len(box.variables()) == 2000
