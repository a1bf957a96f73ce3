"""Whether the names, numbers and titles of a chart are those that Vega drew."""

import collections
import math
import re

from vega_claims import milliseconds


def title_faults(scene, chart, is_whole):
    shown = collections.defaultdict(set)
    for role, text, _ in scene.texts:
        shown[role].add(text)
    for side in "xy":
        labels = {getattr(axes, side).label for axes in chart.axes} - {None}
        yield from (f"no {side} axis is titled {label!r}" for label in labels - shown[side] if is_whole)
        yield from (f"the {side} axis {title!r} is left out" for title in shown[side] - labels if is_whole)
    headings = [chart.title, *(axes.title for axes in chart.axes)]
    texts = [*headings, *(note.text for owner in (chart, *chart.axes) for note in owner.annotations)]
    for title in shown["title-text"] | shown["title-subtitle"]:
        if is_whole and not any(title in text for text in texts if text):
            yield f"the title {title!r} is left out"
    yield from (
        f"nothing is titled {one!r}" for one in headings if one and " = " not in one and one not in shown["title-text"]
    )
    everything = [one for axes in chart.axes for one in axes.series]
    names = [name for one in everything for name in (one.legend_title, one.color_label, one.size_label)]
    names += [encoding.label for one in everything for encoding in one.encodings]
    names += [axis.label for axes in chart.axes for axis in (axes.x, axes.y)]
    for title in shown["legend-title"]:
        is_of_series = any(
            one.label is not None or one.colors or one.sizes or one.type in ("pie", "heatmap") for one in everything
        )
        if is_whole and is_of_series and not any(part in name for name in names if name for part in title.split(", ")):
            yield f"the legend's title {title!r} is left out"


def hashable(value):
    return " ".join(map(str, value)) if isinstance(value, list) else str(value) if isinstance(value, dict) else value


def same(said, drawn):
    if said is None or drawn is None:
        return said in (None, "null") and drawn is None
    if isinstance(drawn, bool | str | list | dict):
        text = str(drawn).lower() if isinstance(drawn, bool) else hashable(drawn)
        return said == text or (isinstance(said, float) and spells(text, said))
    if isinstance(said, str):
        numbers = [milliseconds(said), float(said) if re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", said) else None]
        return any(math.isclose(one, drawn, rel_tol=1e-11) for one in numbers if one is not None)
    return math.isclose(said, drawn, rel_tol=1e-11, abs_tol=1e-12)


def is_own_bin(value, claim):
    """Say whether a colour could be that of the mark's own bin."""
    spans = (place[1:] for place in claim.places.values() if place[0] == "span")
    start = re.match(r"-?[\d.]+", str(value).replace("\N{MINUS SIGN}", "-"))
    return bool(start) and any(same(span[0], float(start[0])) for span in spans)


def spells(text, value):
    found = re.fullmatch(r"([-+]?)[$€£]?([\d,]*\.?(\d*))([%kMG]?)", text.replace("\N{MINUS SIGN}", "-"))
    if not found or not any(map(str.isdigit, text)) or not isinstance(value, float):
        return False
    unit = {"%": 0.01, "k": 1e3, "M": 1e6, "G": 1e9, "": 1}[found[4]]
    decimals = len(found[2].partition(".")[2])
    return abs(float(found[1] + found[2].replace(",", "")) - value / unit) <= 0.5001 * 10.0**-decimals
