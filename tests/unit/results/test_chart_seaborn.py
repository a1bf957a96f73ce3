"""Plots of seaborn's functions, checked against what pandas and SciPy work out from their frames."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import seaborn as sns
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from firecell_guest._results.charts import watch_plotting
from support.chart import chart_of, new_axes, series_of

BIRDS = pd.DataFrame(
    {
        "isle": ["east", "west"] * 20,
        "sex": ["f", "f", "m", "m"] * 10,
        "age": ["young"] * 20 + ["old"] * 20,
        "mass": np.random.default_rng(0).lognormal(3, 0.5, 40).round(2),
        "wing": np.arange(40.0),
    }
)


@pytest.fixture(autouse=True)
def _watched():
    watch_plotting()
    yield
    plt.close("all")


def masses(**levels):
    return BIRDS.mass[(BIRDS[list(levels)] == pd.Series(levels)).all(axis=1)]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.permutations(["f", "m"]), st.booleans(), st.booleans(), st.sampled_from(["box", "quart"]))
def test_violins_have_their_density_and_quartiles(order, turned, split, inner):
    axes = {"y": "isle", "x": "mass"} if turned else {"x": "isle", "y": "mass"}
    found = series_of(
        sns.violinplot(BIRDS, **axes, hue="sex", hue_order=order, split=split, inner=inner, ax=new_axes())
    )
    direction = "horizontal" if turned else "vertical"
    assert [(s.label, s.legend_title, s.orientation) for s in found] == [(sex, "sex", direction) for sex in order]
    for series in found:
        assert [violin.label for violin in series.violins] == ["east", "west"]
        for violin in series.violins:
            mass = masses(isle=violin.label, sex=series.label)
            density = stats.gaussian_kde(mass)(violin.values)
            assert violin.widths == pytest.approx(density / density.max())
            assert [violin.q1, violin.median, violin.q3] == pytest.approx(mass.quantile([0.25, 0.5, 0.75]))


def test_a_violin_gives_its_sticks_and_survives_a_single_value():
    axes = sns.violinplot(x=list("abbb"), y=[5, 1, 10, 100], inner="stick", log_scale=True, ax=new_axes())
    violins, sticks = series_of(axes)
    assert (violins.violins[0].values, sticks.x, sticks.y) == ([pytest.approx(5)], list("abbb"), [5, 1, 10, 100])


def test_a_reshaped_violin_is_unread():
    axes = sns.violinplot(BIRDS, x="isle", y="mass", ax=new_axes())
    axes.collections[0].get_paths()[0].vertices[:, 1] *= 2
    (plot,) = chart_of(axes).axes
    assert (plot.series, plot.unread) == ([], ["violin"])


def test_a_boxen_plot_gives_every_letter_value():
    boxes, ranges = series_of(sns.boxenplot(BIRDS, x="mass", y="isle", k_depth=2, ax=new_axes()))
    east = masses(isle="east")
    low, q1, median, q3, high = east.quantile([0.125, 0.25, 0.5, 0.75, 0.875])
    box = boxes.boxes[0]
    assert (box.label, box.outliers) == ("east", sorted(east[(east < low) | (east > high)]))
    assert [box.whisker_low, box.q1, box.median, box.q3, box.whisker_high] == pytest.approx([low, q1, median, q3, high])
    assert (ranges.y[:2] + ranges.y2[:2], ranges.encodings[0].values[:2]) == (["east"] * 4, [0.5, 0.75])
    assert ranges.x[:2] + ranges.x2[:2] == pytest.approx([q1, low, q3, high])


def test_a_rug_has_a_series_for_each_hue():
    found = series_of(sns.rugplot(BIRDS, y="mass", hue="sex", ax=new_axes()))
    assert [(s.type, s.label, s.x, s.y) for s in found] == [("rug", sex, [], list(masses(sex=sex))) for sex in "fm"]


@pytest.mark.parametrize(
    ("axis", "fill", "multiple"), [("x", True, "stack"), ("y", False, "stack"), ("y", True, "fill")]
)
def test_stacked_densities_have_their_own_heights(axis, fill, multiple):
    for series in series_of(
        sns.kdeplot(BIRDS, **{axis: "mass"}, hue="sex", multiple=multiple, fill=fill, ax=new_axes())
    ):
        places, heights = (series.y, series.x) if axis == "y" and not fill else (series.x, series.y)
        halves = {sex: stats.gaussian_kde(masses(sex=sex))(places) / 2 for sex in "fm"}
        assert heights == pytest.approx(halves[series.label] / (sum(halves.values()) if multiple == "fill" else 1))
        assert series.stacked


def test_bars_on_a_log_axis_keep_their_errors():
    axes = sns.barplot(
        x=[1, 1, 100, 100],
        y=[1, 3, 4, 8],
        native_scale=True,
        log_scale=(True, False),
        errorbar=("pi", 100),
        ax=new_axes(),
    )
    (bars,) = series_of(axes)
    assert (bars.x, bars.y, bars.y_error) == ([1, 100], [2, 6], [1, 2])


def test_a_heatmap_s_own_text_is_at_its_cells_even_if_their_names_are_not_all_shown():
    frame = pd.DataFrame({"a": [1, 2, 3]}, index=list("pqr"))
    axes = sns.heatmap(frame, annot=[["x"], ["y"], ["z"]], fmt="", mask=frame == 1, yticklabels=2, ax=new_axes())
    (plot,) = chart_of(axes).axes
    assert (plot.series[0].values, plot.unread) == ([[None], [2], [3]], [])
    assert [(one.text, one.x, one.y) for one in plot.annotations] == [("y", "a", "q"), ("z", "a", "r")]


@pytest.mark.parametrize("label", [None, "won"])
def test_a_regression_plot_gives_its_points_without_jitter(label):
    axes = sns.regplot(x=[1, 2, 3], y=[0, 1, 1], x_jitter=0.2, y_jitter=0.1, fit_reg=False, label=label, ax=new_axes())
    (dots,) = series_of(axes)
    assert (dots.label, dots.x, dots.y) == (label, [1, 2, 3], [0, 1, 1])


def test_a_regression_plot_gives_the_errors_of_its_estimates():
    axes = sns.regplot(x=[1, 1, 2, 2], y=[0, 2, 3, 7], x_estimator=np.mean, x_ci="sd", fit_reg=False, ax=new_axes())
    (dots,) = series_of(axes)
    assert (dots.y, dots.y_error) == ([1, 5], [1, 2])


def test_fits_and_bands_are_named_after_their_group():
    found = series_of(sns.lmplot(BIRDS, x="wing", y="mass", hue="sex", n_boot=10))
    kinds = ("scatter", "line", "area")
    assert [(s.type, s.label, s.legend_title) for s in found] == [(kind, sex, "sex") for sex in "fm" for kind in kinds]
    rows = BIRDS[BIRDS.sex == "m"]
    assert found[4].y == pytest.approx(np.polyval(np.polyfit(rows.wing, rows.mass, 1), found[4].x))


def test_a_band_is_named_after_its_line():
    axes = sns.lineplot(x=[1, 1, 2, 2], y=[0, 2, 3, 7], errorbar="sd", label="load", ax=new_axes())
    assert [(series.type, series.label) for series in series_of(axes)] == [("line", "load"), ("area", "load")]


def test_equal_levels_of_hue_and_style_are_told_apart():
    frame = pd.DataFrame({"x": [1, 2, 3], "smokes": ["no", "no", "yes"], "drinks": ["no", "yes", "no"]})
    found = series_of(sns.scatterplot(frame, x="x", y="x", hue="smokes", style="drinks", size="x", ax=new_axes()))
    assert [(s.label, s.x) for s in found] == [("no, no", [1]), ("no, yes", [2]), ("yes, no", [3])]
    assert {(s.legend_title, s.size_label) for s in found} == {("smokes, drinks", "x")}


def test_a_figure_level_plot_knows_which_column_is_colour_and_which_size():
    (dots,) = series_of(sns.relplot(BIRDS, x="isle", y="age", hue="wing", size="mass"))
    assert (dots.color_label, dots.colors) == ("wing", list(BIRDS.wing))
    assert (dots.size_label, dots.sizes) == ("mass", list(BIRDS.mass))


def test_a_cluster_map_gives_its_rows_as_shown_and_its_tree():
    frame = pd.DataFrame({"a": [0, 10, 1], "b": [0, 0, 0]}, index=list("pqr"))
    grid = sns.clustermap(frame, col_cluster=False, row_colors=["red", "blue", "red"], annot=True, method="single")
    chart = chart_of(grid)
    found = {series.type: series for axes in chart.axes for series in axes.series}
    assert (found["heatmap"].y, found["heatmap"].values) == (list("qpr"), [[10, 0], [0, 0], [1, 0]])
    assert found["hierarchy"].labels == ["q", "p", "r", None, None]
    assert {one.channel: one.values for one in found["hierarchy"].encodings} == {
        "id": list("10234"),
        "parent": ["4", "3", "3", "4", None],
        "distance": [0, 0, 0, 1, 9],
    }
    assert [(axes.series, axes.unread) for axes in chart.axes if axes.unread] == [([], ["colour strip"])]


def test_margin_titles_head_every_plot_of_their_row_and_column():
    grid = sns.FacetGrid(BIRDS, row="age", col="isle", hue="sex", margin_titles=True)
    grid.map_dataframe(sns.histplot, x="mass", bins=[0, 20, 200]).set_titles(
        row_template="{row_name}", col_template="{col_name}"
    )
    for axes in chart_of(grid).axes:
        age, isle = axes.title.split(" | ")
        counts = {sex: list(np.histogram(masses(age=age, isle=isle, sex=sex), [0, 20, 200])[0]) for sex in "fm"}
        assert ({s.label: s.counts for s in axes.series}, axes.unread, axes.annotations) == (counts, [], [])
