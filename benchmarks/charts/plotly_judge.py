"""Compare one plot of a chart with one subplot of the picture that plotly_picture.js describes."""

import calendar
import contextlib
import math
import re

import pandas as pd

SCALES = {"date": "datetime", "multicategory": "category"}
# Text that gives no more than a number, a date or plotly.js's own name for a trace.
CALENDAR = "|".join([*calendar.month_abbr[1:], *calendar.day_abbr])
SHARES = "initial|previous|total|parent|entry|root"
NO_WORDS = re.compile(rf"(?:trace|shape)\d+|Component[ABC]|(?:(?<=\d)[kMGTBµmnpe]|{CALENDAR}|NaN|[\W\d_])*")
# Further columns that a series may have, for which the page gives no reference.
UNCHECKED = re.compile(r"text|selected|unit|z_error|(source|target)_\w+|(line|text)_color|line_dash|opacity|color \d+")
GRIDS = ("heatmap", "contour", "surface")


class PlotJudge:
    """What is `false` in a plot and `missing` from it, if it is taken for this subplot."""

    def __init__(self, picture, subplot, plot):
        self.picture, self.subplot, self.plot = picture, subplot, plot
        self.false, self.missing = [], []
        self._check_axes()
        self._check_title()
        marks = list(subplot["marks"])
        for series in plot["series"]:
            verdicts = [(self._against(series, mark), mark) for mark in marks if series["type"] in mark["types"]]
            if not verdicts:
                self.false += [] if self._is_outline(series) else [f"no {series['type']} is drawn"]
                continue
            (false, missing), mark = min(verdicts, key=lambda verdict: tuple(map(len, verdict[0])))
            marks = [other for other in marks if other is not mark]
            self.false += [f"{series['type']} {series['label']!r}: {fault}" for fault in false]
            self.missing += [f"{series['type']} {series['label']!r}: {fault}" for fault in missing]
        for mark in marks:
            is_elsewhere = (mark.get("isText") and plot["annotations"]) or (
                mark.get("isOutline") and (plot["shapes"] or any("y2" in series for series in plot["series"]))
            )
            if has_points(mark) and not is_elsewhere and not (mark.get("isText") and not any(mark["texts"])):
                self.missing.append(f"a {mark['trace']} trace")
        self.false += [f"the annotation {note}" for note in plot["annotations"] if not self._is_written(note)]
        self.false += [f"the guide {guide}" for guide in plot["guides"] if not self._is_ruled(guide)]
        self.false += [f"the shape {shape}"[:200] for shape in plot["shapes"] if not self._is_drawn(shape)]

    def _check_axes(self):
        if self.plot["projection"] != self.subplot.get("projection"):
            self.false.append(f"the projection {self.plot['projection']}")
        for name in "xyz":
            said, axis = self.plot[name], self.subplot[name]
            if not said or "type" not in axis:
                continue
            if squeezed(said["label"] or "") not in map(squeezed, axis["labels"]):
                (self.false if said["label"] else self.missing).append(f"the {name} label {said['label']!r}")
            is_named = said["scale"] == "category" and axis["ticks"]
            if said["scale"] != SCALES.get(axis["type"], axis["type"]) and not is_named:
                self.false.append(f"the {name} scale {said['scale']}")
            words = set(map(squeezed, strings_in(self.plot)))
            for tick in self.plot.get(f"{name}_ticks", []):
                at = [text for place, text in axis["ticks"] if self._same(tick["value"], place, name, True)]
                names = at or [text for place, text in enumerate(axis["names"]) if place == tick["value"]]
                if names and not any(squeezed(tick["label"]) in squeezed(text) for text in names):
                    self.false.append(f"the {name} tick {tick}")
            texts = [squeezed(text) for _, text in axis["ticks"]]
            self.missing += [f"the tick {text!r}" for text in texts if not is_made_of(text, words)]

    def _check_title(self):
        """A heading is drawn above its plot or to the right of it."""
        across, up = (self.subplot["domain"][name] for name in "xy")
        headings = {self.picture["title"], self.subplot["title"]}
        for note in self.picture["annotations"]:
            if note["x"]["ref"] == note["y"]["ref"] == "paper":
                (x,), (y,) = note["x"]["values"], note["y"]["values"]
                if (across[0] < x < across[1] and y > up[1] - 1e-6) or (up[0] < y < up[1] and x > across[1] - 1e-6):
                    headings.add(note["text"])
        title, headings = squeezed(self.plot["title"] or ""), set(map(squeezed, headings))
        if title and title not in headings | {f"{first},{second}" for first in headings for second in headings}:
            self.false.append(f"the title {self.plot['title']!r}")

    def _against(self, series, mark):
        false, missing = [], []
        label, names = squeezed(series["label"] or ""), [squeezed(name) for name in mark["names"]]
        if label and label not in names:
            false.append("is not its name")
        if not label and mark["isListed"] and names[0]:
            missing.append("its name")
        titles = [squeezed(title) for title in mark["legend_titles"]]
        if "legend_title" in series and squeezed(series["legend_title"]) not in titles:
            false.append("its legend title")
        if "color_label" in series and squeezed(series["color_label"]) != squeezed(mark.get("color_label", "")):
            false.append("its colour label")
        if "orientation" in mark and series.get("orientation") != mark["orientation"]:
            false.append("its orientation")
        if series.get("stacked", False) != mark.get("stacked", series.get("stacked", False)):
            false.append("its stacking")
        if mark.get("isRaised") and not series.keys() & {"stacked", "base"}:
            false.append("it stands on other bars")
        if mark.get("isBlank") and not any(mark.get("texts") or []):
            false.append("it cannot be seen")
        if "levels" in mark and not self._same(
            *(_inside(one, series) for one in (series.get("levels", []), mark["levels"]))
        ):
            false.append("its levels")
        titles = [one["label"] or "" for one in series.get("encodings", []) if one["channel"].startswith("column")]
        if list(map(squeezed, titles)) != list(map(squeezed, mark.get("titles", []))):
            false.append("its column titles")
        columns, truth = columns_of(series, mark.get("skipsZeros")), dict(mark["columns"])
        if mark.get("texts") and "labels" not in truth:
            truth["labels"] = mark["texts"]
        if "widths" in columns and "middles" in mark and not self._same(columns["x"], truth["x"], mark["on"]["x"]):
            truth["x"] = mark["middles"]
        missing += [f"its {name}" for name in mark["needs"] if name not in columns and _is_filled(truth.get(name, 1))]
        false += [f"it has no {name}" for name in columns.keys() - truth.keys() if not _is_unchecked(name, mark)]
        shared = {name: columns[name] for name in columns if name in truth}
        wrong = (self._wrong_cells if series["type"] in GRIDS else self._wrong_points)(series, shared, truth, mark)
        return false + [f"its {name}" for name in wrong], missing

    def _wrong_points(self, series, columns, truth, mark):
        def rows(some):
            return [dict(zip(columns, row, strict=True)) for row in zip(*map(some.get, columns), strict=False)]

        def wrong(row, true):
            return [name for name in columns if not self._same_field(name, row[name], true[name], mark)]

        said, true = rows(columns), rows(truth)
        is_whole = series.get("total_points", 0) <= len(said) or mark.get("skipsZeros")
        if len(true) != (len(said) if is_whole else series["total_points"]) and not mark.get("isLoose"):
            return [f"{len(said)} points, of {len(true)}"]
        if (key := mark.get("key")) == "all":
            along = mark["needs"][0]
            said, true = (sorted(some, key=lambda row: row[along]) for some in (said, true))
        faults, place = set(), 0
        for row in said:
            if key:
                # Marks that plotly.js sorts are looked for among all that are left.
                found = next((at for at, other in enumerate(true) if not wrong(row, other)), None)
                if found is None:
                    return [f"point {row}"[:200]]
                del true[found]
            elif is_whole:
                faults.update(wrong(row, true[place]))
                place += 1
            else:
                place = next((at + 1 for at in range(place, len(true)) if not wrong(row, true[at])), None)
                if place is None:
                    return [f"point {row}"[:200]]
        return sorted(faults)

    def _wrong_cells(self, series, columns, truth, mark):
        places = {}
        for name in "xy":
            axis, true = mark["on"].get(name), truth[name]
            is_in_order = self._same(columns[name], true, axis)
            places[name] = [
                own if is_in_order else next((at for at, one in enumerate(true) if self._same(value, one, axis)), None)
                for own, value in enumerate(columns[name])
            ]
            if None in places[name]:
                return [name]
        cells = [[_item(truth["values"][down], across) for across in places["x"]] for down in places["y"]]
        wrong = [] if self._same(columns["values"], cells) else ["values"]
        if series["total_points"] < sum(cell is not None for row in truth["values"] for cell in row):
            wrong.append("size")
        edges = [name for name in ("x_edges", "y_edges") if name in columns]
        return wrong + [name for name in edges if not self._same(columns[name], truth[name], mark["on"][name])]

    def _same_field(self, name, said, true, mark):
        if name.endswith("_error"):
            pair = said if isinstance(said, list | tuple) else [said, said]
            return None in true or self._same([abs(side or 0) for side in pair], [abs(side) for side in true])
        if name == "widths" and isinstance(said, list):
            return len(said) != len(true) or all(abs(a - b) < 2e-3 for a, b in zip(said, true, strict=True))
        if name in ("values", "outliers") and isinstance(said, list) and 100 < len(said) < len(true):
            return all(any(self._same(one, other) for other in true) for one in said)
        if name == "labels" and (not true or not said) and "labels" not in mark["columns"]:
            return not true or is_made_of(squeezed(true), ())
        if name == "labels" and mark["trace"] in ("funnel", "waterfall"):
            return squeezed(said) in squeezed(true) and is_made_of(squeezed(true), [squeezed(said)])
        if name in ("x", "y", "label") and said in ("", None) and mark["trace"] in ("box", "violin"):
            axis = self.subplot[mark["on"][name]]
            return re.fullmatch(r"\s*|trace \d+", _item(axis["names"], true) or "")
        if mark.get("isLoose") and isinstance(said, str) and str(true) in said:
            return True
        return self._same(said, true, mark["on"].get(name))

    def _same(self, said, true, axis=None, is_position=False):
        """Compare a value of the chart with the page's, which on the `axis` x or y is plotly.js's number for it."""
        if isinstance(said, list | tuple):
            is_list = isinstance(true, list) and len(said) == len(true)
            return is_list and all(self._same(a, b, axis, is_position) for a, b in zip(said, true, strict=True))
        if said is None or true is None or said in ("Infinity", "-Infinity"):
            return said in (None, "Infinity", "-Infinity") and _number(true) is None
        if axis == "duration":
            return _close(pd.Timedelta(said).total_seconds() * 1000, true)
        if axis == "months":
            return abs(_ms(said) - true) < 3 * 86_400_000
        if axis == "angle":
            return _close(math.radians(said) if self.plot["x"]["unit"] == "degrees" else said, true)
        if axis in ("x", "y"):
            own = self.subplot[axis]
            if not isinstance(said, str):
                return (is_position or own["type"] in ("linear", "log")) and _close(said, true)
            names = [text for place, text in own["ticks"] if _close(place, true)]
            names += [own["names"][int(true)]] if true % 1 == 0 and 0 <= true < len(own["names"]) else []
            return squeezed(said) in map(squeezed, names) or (own["type"] == "date" and _is_moment(said, true))
        if isinstance(said, str):
            text = str(true).lower() if isinstance(true, bool) else str(true)
            return squeezed(said) == squeezed(text) or (isinstance(true, str) and _is_moment(said, _ms(true)))
        return _number(true) is not None and _close(said, _number(true))

    def _is_here(self, item, name):
        return item[name]["ref"] == self.subplot[name].get("id")

    def _is_written(self, note):
        text = squeezed(note["text"])
        for own in self.picture["annotations"]:
            if squeezed(own["text"]) == text and all(
                self._is_here(own, name) and self._same(note[name], own[name]["values"][0], name, True)
                for name in note.keys() & {"x", "y"}
            ):
                return True
        for mark in self.subplot["marks"]:
            for place in (place for place, one in enumerate(mark.get("texts") or []) if squeezed(one or "") == text):
                axes = note.keys() & mark["columns"].keys()
                if all(self._same(note[name], mark["columns"][name][place], mark["on"].get(name)) for name in axes):
                    return True
        has_no_reference = any(mark["types"][:1] in (["heatmap"], ["contour"]) for mark in self.subplot["marks"])
        is_placed = note.keys() & {"x", "y"} and self.plot["projection"] != "3d" and not has_no_reference
        return not is_placed and text in map(squeezed, self.picture["texts"])

    def _is_ruled(self, guide):
        name = guide["axis"]
        lines = [shape for shape in self.picture["shapes"] if shape["type"] == "line" and self._is_here(shape, name)]
        return any(self._same([guide["value"]] * 2, line[name]["values"], name, True) for line in lines)

    def _is_drawn(self, shape):
        names = sorted(shape.keys() & {"x", "y"})
        if shape["type"] == "arrow":
            ends = [note for note in self.picture["annotations"] if all(self._is_here(note, name) for name in names)]
            return any(all(self._same(shape[n][1:], note[n]["values"], n, True) for n in names) for note in ends)
        for own in self.picture["shapes"]:
            if all(self._is_here(own, name) for name in names) and (
                own["type"] == "path"
                or all(
                    any(self._same(ends, own[name]["values"], name, True) for ends in (shape[name], shape[name][::-1]))
                    for name in names
                )
            ):
                return True
        is_step = shape["type"] == "span" and any(mark["trace"] == "indicator" for mark in self.subplot["marks"])
        return is_step or self._is_on_outline(shape["x"], shape.get("y", []))

    def _is_outline(self, series):
        """Tell whether a band is the inside of a closed outline."""
        sides = [(series.get("x", []), series.get(edge, [])) for edge in ("y", "y2")]
        turn = -1 if series.get("orientation") == "horizontal" else 1
        return "y2" in series and all(self._is_on_outline(*side[::turn]) for side in sides)

    def _is_on_outline(self, xs, ys):
        said = list(zip(xs, ys, strict=False))[:5]
        for mark in (mark for mark in self.subplot["marks"] if mark.get("isOutline")):
            true = list(zip(mark["columns"]["x"], mark["columns"]["y"], strict=True))
            across, up = mark["on"].get("x"), mark["on"].get("y")
            if all(any(self._same(x, a, across) and self._same(y, b, up) for a, b in true) for x, y in said):
                return bool(said)
        return False


def columns_of(series, skips_zeros=False):
    """Return the lists of a series that have an entry for each point, bin, box or violin."""
    columns = {name: value for name, value in series.items() if isinstance(value, list) and name != "levels"}
    columns |= {one["channel"]: one["values"] for one in columns.pop("encodings", [])}
    if rows := columns.pop("boxes", None) or columns.pop("violins", None):
        names = {name for row in rows for name, value in row.items() if value is not None} - {"total_outliers"}
        return {name: [row.get(name) for row in rows] for name in names | {"label"}}
    if edges := [_ms(edge) if isinstance(edge, str) else edge for edge in columns.pop("edges", [])]:
        bins = list(zip(edges, edges[1:], strict=False))  # noqa: RUF007
        columns |= {"middles": [(low + high) / 2 for low, high in bins], "spans": [high - low for low, high in bins]}
    if skips_zeros:
        heights = columns.get("counts") or columns.get("y", [])
        return {
            name: [one for one, height in zip(all, heights, strict=True) if height] for name, all in columns.items()
        }
    return columns


def _inside(levels, series):
    """Leave out a level at the top of a grid, which draws no line and is listed or not by a rounding error."""
    top = max(cell for row in series["values"] for cell in row if isinstance(cell, int | float))
    return [level for level in levels[:200] if not _close(level, top)]


def _is_unchecked(name, mark):
    return UNCHECKED.fullmatch(name) or name == "spans" or (name.endswith("_error") and mark["trace"] != "scatter")


def _is_filled(values):
    return any(map(_is_filled, values)) if isinstance(values, list) else values is not None


def has_points(mark):
    columns = [mark["columns"][name] for name in mark["needs"] if name in ("x", "y", "values", "counts", "label")]
    return not mark.get("isBlank") and all(map(_is_filled, columns))


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


def is_made_of(text, words):
    """Tell whether a text is only the chart's words and numbers, as a slice's name and share are."""
    text = re.sub(f"%of(?:{SHARES})", "%", text)
    for word in sorted((word for word in words if word and word in text), key=len, reverse=True):
        text = text if NO_WORDS.fullmatch(word) else text.replace(word, "")
    return bool(NO_WORDS.fullmatch(text))


def squeezed(text):
    return "".join(text.split())


def _item(values, place):
    return values[int(place)] if 0 <= place < len(values) else None


def _number(value):
    with contextlib.suppress(TypeError, ValueError):
        return float(value)


def _ms(text):
    with contextlib.suppress(ValueError):
        return pd.Timestamp(text).tz_localize(None).as_unit("us").to_datetime64().astype(int) / 1000


def _is_moment(text, ms):
    return ms is not None and re.match(r"\d{4}-\d\d-\d\dT", text) and abs(_ms(text) - ms) < 1


def _close(one, other):
    return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-9)
