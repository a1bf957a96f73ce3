"""The annotations and shapes of a Plotly layout, placed in the plots that they are drawn on."""

import re
from typing import Any

from firecell_guest._results.charts.model import Annotations, Chart, Column, Shape, Unreadable, guide
from firecell_guest._results.charts.plotly.attributes import Attributes
from firecell_guest._results.charts.plotly.labels import or_unread
from firecell_guest._results.charts.plotly.styles import is_clear
from firecell_guest._results.charts.plotly.subplots import Figure, Subplot, axis_name

_SHAPE_TYPES = {"rect": "rectangle", "circle": "ellipse", "line": "line"}
_PATH_STEP = re.compile(r"([A-Za-z])([^A-Za-z]*)")


class Overlays:
    def __init__(self, figure: Figure, chart: Chart) -> None:
        self._figure, self._chart = figure, chart
        self._on_axis: dict[str, list[Subplot]] = {}
        for subplot in figure.subplots.values():
            for axis_id in subplot.ids.values():
                self._on_axis.setdefault(axis_id, []).append(subplot)

    def add_note(self, note: Attributes) -> None:
        text = note.text("text") if "text" in note or note.get("showarrow", True) else "new text"
        text = text if text and text.strip() else None
        has_arrow = note.get("showarrow", True) and not is_clear(note.get("arrowcolor"))
        note.skip("ax", "ay", "axref", "ayref")
        if not (text or has_arrow):
            return
        placed = {name: axis for name in "xy" if (axis := self._axis_of(note, name)) and name in note}
        homes = self._homes(note) or [one for one in self._figure.subplots.values() if self._covers(one, note)][-1:]
        if not homes:
            self._chart.annotations += [Annotations([text])] if text else []
            self._chart.unread |= note.unread() | (set() if text else {"arrow"})
            return
        home = next((one for one in homes if self._covers(one, note)), homes[0])
        with or_unread(home.plot, "text"):
            places: dict[str, Column] = {}
            for name, axis in placed.items():
                tail = (
                    [note[f"a{name}"]]
                    if note.get(f"a{name}ref") == note.get(f"{name}ref", axis) and f"a{name}" in note
                    else []
                )
                places[name] = home.scales[name].places([*tail, note[name]], are_exponents=True)
            if has_arrow and [len(one) for one in places.values()] == [2, 2]:
                home.plot.shapes.append(Shape("arrow", None, places))
            elif not text:
                raise Unreadable("arrow")
            if text:
                home.plot.annotations.append(Annotations([text], {name: one[-1:] for name, one in places.items()}))
        home.plot.unread |= note.unread()

    def add_shape(self, shape: Attributes) -> None:
        if _is_blank(shape):
            return
        if not (homes := self._homes(shape)):
            # A box around the whole of a plot is a frame.
            self._chart.unread |= set() if _is_frame(shape) else {"shape"}
            return
        for home in homes:
            with or_unread(home.plot, "shape"):
                self._draw(shape, home)
                home.plot.unread |= shape.unread()

    def _draw(self, shape: Attributes, home: Subplot) -> None:
        if "pixel" in (shape.get("xsizemode"), shape.get("ysizemode")):
            raise Unreadable("shape")
        text, name = shape.text("label.text"), shape.text("name")
        label = name if shape.get("showlegend") and name else text or name
        home.plot.annotations += [Annotations([text])] if text and text != label else []
        kind = shape.get("type", "path" if "path" in shape else "rect")
        placed = [name for name in "xy" if self._axis_of(shape, name)]
        if kind == "path":
            if len(placed) < 2:
                raise Unreadable("shape")
            home.plot.shapes += [Shape(form, label, _on_scales(home, at)) for form, at in _outlines(shape)]
            return
        ends = {name: [shape[f"{name}{end}"] for end in "01"] for name in placed}
        shifts = {name: [shape.get(f"{name}{end}shift", 0) for end in "01"] for name in "xy"}
        places: dict[str, Column] = {name: home.scales[name].places(ends[name], shifts[name]) for name in placed}
        if len(placed) == 2:
            home.plot.shapes.append(Shape(_SHAPE_TYPES[kind], label, places))
        elif not placed:
            if not _is_frame(shape):
                raise Unreadable("shape")
        elif not _crosses(shape, "y" if placed == ["x"] else "x", home):
            raise Unreadable("shape")
        elif kind == "rect":
            home.plot.shapes.append(Shape("span", label, places))
        elif kind == "line" and (at := places[placed[0]])[0] == at[1]:
            home.plot.series.append(guide(placed[0], at[:1], label))
        else:
            raise Unreadable("shape")

    def _covers(self, subplot: Subplot, note: Attributes) -> bool:
        on_paper, domain = [name for name in "xy" if self._reference(note, name) == "paper"], subplot.domain
        return domain is not None and all(domain[name][0] < note.get(name, 0.5) < domain[name][1] for name in on_paper)

    def _reference(self, item: Attributes, name: str) -> str:
        """Return what a coordinate is measured on. By default that is the first axis, if the figure has any."""
        axes = (axis for axis in self._on_axis if axis[0] == name)
        reference = item.get(f"{name}ref") or min(axes, key=lambda axis: int(axis[1:] or 1), default="paper")
        if not isinstance(reference, str):
            raise Unreadable("shape")
        return reference

    def _axis_of(self, item: Attributes, name: str) -> str | None:
        reference = self._reference(item, name)
        return None if reference == "paper" or " " in reference else axis_name(reference)

    def _homes(self, item: Attributes) -> list[Subplot]:
        """Return the subplots with the axes that an item refers to. Referring to an axis makes Plotly draw it."""
        ids = {name: axis_name(one) for name in "xy" if (one := self._reference(item, name)) != "paper"}
        if not ids:
            return []
        homes = [one for one in self._on_axis.get(next(iter(ids.values())), []) if ids.items() <= one.ids.items()]
        if not homes:
            homes = [self._figure.on_axes(ids.get("x", "x"), ids.get("y", "y"))]
            for axis_id in homes[0].ids.values():
                self._on_axis.setdefault(axis_id, []).append(homes[0])
        return homes


def add_scene_notes(subplot: Subplot) -> None:
    for note in map(Attributes, subplot.figure.layout.part(str(subplot.name)).get("annotations", [])):
        if note.get("visible", True) and (text := note.text("text")):
            with or_unread(subplot.plot, "text"):
                places = {name: subplot.scales[name].places([note[name]], are_exponents=True) for name in "xyz"}
                subplot.plot.annotations.append(Annotations([text], dict(places)))


def _is_blank(shape: Attributes) -> bool:
    has_line = shape.get("line.width") != 0 and not is_clear(shape.get("line.color"))
    has_fill = not is_clear(shape.get("fillcolor", "transparent")) and shape.get("type") != "line"
    return not (has_line or has_fill or shape.under("label.text"))


def _is_frame(shape: Attributes) -> bool:
    is_around = all({shape.get(f"{name}0"), shape.get(f"{name}1")} == {0, 1} for name in "xy")
    return is_around and shape.get("type", "rect") == "rect" and not shape.under("label.text")


def _crosses(shape: Attributes, name: str, home: Subplot) -> bool:
    """Tell whether a shape reaches from one side of a plot to the other."""
    low, high = sorted(shape[f"{name}{end}"] for end in "01")
    start, end = home.domain[name] if shape.get(f"{name}ref") == "paper" and home.domain else (0, 1)
    return bool(low <= start + 1e-9 and high >= end - 1e-9)


def _outlines(shape: Attributes) -> list[tuple[str, list[list[str]]]]:
    """Split an SVG path of straight steps into its polygons and lines, each with its vertices."""
    outlines: list[tuple[str, list[list[str]]]] = []
    is_filled = not is_clear(shape.get("fillcolor", "transparent"))
    for command, rest in _PATH_STEP.findall(re.sub(r"(?<=\d)[eE](?=[-+]?\d)", "^", shape["path"])):
        given = re.findall(r"[^\s,]+", rest.replace("^", "e"))
        if command == "M" and len(given) == 2:
            outlines.append(("polygon" if is_filled else "line", [given]))
        elif command == "Z":
            outlines[-1] = ("polygon", outlines[-1][1])
        elif (command, len(given)) in (("L", 2), ("H", 1), ("V", 1)):
            x, y = outlines[-1][1][-1]
            outlines[-1][1].append({"L": given, "H": [given[0], y], "V": [x, given[0]]}[command])
        else:
            raise Unreadable("shape")
    return outlines


def _on_scales(home: Subplot, vertices: list[list[str]]) -> dict[str, Column]:
    # A path joins a date and its time with an underscore.
    sides: Any = ([one.replace("_", " ") for one in side] for side in zip(*vertices, strict=True))
    return {name: home.scales[name].places(side) for name, side in zip("xy", sides, strict=True)}
