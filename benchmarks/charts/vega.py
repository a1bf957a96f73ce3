"""Compare a chart with what vl-convert draws for its Vega-Lite specification. None of the reader's code is used."""

import collections
import functools
import itertools
import math
import re

import numpy as np
import vega_claims
from PIL import ImageColor
from vega_claims import milliseconds
from vega_names import hashable, is_own_bin, same, spells, title_faults
from vega_scene import CannotJudge, draw, text_of

__all__ = ["CannotJudge", "faults"]

MOST_FAULTS_IN_PLOT = 5
PARTS = re.compile(", | \N{EN DASH} ")
PROPERTIES = {"colors": ("fill", "stroke"), "sizes": ("size", "fontSize", "strokeWidth")}


def faults(spec, chart):
    """List what is false in a chart, and what it leaves out without naming anything as unread."""
    if chart.unread and not chart.axes:
        return []
    scene = draw(spec)
    plots = []
    for axes in chart.axes:
        (plots[-1] if axes.twin_of is not None else (plots.append([]) or plots[-1])).append(axes)
    is_whole = not (chart.unread or any(axes.unread for axes in chart.axes))
    found = list(title_faults(scene, chart, is_whole))
    drawn = [(place, glyphs) for place, glyphs in scene.plots.items() if glyphs]
    said = [twins for twins in plots if any(_has_marks(axes, scene) or axes.unread for axes in twins)]
    if len(drawn) > len(said):
        # A path whose points all lack values draws nothing, so it may be reported or not.
        drawn = [(place, glyphs) for place, glyphs in drawn if any(one.item.get("defined", True) for one in glyphs)]
    if len(drawn) != len(said):
        if not is_whole:
            raise CannotJudge("its plots cannot be paired with those drawn")
        return [*found, f"{len(drawn)} plots have marks, not {len(said)}"]
    for number, ((place, glyphs), twins) in enumerate(zip(drawn, said, strict=True)):
        some = itertools.islice(_Comparison(scene, place, glyphs, twins).faults(), MOST_FAULTS_IN_PLOT)
        found += [f"plot {number}: {fault}" for fault in some]
    if is_whole and scene.brushes > sum(len(axes.shapes) for axes in chart.axes):
        found.append("a selected interval is left out")
    return found


def _has_marks(axes, scene):
    titles = {text for _, text, _ in scene.texts}
    notes = (note.text not in titles or (note.x, note.y) != (None, None) for note in axes.annotations)
    return axes.series or axes.guides or axes.shapes or any(notes)


class _Comparison:
    def __init__(self, scene, place, glyphs, twins):
        self.scene, self.place, self.glyphs, self.twins = scene, place, glyphs, twins
        self.taken, self.excused, self.values = {}, set(), set()
        self.kinds = np.array([glyph.kind for glyph in glyphs])
        self.bounds, self.categories = {}, {}
        for axis in "xy":
            ends = [glyph.ends.get(axis) for glyph in glyphs]
            bounds = np.array([one[1:] if one and one[0] != "category" else [None] * 4 for one in ends], dtype=float)
            bounds = np.sort(bounds.reshape(-1, 2, 2), axis=2)
            self.bounds[axis] = (
                bounds
                + np.abs(bounds) * [-1e-12, 1e-12]
                + np.array([[[-1, 1]] if one and one[0] == "time" else [[0, 0]] for one in ends])
            )
            self.categories[axis] = collections.defaultdict(list)
            for index, one in enumerate(ends):
                if one is None or one[0] == "category":
                    self.categories[axis][one and tuple(map(hashable, one[1:]))].append(index)
        self.extents = {axis: (one.min(axis=(1, 2)), one.max(axis=(1, 2))) for axis, one in self.bounds.items()}
        self.written = {text_of(glyph.item) for glyph in glyphs if glyph.kind == "text"}
        self.is_repeat = functools.cache(self._is_repeat)
        self.category_mask = functools.cache(self._category_mask)
        styles = collections.defaultdict(set)
        for glyph in glyphs:
            for name in ("fill", "stroke", "opacity", "size", "strokeWidth", "shape", "angle"):
                if name not in glyph.mapped and glyph.kind != "text":
                    styles[glyph.mark, name].add(str(glyph.item.get(name)))
        self.varied = {key for key, values in styles.items() if len(values) > 1}

    def faults(self):
        for axes in self.twins:
            for series in axes.series:
                claims = vega_claims.of_series(series)
                is_thinned = series.type != "box" and series.total_points > max(
                    len(claims), len(series.x) * len(series.y)
                )
                is_thinned |= series.type not in ("box", "heatmap") and series.total_points > len(claims)
                if series.type in ("line", "area") and not is_thinned:
                    yield from self._path_faults(series, claims)
                else:
                    found = []
                    for claim in claims:
                        found.append(self._find(claim))
                        if found[-1] is None and not claim.is_optional:
                            yield f"not drawn: {claim}"
                    yield from self._order_faults(series, [at for at in found if at is not None])
                    if is_thinned:
                        marks = {self.glyphs[at].mark for at in found if at is not None}
                        self.excused.update(at for at, glyph in enumerate(self.glyphs) if glyph.mark in marks)
            for claim in vega_claims.of_the_rest(axes):
                if self._find(claim) is None and not self._is_outside_marks(claim):
                    yield f"not drawn: {claim}"
            yield from () if axes.unread else self._heading_faults(axes)
        if not any(axes.unread for axes in self.twins):
            for at, glyph in enumerate(self.glyphs):
                if (
                    at not in self.taken
                    and at not in self.excused
                    and glyph.item.get("defined", True)
                    and not self._is_decoration(glyph)
                ):
                    yield f"left out: {glyph.kind} {glyph.ends} {glyph.mapped} {text_of(glyph.item)}"

    def _heading_faults(self, axes):
        for role, text, place in self.scene.texts:
            is_own = place == self.place or (place[:-1] == self.place and place[-1][2] == "title")
            if (
                is_own
                and role in "xy"
                and not any(one.unread or getattr(one, role).label == text for one in self.twins)
            ):
                yield f"its {role} axis is titled {text!r}"
            if (
                is_own
                and role == "title-text"
                and self.place
                and text not in f"{axes.title} {self.twins[0].annotations}"
            ):
                yield f"its title is {text!r}"

    def _is_outside_marks(self, claim):
        if "title" in claim.kinds:
            return not claim.places and any(text == claim.further["labels"] for _, text, _ in self.scene.texts)
        return "brush" in claim.kinds and self.scene.brushes

    def _find(self, claim):
        """Return the place of a glyph that bears out a claim, and note the others that it accounts for."""
        self.values |= {
            claim.label,
            *claim.further.values(),
            *(one for place in claim.places.values() for one in place[1:]),
        }
        near = self._all_placed(claim)
        fitting = (at for at in near if at not in self.taken and self._fits(claim, at))
        if (found := next(fitting, None)) is not None:
            self.taken[found] = claim
            self._excuse(claim, found, near)
        return found

    def _excuse(self, claim, found, near):
        """Account for copies of a guide, and for the points and outlines that are drawn over a path."""
        is_path = self.glyphs[found].kind in ("line", "area", "trail")
        for at in near if claim.is_repeatable or is_path else ():
            glyph = self.glyphs[at]
            is_overlay = is_path and glyph.kind in ("symbol", "line") and glyph.mark != self.glyphs[found].mark
            if (is_overlay and self._is_named(claim, glyph)) or (claim.is_repeatable and self._fits(claim, at)):
                self.excused.add(at)

    def _path_faults(self, series, claims):
        # Gaps at the ends of a path show nothing.
        placing = [one for one in (series.x, series.y, series.y2) if set(one) - {None}]
        kept = [at for at in range(len(claims)) if all(one[at] is not None for one in placing)]
        if len(placing) < 2 and not any(
            glyph.item.get("defined", True) and len(glyph.ends) < 2 for glyph in self.glyphs
        ):
            kept = []
        claims = claims[min(kept, default=0) : max(kept, default=-1) + 1]
        for run in (claims, claims[::-1]) if claims else ():
            for start in self._all_placed(run[0]):
                places = range(start, start + len(run))
                path = self.glyphs[start].path
                is_one_path = places[-1] < len(self.glyphs) and self.glyphs[places[-1]].path == path
                if is_one_path and start not in self.taken and all(map(self._is_point_of_path, run, places)):
                    for claim, at in zip(run, places, strict=True):
                        self.taken[at] = claim
                        self.values |= {
                            claim.label,
                            *claim.further.values(),
                            *(one[1] for one in claim.places.values()),
                        }
                        self._excuse(claim, at, self._all_placed(claim))
                    return
        if claims:
            yield f"no {series.type} {series.label!r} goes through x {series.x[:4]}, y {series.y[:4]}"

    def _is_point_of_path(self, claim, at):
        if self.glyphs[at].item.get("defined") is False:
            return any(None in place[1:] for place in claim.places.values())
        return self._placed(claim, slice(at, at + 1))[0] and self._fits(claim, at)

    def _order_faults(self, series, found):
        if series.type in ("bar", "box"):
            axis = "y" if series.orientation == "horizontal" else "x"
            glyphs = [self.glyphs[at] for at in found if self.glyphs[at].ends.get(axis, [""])[0] == "category"]
            runs = itertools.groupby(glyphs, lambda glyph: glyph.ends[axis])
            pixels = [next(some).item[axis] for _, some in runs]
            if pixels != sorted(pixels):
                yield f"the categories of {series.label!r} are drawn in another order"

    def _all_placed(self, claim):
        mask = np.ones(len(self.glyphs), bool)
        for axis, (how, *values) in claim.places.items():
            if how in ("at", "span") and (number := milliseconds(values[0])) is not None:
                low, high = self.extents[axis]
                mask &= ~((number < low) | (high < number))
        some = np.flatnonzero(mask)
        return some[self._placed(claim, some)]

    def _placed(self, claim, some):
        mask = np.ones(len(self.glyphs), bool)[some]
        for axis in "xy":
            how, *values = claim.places.get(axis, ("at", None))
            values = values if how in ("span", "from") else values[:1]
            is_stacked = how == "height" and (claim.places[axis][2] or self.scene.is_centred)
            mask &= self.category_mask(axis, *values)[some] | self._near(axis, how, values, is_stacked, some, claim)
        return mask

    def _category_mask(self, axis, *values):
        mask = np.zeros(len(self.glyphs), bool)
        for names, places in self.categories[axis].items():
            if names is None:
                mask[places] = values[0] is None
            elif len(values) == 2 and all(isinstance(one, float) for one in values):
                # The category of a bin is its two ends.
                ends = re.findall(r"[\d.]+", str(names[0]))
                mask[places] = len(ends) == 2 and all(map(same, map(abs, values), map(float, ends)))
            else:
                mask[places] = all(map(same, values, names)) or (
                    all(map(same, values, names[::-1])) and len(values) == 2
                )
        return mask

    def _near(self, axis, how, values, is_stacked, some, claim):
        numbers = [milliseconds(value) for value in values]
        if None in numbers:
            return False
        bounds = self.bounds[axis][some]
        low, high = bounds[:, :, 0], bounds[:, :, 1]
        first, last = ((low <= number) & (number <= high) for number in (numbers[0], numbers[-1]))
        longest, shortest = (high - low[:, ::-1]).max(axis=1), (low - high[:, ::-1]).max(axis=1)
        is_as_long = (shortest <= abs(numbers[0])) & (abs(numbers[0]) <= longest)
        if how == "span":
            is_across = numbers[0] == numbers[1] and "cap" in claim.kinds
            is_within = (low.min(axis=1) <= numbers[0]) & (numbers[0] <= high.max(axis=1)) & is_across
            return (first[:, 0] & last[:, 1]) | (first[:, 1] & last[:, 0]) | is_within
        if how == "from":
            # A whisker that would start inside its box is hidden by it.
            return (
                last.any(axis=1)
                if numbers[0] == numbers[1]
                else (first[:, 0] & last[:, 1]) | (first[:, 1] & last[:, 0])
            )
        if how == "height":
            return is_as_long if is_stacked else first.any(axis=1)
        if how == "either":
            return is_as_long | first.all(axis=1)
        # A bar stands at its middle, or for a period from its start.
        is_middle = (low.mean(axis=1) <= numbers[0]) & (numbers[0] <= high.mean(axis=1))
        is_period = isinstance(values[0], str) & (low.min(axis=1) <= numbers[0]) & (numbers[0] <= high.max(axis=1))
        return is_middle | is_period | (first[:, 0] & np.isin(self.kinds[some], ("symbol", "line", "text")))

    def _fits(self, claim, at):
        glyph = self.glyphs[at]
        if glyph.kind not in claim.kinds or not self._is_named(claim, glyph):
            return False
        if any(place[0] == "height" and place[2] for place in claim.places.values()) and not glyph.is_stacked:
            return False
        for name, value in claim.further.items():
            if value is not None and not self._has(glyph, name, value):
                return False
        varied = {name for mark, name in self.varied if mark == glyph.mark}
        columns = {"fill": "hex_colors", "stroke": "hex_colors", "size": "sizes", "strokeWidth": "line_width"}
        # The median of a flat box changes its colour to stay visible.
        is_excused = any(axes.unread for axes in self.twins) or "median" in claim.kinds
        return is_excused or all(columns.get(name, name) in claim.further for name in varied)

    def _has(self, glyph, name, value):
        item = glyph.item
        if name == "hex_colors":
            colours = (item[paint] for paint in ("fill", "stroke") if item.get(paint) not in (None, "transparent"))
            return any(ImageColor.getrgb(one)[:3] == ImageColor.getrgb(value) for one in colours)
        if name == "fractions":
            arcs = [one.item for one in self.glyphs if one.mark == glyph.mark]
            whole = sum(abs(arc.get("endAngle", 0) - arc.get("startAngle", 0)) for arc in arcs)
            return math.isclose(abs(item.get("endAngle", 0) - item.get("startAngle", 0)) / whole, value, abs_tol=1e-9)
        if name in ("labels", "text"):
            if glyph.kind == "text":
                return text_of(item) == value
            is_written = value in self.written
            return is_written or (glyph.kind == "arc" and self._is_label_of(value, glyph))
        if name == "shape" and glyph.kind in ("line", "trail"):
            return any(same(value, one.mapped.get("shape")) for one in self.glyphs if one.kind == "symbol")
        if name == "cell":
            return any(same(value, one) for one in glyph.mapped.values()) or self._is_label_of(str(value), glyph)
        if mapped := [glyph.mapped[one] for one in PROPERTIES.get(name, (name,)) if one in glyph.mapped]:
            return any(same(value, one) for one in mapped)
        return not glyph.fields or any(same(value, one) for one in (*glyph.fields, *item.values()))

    def _is_label_of(self, label, glyph):
        values = [*glyph.mapped.values(), *glyph.fields]
        parts = PARTS.split(label)
        is_renamed = label in self.scene.legend and not any(
            str(one) in self.scene.legend for one in glyph.mapped.values()
        )
        return (
            is_renamed
            or any(same(label, one) for one in values)
            or all(any(same(part, one) for one in values) for part in parts)
        )

    def _is_named(self, claim, glyph):
        """Say whether a claim's label is true of a glyph, and the claim has every value that its scales show."""
        if claim.label is not None and (glyph.mapped or glyph.fields) and not self._is_label_of(claim.label, glyph):
            return False
        if any(axes.unread for axes in self.twins) or (glyph.kind == "text" and "title" in claim.kinds):
            return True
        names = [claim.label, claim.further.get("labels"), claim.further.get("cell")]
        if any(name in self.scene.legend and self._is_label_of(name, glyph) for name in names if isinstance(name, str)):
            names += [glyph.mapped.get("fill"), glyph.mapped.get("stroke")]
        said = [*names, *(part for name in names if isinstance(name, str) for part in PARTS.split(name))]
        said += [*claim.further.values(), *(one for place in claim.places.values() for one in place[1:])]
        return all(any(same(one, value) for one in said) or is_own_bin(value, claim) for value in glyph.mapped.values())

    def _is_repeat(self, text):
        return text in self.values or any(spells(text, value) for value in self.values)

    def _is_decoration(self, glyph):
        """Say whether a glyph only repeats what is reported: a value, the cap of a whisker or the edge of a band."""
        if glyph.kind == "text":
            return self.is_repeat(text_of(glyph.item))
        is_thin = min(glyph.item.get("width", 9), glyph.item.get("height", 9)) <= 1
        if (glyph.kind == "rect" and is_thin) or (glyph.kind == "line" and not glyph.mapped):
            at = self.glyphs.index(glyph)
            for claim in self.taken.values():
                for axis, (how, *ends) in claim.places.items():
                    caps = [{**claim.places, axis: ("at", end)} for end in ends if how in ("span", "from")]
                    if any(self._placed(vega_claims.Claim(("cap",), cap), slice(at, at + 1))[0] for cap in caps):
                        return True
        return False
