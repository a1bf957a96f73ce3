"""Whatever matplotlib draws is read as it is now, or is named as unread."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firecell_guest._carry.objects.figures import restore_note
from firecell_guest._results.charts.mpl.notes import ORIGINS
from support.chart import chart_of, new_axes, series_of
from support.drawing import drawn, fields, unread_in, whole

pytestmark = pytest.mark.filterwarnings("ignore")

RED, BLUE = "#ff0000", "#0000ff"
GRID = {"x": [1, 2, 4], "y": [5, 6], "values": [[0, 1, 2], [3, 4, 5]]}
XYZ = "*np.meshgrid([1, 2, 4], [5, 6]), np.arange(6).reshape(2, 3)"
LINES = "mpl.collections.LineCollection"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ax.scatter([1, 2], [3, 4], c=['r', 'b'])", {"hex_colors": [RED, BLUE]}),
        ("ax.scatter([1, 2], [3, 4], c=[5, 6], alpha=[0.5, 1])", {"colors": [5, 6], "opacity": [0.5, 1]}),
        ("ax.scatter([1, 2], [3, 4], ec=['r', 'b'], lw=[1, 2])", {"edge_color": [RED, BLUE], "line_width": [1, 2]}),
        ("ax.scatter([1, 2, 3], [4] * 3).set_sizes([1, 2])", {"sizes": [1, 2, 1]}),
        ("ax.plot([4, 5, 6], 'o', markevery=2)", {"type": "scatter", "y": [4, 6]}),
        ("ax.bar([1, 2], 3, hatch=['/', 'x'])", {"hatch": ["/", "x"], "hex_colors": [], "widths": []}),
        ("ax.bar([0, 10], [5, 6], width=[10, 20], align='edge')", {"x": [0, 10], "widths": [10, 20]}),
        ("ax.hist([1, 2], 2, color='b')[2][0].set_facecolor('r')", {"counts": [1, 1], "hex_colors": [RED, BLUE]}),
        ("ax.bar([1, 2], [5, 6], bottom=[0, np.nan])", {"y": [5, None]}),
        ("ax.bar([1], 3, color='w'); ax.bar([1], 2, bottom=3)", {"y": [2], "base": [3], "stacked": False}),
        ("ax.scatter([1], [2], s=0); ax.scatter([3], [4])", {"x": [3]}),
        ("ax.fill_between([0, 1], [1, 2], color=['r', 'b'])", {"type": "area", "hex_colors": []}),
        ("ax.pie([1, 2], labels=['a', 'b'])[1][0].set_text('z')", {"labels": ["z", "b"]}),
        ("ax.stairs([3, 4], baseline=1)", {"counts": [3, 4], "baseline": [1, 1]}),
        (
            "ax.broken_barh([(1, 2), (5, 1)], (9, 2)); ax.set_yticks([10], ['job'])",
            {"x": ["job", "job"], "y": [2, 1], "base": [1, 5], "orientation": "horizontal"},
        ),
        (
            "ax.errorbar([1, 2], [3, 4], 1, uplims=[True, False])",
            {"y_error": [(1, 0), (1, 1)], "y_limit": ["upper", None]},
        ),
        ("ax.hlines(['a', 'b'], 0, [3, 4], ['r', 'b'])", {"y": ["a", "b"], "x2": [3, 4], "hex_colors": [RED, BLUE]}),
        ("ax.stem([1], [2])", {"type": "scatter", "y": [2]}),
        ("ax.stem([1], [2], markerfmt=' ')", {"type": "segments", "y": [0], "y2": [2]}),
        (f"ax.add_collection({LINES}([[(0, 1), (2, 3)]], array=[7]))", {"type": "segments", "y2": [3], "colors": [7]}),
        (
            f"ax.add_collection({LINES}([[(0, 1), (2, 3), (4, 5)], [(6, 7), (8, 9)]]))",
            {"type": "line", "x": [0, 2, 4, None, 6, 8]},
        ),
        ("ax.eventplot([1, 3], lineoffsets=5, orientation='vertical')", {"type": "rug", "x": [5, 5], "y": [1, 3]}),
        ("ax.plot([1, 3], [0, 0], '|', transform=ax.get_xaxis_transform())", {"type": "rug", "x": [1, 3], "y": []}),
        (f"ax.contourf({XYZ}, levels=[1, 3])", {"type": "contour", "levels": [1, 3], **GRID}),
        (f"first = ax.contour({XYZ}, levels=[2]); ax.clabel(ax.contour(first)); first.remove()", GRID),
        (f"ax.contourf({XYZ}, hatches=['/', 'x']); fig.draw_without_rendering()", GRID),
        (f"ax.contour(*(one.T for one in ({XYZ})))", GRID),
        ("ax.tricontour([0, 1, 0], [0, 0, 1], [1, 2, 3], [2])", {"type": "mesh", "colors": [1, 2, 3], "levels": [2]}),
        ("ax.tripcolor([0, 3, 0], [0, 0, 6], facecolors=[7])", {"type": "mesh", "x": [1], "y": [2], "colors": [7]}),
        (
            "ax.pcolormesh([[0, 2], [2, 4]], [[0, 0], [2, 2]], [[7]])",
            {"type": "mesh", "x": [2], "y": [1], "colors": [7]},
        ),
        ("ax.pcolormesh([0, 1, 5], [0, 2], [[7, 8]])", {"x": [0.5, 3], "x_edges": [0, 1, 5], "y_edges": []}),
        (f"ax.pcolormesh({XYZ}, shading='gouraud')", {"type": "heatmap", **GRID}),
        (
            "ax.hist2d([0, 2, 2], [0, 0, 4], 2)",
            {"values": [[1, 1], [0, 1]], "x_edges": [0, 1, 2], "y_edges": [0, 2, 4]},
        ),
        (
            "ax.hexbin([1, 100, 100], [1, 100, 100], gridsize=2, mincnt=1, xscale='log', yscale='log')",
            {"type": "hexbin", "x": pytest.approx([1, 100]), "y": pytest.approx([1, 100]), "colors": [1, 2]},
        ),
        ("ax.quiver([1, 2], [3, 4], [5, np.nan], 6, [7, 8])", {"type": "vector", "u": [5, None], "v": [6, None]}),
        ("ax.barbs([1, 2], [3, 4], [np.nan, 5], [6, 7])", {"x": [2], "u": [5], "v": [7]}),
        (
            "ax.streamplot(np.arange(2), np.arange(2), np.eye(2), np.ones((2, 2)), 0.1)",
            {"y": [0, 0, 1, 1], "u": [1, 0, 0, 1]},
        ),
        ("ax.table([[1, 2]], colLabels=['a', 'b'], rowLabels=['r'])", {"labels": ["r"], "column 2": ["2"]}),
        ("ax.bar_label(ax.bar(['a'], [1]), ['best'])", {"labels": ["best"]}),
        ("ax.bar_label(ax.barh(['a'], [4], left=1), ['in'], label_type='center')", {"labels": ["in"]}),
        ("ax.bar_label(ax.bar(['a'], [1.26]), fmt='$%.1f')", {"labels": []}),
        ("ax.bar(['a'], [1200]); ax.text(0, 1250, '1,200')", {"y": [1200]}),
        ("ax.scatter([1, 2], [3, 4]); ax.annotate('q', (2, 4)); ax.text(1, 3, 'p')", {"labels": ["p", "q"]}),
        ("ax.imshow([[0.25]]); ax.text(0, 0, '25%')", {"values": [[0.25]]}),
        ("ax.pie([1, 3], labels=['a', 'b'], autopct='%.1f%%', shadow=True)", {"labels": ["a", "b"], "hex_colors": []}),
    ],
)
def test_a_series_holds_all_that_its_artists_show(code, expected):
    axes = whole(code)
    assert (fields(axes.series, [expected]), axes.annotations, axes.shapes) == ([expected], [], [])


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ax.plot([1, 2], [3, 4], [5, 6])", {"type": "line", "x": [1, 2], "y": [3, 4], "z": [5, 6]}),
        (
            "ax.scatter([1, 2], [3, 4], [5, 6], s=[7, 8], c=['r', 'b'])",
            {"z": [5, 6], "sizes": [7, 8], "hex_colors": [RED, BLUE], "encodings": []},
        ),
        (f"ax.plot_surface({XYZ}, cmap='jet')", {"type": "surface", **GRID}),
        (f"ax.plot_wireframe({XYZ})", {"type": "surface", **GRID}),
        (f"ax.plot_surface({XYZ}, facecolors=[['r', 'b']])", {"type": "mesh", "hex_colors": [RED, BLUE] + [None] * 4}),
        (f"ax.contour({XYZ}, zdir='x', offset=0)", {"x": [1, 2, 4] * 2, "z": [*range(6)], "colors": [1, 2, 4] * 2}),
        ("ax.plot_trisurf([0, 1, 0], [0, 0, 1], [1, 2, 3])", {"type": "mesh", "z": [1, 2, 3]}),
        (
            "ax.bar3d([1, 2], [3, 4], 0, 1, 1, [5, 6], ['r', 'b'])",
            {"type": "bar", "z": [5, 6], "hex_colors": [RED, BLUE]},
        ),
        ("ax.bar([1, 2], [5, 6], zs=3, zdir='y')", {"type": "bar", "x": [1, 2], "y": [3, 3], "z": [5, 6]}),
        ("ax.quiver(1, 2, 3, 4, 5, 6)", {"type": "vector", "z": [3], "w": [6]}),
        ("ax.voxels(np.array([[[False, True]]]))", {"x": [0.5], "y": [0.5], "z": [1.5]}),
        ("ax.fill_between([0, 1], 2, 3, [0, 1], 2, 4)", {"type": "mesh", "z": [3, 3, 4, 4], "face": [0] * 4}),
    ],
)
def test_a_3d_series_has_its_points_in_space_and_not_on_the_screen(code, expected):
    axes = whole(f"{code}; ax.set_zlabel('depth')", projection="3d", render=True)
    assert (fields(axes.series, [expected]), axes.projection, axes.z.label) == ([expected], "3d", "depth")


def test_error_bars_in_3d_are_segments_with_no_label():
    _, bars = whole("ax.errorbar([1], [2], [3], 0.5)", projection="3d").series
    assert fields([bars], [["label", "z", "z2"]]) == [{"label": None, "z": [2.5], "z2": [3.5]}]


def test_a_radar_chart_has_the_names_of_its_angles():
    code = "ax.plot(np.arange(4) % 3 * 2 * np.pi / 3, [4, 5, 6, 4]); ax.set_thetagrids([0, 120, 240], list('abc'))"
    axes = whole(code, projection="polar")
    assert (axes.projection, axes.x.unit, axes.series[0].x) == ("polar", "radians", list("abca"))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ax.text(1, 2, 'n')", ("n", 1, 2)),
        ("ax.text(0.5, 0.5, 'n', transform=ax.transAxes)", ("n", None, None)),
        ("ax.text(3, 0.5, 'n', transform=ax.get_xaxis_transform())", ("n", 3, None)),
        ("ax.text(1, 2, 'n', transform=mpl.transforms.offset_copy(ax.transData, fig, 0.1))", ("n", 1, 2)),
        ("ax.annotate('n', (1, 2), (5, 6), arrowprops={})", ("n", 1, 2)),
        ("ax.annotate('n', (1, 2), (5, 6))", ("n", 5, 6)),
        ("ax.annotate('n', (1, 2), (5, 6), textcoords='offset points')", ("n", 1, 2)),
        ("ax.annotate('n', (1, 0.5), xycoords=('data', 'axes fraction'))", ("n", 1, None)),
        ("ax.annotate('out of view', (11, 2)); ax.text(1, 2, 'clear', alpha=0); ax.text(1, 2, 'n')", ("n", 1, 2)),
        ("ax.bar(['a', 'b'], 2); ax.text(1, 3, '7')", ("7", "b", 3)),
        ("ax.imshow([[1]]); ax.text(0, 0, '2')", ("2", 0, 0)),
        ("ax.text(np.datetime64('2024-03-01'), 2, 'n'); ax.xaxis_date()", ("n", "2024-03-01T00:00:00", 2)),
        ("ax.add_artist(mpl.offsetbox.AnchoredText('n', 'center'))", ("n", None, None)),
    ],
)
def test_text_is_placed_on_the_axes_that_place_it(code, expected):
    axes = whole(f"ax.set(xlim=(0, 10), ylim=(0, 10)); {code}")
    assert ([(one.text, one.x, one.y) for one in axes.annotations], axes.shapes) == ([expected], [])


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ax.axvspan(1, 2, label='war')", ("span", "war", [1, 2], [])),
        ("ax.axhspan(1, 2, 0, 0.5)", ("rectangle", None, [0, 5], [1, 2])),
        ("ax.fill_between([1, 2, 3], 0, 1, [0, 1, 1], transform=ax.get_xaxis_transform())", ("span", None, [2, 3], [])),
        ("ax.add_patch(Rectangle((0.1, 2), 0.2, 3))", ("rectangle", None, [0.1, 0.3], [2, 5])),
        ("ax.add_patch(Circle((2, 3), 1))", ("ellipse", None, [1, 3], [2, 4])),
        ("ax.fill([0, 1, 2], [0, 3, 0])", ("polygon", None, [0, 1, 2], [0, 3, 0])),
        ("ax.arrow(1, 2, 3, 4)", ("arrow", None, [1, 4], [2, 6])),
        ("ax.annotate('', (1, 2), (3, 4), arrowprops={'arrowstyle': '->'})", ("arrow", None, [3, 1], [4, 2])),
        ("ax.annotate('', (1, 2), (3, 4), arrowprops={'arrowstyle': '<-'})", ("arrow", None, [1, 3], [2, 4])),
        ("ax.axline((0, 2), slope=2, label='fit')", ("line", "fit", [0, 4], [2, 10])),
        ("ax.plot([0, 1], [0, 1], transform=ax.transAxes)", ("line", None, [0, 10], [0, 10])),
        (
            "ax.fill_between([0, 1], [2, 3]).set_verts([[(0, 0), (1, 5), (2, 0)]])",
            ("polygon", None, [0, 1, 2], [0, 5, 0]),
        ),
    ],
)
def test_a_shape_is_in_the_terms_of_the_axes(code, expected):
    axes = whole(f"ax.set(xlim=(0, 10), ylim=(0, 10)); {code}")
    assert ([(one.type, one.label, one.x, one.y) for one in axes.shapes], axes.series) == ([expected], [])


def test_shapes_have_the_values_or_the_colours_that_set_them_apart():
    chart = drawn(
        "mapped = mpl.collections.PatchCollection([Circle((0, 0), 1)] * 2, array=[7, 8]); ax.add_collection(mapped)\n"
        "fig.colorbar(mapped); ax.axvspan(1, 2, color='r'); ax.axvspan(3, 4, color='b'); ax.arrow(0, 0, 1, 1)"
    )
    found = [(one.color, one.hex_color) for one in chart.axes[0].shapes]
    assert (found, unread_in(chart)) == ([(7, None), (8, None), (None, RED), (None, BLUE), (None, None)], [])


def test_an_arrow_between_places_in_the_frame_joins_its_text_to_its_target():
    code = "ax.annotate('leaf', (0.5, 1), (0.2, 0), 'axes fraction', arrowprops={'arrowstyle': '<-'})"
    axes = whole(f"ax.set(xlim=(0, 10), ylim=(0, 10)); {code}")
    assert [(one.text, one.x, one.y) for one in axes.annotations] == [("leaf", 2, 0)]
    assert [(one.type, one.x, one.y) for one in axes.shapes] == [("arrow", [5, 2], [10, 0])]


def test_a_guide_between_two_categories_is_at_a_position():
    assert whole("ax.bar(['a', 'b'], 1); ax.axvline(0.5)").guides[0].value == 0.5


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("ax.boxplot([1, 2, 3])['medians'][0].set_ydata([9, 9])", "box"),
        ("ax.errorbar([1], [2], 1, fmt='none')[2][0].set_segments([[(1, 0), (1, 9)]])", "errorbar"),
        ("ax.hist([1, 2], 2)[2][0].set_x(9)", "histogram"),
        ("ax.hist([1, 2], histtype='step')[2][0].set_xy([(0, 0), (1, 1)])", "histogram"),
        ("ax.pie([1, 1])[0][0].set_theta2(10)", "pie"),
        ("ax.violinplot([1, 2, 4])['bodies'][0].get_paths()[0].vertices[:, 1] += 1", "violin"),
        ("ax.violinplot([1, 2, 4])['bodies'][0].get_paths()[0].vertices[:, 0] += 3", "violin"),
        (f"fig.add_subplot(projection='3d').plot_surface({XYZ}).set_array([1, 2])", "surface"),
        ("ax.add_artist(type('Own', (mpl.artist.Artist,), {})())", "shape"),
        ("ax.add_line(type('Own', (Line2D,), {'draw': lambda *_: None})([1], [2]))", "line"),
        ("ax.add_patch(Circle((9, 9), 5, transform=None))", "shape"),
        ("ax.add_artist(mpl.offsetbox.AnnotationBbox(mpl.offsetbox.OffsetImage([[1]]), (0, 0)))", "image"),
        ("ax.hexbin([1, 2], [1, 2], gridsize=2, bins=3)", "hexbin"),
        ("fig.add_artist(Line2D([0, 1], [0, 1]))", "line"),
        ("ax.hexbin([1, 2], [1, 2], gridsize=2, mincnt=1).set_offsets([[5, 5], [6, 6]])", "hexbin"),
        ("ax.contour(np.eye(2), [0.5]).set_paths([mpl.path.Path([(0, 0), (9, 9)])])", "contour"),
        ("ax.bar([1, 2], 3)[1].set_transform(ax.transAxes)", "bar"),
        ("ax.annotate('n', (0, 0), (0.5, 0.5), 'figure fraction', arrowprops={})", "arrow"),
        ("fig.figimage([[1]])", "image"),
    ],
)
def test_what_was_changed_or_is_unknown_is_unread_and_gives_no_numbers(code, name):
    chart = drawn(code)
    assert (unread_in(chart), [one for axes in chart.axes for one in axes.series + axes.shapes]) == ([name], [])


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("ax.imshow([[1, 2]], alpha=np.array([[0.5, 1]]))", "opacity"),
        ("ax.fill_between(range(5), 1, where=[1, 1, 0, 1, 1], color=['r', 'b'])", "area colours"),
        ("ax.errorbar([1, 2], [3, 4], 1, ecolor=['r', 'b'])", "errorbar colours"),
        ("fig.colorbar(ax.imshow([[1, 2]])).set_ticks([1, 2], labels=['low', 'high'])", "colour bar labels"),
        ("fig.colorbar(ax.imshow([[1, 2]])).ax.axhline(1.5)", "marks on a colour bar"),
        ("ax.plot([0, 200]); ax.set_yticks(range(200), [f'n{one}' for one in range(200)])", "tick labels"),
    ],
)
def test_what_a_series_cannot_hold_is_unread(code, name):
    chart = drawn(code, render=True)
    assert (unread_in(chart), len(chart.axes[0].series)) == ([name], 1)


def test_boxes_follow_a_move_and_lose_what_is_hidden():
    (series,) = whole(
        "parts = ax.boxplot([[1, 2, 3, 4, 50]], showmeans=True); parts['fliers'][0].set_visible(False)\n"
        "for line in ax.lines: line.set_xdata(np.add(line.get_xdata(), 4))"
    ).series
    assert [(box.label, box.median, box.mean, box.outliers, box.notch_low) for box in series.boxes] == [
        (5, 3, 12, [], None)
    ]


def test_boxes_that_share_a_colour_are_a_series():
    code = "for box, c in zip(ax.boxplot([[1], [2], [3]], patch_artist=True)['boxes'], 'rbr'): box.set_facecolor(c)"
    assert [[box.median for box in one.boxes] for one in whole(code).series] == [[1, 3], [2]]


def test_insets_and_secondary_axes_come_after_the_other_plots():
    chart = drawn(
        "ax.inset_axes([0, 0, 0.5, 0.5]).plot([7]); fig.add_subplot().plot([8])\n"
        "ax.secondary_xaxis('top', functions=(np.negative, np.negative)).set_xlabel('minus')"
    )
    found = [(axes.inset_of, axes.twin_of, axes.x.label, [one.y for one in axes.series]) for axes in chart.axes]
    assert found == [(None, None, None, []), (None, None, None, [[8]]), (0, None, None, [[7]]), (None, 0, "minus", [])]


def test_reading_calls_no_function_of_the_user():
    calls, axes = [], new_axes()

    def same(value, *_):
        calls.append(value)
        return value

    axes.set_xscale("function", functions=(same, same))
    axes.yaxis.set_major_formatter(same)
    axes.annotate("a", (0.5, 0.5), (1, 1), textcoords="offset points", arrowprops={})
    axes.annotate("b", (0.5, 0.5), xycoords=lambda _: same(axes.bbox))
    axes.plot([0, 1], [0, 1], transform=axes.transAxes)
    axes.figure.draw_without_rendering()
    calls.clear()
    assert ([one.text for one in chart_of(axes).axes[0].annotations], calls) == (["a", "b"], [])


def test_a_note_of_the_last_release_still_gives_its_boxes():
    axes = new_axes()
    axes.boxplot([1, 2, 3])
    stored = {name: getattr(ORIGINS[axes.lines[0]], name) for name in ("places", "numbers", "outliers", "horizontal")}
    ORIGINS.update(dict.fromkeys(axes.lines, restore_note("Boxes", stored | {"shows_outliers": True})))
    assert [(box.label, box.median) for box in series_of(axes)[0].boxes] == [(1, 2)]


@settings(max_examples=15)
@given(
    samples=st.lists(st.lists(st.integers(-99, 99), min_size=3, max_size=8, unique=True), min_size=1, max_size=3),
    orientation=st.sampled_from(["vertical", "horizontal"]),
    means=st.booleans(),
    extrema=st.booleans(),
    side=st.sampled_from(["both", "low", "high"]),
)
def test_violins_and_boxes_have_the_statistics_that_are_drawn(samples, orientation, means, extrema, side):
    axes, labels = new_axes(), list("abc"[: len(samples)])
    axes.violinplot(samples, orientation=orientation, showmeans=means, showextrema=extrema, side=side, points=5)
    axes.boxplot(samples, orientation=orientation, showmeans=means, notch=extrema, tick_labels=labels)
    boxes, violins = series_of(axes)
    assert violins.orientation == boxes.orientation == orientation
    for sample, label, violin, box in zip(samples, labels, violins.violins, boxes.boxes, strict=True):
        assert (violin.label, box.label, violin.median, max(violin.widths)) == (label, label, None, 1)
        assert violin.values == pytest.approx(np.linspace(min(sample), max(sample), 5))
        assert violin.mean == box.mean == (np.mean(sample) if means else None)
        assert (violin.low, violin.high) == ((min(sample), max(sample)) if extrema else (None, None))
        reach = 1.57 * (box.q3 - box.q1) / len(sample) ** 0.5
        assert box.notch_high == (pytest.approx(box.median + reach) if extrema else None)
