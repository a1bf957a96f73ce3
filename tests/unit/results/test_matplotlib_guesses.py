"""What is inferred from the look and the place of artists is inferred only on good evidence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.drawing import drawn, unread_in, whole

pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = "dots = ax.scatter([1, 2, 3], [4, 5, 6], c=%s); keys = dots.legend_elements(fmt='{x:.1f}'); "


@pytest.mark.parametrize(
    ("code", "labels"),
    [
        ("ax.plot([1], 'b', lw=3, label='mean'); ax.plot([2], 'b', lw=0.3); ax.legend()", ["mean", None]),
        ("ax.scatter(1, 1, c='r', label='a'); ax.scatter(2, 2, c='r', s=300); ax.legend()", ["a", None]),
        ("ax.plot([1], 'o', label='a'); ax.scatter(2, 2); ax.legend()", ["a", None]),
        ("ax.plot([1], label='a'); ax.plot(np.eye(10)); ax.legend()", ["a", *[None] * 10]),
        ("ax.plot([1], 'r--', label='band'); ax.plot([2], 'r--'); ax.legend()", ["band", "band"]),
        ("ax.plot([1], 'k'); ax.plot([2], 'k', lw=4); ax.legend([Line2D([], [], c='k', lw=4)], ['a'])", [None, "a"]),
        ("ax.bar(0, 2, fc='r', alpha=0.3); ax.bar(0, 1, fc='r'); ax.legend([Patch(fc='r')], ['a'])", [None, "a"]),
        ("ax.plot([1], 'ro', label='a'); ax.plot([2], 'ro', mfc='none'); ax.legend()", ["a", None]),
        ("ax.bar(0, 1, fc='r'); ax.bar(1, 1, fc='none', ec='r'); ax.legend([Patch(fc='r')], ['a'])", ["a", None]),
        (CLASSES % "[0, 1, 2]" + "ax.legend(keys[0], ['1', '2', '3'])", ["1", "2", "3"]),
        (CLASSES % "[0, 1, 2]" + "ax.legend(keys[0], ['7', '1', '5'])", ["7", "1", "5"]),
        (CLASSES % "[0, 1 / 3, 2 / 3]" + "ax.legend(*keys)", [None]),
    ],
)
def test_a_name_goes_only_to_what_looks_like_its_key(code, labels):
    assert [one.label for one in whole(code).series] == labels


def test_a_figure_legend_made_from_one_subplot_names_its_repeats():
    chart = drawn("""
fig.clear()
for axes, colors in zip(fig.subplots(3), ["rb", "rb", "rg"]):
    for color in colors:
        axes.plot([1, 2], color)
fig.legend(["a", "b"])
""")
    assert [[one.label for one in axes.series] for axes in chart.axes] == [["a", "b"], ["a", "b"], [None, None]]


def test_a_shared_label_serves_only_its_own_row():
    chart = drawn("fig.clear(); fig.subplots(2, 2, sharey=True)[0, 0].set_ylabel('price')")
    assert [axes.y.label for axes in chart.axes] == ["price", "price", None, None]


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.booleans(), st.sampled_from(["bar", "barh"]))
def test_grouped_bars_of_any_lengths_are_at_their_group(lengths, is_named, method):
    lengths, width = [3, *lengths], 0.9 / (len(lengths) + 1)
    start = 0 if is_named else 2020 - width * (len(lengths) - 1) / 2
    code = f"for i, n in enumerate({lengths}): ax.{method}({start} + np.arange(n) + i * {width}, 1, {width})\n"
    code += f"ax.set_{'x' if method == 'bar' else 'y'}ticks(range(3), list('abc'))" * is_named
    places = list("abc") if is_named else [2020, 2021, 2022]
    assert [one.x for one in whole(code).series] == [places[:length] for length in lengths]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ax.bar([0, 3], 1); ax.bar([1, 4], 1); ax.bar([2, 5], 1)", [[0, 3], [1, 4], [2, 5]]),
        ("ax.bar([0, 2], 1); ax.bar([1, 3], 1); ax.set_xticks(range(4), list('abcd'))", [["a", "c"], ["b", "d"]]),
    ],
)
def test_bars_that_take_turns_are_no_groups(code, expected):
    assert [one.x for one in whole(code).series] == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ax.bar(0, 5, color='w'); ax.axhspan(0, 9, color='k')", [([5], None, False)]),
        ("ax.bar(0, 5, color='w', yerr=1)", [([5], None, False)]),
        ("ax.hlines(1, 0, 1); ax.bar(0, 5, color='w'); ax.bar(0, 2, bottom=5)", [([2], [5], False)]),
        ("frame[:1].plot.bar(stacked=True, color=['none', 'g'], legend=False, ax=ax)", [([5], [1], False)]),
    ],
)
def test_bars_in_the_colour_of_the_background_are_data_unless_they_lift_others(code, expected):
    assert [(one.y, one.base or None, one.stacked) for one in whole(code).series if one.type == "bar"] == expected


@pytest.mark.parametrize(
    ("code", "labels", "texts"),
    [
        ("ax.scatter([1, 2], [1.2, 7]); ax.text(1, 1.2, '1'); ax.text(2, 7, '2')", ["1", "2"], []),
        ("ax.bar([1, 2], [5, 7]); ax.text(1, 5.1, 'n=3'); ax.text(2, 7.1, 'n=9')", ["n=3", "n=9"], []),
        ("ax.imshow([[0.9, 0]]); ax.text(0, 0, '90'); ax.text(1, 0, '0')", [], ["90", "0"]),
        ("ax.pie([1, 3], labels=['a', 'b'], autopct=lambda p: f'{p:.0f}%\\n({p / 25:.0f})')", ["a", "b"], []),
        ("ax.pie([1, 3], labels=['a', 'b'], autopct='%d%% (8)')", ["a", "b"], ["25% (8)", "75% (8)"]),
    ],
)
def test_text_is_dropped_only_if_it_is_there_to_repeat_values(code, labels, texts):
    axes = whole(code)
    assert (axes.series[0].labels or [], [one.text for one in axes.annotations]) == (labels, texts)


def test_the_basic_types_of_series_come_first():
    axes = whole("ax.contourf(np.eye(2)); ax.vlines(0, 0, 1); ax.scatter(0, 1); ax.plot([1, 2])")
    assert [one.type for one in axes.series] == ["scatter", "line", "contour", "segments"]


def test_error_bars_find_their_own_among_many_series():
    axes = whole("for i in range(3): ax.errorbar([i, 9], [1 if i else np.nan, i], i + 1)")
    assert [one.y_error[1] for one in axes.series] == [1, 2, 3]


def test_a_short_guide_is_also_a_line_with_ends():
    axes = whole("ax.set_xlim(0, 10); ax.axhline(3, 0, 0.2); ax.axhline(4, 0.05, 0.95)")
    assert ([one.value for one in axes.guides], [(one.x, one.y) for one in axes.shapes]) == ([3, 4], [([0, 2], [3, 3])])


def test_a_colour_bar_of_dates_is_unread():
    chart = drawn(
        "fig.colorbar(ax.scatter([1, 2], [1, 2], c=[1, 9]), format=mpl.dates.DateFormatter('%b %d'))", render=True
    )
    assert unread_in(chart) == ["colour bar labels"]


def test_a_radar_chart_that_closes_at_a_full_turn_has_its_names():
    code = "turn = np.linspace(0, 2 * np.pi, 4); ax.plot(turn, [1, 2, 3, 1]); ax.set_xticks(turn[:3], list('abc'))"
    assert whole(code, projection="polar").series[0].x == list("abca")


def test_the_inner_plots_of_a_scatter_matrix_have_their_variables():
    chart = drawn("pd.plotting.scatter_matrix(frame, ax=ax)")
    assert (chart.axes[1].x.label, chart.axes[1].y.label) == ("b", "a")


def test_bars_drawn_one_by_one_keep_a_highlight():
    (bars,) = whole("sns.barplot(x=list('abc'), y=[1, -2, 3], palette=['g', 'r', 'g'], ax=ax)").series
    assert bars.hex_colors[0] == bars.hex_colors[2] != bars.hex_colors[1]


def test_widened_stand_ins_are_no_shapes():
    code = "sns.barplot(frame, x='h', y='a', hue='g', errorbar=None, ax=ax)\nfor bar in ax.patches: bar.set_width(0.3)"
    assert whole(code).shapes == []


@pytest.mark.parametrize("color", ["None", "f'C{j}'"])
def test_bars_drawn_one_at_a_time_are_at_their_group(color):
    code = f"[ax.bar(i + 0.3 * j, 1, 0.3, color={color}) for i in range(2) for j in range(3)]"
    assert [one.x[0] for one in whole(code + "; ax.set_xticks([0, 1], list('ab'))").series] == list("aaabbb")


def test_grouped_boxes_of_unequal_number_are_at_their_group():
    code = "for i, n in enumerate([2, 1, 1]): ax.boxplot([[1, 2]] * n, positions=np.arange(n) + 0.3 * i)\n"
    axes = whole(code + "ax.set_xticks([0, 1], list('ab'))")
    assert [[box.label for box in one.boxes] for one in axes.series] == [["a", "b"], ["a"], ["a"]]


def test_bars_keep_their_errors_under_a_line_through_their_tips():
    assert [one.y_error or None for one in whole("ax.bar([1, 2], 3, yerr=1); ax.plot([1, 2], [3, 3])").series] == [
        [1, 1],
        None,
    ]


def test_bars_that_cover_other_ticks_do_not_take_the_names_in_order():
    axes = drawn("ax.bar([0, 1], 1); ax.set_xticks([0.9, 1.9], list('ab'))", render=True).axes[0]
    assert (axes.series[0].x, axes.x.ticks_differ) == ([0, 1], True)


def test_bars_on_floating_bars_have_a_base_and_are_not_stacked():
    axes = whole("ax.barh(0, 3, left=-4); ax.barh(0, 2, left=-1)")
    assert [(one.base, one.stacked) for one in axes.series] == [([-4], False), ([-1], False)]
