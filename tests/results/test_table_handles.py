"""Paging and downloading a displayed table, and the memory that this may hold."""

import asyncio
import contextlib
import csv
import io
import os
import subprocess
import sys

import pandas as pd
import pytest

from firecell import AsyncSandbox, InvalidRequest, RequestTooLarge, Sandbox, SandboxFailed, TableNotFound
from support import only_result, stdout_of, wait_for

IMPORTS = "import numpy as np, pandas as pd, pyarrow as pa\n"


def test_a_table_is_paged_and_downloaded_as_it_was_shown(any_box, tmp_path):
    code = "frame = pd.DataFrame({'n': range(2500)}, pd.Index([f'r{n}' for n in range(2500)], name='row')); frame"
    table = only_result(any_box, IMPORTS + code).table
    stdout_of(any_box, "frame.loc['r0', 'n'] = -1; frame.drop('r1', inplace=True); del frame")
    expected = pd.DataFrame({"row": [f"r{n}" for n in range(2500)], "n": range(2500)})

    pages = [any_box.tables.page(table.handle, offset=offset).to_pandas() for offset in range(0, 4000, 1000)]
    assert [len(page) for page in pages] == [1000, 1000, 500, 0]
    pd.testing.assert_frame_equal(pd.concat(pages[:3]), expected)
    for name, read in (("all.parquet", pd.read_parquet), ("all.CSV", pd.read_csv)):
        any_box.tables.download(table, tmp_path / name)
        pd.testing.assert_frame_equal(read(tmp_path / name), expected)
    assert any_box.run("1").execution_count == 3


def test_the_async_sandbox_has_the_same(where, tmp_path):
    async def use():
        async with AsyncSandbox(**where) as box:
            table = (await box.run(IMPORTS + "numbers = pd.Series([4, 5]); numbers")).results[0].table
            await box.tables.download(table, tmp_path / "saved", "csv")
            page, names = await box.tables.page(table, offset=1), [one.name for one in await box.variables()]
            return page.rows, names, await box.tables.read(table, "csv")

    assert asyncio.run(use()) == ([[5]], ["numbers"], (tmp_path / "saved").read_bytes())


def test_bad_requests_are_named(any_box, tmp_path):
    result = only_result(any_box, IMPORTS + "pd.Series([1])")
    for handle in ("tb0", "", "../x"):
        with pytest.raises(TableNotFound):
            any_box.tables.page(handle)
    for words, call in {
        "offset": lambda: any_box.tables.page(result.table, offset=-1),
        "limit": lambda: any_box.tables.page(result.table, limit=10_001),
        "format": lambda: any_box.tables.read(result.table, "xlsx"),
        "neither": lambda: any_box.tables.download(result.table, tmp_path / "a.xlsx"),
        "not Result": lambda: any_box.tables.page(result),
    }.items():
        with pytest.raises(InvalidRequest, match=words):
            call()
    any_box.restart()
    with pytest.raises(TableNotFound, match="display it again"):
        any_box.tables.download(result.table, tmp_path / "gone.csv")
    assert list(tmp_path.iterdir()) == []


def test_wide_tables_and_long_values_are_paged_within_bounds(box):
    wide = only_result(box, IMPORTS + "pd.DataFrame(np.arange(1200).reshape(1, -1), ['r'])").table
    pages = [box.tables.page(wide, column_offset=start) for start in (0, 500, 1000, 1500)]
    assert [value for page in pages for value in page.rows[0]] == ["r", *range(1200)]
    assert [page.index_columns for page in pages] == [1, 0, 0, 0]

    long = only_result(box, "pd.Series(['x' * 200_000] * 50)").table
    page = box.tables.page(long)
    assert (len(page.rows), page.cut_values, len(page.rows[0][0])) == (20, 20, 100_000)
    with pytest.warns(UserWarning, match="20 values"):
        page.to_pandas()
    assert pd.read_parquet(io.BytesIO(box.tables.read(long)))["value"].str.len().tolist() == [200_000] * 50

    heavy = only_result(box, "pd.DataFrame([['字' * 1000] * 100] * 100)").table
    assert (len(heavy.rows), heavy.total_rows, heavy.truncated) == (20, 100, True)


def test_punctuation_in_values_does_not_make_a_table_too_complex(box):
    value = '[{\\",' * 200
    table = only_result(box, IMPORTS + f"pd.DataFrame([[{value!r}] * 10] * 100)").table
    assert table.rows == box.tables.page(table).rows == [[value] * 10] * 100


def test_text_in_a_csv_cannot_run_as_a_formula(box):
    texts = ["=1+1", "+x", "-x", "@SUM(A1)", "\t=1", " =1", 'a,"b"\nc', "é字", "a=b"]
    code = f"texts = {texts}\npd.DataFrame({{'=head': texts, 'kind': pd.Categorical(texts), 'n': -1.5, "
    code += "'mixed': [-2, *texts[1:]]})"
    content = box.tables.read(only_result(box, IMPORTS + code).table, "csv")
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    safe = [f"'{text}" for text in texts[:6]] + texts[6:]
    assert content.startswith(b"\xef\xbb\xbf")
    assert header == ["'=head", "kind", "n", "mixed"]
    assert [list(column) for column in zip(*rows, strict=True)] == [safe, safe, ["-1.5"] * 9, ["-2", *safe[1:]]]


def test_dates_and_many_categories_are_downloaded_exactly(box):
    code = """pd.DataFrame({
        'zoned': pd.date_range('2024-03-30', periods=1500, freq='1500ms', tz='Europe/Paris'),
        'naive': pd.date_range('1900-01-01', periods=1500), 'kind': pd.Categorical([f'k{n}' for n in range(1500)]),
    })"""
    expected, table = eval(code), only_result(box, IMPORTS + code).table
    assert (table.columns[2].categories, table.rows[99][2]) == (None, "k99")
    from_csv = pd.read_csv(io.BytesIO(box.tables.read(table, "csv")), parse_dates=["zoned", "naive"])
    for frame in (from_csv, pd.read_parquet(io.BytesIO(box.tables.read(table)))):
        assert frame.to_dict("list") == expected.to_dict("list")


def test_repeated_names_are_told_apart_in_parquet(box):
    table = only_result(box, IMPORTS + "pd.DataFrame([[1, 2, 3]], columns=['a', 'a', 'a_2'])").table
    assert pd.read_parquet(io.BytesIO(box.tables.read(table))).to_dict("list") == {"a": [1], "a_3": [2], "a_2": [3]}


@pytest.mark.parametrize(
    "shown",
    ["pd.DataFrame(np.ones((5_000_000, 1)))", "pd.DataFrame(np.ones((5_000_000, 1))).iloc[:200_000]"],
)
def test_old_tables_make_way_for_new_ones(new_box, shown):
    with new_box(limits={"memory_mb": 400}) as box:
        run = box.run(IMPORTS + f"for _ in range(15): display({shown})")
        assert run.status == "ok"
        assert box.tables.page(run.results[-1].table, offset=199_999, limit=1).rows == [[1.0]]
        with pytest.raises(TableNotFound):
            box.tables.page(run.results[0].table)


@pytest.mark.parametrize("whole", ["pd.DataFrame({'n': numbers}, copy=False)", "pa.table({'n': numbers})"])
def test_a_few_rows_do_not_keep_their_whole_table(box, whole):
    code = f"import gc, weakref\nnumbers = np.arange(10**6); alive = weakref.ref(numbers)\ndisplay({whole}[:2])"
    table = only_result(box, IMPORTS + code).table
    assert stdout_of(box, "del numbers; gc.collect(); print(alive())") == "None"
    assert box.tables.page(table).rows == [[0], [1]]


def test_a_table_over_the_budget_lasts_as_long_as_its_variable(new_box):
    with new_box(limits={"memory_mb": 400}) as box:
        small = only_result(box, IMPORTS + "pd.Series([1])").table
        large = only_result(box, "large = pd.DataFrame({'n': np.ones(14_000_000)}, copy=False); display(large)").table
        assert box.tables.page(large, offset=13_999_999).rows == [[1.0]]
        stdout_of(box, "del large")
        with pytest.raises(TableNotFound):
            box.tables.page(large)
        assert box.tables.page(small).rows == [[1]]


def test_stalled_downloads_hold_up_no_cell_and_end_with_their_clients(gateway):
    with gateway.sandbox() as box:
        table = only_result(box, IMPORTS + "pd.DataFrame(np.random.rand(1_000_000, 5))").table
        path = f"/v1/sandboxes/{box.id}/tables/{table.handle}/file"
        with contextlib.ExitStack() as stack:
            stalled = [stack.enter_context(gateway.http.stream("GET", path)) for _ in range(4)]
            assert {one.headers["Content-Type"] for one in stalled} == {"application/vnd.apache.parquet"}
            small = only_result(box, "pd.Series([1])").table
            small_path = path.replace(table.handle, small.handle)
            assert gateway.http.get(small_path).json()["code"] == "capacity-exceeded"
        wait_for(lambda: gateway.http.get(small_path).status_code == 200)
        assert gateway.http.get(f"{path}?format=xlsx").status_code == 400


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("({'value': {'rows': 3}}, [])", "cannot be used"),
        ("({'value': [[]] * 200_000}, [])", "too complex"),
        ("__import__('os')._exit(3)", "exited with code 3"),
    ],
)
def test_a_kernel_that_answers_badly_fails_only_that_request(backend, answer, words):
    with Sandbox(backend=backend) as box:
        stdout_of(box, f"get_ipython().kernel._queries.answer = lambda *_: {answer}")
        with pytest.raises(SandboxFailed, match=words):
            box.tables.page("tb0")
        assert stdout_of(box, "print(1)") == "1"


def test_a_kernel_that_does_not_answer_is_interrupted_and_keeps_its_variables(box, monkeypatch):
    stdout_of(box, "import time; get_ipython().kernel._queries._answer = lambda *_: time.sleep(600)")
    monkeypatch.setattr("firecell._kernels.kernel.AGENT_TIMEOUT_S", 0.5)
    with pytest.raises(SandboxFailed, match="did not answer"):
        box.variables()
    assert stdout_of(box, "print(time.__name__)") == "time"


@pytest.mark.parametrize("size", [0, 2**20])
def test_an_endless_download_is_stopped(new_box, monkeypatch, size):
    monkeypatch.setattr("firecell._sandbox.queries._FILE_BYTES_PER_BYTE_OF_MEMORY", 2**-10)
    with new_box() as box:
        stdout_of(box, f"get_ipython().kernel._queries._answer = lambda *_: (False, [bytes({size})])")
        with pytest.raises(RequestTooLarge, match="file is over 2"):
            box.tables.read("tb0")


def test_reading_tables_starts_no_thread_in_the_template(tmp_path):
    code = "import os, firecell_guest._kernel.warm as warm; warm.warm_up(); print(len(os.listdir('/proc/self/task')))"
    environment = {
        **os.environ,
        "IPYTHONDIR": str(tmp_path),
        "OPENBLAS_NUM_THREADS": "1",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "1"


@pytest.mark.parametrize("column", ["list(big[:5, None])", "[{'weights': [big]}]", "[Model(big)]"])
def test_what_objects_in_a_column_keep_alive_counts_toward_the_budget(new_box, column):
    with new_box(limits={"memory_mb": 512}) as box:
        run = box.run(
            "import numpy as np, pandas as pd\n"
            "class Model:\n"
            "    def __init__(self, weights): self.weights = weights\n"
            "for _ in range(25):\n"
            "    big = np.ones(4_000_000)\n"
            f"    display(pd.DataFrame({{'a': {column}}}))"
        )
        assert run.status == "ok", run.error
        assert box.tables.page(run.results[-1].table).rows
        with pytest.raises(TableNotFound):
            box.tables.page(run.results[0].table)
