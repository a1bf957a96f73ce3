"""`--compare`, against notebooks that a stock kernel saved and against firecell's own."""

import copy

import nbclient
import nbformat
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_support import Evaluation, cell, on, save
from firecell._eval.compare.cells import compare_cell
from firecell._eval.compare.markup import read_html
from firecell._eval.compare.masking import mask
from firecell_guest._wire import TABLE_MIME

SETUP = """
import sys, altair as alt, matplotlib.pyplot as plt, numpy as np, pandas as pd, plotly.graph_objects as go, polars as pl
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
    "altair": "alt.Chart(small).mark_bar().encode(x='k', y='v').interactive()",
    "error": "raise ValueError(x)",
}
OTHERS = {
    "figure": "plt.plot([1, x])",
    "hidden-row": "pd.DataFrame({'v': [0.5] * 500 + [x] + [0.5] * 499})",
    "timed": "%time object()",
    "help": "len?",
    "widget": "import ipywidgets; ipywidgets.FloatSlider(x)",
    "warns": "print(x, file=sys.stderr)",
}
CELLS = SHOWN | OTHERS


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
        nbformat.write(changed(notebook, 2.5 + 1e-11), folder / f"{name}-near.ipynb")
        nbformat.write(changed(notebook, 2.6), folder / f"{name}-far.ipynb")
    (folder / "stock.ipynb").unlink()
    return Evaluation(folder, ".", "--allow-errors", "--compare", env=on(gateway))


def having(run, name, finding):
    return {one.id for one in run.executed(f"{name}.ipynb").cells if finding in one.metadata.firecell}


@pytest.mark.parametrize("name", ["ours-near", "stock-near"])
def test_the_same_values_pass(compared, name):
    assert compared.results[f"{name}.ipynb"]["message"] is None


def test_each_changed_value_is_found_or_said_not_to_have_been_compared(compared):
    assert having(compared, "stock-far", "differences") == set(SHOWN)
    assert having(compared, "ours-far", "differences") == {*SHOWN, "figure"}
    assert having(compared, "stock-far", "not_compared") >= set(OTHERS)
    assert having(compared, "ours-far", "not_compared") >= set(OTHERS) - {"figure", "help"}
    assert not having(compared, "stock-near", "not_compared") & {"table", "series", "levels", "plotly", "altair"}
    result = compared.results["stock-far.ipynb"]
    assert compared.outcome("stock-far.ipynb") == ("failed", "difference", 3)
    assert result["message"] == "the table differs at row 2, column 'v': '2.600000' where '2.500000' is stored"
    assert "not wholly compared" in compared.done.stdout


def printed(text):
    return [{"output_type": "stream", "name": "stdout", "text": text}]


def shown(data):
    return [{"output_type": "display_data", "data": data, "metadata": {}}]


def drawn(frame, form="html", rows=10, columns=20):
    with pd.option_context("display.max_rows", rows, "display.min_rows", rows, "display.max_columns", columns):
        if form == "html":
            return shown({"text/html": frame._repr_html_()})
        return shown({"text/plain": frame.to_string(max_rows=rows, max_cols=columns, show_dimensions="truncate")})


def compare(old, new, tolerance=1e-6):
    return compare_cell(cell("", outputs=old, execution_count=1), new, tolerance)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("<A object at 0x7f3a2c1d9e50>", "<A object at 0x000001F2A3B4C5D6>", True),
        (
            "CPU times: user 2 µs, sys: 0 ns\nWall time: 1min 3s",
            "CPU times: user 1.5 s, sys: 9 ms\nWall time: 4 μs",
            True,
        ),
        (
            "9 ns ± 1 ns per loop (mean ± std. dev. of 7 runs, 10 loops",
            "2 s ± 0 s per loop (mean ± std. dev. of 7",
            True,
        ),
        ("3/3 [00:01<00:00,  2.10it/s]", "3/3 [00:09<00:00, 3.05s/it]", True),
        ("done in 0.52s, 10 rows", "done in 12 s, 10 rows", True),
        ("Elapsed: 0.52", "Elapsed: 3.1", True),
        ("10%\r\x1b[1m100%\x1b[0m\r\n", "100%\n", True),
        ("0.30000000000000004 np.float64(1.5)", "0.3 1.5", True),
        ("mean 0.123456", "mean 0.123457", True),
        ("done in 0.52s, 10 rows", "done in 0.52s, 11 rows", False),
        ("fastest lap 58.3 s", "fastest lap 59.3 s", False),
        ("mean time 12.5 minutes", "mean time 13.5 minutes", False),
        ("crc 0xdeadbeef", "crc 0xdeadbee0", False),
        ("id 100000001", "id 100000002", False),
        ("0.1", "0.2", False),
        ("0.000001", "0.000002", False),
        ("1.5", "-1.5", False),
        ("Python 3.10", "Python 3.1", False),
        ("1e999", "2e999", False),
        ("a\nb", "a", False),
        ("", "a", False),
    ],
)
def test_text_differs_only_where_it_matters(old, new, is_same):
    assert (not compare(printed(old), printed(new)).differences) == is_same


WORDS = st.text("abcxyz ,:()", max_size=12)
ADDRESSES = st.integers(2**32, 2**63).map(lambda number: f"<A at {number:#x}>")
TIMINGS = st.builds("took {:.3g} {}".format, st.floats(0.001, 999), st.sampled_from(["ns", "µs", "ms", "s", "seconds"]))


@given(WORDS, st.tuples(ADDRESSES, ADDRESSES) | st.tuples(TIMINGS, TIMINGS), st.integers(), st.integers())
def test_masking_hides_the_address_or_timing_and_nothing_beside_it(words, noise, old, new):
    texts = [f"{words} {one}; count {count}" for one, count in zip(noise, (old, new), strict=True)]
    findings = compare(*map(printed, texts))
    assert bool(findings.differences) == (old != new)
    assert bool(findings.not_compared) == (old == new and noise[0] != noise[1])
    assert mask(mask(texts[0])) == mask(texts[0])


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


@pytest.mark.parametrize("stored", [cell("1"), cell("1", "skip-compare", outputs=printed("old"))])
def test_a_cell_that_is_not_compared_says_so(stored):
    findings = compare_cell(stored, printed("new"), 0)
    assert (findings.differences, len(findings.not_compared)) == ([], 1)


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


def test_what_a_widget_may_have_captured_is_not_compared():
    widget = shown({"application/vnd.jupyter.widget-view+json": {}, "text/plain": "interactive(children=(IntSlider(…"})
    findings = compare(widget, printed("3") + widget)
    assert (findings.differences, len(findings.not_compared)) == ([], 1)


def test_a_long_progress_bar_is_its_last_state():
    assert compare(printed("".join(f"\b\r{step}" for step in range(30_000))), printed("29999")).differences == []


def test_output_past_the_caps_is_compared_by_its_two_ends(gateway, tmp_path):
    text = printed("a" * 2_000_000 + " 1\n")
    results = [output for value in [*range(210), 1] for output in shown({"text/plain": str(value)})]
    for x in (1, 2):
        long = cell(f"print('a' * 2_000_000, {x})", outputs=text, id="long")
        save(tmp_path / f"{x}.ipynb", long, cell(f"display(*range(210), {x})", outputs=results, id="many"))
    run = Evaluation(tmp_path, ".", "--compare", env=on(gateway))
    assert (run.results["1.ipynb"]["message"], having(run, "1", "not_compared")) == (None, {"long", "many"})
    assert having(run, "2", "differences") == {"long", "many"}
