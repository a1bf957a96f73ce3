"""The form that each kind of Plotly figure takes, and what is named as unread."""

import datetime

import msgspec
import numpy as np
import plotly.express as px
import plotly.graph_objects as go
import pytest
from plotly.subplots import make_subplots

from support.chart import chart_of, series_of

XY = {"x": [1, 2], "y": [3, 4]}
XYZ = {**XY, "z": [5, 6]}
GRID = [[1, 2], [3, 9]]
CLEAR = "rgba(0,0,0,0)"


def figure(*traces, **layout):
    return go.Figure(list(traces), {"template": "none", **layout})


def fields(series):
    found = msgspec.to_builtins(series)
    return found | {one["channel"]: one["values"] for one in found.get("encodings", [])}


def only_plot(drawn):
    (axes,) = (chart := chart_of(drawn)).axes
    assert (chart.unread, axes.unread) == ([], [])
    return axes


def case(trace, kind, **expected):
    return pytest.param(trace, {"type": kind, **expected}, id=f"{trace.type} {' '.join(expected)}")


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        case(go.Scatter(**XY, marker={"color": [7, 9], "size": [10, 30]}), "line", colors=[7, 9], sizes=[10, 30]),
        case(go.Scatter(**XY, mode="markers", marker_symbol=["x", "star"]), "scatter", shape=["x", "star"]),
        case(go.Scatter(**XY, mode="markers+text", text=["a<br>b", "&lt;"]), "scatter", labels=["a\nb", "<"]),
        case(
            go.Scatter(y=[3, 4], x0="2024-01-01", dx=3_600_000),
            "line",
            x=["2024-01-01T00:00:00", "2024-01-01T01:00:00"],
        ),
        case(go.Scatter(x=[1, 2, 3, 3, 2, 1], y=[4, 5, 6, 3, 2, 1], fill="toself", mode="none"), "area", y2=[1, 2, 3]),
        case(go.Bar(**XY, marker_color=["red", "rgb(0, 128, 255)"]), "bar", hex_colors=["#ff0000", "#0080ff"]),
        case(go.Bar(x=[0, 10], y=[5, 6], width=[10, 20], offset=0), "bar", x=[5, 20], widths=[10, 20]),
        case(go.Bar(x=[1, 2], y=[0.125, -1250], texttemplate="%{y:$,.2f}"), "bar", labels=["$0.13", "-$1,250.00"]),
        case(go.Bar(x=[True, False], y=[3, 4]), "bar", x=["true", "false"]),
        case(
            go.Waterfall(y=[5, -2, 0], measure=["relative", "relative", "total"]), "bar", y=[5, -2, 3], base=[0, 5, 0]
        ),
        case(
            go.Pie(labels=list("aab"), values=[1, 4, 2], texttemplate="%{value} sold"), "pie", text=["5 sold", "2 sold"]
        ),
        case(go.Funnel(y=["seen", "sold"], x=[9, 2]), "bar", x=["seen", "sold"], y=[9, 2], orientation="horizontal"),
        case(go.Ohlc(open=[2], high=[4], low=[1], close=[3]), "candlestick", open=[2], high=[4], low=[1], close=[3]),
        case(go.Heatmap(z=GRID, x=[0, 1, 5]), "heatmap", x=[0.5, 3], x_edges=[0, 1, 5], values=GRID),
        case(go.Contour(z=GRID, ncontours=5), "contour", levels=[2, 4, 6, 8], values=GRID),
        case(go.Surface(z=GRID, x=[[5, 6], [5, 6]]), "surface", x=[5, 6], y=[0, 1], values=GRID),
        case(go.Surface(z=GRID, x=[[5, 6], [7, 8]]), "mesh", x=[5, 6, 7, 8], y=[0, 0, 1, 1], z=[1, 2, 3, 9]),
        case(go.Mesh3d(**XYZ, intensity=[0, 1], colorbar_title="heat"), "mesh", colors=[0, 1], color_label="heat"),
        case(go.Isosurface(**XYZ, value=[0, 8], isomin=2, surface_count=3), "mesh", colors=[0, 8], levels=[2, 5, 8]),
        case(go.Cone(**XYZ, u=[1, 0], v=[0, 1], w=[2, 2]), "vector", z=[5, 6], u=[1, 0], w=[2, 2]),
        case(go.Scatter3d(**XYZ, mode="lines", line_color=[0, 1]), "line", z=[5, 6], colors=[0, 1]),
        case(go.Scatterpolar(r=[1, 2, 3]), "line", x=[0, 120, 240], y=[1, 2, 3]),
        case(go.Scatterternary(a=[1], b=[1], c=[2]), "scatter", x=[0.25], y=[0.25], z=[0.5]),
        case(go.Scattergeo(lon=[10], lat=[60]), "scatter", x=[10], y=[60]),
        case(go.Choropleth(locations=["NOR", "PER"], z=[5, 33]), "region", labels=["NOR", "PER"], colors=[5, 33]),
        case(
            go.Treemap(labels=["a", "b"], parents=["", "a"], values=[1, 2]),
            "hierarchy",
            values=[3, 2],
            parent=[None, "a"],
        ),
        case(
            go.Sankey(node_label=["in", "out"], link={"source": [0, 1], "target": [1, 0], "value": [4, 0]}),
            "flow",
            source=["in"],
            target=["out"],
            values=[4],
        ),
        case(
            go.Parcoords(dimensions=[{"values": [1, 2], "tickvals": [1, 2], "ticktext": ["lo", "hi"]}]),
            "parallel",
            **{"column 1": ["lo", "hi"]},
        ),
        case(go.Table(cells_values=[["a"], [1]], columnorder=[1, 0]), "table", **{"column 1": [1], "column 2": ["a"]}),
        case(
            go.Indicator(value=7, title="speed", mode="number+delta", delta_reference=5, number_suffix=" kn"),
            "indicator",
            labels=["speed"],
            values=[7],
            reference=[5],
            unit=["kn"],
        ),
    ],
)
def test_a_trace_has_its_values(trace, expected):
    (series,) = series_of(figure(trace))
    assert {name: fields(series).get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("traces", "layout", "name"),
    [
        ([go.Scatter(**XY, marker_gradient_color=["red", "tan"])], {}, "marker.gradient.color"),
        ([go.Scatter(**XY, xcalendar="hebrew")], {}, "xcalendar"),
        ([go.Scatter(**XY, visible="legendonly")], {}, "hidden series"),
        ([go.Scatter(**XY), go.Scatter(x=[None], y=[None], name="red is late")], {}, "legend"),
        ([go.Scatter(**XY, marker_showscale=True)], {}, "colour bar"),
        ([go.Bar(**XY, texttemplate="%{y:.2s} tons")], {}, "text"),
        ([go.Heatmap(z=GRID, colorbar={"tickvals": [1, 9], "ticktext": ["dry", "wet"]})], {}, "colour bar labels"),
        ([go.Box(y=[1, 2, 4], boxmean="sd")], {}, "standard deviations"),
        ([go.Bar(x=["a", "b"], y=[1, 2]), go.Scatter(y=[1, 2])], {}, "scatter"),
        ([go.Scatter(**XY, stackgroup="s", mode="none", fill="none"), go.Scatter(**XY, stackgroup="s")], {}, "stack"),
        ([go.Bar(**XY, texttemplate="%{y} kg")], {"yaxis_tickformat": ".1f"}, "text"),
        ([go.Bar(**XY, texttemplate="%{value:.0f} kg")], {"barnorm": "percent"}, "text"),
        ([go.Image(z=[[[1, 2, 3]]])], {}, "image"),
        ([go.Choropleth(locations=["a"], z=[1], geojson={"type": "FeatureCollection"})], {}, "map outlines"),
        ([go.Sunburst(labels=["a", "b"], parents=["", "a"], values=[1, 2], branchvalues="total")], {}, "hierarchy"),
        ([go.Scatter(**XY)], {"shapes": [{"path": "M 0,0 Q 1,1 2,0"}]}, "shape"),
        ([go.Scatter(**XY)], {"template": {"layout": {"images": [{"name": "logo", "source": "a.png"}]}}}, "image"),
    ],
)
def test_what_is_not_read_is_named(traces, layout, name):
    chart = chart_of(figure(*traces, **layout))
    assert [*chart.unread, *chart.axes[0].unread] == [name]


def test_a_histogram_keeps_its_own_bins():
    traces = [
        go.Histogram(x=[0.5, 1.5], xbins={"start": 0, "end": 2, "size": 1}),
        go.Histogram(x=[1.5, 2.5, 3.5, 3.5], xbins={"start": 0, "end": 4, "size": 1}),
    ]
    expected = [([0, 1, 2], [1, 1]), ([0, 1, 2, 3, 4], [0, 1, 1, 2])]
    assert [(one.edges, one.counts) for one in series_of(figure(*traces))] == expected


def test_a_box_has_the_notch_and_the_mean_that_it_draws():
    (box,) = series_of(figure(go.Box(y=[1, 2, 3, 10], notched=True, boxmean=True)))[0].boxes
    assert (box.mean, box.notch_low, box.notch_high) == pytest.approx((4, 2.5 - 3.925, 2.5 + 3.925))
    (box,) = series_of(figure(go.Box(y=[1, 2, 3, 10])))[0].boxes
    assert (box.mean, box.notch_low) == (None, None)


def test_a_large_violin_has_the_density_of_all_its_values():
    values = np.random.default_rng(0).lognormal(size=5_000)
    (violin,) = series_of(figure(go.Violin(y=values, bandwidth=0.5, points=False)))[0].violins
    density = np.exp(-0.5 * ((np.array(violin.values)[:, None] - values) / 0.5) ** 2).sum(axis=1)
    assert violin.widths == pytest.approx(density / density.max(), abs=1e-3)


def test_what_cannot_be_seen_is_no_series():
    edge = go.Scatter(x=[1, 2], y=[5, 6], mode="lines", line_width=0, showlegend=False)
    band = go.Scatter(**XY, mode="none", fill="tonexty")
    hidden = [go.Scatter(**XY, opacity=0), go.Bar(**XY, visible=False), go.Scatter(**XY, line_color=CLEAR)]
    assert [(one.type, one.y, one.y2) for one in series_of(figure(edge, band, *hidden))] == [("area", [3, 4], [5, 6])]
    (bars,) = series_of(figure(go.Bar(y=[1, 2], marker_color=CLEAR), go.Bar(y=[5, 6]), barmode="stack"))
    assert (bars.y, bars.base, bars.stacked) == ([5, 6], [1, 2], False)


def test_an_area_is_drawn_whatever_its_opacity():
    traces = [go.Scatter(**XY, opacity=0), go.Scatter(x=[1, 2], y=[5, 6], fill="tonexty", opacity=0)]
    assert [one.type for one in series_of(figure(*traces))] == ["line", "area"]


def test_text_that_is_not_drawn_or_repeats_the_values_is_no_label():
    traces = [go.Scatter(**XY, text=["a", "b"]), go.Bar(**XY, text=[3, 4]), go.Bar(**XY, texttemplate="%{y:.2s}")]
    assert [one.labels for one in series_of(figure(*traces))] == [[], [], []]


def test_a_template_sets_what_the_figure_does_not():
    template = {
        "data": {"histogram": [{"histnorm": "percent"}]},
        "layout": {"xaxis": {"title": {"text": "age"}}, "annotations": [{"name": "mark", "text": "DRAFT"}]},
    }
    axes = only_plot(figure(go.Histogram(x=list("aaab")), template=template))
    assert (axes.series[0].y, axes.x.label, [note.text for note in axes.annotations]) == ([75, 25], "age", ["DRAFT"])


def test_series_have_the_titles_of_their_own_legends():
    traces = [
        go.Scatter(**XY, name="0"),
        go.Scatter(**XY, name="1", legend="legend2", legendgroup="g"),
        go.Scatter(**XY, legendgroup="g", showlegend=False),
        go.Scatter(**XY, name="2", legendgroup="h", legendgrouptitle_text="year"),
    ]
    series = series_of(figure(*traces, legend={"title": "churned"}, legend2={"title": "floor"}))
    expected = [("0", "churned"), ("1", "floor"), ("1", "floor"), ("2", "year")]
    assert [(one.label, one.legend_title) for one in series] == expected


@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ({"facet_col": list("aabb"), "marginal_x": "box"}, ["facet_col=a", "facet_col=b"]),
        ({"facet_col": list("aaaa"), "marginal_x": "rug"}, ["facet_col=a"]),
        ({"facet_row": list("aabb"), "marginal_y": "violin"}, ["facet_row=a", "facet_row=b"]),
    ],
)
def test_a_facet_and_its_marginal_plot_have_its_title(options, titles):
    chart = chart_of(px.scatter(x=[1, 2, 3, 4], y=[1, 2, 3, 4], template="none", **options))
    assert [axes.title for axes in chart.axes] == [title for title in titles for _ in range(2)]
    assert {axes.x.label for axes in chart.axes[::2]} == {"x"}


def test_a_title_is_not_lent_to_the_subplot_below():
    drawn = make_subplots(2, 1, subplot_titles=["top"]).add_bar(y=[1], row=1, col=1).add_bar(y=[2], row=2, col=1)
    assert [axes.title for axes in chart_of(drawn).axes] == ["top", None]
    drawn = make_subplots(2, 2, subplot_titles=["p", "q"])
    drawn.add_traces([go.Bar(y=[1])] * 3, rows=[1, 1, 2], cols=[1, 2, 1])
    assert [axes.title for axes in chart_of(drawn).axes] == ["p", "q", None]


def test_ticks_name_positions_and_keep_amounts():
    ticks = {"tickvals": [1, 2], "ticktext": ["1 day", "2 weeks"]}
    axes = only_plot(figure(go.Bar(x=[1, 2], y=[1, 2]), xaxis=ticks, yaxis={**ticks, "ticksuffix": " kg"}))
    assert (axes.series[0].x, axes.x.scale, axes.series[0].y) == (["1 day", "2 weeks"], "category", [1, 2])
    assert (axes.y.ticks_differ, axes.y.unit, axes.y_ticks[1].label) == (True, "kg", "2 weeks")


def test_notes_and_shapes_are_in_the_terms_of_their_axes():
    drawn = figure(
        go.Scatter(x=["2024-01-01", "2024-03-01"], y=[1, 100]), yaxis_type="log", title_subtitle_text="draft"
    )
    drawn.add_annotation(text="peak", x="2024-03-01", y=2).add_vrect("2024-01-05", "2024-01-09")
    axes = only_plot(drawn)
    assert [(one.text, one.x, one.y) for one in axes.annotations] == [("peak", "2024-03-01T00:00:00", 100)]
    assert [(one.type, one.x, one.y) for one in axes.shapes] == [
        ("span", ["2024-01-05T00:00:00", "2024-01-09T00:00:00"], [])
    ]
    assert [one.text for one in chart_of(drawn).annotations] == ["draft"]


def test_a_plot_inside_another_is_its_inset():
    inner = {"domain": [0.6, 0.9]}
    drawn = figure(go.Bar(**XY), go.Bar(**XY, xaxis="x2", yaxis="y2"), xaxis2=inner, yaxis2=inner)
    assert [axes.inset_of for axes in chart_of(drawn).axes] == [None, 0]


def test_traces_of_different_widths_have_them():
    for other, widths in ((0.5, [[], []]), (0.2, [[0.5, 0.5], [0.2, 0.2]])):
        assert [one.widths for one in series_of(figure(go.Bar(**XY, width=0.5), go.Bar(**XY, width=other)))] == widths


def test_a_timeline_has_starts_and_durations():
    start, end = datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 3)
    (bars,) = series_of(px.timeline(x_start=[start], x_end=[end], y=["dig"], template="none"))
    assert (bars.x, bars.base, bars.y) == (["dig"], ["2024-01-01T00:00:00"], ["P2DT0H0M0S"])


def test_a_scatter_matrix_has_a_plot_for_each_pair():
    dimensions = [{"label": "p", "values": [1, 2]}, {"label": "q", "values": ["u", "v"]}]
    chart = chart_of(figure(go.Splom(dimensions=dimensions, diagonal_visible=False)))
    found = [(axes.x.label, axes.series[0].x, axes.y.label, axes.series[0].y) for axes in chart.axes]
    assert found == [("q", ["u", "v"], "p", [1, 2]), ("p", [1, 2], "q", ["u", "v"])]
