"""The titles of a Plotly figure's subplots, which are annotations at their edges."""

from firecell_guest._results.charts.plotly.attributes import Attributes
from firecell_guest._results.charts.plotly.subplots import Domain, Subplot


def take_headings(subplots: list[Subplot], notes: list[Attributes]) -> list[Attributes]:
    """Give each subplot the heading at the middle of its top and that of its row, and return the other notes."""
    above: dict[tuple[float, float], Attributes] = {}
    beside: dict[float, Attributes] = {}
    placed = {subplot: subplot.domain for subplot in subplots if subplot.domain}
    right = max((domain["x"][1] for domain in placed.values()), default=1)
    for note in notes:
        if note.get("xref") == note.get("yref") == "paper" and note.get("showarrow") is False and note.text("text"):
            x, y = (round(note.get(name, 0.5), 6) for name in "xy")
            if note.get("textangle") == 90 and note.get("xanchor") == "left" and x >= right - 1e-6:
                beside.setdefault(y, note)
            elif note.get("yanchor") == "bottom" and note.get("xanchor", "center") in ("center", "auto"):
                above.setdefault((x, y), note)

    tops = {subplot: above.get((_middle(one, "x"), round(one["y"][1], 6))) for subplot, one in placed.items()}
    highest = max((domain["y"][1] for domain in placed.values()), default=1)
    # In a grid of facets, only the top row has headings, and they are for whole columns.
    columns = {placed[subplot]["x"]: subplot for subplot, note in tops.items() if note}
    is_grid = all(placed[subplot]["y"][1] == highest for subplot, note in tops.items() if note)
    taken: set[Attributes] = set()
    for subplot, domain in placed.items():
        head = columns.get(domain["x"])
        is_below = is_grid and head and (beside or _is_marginal(head) or (len(columns) > 1 and _share_x(head, subplot)))
        found = [tops[head] if head and is_below else tops[subplot], beside.get(_middle(domain, "y"))]
        subplot.plot.title = ", ".join(str(note.text("text")) for note in found if note) or None
        taken.update(filter(None, found))
    return [note for note in notes if note not in taken]


def _middle(domain: Domain, name: str) -> float:
    return round(sum(domain[name]) / 2, 6)


def _share_x(one: Subplot, other: Subplot) -> bool:
    return bool(one.ids and other.ids) and len({each.figure.leader_of(each.ids["x"]) for each in (one, other)}) == 1


def _is_marginal(subplot: Subplot) -> bool:
    shows_spread = all(trace.type in ("histogram", "box", "violin") for trace in subplot.traces)
    return shows_spread and "y" in subplot.scales and subplot.scales["y"].options.get("showticklabels") is False
