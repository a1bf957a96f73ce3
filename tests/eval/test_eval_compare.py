"""`--compare`, against notebooks that a stock kernel saved and against firecell's own."""

import copy
import shutil
from pathlib import Path

import nbformat
import pytest

from firecell import Sandbox
from firecell_guest._wire import TABLE_MIME
from support import TOKEN
from support.eval import Evaluation, cell, on, save, save_tasks
from support.jupyter import Client
from support.outputs import printed, shown
from support.stock_kernel import StockClient

# A fixture runs six long notebooks, which is slow while CI's other jobs have the cores.
pytestmark = pytest.mark.timeout(400)

SETUP = """
import sys, time, uuid, warnings, duckdb, ipywidgets, tqdm
from IPython.display import HTML, Javascript
import altair as alt, matplotlib.pyplot as plt, numpy as np, pandas as pd, plotly.graph_objects as go, polars as pl
small = pd.DataFrame({'k': ['a', 'b'], 'v': [1 / 3, x]})
"""
# Each of these shows `x`.
SHOWN = {
    "table": "small",
    "series": "small.set_index('k')['v']",
    "styled": "small.style.highlight_max(subset='v')",
    "printed": "print(small)",
    "levels": "small.assign(g='g').groupby(['g', 'k']).agg(['min', 'max'])",
    "last-row": "pd.DataFrame({'v': [0.5] * 999 + [x]})",
    "long-series": "pd.Series([0.5] * 999 + [x], name='v')",
    "wide": "pd.DataFrame([[0.5] * 49 + [x]])",
    "polars": "pl.DataFrame({'v': [0.5] * 999 + [x]})",
    "array": "np.array([1, x])",
    "json": "display({'application/json': {'v': [x]}}, raw=True)",
    "plotly": "go.Figure(go.Bar(x=['a', 'b'], y=np.array([1, x]))).show()",
    "plotly-html": "go.Figure(go.Bar(y=[1, x])).show(renderer='notebook_connected')",
    "altair": "alt.Chart(small).mark_bar().encode(x='k', y='v').interactive()",
    "error": "raise ValueError(x)",
    "figure": "plt.plot([1, x])",
    "colour": "plt.bar(['a'], [1], color='green' if x < 2.55 else 'red');",
    "svg": "file = __import__('io').StringIO(); plt.plot([1, x]); plt.savefig(file, format='svg'); plt.close()\n"
    "display({'image/svg+xml': file.getvalue()}, raw=True)",
    "highlight": "small[['k']].style.map(lambda _: f'font-size: {x}em')",
    "link": "HTML(f'<a href=\"https://example.org/{x}\">here</a>')",
    "script": "Javascript(f'console.log({x})')",
    "query": "duckdb.sql(f\"select 'a b' as k, {x}::double as v, null as n, true as t, date '2020-01-02' as d\")",
    "latency": "print(f'p99 latency: {x} ms')",
    "space": "pd.DataFrame({'k': ['wait' + ' ' * (x > 2.55), 'running'], 'v': 1})",
    "styled-space": "pd.DataFrame({'k': ['wait' + ' ' * (x > 2.55)]}).style",
    "order": "HTML(f'<a href=\"/orders/{uuid.UUID(int=int(x * 10))}\">here</a>')",
    "stderr": "warnings.warn(str(x))",
    "widget": "ipywidgets.FloatSlider(x)",
    "caught": "out = ipywidgets.Output(); display(out)\nwith out: print(x)",
    "interact": "ipywidgets.interact(lambda n: print(n * x), n=2);",
    "updated": "handle = display('draft', display_id=True)",
}
# Only an executed notebook holds what differs in these.
HIDDEN = {
    "hidden-row": "pd.DataFrame({'v': [0.5] * 149 + [x] + [0.5] * 499})",
    "hidden-column": "pd.DataFrame([[0.5] * 149 + [x] + [0.5] * 50])",
    "long-value": "pd.DataFrame({'v': [f'{\"a\" * 2000} {x}']})",
    "hidden-null": "pd.DataFrame({'v': ['a'] * 149 + [None if x < 2.55 else ''] + ['a'] * 499})",
    "hidden-nan": "pl.DataFrame({'v': [0.5] * 149 + [None if x < 2.55 else np.nan] + [0.5] * 499})",
    "large-nan": "pl.DataFrame({'v': [0.5] * 149 + [None if x < 2.55 else np.nan] + [0.5] * 1_000_000})",
    "far-column": "pd.DataFrame([[0.5] * 549 + [x] + [0.5] * 50] * 2)",
    "longer-value": "pd.DataFrame({'v': [f'{\"a\" * 200_000} {x}']})",
    "only-saved": "plt.plot([1, x]); plt.savefig('a.png'); plt.close()",
}
NOISE = {
    "updates": "handle.update(x)",
    "timed": "%time time.sleep(np.random.rand() / 50); object()",
    "timeit": "%timeit -n1 -r2 time.sleep(np.random.rand() / 50)",
    "progress": "for _ in tqdm.tqdm(range(3)): time.sleep(np.random.rand() / 50)",
    "animation": "from matplotlib.animation import FuncAnimation as Film\n"
    "film = Film(plt.figure(figsize=(1, 1)), id, 2); plt.close(); HTML(film.to_jshtml())",
    "help": "len?",
    "ignored": "# NBVAL_IGNORE_OUTPUT\nx",
    "agg": "plt.switch_backend('agg'); plt.plot([1, 2]); plt.show()",
}
CELLS = SHOWN | HIDDEN | NOISE


def changed(notebook, value):
    notebook = copy.deepcopy(notebook)
    notebook.cells[0].source = f"x = {value}"
    return notebook


@pytest.fixture(scope="module")
def compared(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    cells = [
        nbformat.v4.new_code_cell(code, id=name) for name, code in {"x": "x = 2.5", "setup": SETUP, **CELLS}.items()
    ]
    stock = nbformat.v4.new_notebook(cells=cells)
    StockClient(stock, allow_errors=True, kernel_name="python3").execute(cwd=str(folder))
    assert TABLE_MIME not in str(stock)
    nbformat.write(stock, folder / "stock.ipynb")
    first = Evaluation(folder, "stock.ipynb", "--allow-errors", "--compare", env=on(gateway), out="first")
    assert first.results["stock.ipynb"]["message"] is None
    for name, notebook in (("stock", stock), ("ours", first.executed("stock.ipynb"))):
        nbformat.write(notebook, folder / f"{name}-same.ipynb")
        nbformat.write(changed(notebook, 2.6), folder / f"{name}-far.ipynb")
    (folder / "stock.ipynb").unlink()
    return Evaluation(folder, ".", "--allow-errors", "--compare", env=on(gateway), timeout=300)


def having(run, name, finding):
    return {one.id for one in run.executed(f"{name}.ipynb").cells if finding in one.metadata.firecell}


def test_an_unchanged_notebook_passes(compared):
    assert [compared.results[f"{name}-same.ipynb"]["message"] for name in ("ours", "stock")] == [None, None]
    assert having(compared, "ours-same", "not_compared") == {"ignored", "widget", "caught", "interact"}


def test_each_changed_value_that_is_stored_is_found(compared):
    assert having(compared, "stock-far", "differences") == set(SHOWN)
    assert having(compared, "ours-far", "differences") == {*SHOWN, *HIDDEN, "updates"} - {"updated"}
    assert having(compared, "stock-far", "not_compared") >= set(HIDDEN)
    result = compared.results["stock-far.ipynb"]
    assert compared.outcome("stock-far.ipynb") == ("failed", "difference", 3)
    assert result["message"] == "the table differs at row 2, column 'v': '2.600000' where '2.500000' is stored"
    (hidden,) = (one for one in compared.executed("ours-far.ipynb").cells if one.id == "hidden-row")
    assert hidden.metadata.firecell.message == "the table differs at row 150, column 'v': 2.6 where 2.5 is stored"


def test_a_notebook_that_was_saved_from_a_firecell_kernel_is_compared(gateway, tmp_path):
    names = ("table", "styled", "plotly", "altair", "figure", "link", "script")
    cells = {"x": "x = 2.5", "setup": SETUP, **{name: SHOWN[name] for name in names}}
    with Sandbox(gateway.url, TOKEN) as box, Client(gateway, box.info().kernel_id) as client:
        notebook = nbformat.v4.new_notebook()
        for name, code in cells.items():
            messages = [one for one in client.run(code) if "data" in one["content"]]
            outputs = list(map(nbformat.v4.output_from_msg, messages))
            notebook.cells.append(nbformat.v4.new_code_cell(code, id=name, outputs=outputs, execution_count=1))
    assert "is left out, because it could run script" in str(notebook)
    nbformat.write(notebook, tmp_path / "same.ipynb")
    nbformat.write(changed(notebook, 2.6), tmp_path / "far.ipynb")
    run = Evaluation(tmp_path, ".", "--compare", env=on(gateway))
    assert run.results["same.ipynb"]["message"] is None
    assert (having(run, "far", "differences"), having(run, "far", "not_compared")) == (
        {*names} - {"script"},
        {"script"},
    )


def test_markers_and_options_say_what_need_not_be_compared(gateway, tmp_path):
    def old(source, *tags):
        return cell(f"{source}\nprint('new')", *tags, outputs=printed("old"), execution_count=1)

    passing = {
        "ignored": ([old("# NBVAL_IGNORE_OUTPUT"), old("", "nbval-ignore-output"), old("", "skip-compare")], {}),
        "skipped": (["pass", old("#NBVAL_SKIP\n1 / 0"), old("1 / 0", "nbval-skip")], {}),
        "raises": (["# NBVAL_RAISES_EXCEPTION\n1 / 0", cell("1 / 0", "nbval-raises-exception")], {"compare": False}),
        "lax": ([old("")], {"ignore": ["unmarked"]}),
        "accepted": (["1"], {"ignore": ["missing"]}),
    }
    others = {"checked": ([old("# NBVAL_CHECK_OUTPUT")], {"ignore": ["unmarked"]}), "unrun": (["pass", "1"], {})}
    run = Evaluation(tmp_path, save_tasks(tmp_path, passing | others), "--compare", env=on(gateway))
    assert [run.results[name]["message"] for name in passing] == [None] * len(passing)
    assert [run.outcome(name) for name in others] == [("failed", "difference", 1), ("error", "input", 2)]
    assert "3 not wholly compared" in run.done.stdout


def test_output_past_the_caps_is_compared_whole_or_is_an_error(gateway, tmp_path):
    text = printed(f"{'a' * 900_000} 1 {'b' * 900_000}\n")
    results = [output for value in [*range(110), 1, *range(110)] for output in shown({"text/plain": str(value)})]
    for x in (1, 2):
        long = cell(f"print('a' * 900_000, {x}, 'b' * 900_000)", outputs=text, id="long")
        save(tmp_path / f"{x}.ipynb", long, cell(f"display(*range(110), {x}, *range(110))", outputs=results, id="many"))
    save(tmp_path / "lost.ipynb", "display({'application/json': [[]] * 200_000, 'text/plain': 'a'}, raw=True)")
    (tmp_path / "lost.ipynb").write_text(
        nbformat.writes(Evaluation(tmp_path, "lost.ipynb", env=on(gateway)).executed("lost.ipynb"))
    )
    run = Evaluation(tmp_path, ".", "--compare", env=on(gateway))
    assert (run.results["1.ipynb"]["message"], having(run, "1", "not_compared")) == (None, set())
    assert having(run, "2", "differences") == {"long", "many"}
    assert run.outcome("lost.ipynb") == ("error", "input", 1)


def test_a_notebook_that_an_earlier_version_executed_passes_for_what_it_holds(gateway, tmp_path):
    shutil.copy(Path(__file__).parent / "eval_format_1.ipynb", tmp_path / "same.ipynb")
    nbformat.write(changed(nbformat.read(tmp_path / "same.ipynb", 4), 2.6), tmp_path / "far.ipynb")
    run = Evaluation(tmp_path, ".", "--compare", env=on(gateway))
    assert (run.results["same.ipynb"]["message"], having(run, "same", "not_compared")) == (None, {"hidden-row"})
    assert having(run, "far", "differences") == {"table", "updates"}
