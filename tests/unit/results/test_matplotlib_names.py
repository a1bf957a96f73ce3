"""The names that a matplotlib figure shows belong to the right series of the right plot."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from firecell_guest._results.charts import watch_plotting
from support.chart import chart_of
from support.drawing import drawn, fields, unread_in, whole

pytestmark = pytest.mark.filterwarnings("ignore")

BARS = "bars = ax.bar(list('abc'), [4, 9, 2], color=list('brr')"
CLASSES = "dots = ax.scatter([1, 2, 3], [4, 5, 6], c=[0, 1, 0]); "
COUNTS = "sns.countplot(frame[1:], x='h', hue='g', hue_order=['p', 'q'], ax=ax); "


def named(axes):
    return [(one.label, one.legend_title, one.y or one.counts) for one in axes.series]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (
            BARS + ", label=['cold', 'warm', '_warm']); ax.legend(title='T')",
            [("cold", "T", [4]), ("warm", "T", [9, 2])],
        ),
        (BARS + ", label=['cold', 'warm', '_warm'])", [(None, None, [4, 9, 2])]),
        (BARS + ", label='all'); ax.legend()", [("all", None, [4, 9, 2])]),
        (BARS + "); ax.legend(['first'])", [("first", None, [4]), (None, None, [9, 2])]),
        (BARS + "); ax.legend(bars, list('xyz'))", [("x", None, [4]), ("y", None, [9]), ("z", None, [2])]),
        (
            BARS + "); ax.legend(handles=[Patch(color='r', label='warm'), Patch(color='b', label='cold')])",
            [("cold", None, [4]), ("warm", None, [9, 2])],
        ),
        (
            "ax.scatter([1, 2], [3, 4], c=['r', 'b']); ax.plot([7], c='r')\n"
            "ax.legend([Line2D([], [], c='w', marker='o', mfc=one) for one in 'br'], ['blue', 'red'])",
            [("red", None, [3]), ("blue", None, [4]), (None, None, [7])],
        ),
        (
            "ax.plot([1], 'k-'); ax.plot([2], 'k--'); ax.legend([Line2D([], [], c='k', ls='--')], ['dashed'])",
            [(None, None, [1]), ("dashed", None, [2])],
        ),
        (
            CLASSES + "ax.legend(dots.legend_elements()[0], ['no', 'yes'], title='ill')",
            [("no", "ill", [4, 6]), ("yes", "ill", [5])],
        ),
        (
            "ax.plot([1], c='r'); ax.plot([2], c='b'); keys = ax.legend(['x', 'y']).legend_handles\n"
            "keys[0].set_color('b'); keys[1].set_color('r')",
            [("y", None, [1]), ("x", None, [2])],
        ),
        ("ax.plot([1], label='old'); ax.legend().texts[0].set_text('new')", [("new", None, [1])]),
        ("ax.plot([1]); ax.legend(['gone'], title='T').set_visible(False)", [(None, None, [1])]),
        (
            "ax.plot([1], c='r', label='x'); ax.plot([2], c='r'); ax.plot([3], 'r:'); ax.legend()",
            [("x", None, [1]), ("x", None, [2]), (None, None, [3])],
        ),
        ("ax.plot([1], c='k', label='x'); ax.plot([2], c='k'); ax.legend()", [("x", None, [1]), (None, None, [2])]),
        (
            "ax.bar([1], [2], label='x'); ax.errorbar([1], [2], 1, fmt='none', label='CI'); ax.legend()",
            [("x", None, [2]), ("CI", None, [2])],
        ),
        (
            "bins = ax.hist([1, 2, 2], 2)[2]; bins[1].set_color('r'); ax.legend([bins[1]], ['high'])",
            [(None, None, [1, None]), ("high", None, [None, 2])],
        ),
        ("ax.legend([(ax.fill_between([0], [1]), *ax.plot([2]))], ['fit'])", [("fit", None, [1]), ("fit", None, [2])]),
        (COUNTS, [("p", "g", [1]), ("q", "g", [1, 1])]),
        (COUNTS + "ax.legend(labels=['No', 'Yes'], title='T')", [("No", "T", [1]), ("Yes", "T", [1, 1])]),
        ("frame.pivot(index='h', columns='g', values='a').plot.bar(ax=ax)", [("p", "g", [1, 3]), ("q", "g", [2, 4])]),
        (
            "frame.astype({'g': 'category'}).plot.scatter('a', 'b', c='g', cmap='jet', ax=ax)",
            [("p", "g", [5, 7]), ("q", "g", [6, 8])],
        ),
    ],
)
def test_a_legend_names_what_its_keys_stand_for(code, expected):
    assert named(whole(code)) == expected


@pytest.mark.parametrize(
    ("code", "labels"),
    [
        ("ax.plot([1], c='r'); ax.legend([Line2D([], [], c='r')] * 2, ['x', 'y'])", [None]),
        ("ax.plot([1], c='r'); ax.legend([Patch(color='g')], ['x'])", [None]),
        ("ax.plot([1], c='r'); ax.legend([(Line2D([], [], c='r'), Line2D([], [], c='b'))], ['x'])", [None]),
        ("ax.plot([1], 'k'); ax.legend([ax.bar([1], [2], yerr=1).errorbar], ['CI'])", [None, None]),
        ("frame[['a', 'b']].plot.area(ax=ax); ax.legend(['A', 'B'])", ["B", "b"]),
        (CLASSES + "ax.legend(['no', 'yes'])", [None]),
        ("sns.scatterplot(frame, x='a', y='b', hue='g', ax=ax); ax.legend(labels=['No', 'Yes'])", ["p", "q"]),
        ("sns.boxplot(frame, x='h', y='b', hue='g', ax=ax); ax.legend(labels=['No', 'Yes'])", ["p", "q"]),
        ("parts = ax.boxplot([1, 2], showmeans=True); ax.legend(parts['means'], ['mean'])", [None]),
        (
            "dots = ax.scatter([1, 2], [3, 4], s=[10, 20]); ax.legend(*dots.legend_elements('sizes', func=np.sqrt))",
            [None],
        ),
    ],
)
def test_a_legend_that_does_not_clearly_name_a_series_is_unread(code, labels):
    chart = drawn(code)
    assert ([one.label for one in chart.axes[0].series], unread_in(chart)) == (labels, ["legend"])


def test_a_legend_of_sample_values_labels_the_colours_and_the_sizes():
    (series,) = whole(
        "dots = ax.scatter([1, 2], [3, 4], c=[5, 6], s=[10, 20])\n"
        "ax.add_artist(ax.legend(*dots.legend_elements(), title='age'))\n"
        "ax.legend(*dots.legend_elements('sizes'), title='mass')"
    ).series
    assert (series.colors, series.color_label, series.sizes, series.size_label) == ([5, 6], "age", [10, 20], "mass")


def test_a_row_of_a_legend_without_a_key_is_an_annotation_and_no_title():
    axes = whole("ax.plot([], [], ' ', label='n = 9'); ax.plot([1], label='x'); ax.legend()")
    assert (named(axes), [one.text for one in axes.annotations]) == ([("x", None, [1])], ["n = 9"])


def test_a_legend_names_slices_and_keeps_the_text_on_them():
    axes = whole("ax.pie([1, 3], labels=['a', 'b'], autopct='%.0f%%'); ax.legend(['one', 'two'], title='T')")
    assert (axes.series[0].labels, axes.series[0].legend_title) == (["one", "two"], "T")
    assert [one.text for one in axes.annotations] == ["a", "b"]


def test_renamed_groups_stay_in_their_own_subplot():
    chart = drawn(
        "for one, names in zip([ax, *fig.subplots(2)], [['Died', 'Lived'], ['Man', 'Woman'], None]):\n"
        "    sns.countplot(x=['p'] * 3, hue=[0, 0, 1], ax=one, legend=bool(names))\n"
        "    names and one.legend(one.get_legend_handles_labels()[0], names)"
    )
    assert [[(one.label, one.y) for one in axes.series] for axes in chart.axes] == [
        [(first, [2]), (second, [1])] for first, second in (("Died", "Lived"), ("Man", "Woman"), ("0", "1"))
    ]


names = st.text("abXY é中,", min_size=1, max_size=4).map("n{}".format)
DRAWERS = {
    "plot": lambda axes, value, **style: axes.plot([0], [value], **style)[0],
    "scatter": lambda axes, value, **style: axes.scatter([0], [value], **style),
    "bar": lambda axes, value, **style: axes.bar([0], [value], **style),
    "barh": lambda axes, value, **style: axes.barh([0], [value], **style),
    "fill_between": lambda axes, value, **style: axes.fill_between([0], [value], **style),
}
subplots = st.tuples(
    st.sampled_from(list(DRAWERS)),
    st.lists(names, min_size=1, max_size=3, unique=True),
    st.sampled_from(["labels", "handles", "reversed", "proxies", "list", "none"]),
    st.none() | names,
)


@settings(max_examples=30)
@given(st.lists(subplots, min_size=1, max_size=3))
def test_every_series_has_the_name_that_its_own_legend_gives_it(plots):
    watch_plotting()
    figure, expected = Figure(), []
    for place, (kind, labels, how, title) in enumerate(plots):
        axes, colors = figure.add_subplot(1, 3, place + 1), [f"C{order}" for order in range(len(labels))]
        own = labels if how == "labels" else [None] * len(labels)
        handles = [DRAWERS[kind](axes, at + 1, color=colors[at], label=own[at]) for at in range(len(labels))]
        arguments = {
            "labels": (),
            "handles": (handles, labels),
            "reversed": (handles[::-1], labels[::-1]),
            "proxies": ([Patch(color=color) for color in colors], labels),
            "list": (labels,),
        }
        if how != "none":
            axes.legend(*arguments[how], title=title)
        expected.append(
            [(*((None, None) if how == "none" else (one, title)), [at + 1]) for at, one in enumerate(labels)]
        )
    chart = chart_of(figure)
    assert ([named(axes) for axes in chart.axes], unread_in(chart)) == (expected, [])


def test_a_figure_legend_speaks_for_the_same_series_in_every_subplot():
    chart = drawn(
        "for one in (ax, fig.add_subplot()): lines = one.plot([1], label='a') + one.plot([2], label='b')\n"
        "fig.legend(lines, ['A', 'B'], title='T')"
    )
    assert [named(axes) for axes in chart.axes] == [[("A", "T", [1]), ("B", "T", [2])]] * 2


@pytest.mark.parametrize(
    ("code", "x", "differ"),
    [
        ("ax.set_xticks([1, 2], ['1 day', '2 weeks'])", ["1 day", "2 weeks"], False),
        ("ax.set_xticks([1, 2], ['1k', '2k'])", ["1k", "2k"], False),
        ("ax.set_xticks([1, 2], ['$1', '$2'])", [1, 2], False),
        ("ax.set_xticks([0, 3], ['low', 'high'])", [1, 2], True),
        ("ax.set_xticks([]); ax.set_xticks([1, 2], ['a', 'b'], minor=True)", ["a", "b"], False),
        ("ax.xaxis.set_major_formatter(lambda x, _: f'{x / 1e6:.7f}')", [1, 2], True),
        ("ax.xaxis.set_major_formatter(lambda x, _: f'{x:.2f} kg')", [1, 2], False),
        ("ax.xaxis.set_major_formatter(mpl.ticker.PercentFormatter(1))", [1, 2], False),
        ("ax.xaxis.set_major_formatter(mpl.ticker.PercentFormatter(4))", [1, 2], True),
        ("ax.set_xscale('log'); ax.set_xticks([1, 2], ['a', 'b'])", [1, 2], True),
    ],
)
def test_ticks_name_the_positions_or_are_said_to_differ_from_them(code, x, differ):
    axes = whole(f"ax.bar([1, 2], [5, 6]); {code}", render=True)
    assert (axes.series[0].x, axes.x.ticks_differ, axes.y.ticks_differ) == (x, differ, False)


@pytest.mark.parametrize(
    "hiding", ["ax.set_axis_off()", "ax.xaxis.set_visible(False)", "ax.xaxis.label.set_alpha(0); ax.set_xticks([])"]
)
def test_hidden_labels_are_not_reported(hiding):
    code = "ax.plot([1]); ax.set(xlabel='x', title='t'); fig.draw_without_rendering(); ax.title.set_visible(False)"
    axes = whole(f"{code}; {hiding}")
    assert (axes.title, axes.x.label, axes.x_ticks) == (None, None, [])


def test_a_shared_axis_has_the_names_that_its_sibling_shows():
    top, _ = drawn(
        "fig.clear(); top, bottom = fig.subplots(2, sharex=True); top.bar([0, 1], [5, 6]); bottom.set_xlabel('kind')\n"
        "bottom.set_xticks([0, 1]); bottom.xaxis.set_major_formatter(lambda x, _: 'ab'[int(x)])",
        render=True,
    ).axes
    assert (top.series[0].x, top.x.label, [tick.label for tick in top.x_ticks]) == (["a", "b"], "kind", ["a", "b"])


@pytest.mark.parametrize(("limits", "label"), [("vmin=0, vmax=9", "heat"), ("vmin=0, vmax=5", None)])
def test_a_colour_bar_labels_whatever_has_its_scale(limits, label):
    chart = drawn(
        f"fig.add_subplot().imshow([[2]], {limits}); fig.colorbar(ax.imshow([[1]], clim=(0, 9)), label='heat')"
    )
    assert ([axes.series[0].color_label for axes in chart.axes], unread_in(chart)) == (["heat", label], [])


def test_a_colour_bar_of_no_series_is_unread():
    chart = drawn(BARS + "); fig.colorbar(mpl.cm.ScalarMappable(), ax=ax, label='margin')")
    expected = [{"hex_colors": ["#0000ff", "#ff0000", "#ff0000"], "color_label": None}]
    assert (fields(chart.axes[0].series, expected), chart.unread) == (expected, ["colour bar"])


def test_every_heading_is_a_title_a_label_or_an_annotation():
    chart = drawn(
        "fig.clear(); part = fig.subfigures(); ax = part.subplots()\n"
        "ax.set_title('mid'); ax.set_title('l', loc='left')\n"
        "fig.suptitle('all'); part.suptitle('part'); part.supxlabel('near'); fig.supxlabel('far'); fig.text(0, 0, 'by')"
    )
    (axes,) = chart.axes
    assert (chart.title, axes.title, axes.x.label, [one.text for one in axes.annotations]) == (
        "all",
        "mid",
        "near",
        ["l"],
    )
    assert (sorted(one.text for one in chart.annotations), unread_in(chart)) == (["by", "far", "part"], [])
