"""Plots of seaborn.objects and plotnine, checked against what pandas works out from their frames."""

import json

import matplotlib.pyplot as plt
import msgspec
import numpy as np
import pandas as pd
import plotnine as p9
import pytest
import seaborn.objects as so
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from firecell._kernels.results import to_result
from firecell_guest._results.charts import saved, watch_plotting
from firecell_guest._results.formatter import ResultFormatter
from firecell_guest._wire import CHART_MIME
from support.chart import chart_of

SALES = pd.DataFrame(
    {
        "shop": list("nnnnssssnnss"),
        "kind": ["tea", "tea", "jam", "jam"] * 2 + ["tea", "jam"] * 2,
        "year": ["old"] * 8 + ["new"] * 4,
        "sold": [1.0, 3, 10, 30, 5, 7, 100, 300, 2, 20, 6, 200],
        "week": np.arange(1.0, 13),
    }
)
TOTALS = SALES.groupby(["kind", "shop"], as_index=False).sold.sum()
pytestmark = pytest.mark.filterwarnings("ignore:The copy keyword is deprecated")
FEW = settings(max_examples=5, deadline=None, derandomize=True)


@pytest.fixture(autouse=True)
def _watched():
    watch_plotting()
    yield
    plt.close("all")


def figure_of(plot):
    return plot.plot()._figure if isinstance(plot, so.Plot) else plot.draw()


def plots_of(plot):
    chart = chart_of(figure_of(plot))
    assert [chart.unread, *(axes.unread for axes in chart.axes)] == [[]] * (len(chart.axes) + 1)
    return chart.axes


def pairs(axes):
    return {series.label: sorted(zip(series.x, series.y, strict=True)) for series in axes.series}


def expected(frame, x="shop", y="sold"):
    return {kind: sorted(zip(rows[x], rows[y], strict=True)) for kind, rows in frame.groupby("kind")}


@FEW
@given(st.permutations(["tea", "jam"]), st.booleans(), st.sampled_from([so.Stack(), so.Dodge()]))
def test_moved_bars_of_seaborn_objects_keep_their_own_values(order, turned, move):
    axes = {"y": "shop", "x": "sold"} if turned else {"x": "shop", "y": "sold"}
    plot = so.Plot(SALES, **axes, color="kind").add(so.Bar(), so.Agg("sum"), move).facet(col="year")
    plots = plots_of(plot.scale(color=so.Nominal(order=order)).label(color="Goods"))
    assert [one.title for one in plots] == ["old", "new"]
    for one in plots:
        assert pairs(one) == expected(SALES[SALES.year == one.title].groupby(["kind", "shop"]).sum().reset_index())
        traits = ("Goods", isinstance(move, so.Stack), "horizontal" if turned else "vertical")
        assert [(s.label, s.legend_title, s.stacked, s.orientation) for s in one.series] == [
            (k, *traits) for k in order
        ]


@FEW
@given(st.permutations(["tea", "jam"]), st.booleans(), st.sampled_from(["stack", "dodge", "fill"]))
def test_moved_bars_of_plotnine_keep_their_own_values(order, turned, position):
    frame = SALES.groupby(["year", "kind", "shop"], as_index=False).sold.sum()
    plot = p9.ggplot(frame, p9.aes("shop", "sold", fill="kind")) + p9.geom_col(position=position)
    plot += [
        p9.facet_grid(rows="year"),
        p9.scale_fill_discrete(limits=order),
        p9.coord_flip() if turned else p9.coord_cartesian(),
    ]
    if position == "fill":
        frame = frame.assign(sold=frame.sold / frame.groupby(["year", "shop"]).sold.transform("sum"))
    for one in plots_of(plot):
        truth = expected(frame[frame.year == one.title])
        assert [series.label for series in one.series] == order
        assert pairs(one) == {kind: [(x, pytest.approx(y)) for x, y in some] for kind, some in truth.items()}
        assert (one.x.label, one.y.label) == (("sold", "shop") if turned else ("shop", "sold"))
        traits = ("kind", position != "dodge", "horizontal" if turned else "vertical")
        assert {(s.legend_title, s.stacked, s.orientation) for s in one.series} == {traits}


@pytest.mark.parametrize(
    "plot",
    [
        so.Plot(SALES, "shop", "sold", color="kind").add(so.Dot(), so.Dodge(), so.Jitter(0.3, y=0.2)).scale(y="log"),
        p9.ggplot(SALES, p9.aes("shop", "sold", color="kind")) + p9.geom_jitter(height=0.2) + p9.scale_y_log10(),
    ],
)
def test_jitter_and_logarithms_are_undone(plot):
    (axes,) = plots_of(plot)
    assert (pairs(axes), axes.x.scale, axes.y.scale) == (expected(SALES), "category", "log")


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_plotnine_gives_dates_and_mapped_numbers(zone):
    days = pd.date_range("2024-03-01", periods=3, tz=zone)
    frame = pd.DataFrame({"day": days, "v": [1, 2, 3], "heat": [10, 100, 1000], "mass": [4, 5, 6]})
    plot = p9.ggplot(frame, p9.aes("day", "v", color="heat", size="mass")) + p9.geom_point()
    (axes,) = plots_of(plot + p9.scale_color_continuous(trans="log10"))
    (dots,) = axes.series
    assert (axes.x.scale, list(map(pd.Timestamp, dots.x))) == ("datetime", list(days))
    assert (dots.colors, dots.color_label, dots.sizes, dots.size_label) == ([10, 100, 1000], "heat", [4, 5, 6], "mass")


@pytest.mark.parametrize(
    "plot",
    [
        so.Plot(SALES, "week", color="kind").add(so.Bars(), so.Hist(bins=[0.5, 4.5, 8.5, 12.5]), so.Stack()),
        p9.ggplot(SALES, p9.aes("week", fill="kind")) + p9.geom_histogram(breaks=[0.5, 4.5, 8.5, 12.5]),
    ],
)
def test_stacked_bins_are_histograms(plot):
    (axes,) = plots_of(plot)
    assert [(s.type, s.edges, s.counts, s.stacked) for s in axes.series] == [
        ("histogram", [0.5, 4.5, 8.5, 12.5], [2, 2, 2], True)
    ] * 2


def test_a_sina_plot_gives_whole_numbers_without_jitter():
    (axes,) = plots_of(p9.ggplot(SALES, p9.aes("shop", "sold")) + p9.geom_sina())
    assert pairs(axes) == {None: sorted(zip(SALES.shop, SALES.sold, strict=True))}


def test_labels_that_are_not_the_values_of_a_transformed_axis_are_declared():
    plot = p9.ggplot(SALES, p9.aes("week", "sold")) + p9.geom_point() + p9.scale_x_sqrt()
    (axes,) = plots_of(plot + p9.scale_y_log10(breaks=[1, 100], labels=["few", "many"]))
    assert (axes.x.ticks_differ, axes.y.ticks_differ) == (False, True)
    assert [(tick.value, tick.label) for tick in axes.y_ticks] == [(1, "few"), (100, "many")]


def test_dodged_ranges_keep_their_group():
    (axes,) = plots_of(so.Plot(SALES, "sold", "shop", color="kind").add(so.Range(), so.Dodge()))
    assert {s.label: (s.y, s.x, s.x2) for s in axes.series} == {
        "tea": (["n", "s"], [1, 5], [3, 7]),
        "jam": (["n", "s"], [10, 100], [30, 300]),
    }


def test_normalizing_changes_the_data():
    plot = so.Plot(TOTALS, "shop", "sold", color="kind").add(so.Bar(), so.Norm("sum", by=["x"]), so.Stack())
    shares = TOTALS.sold / TOTALS.groupby("shop").sold.transform("sum")
    assert pairs(plots_of(plot)[0]) == expected(TOTALS.assign(sold=shares))


def test_plotnine_gives_boxes_violins_and_fits():
    base = p9.ggplot(SALES, p9.aes("shop", "sold"))
    boxes, violins = plots_of(base + p9.geom_boxplot() + p9.geom_violin() + p9.coord_flip())[0].series
    for box, violin, (shop, sold) in zip(boxes.boxes, violins.violins, SALES.groupby("shop").sold, strict=True):
        assert (box.label, [box.q1, box.median, box.q3]) == (shop, list(sold.quantile([0.25, 0.5, 0.75])))
        assert (violin.label, violin.values[0], violin.values[-1]) == (shop, sold.min(), sold.max())
    fit, band = plots_of(base + p9.aes("week") + p9.geom_smooth(method="lm"))[0].series
    assert fit.y == pytest.approx(np.polyval(np.polyfit(SALES.week, SALES.sold, 1), fit.x))
    assert np.add(band.y, band.y2) / 2 == pytest.approx(fit.y)


def test_plotnine_gives_tiles_text_and_guides():
    plot = p9.ggplot(TOTALS, p9.aes("shop", "kind")) + p9.geom_tile(p9.aes(fill="sold")) + p9.coord_flip()
    (axes,) = plots_of(plot + p9.annotate("text", x="s", y="jam", label="best") + p9.geom_hline(yintercept=1.5))
    (grid,) = axes.series
    assert (grid.x, grid.y, grid.values, grid.color_label) == (["jam", "tea"], ["n", "s"], [[60, 6], [600, 18]], "sold")
    assert [(one.text, one.x, one.y) for one in axes.annotations] == [("best", "jam", "s")]
    assert [(one.axis, one.value) for one in axes.guides] == [("x", 1.5)]


def test_plotnine_uses_the_names_that_it_shows():
    plot = p9.ggplot(TOTALS, p9.aes("shop", "sold", fill="kind")) + p9.geom_col() + p9.labs(title="Sales", fill="Goods")
    plot += [p9.scale_x_discrete(labels=["North", "South"]), p9.scale_fill_discrete(labels=["JAM", "TEA"])]
    chart = chart_of(plot.draw())
    assert chart.title == "Sales"
    assert [(s.label, s.legend_title, s.x) for s in chart.axes[0].series] == [
        (label, "Goods", ["North", "South"]) for label in ("JAM", "TEA")
    ]
    assert not [name for name in plot.layers[0].data if "firecell" in name]


def test_a_plot_that_is_drawn_over_itself_is_read_once():
    plot = p9.ggplot(SALES.assign(age="new"), p9.aes("week", "sold")) + p9.geom_point() + p9.facet_grid("year", "age")
    plot.draw()
    assert next((axes.title, len(axes.series)) for axes in plots_of(plot)) == ("new | new", 1)


def test_each_plot_of_a_composition_has_its_own_title_and_labels():
    left, right = (
        p9.ggplot(SALES, p9.aes(x, "sold")) + p9.geom_point() + p9.ggtitle(x.upper()) for x in ("week", "shop")
    )
    assert [(axes.title, axes.x.label) for axes in plots_of(left | right)] == [("WEEK", "week"), ("SHOP", "shop")]


def test_later_changes_to_a_layer_are_followed_or_declared():
    figure = figure_of(so.Plot(TOTALS, "shop", "sold", color="kind").add(so.Bar(), so.Dodge()).add(so.Dot()))
    (axes,), (legend,) = figure.axes, figure.legends
    legend.texts[0].set_text("Jam")
    axes.collections[0].remove()
    (plot,) = chart_of(figure).axes
    assert ([(s.type, s.label) for s in plot.series], plot.unread) == ([("bar", "Jam"), ("bar", "tea")], [])
    axes.patches[0].set_height(1)
    (plot,) = chart_of(figure).axes
    assert (plot.series, plot.unread) == ([], ["seaborn plot"])


def test_a_panel_that_is_rescaled_or_cleared_is_read_as_it_is_now():
    axes = Figure().subplots()
    so.Plot(TOTALS, "shop", "sold").add(so.Dot()).on(axes).plot()
    axes.set_yscale("log")
    assert [(plot.x.scale, plot.y.scale) for plot in chart_of(axes).axes] == [("category", "log")]
    axes.clear()
    axes.plot([1, 2])
    assert [(plot.x.scale, plot.unread) for plot in chart_of(axes).axes] == [("linear", [])]


def test_text_is_given_as_it_is_drawn():
    frame = pd.DataFrame({"v": [1], "day": pd.to_datetime(["2024-03-01"])})
    for plot in (
        so.Plot(frame, "v", "v", text="day").add(so.Text()),
        p9.ggplot(frame, p9.aes("v", "v", label="day")) + p9.geom_text(),
    ):
        figure = figure_of(plot)
        assert [one.text for one in chart_of(figure).axes[0].annotations] == [figure.axes[0].texts[0].get_text()]


def test_text_in_the_colours_of_other_marks_is_no_second_series_of_values():
    frame = pd.DataFrame({"v": [10, 20], "beside": [12, 22], "shop": ["n", "s"], "note": ["low", "high"]})
    base = p9.ggplot(frame, p9.aes("v", "shop", color="shop"))
    text = p9.geom_text(p9.aes("beside", label="note"))
    dots = so.Plot(frame, "v", "shop", color="shop").add(so.Dot())
    for plot in (base + p9.geom_point() + text, dots.add(so.Text(), x="beside", text="note")):
        (axes,) = chart_of(figure_of(plot)).axes
        assert [(one.label, one.x) for one in axes.series] == [("n", [10]), ("s", [20])]
        assert [(one.text, one.x, one.y) for one in axes.annotations] == [("low", 12, "n"), ("high", 22, "s")]
    (axes,) = chart_of(figure_of(base + text)).axes
    assert [(one.label, one.labels) for one in axes.series] == [("n", ["low"]), ("s", ["high"])]


def test_what_is_added_to_a_transformed_panel_is_unread():
    figure = figure_of(p9.ggplot(SALES, p9.aes("week", "sold")) + p9.geom_point() + p9.scale_y_log10())
    figure.axes[0].axhline(2)
    (plot,) = chart_of(figure).axes
    assert (len(plot.series), plot.guides, plot.unread) == (1, [], ["added artists"])


def test_a_geom_that_draws_in_its_own_way_is_unread():
    class geom_doubled(p9.geom_point):
        def draw_panel(self, data, *arguments):
            super().draw_panel(data.assign(y=data.y * 2), *arguments)

    (plot,) = chart_of(figure_of(p9.ggplot(SALES, p9.aes("week", "sold")) + geom_doubled())).axes
    assert (plot.series, plot.unread) == ([], ["custom geom"])


@pytest.mark.parametrize(
    "plot",
    [so.Plot(SALES, "week", "sold").add(so.Line()), p9.ggplot(SALES, p9.aes("week", "sold")) + p9.geom_line()],
)
@pytest.mark.filterwarnings("ignore::plotnine.exceptions.PlotnineWarning")
def test_a_saved_and_displayed_plot_is_one_result_and_drawn_once_for_each(plot, tmp_path, monkeypatch):
    saves, published, savefig = [], [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *given, **options: saves.append(savefig(*given, **options)))
    monkeypatch.setattr(saved, "_publish", published.append)
    plot.save(tmp_path / "sold.png")
    bundle, metadata = ResultFormatter().format(plot)
    saved.report_saved_figures()
    chart = to_result({CHART_MIME: msgspec.Raw(json.dumps(bundle[CHART_MIME]))}).chart
    assert (len(saves), published, chart.files) == (2, [], [str(tmp_path / "sold.png")])
    assert chart.axes[0].series[0].y == list(SALES.sold)
    assert "image/png" in bundle
    assert metadata["image/png"]["width"] > 0
