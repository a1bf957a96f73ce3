"""What the legends of a Plotly figure call its traces."""

from firecell_guest._results.charts.model import Annotations, Chart, Series
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.subplots import Figure

_SLICED = ("pie", "funnelarea")
# These have no entry unless they ask for one.
_UNLISTED = {
    *("heatmap", "contour", "histogram2d", "histogram2dcontour", "image", "surface", "mesh3d", "cone", "streamtube"),
    *("isosurface", "volume", "choropleth", "choroplethmap", "choroplethmapbox", "densitymap", "densitymapbox"),
    *("sunburst", "treemap", "icicle", "sankey", "table", "indicator", "parcoords", "parcats", "carpet"),
}


class Legends:
    def __init__(self, figure: Figure) -> None:
        self._layout = figure.layout
        listed = [trace for trace in figure.traces if trace.get("visible", True) and _may_be_listed(trace)]
        listed = [one for one in listed if all(one.array(name).size for name in "xy" if one.has_array(name))]
        entries = [trace for trace in listed if trace.has_array("showlegend") or trace.get("showlegend", True)]
        is_asked_for = any(trace.type in _SLICED or trace.peek("showlegend") is True for trace in entries)
        is_shown = figure.layout.get("showlegend", is_asked_for or len(listed) > 1)
        self._entries = [trace for trace in entries if is_shown and self._layout.part(_id(trace)).get("visible", True)]
        self._groups: dict[str, list[Trace]] = {}
        for trace in self._entries:
            self._groups.setdefault(trace.get("legendgroup") or f"\0{trace.index}", []).append(trace)
        self._group_titles = {
            name: next(filter(None, [trace.text("legendgrouptitle.text") for trace in traces]), None)
            for name, traces in self._groups.items()
        }
        self._by_name = {(key, one.text("name")): one for key, traces in self._groups.items() for one in traces}
        self._said: set[str | None] = set()
        self._named: set[Trace] = set()
        for trace in figure.traces:
            trace.skip("legendgrouptitle.text")
            self._layout.part(_id(trace)).skip("title.text")

    def name(self, trace: Trace, found: list[Series]) -> None:
        """Label the series of a trace that draws something. If its group has one entry, that names it."""
        key = trace.get("legendgroup") or f"\0{trace.index}"
        entries, label = self._groups.get(key, []), trace.text("name")
        if len(entries) == 1:
            label = entries[0].text("name") or label
        if not _may_be_listed(trace) and (label or "").isdigit():
            # Plotly Express numbers the frames of an image, and shows that nowhere.
            label = None
        entry = self._by_name.get((key, label))
        title = None
        if entry and label and trace.type not in _SLICED and found:
            title = self._group_titles[key] or self._layout.part(_id(entry)).text("title.text")
        self._said.add(title)
        self._named.update(filter(None, (trace, entry)))
        for series in found:
            series.label, series.traits["legend_title"] = label, title

    def add_the_rest(self, chart: Chart) -> None:
        """Report the titles that no series has, and name as unread the entries that stand for no trace of their own."""
        titles = [self._layout.part(_id(trace)).text("title.text") for trace in self._entries]
        left = [one for one in dict.fromkeys([*titles, *self._group_titles.values()]) if one and one not in self._said]
        chart.annotations += [Annotations(left)] if left else []
        if any(trace.is_drawn and trace not in self._named and trace.text("name") for trace in self._entries):
            chart.unread.add("legend")


def _id(trace: Trace) -> str:
    return "legend" if trace.has_array("legend") else str(trace.get("legend", "legend"))


def _may_be_listed(trace: Trace) -> bool:
    is_outlined = trace.peek("contours.coloring") == "none" or trace.peek("contours.type") == "constraint"
    return trace.type not in _UNLISTED or is_outlined or trace.peek("showlegend") is True
