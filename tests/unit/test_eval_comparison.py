"""How `--compare` checks a cell's outputs against the stored ones."""

import base64
import io
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from firecell._eval.compare.cells import Baseline, compare_cell
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.html_parser import read_html
from firecell._eval.compare.noise import mask_noise
from firecell._eval.compare.stored import read_outputs
from firecell._eval.compare.tolerances import Tolerances
from firecell._eval.markers import Markers, markers_of
from firecell._eval.reports.chart_previews import previews_of
from firecell._eval.tasks import TaskSettings
from firecell_guest._wire import CHART_MIME, TABLE_MIME
from support.eval import cell
from support.outputs import printed, shown


def drawn(frame, form="html", rows=10, columns=20):
    with pd.option_context("display.max_rows", rows, "display.min_rows", rows, "display.max_columns", columns):
        if form == "html":
            return shown({"text/html": frame._repr_html_()})
        return shown({"text/plain": frame.to_string(max_rows=rows, max_cols=columns, show_dimensions="truncate")})


def compare(old, new, **settings):
    return compare_cell(
        cell("", outputs=old, execution_count=1), new, Baseline({}, []), Tolerances.of(TaskSettings(**settings)), False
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
    ("old", "new", "settings"),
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
def test_a_looser_comparison_has_to_be_asked_for(old, new, settings):
    assert [bool(compare(printed(old), printed(new), **one).differences) for one in ({}, settings)] == [True, False]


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
    def summary(old, new, **settings):
        return "".join(one.summary for one in compare(old, new, **settings).differences)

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
    assert previews_of([{"application/vnd.plotly.v1+json": {"data": [{"y": [1]}]}}])
    tracemalloc.start()
    try:
        assert previews_of([chart])
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_what_widgets_caught_is_not_matched_in_every_pair():
    outputs = [one for number in range(1000) for one in shown({"text/plain": str(number)})]
    state = {"application/vnd.jupyter.widget-state+json": {"state": {"id": {"state": {"outputs": outputs}}}}}
    new, pairs = read_outputs(outputs), []
    widgets = Baseline({"widgets": state}, []).widgets
    kept = widgets.without_caught(cell(""), [], new, lambda old, new: old == new, Findings(Tolerances()))
    assert not [one for one in kept if one.data]
    kept = widgets.without_caught(cell(""), [], new, lambda *_: pairs.append(None), Findings(Tolerances()))
    assert (len([one for one in kept if one.data]), len(pairs) < 50_000) == (1000, True)


def test_a_long_progress_bar_is_its_last_state():
    assert compare(printed("".join(f"\b\r{step}" for step in range(30_000))), printed("29999")).differences == []


@pytest.mark.parametrize(("heights", "differs"), [([4, 9], False), ([4, 8], True)])
def test_a_chart_that_the_last_release_stored_is_compared_by_its_numbers(heights, differs):
    axis = {"label": None, "scale": "linear"}
    plot = {"title": None, "x": axis, "y": axis}
    bars = {"type": "bar", "label": None, "x": [1, 2], "y": [4, 9]}
    stored = {"title": None, "axes": [plot | {"series": [bars], "unread": ["text"]}]}
    named = bars | {"x": ["1 day", "2 weeks"], "y": heights}
    read = {"title": None, "axes": [plot | {"series": [named], "annotations": [{"text": "peak"}]}], "annotations": []}
    findings = compare(*(shown({"text/plain": "<Figure>", CHART_MIME: chart}) for chart in (stored, read)))
    assert (bool(findings.differences), len(findings.not_compared)) == (differs, 1)
