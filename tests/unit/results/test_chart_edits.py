"""Plots of seaborn and plotnine that were relabelled, highlighted, written on or changed after they were drawn."""

import matplotlib.pyplot as plt
import pandas as pd
import plotnine as p9
import pytest
import seaborn as sns
import seaborn.objects as so

from firecell_guest._results.charts import watch_plotting
from support.chart import chart_of, new_axes, series_of

FRUIT = pd.DataFrame(
    {
        "kind": list("aaabbbccc"),
        "ripe": [True, True, False] * 3,
        "grade": [0, 1, 2] * 3,
        "mass": [1.0, 2, 4, 8, 9, 11, 20, 30, 90],
    }
)
pytestmark = pytest.mark.filterwarnings("ignore:The copy keyword is deprecated", "ignore:vert")


@pytest.fixture(autouse=True)
def _watched():
    watch_plotting()
    yield
    plt.close("all")


def plot_of(drawn):
    (plot,) = chart_of(drawn).axes
    return plot


def texts_of(plot):
    return [one.text for one in plot.annotations]


def test_a_distribution_follows_its_legend_through_any_relabelling():
    axes = sns.histplot(FRUIT, x="mass", hue="ripe", hue_order=[False, True], bins=1, ax=new_axes())
    sns.move_legend(axes, "best", labels=["True", "False"])
    assert {one.label: one.counts for one in series_of(axes)} == {"True": [3], "False": [6]}


def test_a_level_without_rows_leaves_a_moved_legend_read():
    axes = sns.kdeplot(FRUIT, x="mass", hue="kind", hue_order=list("azc"), multiple="stack", ax=new_axes())
    sns.move_legend(axes, "best", labels=list("AZC"))
    peaks = {one.label: one.x[one.y.index(max(one.y))] for one in series_of(axes)}
    assert peaks.keys() == {"A", "C"}
    assert peaks["A"] < 4 < peaks["C"]


def test_a_density_goes_by_the_name_of_its_histogram():
    axes = sns.histplot(FRUIT.mass, bins=2, kde=True, label="all", ax=new_axes())
    assert [(one.type, one.label) for one in series_of(axes)] == [("histogram", "all"), ("line", "all")]


@pytest.mark.parametrize(("draw", "field"), [(sns.boxplot, "boxes"), (sns.violinplot, "violins")])
def test_categories_that_share_a_colour_are_a_series(draw, field):
    axes = draw(FRUIT, x="kind", y="mass", hue="kind", palette=["g", "r", "g"], ax=new_axes())
    assert [[one.label for one in getattr(series, field)] for series in series_of(axes)] == [["a", "c"], ["b"]]


def test_a_palette_that_runs_out_groups_nothing():
    kinds = list("abcdefg")
    (series,) = series_of(sns.boxplot(x=kinds, y=range(7), hue=kinds, palette="deep6", ax=new_axes()))
    assert [box.label for box in series.boxes] == kinds


def test_text_added_to_the_values_of_a_heatmap_is_reported():
    axes = sns.heatmap([[1, 2]], annot=True, cbar=False, ax=new_axes())
    axes.texts[1].set_text("2 (best)")
    assert texts_of(plot_of(axes)) == ["2 (best)"]


def test_a_stretched_error_bar_is_unread():
    axes = sns.barplot(FRUIT, x="kind", y="mass", errorbar="sd", ax=new_axes())
    axes.lines[0].set_ydata([0, 50])
    plot = plot_of(axes)
    assert (plot.unread, plot.series[0].y_error) == (["errorbar"], [])


def test_a_retitled_facet_lends_its_title_to_no_other():
    grid = sns.FacetGrid(FRUIT[FRUIT.grade == 0], row="kind", row_order=["a", "b"], col="ripe", margin_titles=True)
    grid.set_titles()
    for axes, title in zip(grid.axes.flat, ["top", "bottom"], strict=True):
        axes.set_title(title)
    assert [plot.title for plot in chart_of(grid).axes] == ["kind = a | top", "bottom | kind = b"]


def test_hidden_outliers_of_a_boxen_plot_are_counted():
    boxes, _ = series_of(sns.boxenplot(x=FRUIT.mass, k_depth=1, showfliers=False, ax=new_axes()))
    assert (boxes.boxes[0].outliers, boxes.boxes[0].total_outliers) == ([], 4)


def test_hidden_outliers_of_plotnine_are_counted():
    plot = p9.ggplot(FRUIT, p9.aes("0", "mass")) + p9.geom_boxplot(outlier_shape="") + p9.geom_boxplot(outlier_alpha=0)
    boxes = [series.boxes[0] for series in series_of(plot.draw())]
    assert [(box.outliers, box.total_outliers) for box in boxes] == [([], 1)] * 2


def test_words_on_a_continuous_legend_name_rows_or_are_unread():
    scale = so.Continuous().tick(at=[0, 1, 2]).label(like=lambda grade, _: "SML"[int(grade)])
    dots = so.Plot(FRUIT, x="grade", y="mass", color="grade").add(so.Dot()).scale(color=scale)
    named = {one.label: one.y for one in series_of(dots.plot()._figure)}
    assert named == {"S": [1, 8, 20], "M": [2, 9, 30], "L": [4, 11, 90]}
    points = p9.ggplot(FRUIT, p9.aes("grade", "mass", color="mass")) + p9.geom_point()
    plot = plot_of((points + p9.scale_color_gradient(breaks=[2, 80], labels=["light", "heavy"])).draw())
    assert (plot.unread, plot.series[0].colors) == (["legend"], list(FRUIT.mass))


def test_a_layer_of_text_is_given_once_and_only_if_it_says_more_than_the_values():
    plot = plot_of(
        (
            p9.ggplot(FRUIT.head(4), p9.aes("kind", "mass"))
            + p9.geom_col()
            + p9.geom_text(p9.aes(label="mass"), position=p9.position_stack(0.5))
            + p9.geom_text(p9.aes(label="grade"))
            + p9.geom_text(x=1, y=5, label="note")
            + p9.geom_rect(xmin=1, xmax=2, ymin=0, ymax=1)
            + p9.coord_flip()
        ).draw()
    )
    assert (texts_of(plot), len(plot.shapes), plot.unread) == (["0", "1", "2", "0", "note"], 1, [])


def test_a_layer_keeps_the_colours_that_highlight_its_categories():
    firsts, colors = FRUIT[FRUIT.grade == 0], ["#00ff00", "#ff0000", "#00ff00"]
    bars = so.Plot(firsts, x="kind", y="mass", color="kind").add(so.Bar(), legend=False).scale(color=colors)
    columns = p9.ggplot(firsts, p9.aes("kind", "mass", fill="kind")) + p9.geom_col(show_legend=False)
    for figure in (bars.plot()._figure, (columns + p9.scale_fill_manual(colors)).draw()):
        (series,) = series_of(figure)
        assert (series.x, series.hex_colors) == (list("abc"), colors)


def test_the_legend_of_a_guide_line_keeps_its_title():
    line = p9.geom_hline(p9.aes(yintercept=5, color='"limit"'))
    plot = plot_of((p9.ggplot(FRUIT) + line + p9.labs(color="Rule")).draw())
    assert ([guide.label for guide in plot.guides], texts_of(plot)) == (["limit"], ["Rule"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("plot", [sns.scatterplot, sns.lineplot, sns.stripplot])
@pytest.mark.parametrize(("lowest", "unread"), [(-5, ["negative values on a log axis"]), (5, [])])
def test_negative_values_on_a_log_axis_are_not_given_as_zeros(plot, lowest, unread):
    (axes := new_axes()).set_yscale("log")
    (read,) = chart_of(plot(x=[1, 2], y=[lowest, 10], ax=axes)).axes
    assert read.unread == unread
    assert 0 not in [value for series in read.series for value in series.y]


@pytest.mark.parametrize(
    ("plot", "options", "is_read"),
    [
        (sns.barplot, {"width": 1.5}, True),
        (sns.barplot, {"width": 2.4}, False),
        (sns.pointplot, {"dodge": 0.8}, True),
        (sns.pointplot, {"dodge": 1.4}, False),
    ],
)
def test_a_dodge_never_moves_a_value_to_another_category(plot, options, is_read):
    drawn = plot(x=list("aabb"), y=[1, 2, 3, 4], hue=list("uvuv"), errorbar=None, ax=new_axes(), **options)
    (read,) = chart_of(drawn).axes
    expected = [(["a", "b"], [1, 3]), (["a", "b"], [2, 4])] if is_read else []
    assert ([(series.x, series.y) for series in read.series], bool(read.unread)) == (expected, not is_read)
