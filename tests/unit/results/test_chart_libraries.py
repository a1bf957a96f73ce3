"""What seaborn, Plotly and Altair draw in ways of their own."""

import altair as alt
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
import pytest
import seaborn as sns
from plotly.subplots import make_subplots

from support.chart import chart_of, new_axes, series_of

# The libraries warn of each other's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = pd.DataFrame({"kind": list("aabb"), "side": list("uvuv"), "n": [1, 2, 4, 9], "m": [0.5, 1.5, 2.5, 3.5]})


def points(drawn):
    return [(series.type, series.label, series.x, series.y) for series in series_of(drawn)]


def test_strips_lose_their_jitter_and_keep_their_groups():
    expected = [("scatter", "u", ["a", "b"], [1, 4]), ("scatter", "v", ["a", "b"], [2, 9])]
    assert points(sns.stripplot(ROWS, x="kind", y="n", hue="side", ax=new_axes())) == expected
    assert points(sns.stripplot(ROWS, x="kind", y="n", hue="side", dodge=True, ax=new_axes())) == expected
    assert points(px.strip(ROWS, x="kind", y="n", color="side")) == expected


def test_seaborn_groups_take_the_names_that_the_legend_shows():
    axes = sns.barplot(ROWS, x="kind", y="n", hue="side", hue_order=["v", "u"], ax=new_axes())
    axes.legend(axes.get_legend_handles_labels()[0], ["Right", "Left"])
    assert points(axes) == [("bar", "Right", ["a", "b"], [2, 9]), ("bar", "Left", ["a", "b"], [1, 4])]


def test_points_that_seaborn_leaves_colourless_are_no_series():
    axes = sns.scatterplot(ROWS, x="m", y="n", hue="kind", hue_order=["b"], ax=new_axes())
    assert points(axes) == [("scatter", "b", [2.5, 3.5], [4, 9])]


@pytest.mark.parametrize(("multiple", "heights"), [("dodge", [2, 1]), ("stack", [2, 1]), ("fill", [2 / 3, 0.5])])
def test_seaborn_bins_are_the_same_however_groups_share_them(multiple, heights):
    rows = pd.DataFrame({"n": [0, 0, 4, 0, 4], "side": list("uuuvv")})
    series = series_of(sns.histplot(rows, x="n", hue="side", bins=2, multiple=multiple, ax=new_axes()))
    (left,) = [one for one in series if one.label == "u"]
    assert (left.edges, left.counts, left.stacked) == ([0, 2, 4], pytest.approx(heights), multiple != "dodge")


# These bins are the ones that plotly.js and Vega make of the same values.
@pytest.mark.parametrize(
    ("figure", "edges", "counts"),
    [
        (lambda: px.histogram(ROWS, x="n"), [-0.5, 4.5, 9.5], [3, 1]),
        (lambda: px.histogram(ROWS, x="m", y="n", nbins=2), [0, 2, 4], [3, 13]),
        (lambda: alt.Chart(ROWS).mark_bar().encode(alt.X("n").bin(maxbins=3), y="count()"), [0, 5, 10], [3, 1]),
    ],
)
def test_bins_are_those_that_the_browser_draws(figure, edges, counts):
    (series,) = series_of(figure())
    assert (series.edges, series.counts) == (edges, counts)


def bars(rows=ROWS):
    return alt.Chart(rows).mark_bar().encode(x="kind", y="sum(n)")


def test_a_normalised_stack_has_the_shares_that_it_shows():
    for figure, whole in (
        (px.bar(ROWS, x="kind", y="n", color="side").update_layout(barnorm="fraction"), 1),
        (px.histogram(ROWS, x="kind", y="n", color="side", barnorm="percent"), 100),
        (bars().encode(alt.Y("sum(n)").stack("normalize"), color="side"), 1),
    ):
        shares = [share / whole for series in series_of(figure) for share in series.y]
        assert shares == pytest.approx([1 / 3, 4 / 13, 2 / 3, 9 / 13])
    binned = px.histogram(ROWS, x="n", color="side", barnorm="percent")
    assert [series.counts for series in series_of(binned)] == [
        pytest.approx([200 / 3, 0]),
        pytest.approx([100 / 3, 100]),
    ]


def test_bars_of_one_series_that_share_a_place_are_stacked():
    for figure in (px.bar(ROWS, x="kind", y="n"), bars().encode(y="n")):
        assert [(one.x, one.y, one.stacked) for one in series_of(figure)] == [(list("aabb"), [1, 2, 4, 9], True)]


def test_a_plotly_image_has_no_name_that_the_user_did_not_give():
    assert series_of(px.imshow([[1, 2]]))[0].label is None


def test_lines_across_plotly_and_altair_plots_are_guides():
    for figure in (
        px.bar(ROWS, x="kind", y="n").add_hline(4),
        bars() + alt.Chart(ROWS).mark_rule().encode(y="mean(n)"),
        bars() + alt.Chart().mark_rule().encode(y=alt.datum(4)),
    ):
        (axes,) = (chart := chart_of(figure)).axes
        assert [(guide.axis, guide.value) for guide in axes.guides] == [("y", 4)]
        assert (len(axes.series), axes.unread, chart.unread) == (1, [], [])
    (axes,) = chart_of(px.bar(ROWS, x="kind", y="n").add_vline(0.5)).axes
    assert (axes.guides[0].value, [(tick.value, tick.label) for tick in axes.x_ticks]) == (0.5, [(0, "a"), (1, "b")])


def test_facets_are_plots_with_their_titles():
    for figure, title in (
        (px.scatter(ROWS, x="m", y="n", facet_col="side", facet_row="kind"), "side=v, kind=b"),
        (alt.Chart(ROWS).mark_point().encode(x="m", y="n", column="side", row="kind"), "kind = b, side = v"),
    ):
        plots = {axes.title: axes for axes in chart_of(figure).axes}
        assert (len(plots), plots[title].series[0].y, plots[title].y.label) == (4, [9], "n")


def test_second_axes_are_twins():
    plotly = make_subplots(specs=[[{"secondary_y": True}]]).add_bar(y=[1]).add_scatter(y=[2], secondary_y=True)
    base = alt.Chart(ROWS).encode(x="side")
    altair = (base.mark_bar().encode(y="sum(n)") + base.mark_line().encode(y="max(m)")).resolve_scale(y="independent")
    for figure in (plotly, altair):
        assert [(axes.twin_of, axes.series[0].type) for axes in chart_of(figure).axes] == [(None, "bar"), (0, "line")]


@pytest.mark.parametrize(
    ("figure", "name"),
    [
        (lambda: go.Figure(go.Scattersmith(real=[1], imag=[1])), "scattersmith"),
        (lambda: alt.Chart("rows.csv").mark_bar().encode(x="n:Q"), "external data"),
    ],
)
def test_what_only_the_picture_knows_is_unread(figure, name):
    (axes,) = chart_of(figure()).axes
    assert (axes.series, axes.unread) == ([], [name])
