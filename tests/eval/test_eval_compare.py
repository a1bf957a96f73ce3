"""`--compare`, against notebooks that a stock kernel saved and against firecell's own."""

import base64
import copy
import io
import shutil
import tracemalloc
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from firecell import Sandbox
from firecell._eval.compare.cells import Baseline, compare_cell
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.leeway import Leeway
from firecell._eval.compare.markup import read_html
from firecell._eval.compare.masking import mask_noise
from firecell._eval.compare.stored import read_outputs
from firecell._eval.markers import Markers, markers_of
from firecell._eval.reports.sketches import sketches_of
from firecell._eval.tasks import Settings
from firecell_guest._wire import TABLE_MIME
from support import TOKEN
from support.eval import Evaluation, cell, on, save, save_tasks
from support.jupyter import Client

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
    nbclient.execute(stock, cwd=str(folder), allow_errors=True, kernel_name="python3")
    assert TABLE_MIME not in str(stock)
    nbformat.write(stock, folder / "stock.ipynb")
    first = Evaluation(folder, "stock.ipynb", "--allow-errors", "--compare", env=on(gateway), out="first")
    assert first.results["stock.ipynb"]["message"] is None
    for name, notebook in (("stock", stock), ("ours", first.executed("stock.ipynb"))):
        nbformat.write(notebook, folder / f"{name}-same.ipynb")
        nbformat.write(changed(notebook, 2.6), folder / f"{name}-far.ipynb")
    (folder / "stock.ipynb").unlink()
    return Evaluation(folder, ".", "--allow-errors", "--compare", env=on(gateway))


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


def printed(text):
    return [{"output_type": "stream", "name": "stdout", "text": text}]


def shown(data):
    return [{"output_type": "display_data", "data": data, "metadata": {}}]


def drawn(frame, form="html", rows=10, columns=20):
    with pd.option_context("display.max_rows", rows, "display.min_rows", rows, "display.max_columns", columns):
        if form == "html":
            return shown({"text/html": frame._repr_html_()})
        return shown({"text/plain": frame.to_string(max_rows=rows, max_cols=columns, show_dimensions="truncate")})


def compare(old, new, **settings):
    return compare_cell(
        cell("", outputs=old, execution_count=1), new, Baseline({}, []), Leeway.of(Settings(**settings)), False
    )


TIMEIT = "{} per loop (mean ± std. dev. of 7 runs, {} each)"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<A object at 0x7f3a2c1d9e50>", "<A object at 0x000001F2A3B4C5D6>"),
        ("CPU times: user 2 µs, sys: 0 ns, total: 2 µs\nWall time: 1min 3s", "CPU times: total: 9 ms\nWall time: 4 μs"),
        (TIMEIT.format("9 ns ± 1 ns", "10,000 loops"), TIMEIT.format("2 s ± 0 ns", "1 loop")),
        ("3/3 [00:01<00:00,  2.10it/s]", "3/3 [00:09<00:00, 3.05s/it]"),
        ("-> <function <lambda> at 0x7f3a2c1d9e50>", "-> <function <lambda> at 0x7f3a2c1d9e60>"),
        ("Generator(PCG64) at 0x7F3A2C1D9E50", "Generator(PCG64) at 0x7F3A2C1D9E60"),
        ("== 3 passed in 0.12s ==", "== 3 passed in 1.50s =="),
        ("/a b/lib/io.py:12: UserWarning: late", "C:\\lib\\io.py:99: UserWarning: late"),
        ("10%\r\x1b[1m100%\x1b[0m\r\n", "100%\n"),
        ("0.30000000000000004 np.float64(1.5)", "0.3 1.5"),
    ],
)
def test_known_noise_is_no_difference(old, new):
    findings = compare(printed(old), printed(new))
    assert (findings.differences, findings.not_compared) == ([], [])


@pytest.mark.parametrize(
    ("old", "new", "leeway"),
    [
        ("1.602e-19", "-6.626e-34", {"abs_tolerance": 1e-12}),
        ("12345678.90", "12345689.10", {"tolerance": 1e-6}),
        ("12345678901234.56", "12345678901234.57", {"tolerance": 1e-6}),
        ("mean 0.123456", "mean 0.123457", {"tolerance": 1e-5}),
        ("Python 3.10", "Python 3.1", {"tolerance": 1e-9}),
        ("p99 latency: 12 ms", "p99 latency: 950 ms", {"ignore": ["durations"]}),
        ("done in 0.52s, 10 rows", "done in 12 s, 10 rows", {"ignore": ["durations"]}),
        ("Elapsed: 0.52", "Elapsed: 3.1", {"ignore": ["durations"]}),
        ("on 2024-01-02", "on 2025-11-30", {"mask": r"\d{4}-\d\d-\d\d"}),
        ("key 0x7f3a2c1d9e50", "key 0x7f3a2c1d9e51", {"mask": ["0x[0-9a-f]+"]}),
    ],
)
def test_looser_judgement_has_to_be_asked_for(old, new, leeway):
    assert [bool(compare(printed(old), printed(new), **one).differences) for one in ({}, leeway)] == [True, False]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("done in 0.52s, 10 rows", "done in 0.52s, 11 rows"),
        ("id 100000001", "id 100000002"),
        ("1.602e-19", "-6.626e-34"),
        ("1.5", "-1.5"),
        ("<main> fault at 0x401000", "<main> fault at 0x401001"),
        ("1e999", "2e999"),
        ("a\nb", "a"),
        ("", "a"),
    ],
)
def test_some_text_differs_even_so(old, new):
    assert compare(printed(old), printed(new), tolerance=1e-6, ignore=["durations"]).differences


def picture(dots=(), size=(20, 10), mode="RGB", **options):
    image = Image.new(mode, size, 300 if mode == "I;16" else "green")
    for dot in dots:
        image.putpixel(dot, 301 if mode == "I;16" else (0, 129, 0))
    image.save(file := io.BytesIO(), "PNG", **options)
    return shown({"image/png": base64.b64encode(file.getvalue()).decode()})


def test_pictures_are_compared_by_their_pixels():
    def summary(old, new, **leeway):
        return "".join(one.summary for one in compare(old, new, **leeway).differences)

    assert summary(picture(), picture(mode="RGBA", compress_level=0)) == ""
    assert summary(picture(), picture([(3, 4)])) == "the picture differs in 1 of its 200 pixels (0.50%)"
    assert summary(picture(mode="I;16"), picture([(3, 4)], mode="I;16"))
    assert "has 10 \u00d7 20 pixels" in summary(picture(), picture(size=(10, 20)))
    assert [bool(summary(picture(), picture([(3, 4)]), picture_tolerance=x)) for x in (0.004, 0.005)] == [True, False]
    assert summary(picture(), picture([(3, 4)]), ignore=["pictures"]) == ""
    assert "cannot be compared" in summary(picture(), picture(size=(8000, 8000), mode="1"))


WORDS = st.text("abcxyz ,:()", max_size=12)
ADDRESSES = st.integers(2**32, 2**63).map(lambda number: f"<A at {number:#x}>")
TIMINGS = st.builds("CPU times: total: {:.3g} {}".format, st.floats(0.001, 999), st.sampled_from(["ns", "µs", "s"]))


@given(WORDS, st.tuples(ADDRESSES, ADDRESSES) | st.tuples(TIMINGS, TIMINGS), st.integers(), st.integers())
def test_masking_hides_the_address_or_timing_and_nothing_beside_it(words, noise, old, new):
    texts = [f"{words} {one}; count {count}" for one, count in zip(noise, (old, new), strict=True)]
    findings = compare(*map(printed, texts))
    assert bool(findings.differences) == (old != new)
    assert mask_noise(mask_noise(texts[0])) == mask_noise(texts[0])


@settings(max_examples=60)
@given(st.data(), st.integers(1, 30), st.integers(1, 9), st.sampled_from(["html", "text"]), st.booleans())
def test_a_changed_table_never_passes_in_silence(data, rows, columns, form, has_levels):
    frame = pd.DataFrame([[row + column / 7 for column in range(columns)] for row in range(rows)]).add_prefix("c")
    if has_levels and form == "html":
        frame.index = pd.MultiIndex.from_tuples([(f"g{row // 4}", row) for row in range(rows)], names=["g", "n"])
    cuts = st.tuples(st.sampled_from([4, 10, 60]), st.sampled_from([4, 6, 20]))
    old, new_cut = drawn(frame, form, *data.draw(cuts)), data.draw(cuts)

    def against(other):
        (new,) = drawn(other, form, *new_cut)
        return compare(old, shown(new["data"] | {TABLE_MIME: {}}))

    assert against(frame * (1 + 1e-9)).differences == []
    row, column = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    wrong = frame.copy()
    wrong.iloc[row, column] += 0.01
    findings = against(wrong)
    is_always_shown = min(row, rows - 1 - row) < 2 and min(column, columns - 1 - column) < 2
    assert findings.differences or (findings.not_compared and not is_always_shown)
    assert against(frame.iloc[:-1]).differences
    assert against(frame.rename(columns={"c0": "other"})).differences


def test_a_table_of_nothing_but_gaps_matches_nothing():
    forged = "<table><thead><tr><th></th><th>v</th></thead><tr><th>...<td>...</table><p>3 rows x 1 columns</p>"
    assert compare(drawn(pd.DataFrame({"v": [1, 2, 3]})), shown({"text/html": forged})).differences


def test_plotlys_packed_arrays_equal_its_lists():
    def figure(z):
        return shown({"application/vnd.plotly.v1+json": {"data": [{"z": z}]}})

    packed = figure({"dtype": "i1", "bdata": "AQIDBA==", "shape": "2, 2"})
    assert [bool(compare(figure([[1, 2], [3, last]]), packed).differences) for last in (4, 5)] == [False, True]


def test_a_comment_of_nbvals_stands_alone_on_its_line_and_wins_over_a_tag():
    assert markers_of(cell("x\n  ## NBVAL_CHECK_OUTPUT ", "nbval-ignore-output", "nbval-skip")) == (True, False, True)
    assert markers_of(cell("x  # NBVAL_SKIP\n# no NBVAL_SKIP", "NBVAL_SKIP")) == Markers()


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


JUNK = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["", "i1", "AQ==", "0,0", "<table><td rowspan=3 colspan=2>...", "<![x"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["data", "layout", "datasets", "dtype", "bdata", "shape"]), inner)
    ),
    max_leaves=5,
)
TYPES = ["text/plain", "text/html", "text/latex", "image/png", "application/json", TABLE_MIME]
BUNDLES = st.dictionaries(
    st.sampled_from([*TYPES, "application/vnd.plotly.v1+json", "application/vnd.vegalite.v5+json"]), JUNK, max_size=2
)


@given(BUNDLES, BUNDLES, JUNK)
def test_any_outputs_can_be_compared_and_equal_themselves(old, new, junk):
    assert compare(shown(old), shown(old)).differences == []
    assert all(one.summary for stored in (shown(old), junk) for one in compare(stored, shown(new)).differences)


@pytest.mark.parametrize(
    "html",
    ["<a " * 600_000, "<table><td colspan=999999999>", "<table><td rowspan=99999 colspan=999>" + "<tr><td>" * 9999],
    ids=["unclosed", "wide", "tall"],
)
def test_html_that_would_cost_too_much_is_refused(html):
    assert read_html(html) is None
    assert compare(shown({"text/html": "<p>a</p>"}), shown({"text/html": html})).differences


def test_a_sketch_does_not_cost_its_rows_times_its_layers():
    layers = [{"mark": "bar", "encoding": {"y": {"field": "a"}}}] * 600
    chart = {"application/vnd.vegalite.v5+json": {"data": {"values": [{"a": 1}] * 20_000}, "layer": layers}}
    assert sketches_of([{"application/vnd.plotly.v1+json": {"data": [{"y": [1]}]}}])
    tracemalloc.start()
    try:
        assert sketches_of([chart])
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_what_widgets_caught_is_not_matched_in_every_pair():
    outputs = [one for number in range(1000) for one in shown({"text/plain": str(number)})]
    state = {"application/vnd.jupyter.widget-state+json": {"state": {"id": {"state": {"outputs": outputs}}}}}
    new, pairs = read_outputs(outputs), []
    widgets = Baseline({"widgets": state}, []).widgets
    kept = widgets.without_caught(cell(""), [], new, lambda old, new: old == new, Findings(Leeway()))
    assert not [one for one in kept if one.data]
    kept = widgets.without_caught(cell(""), [], new, lambda *_: pairs.append(None), Findings(Leeway()))
    assert (len([one for one in kept if one.data]), len(pairs) < 50_000) == (1000, True)


def test_a_long_progress_bar_is_its_last_state():
    assert compare(printed("".join(f"\b\r{step}" for step in range(30_000))), printed("29999")).differences == []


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
