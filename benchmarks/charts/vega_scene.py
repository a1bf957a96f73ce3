"""What vl-convert draws for a Vega-Lite specification, with each mark's pixels turned back into values."""

import json
import re
import time
from dataclasses import dataclass, field

import vl_convert

STYLES = ("fill", "stroke", "opacity", "fillOpacity", "strokeOpacity", "size", "fontSize", "shape", "angle")
STYLES += ("strokeWidth", "strokeDash", "outerRadius")
ITEM = ("x", "y", "width", "height", "text", "startAngle", "endAngle", "defined", *STYLES)
# Vega-Lite moves the edges of bins by up to this many pixels, to leave gaps between them.
NUDGE = 1.6
PROBE = "probe_of_"


class CannotJudge(Exception):
    """The reference cannot draw this specification, or cannot tell what it drew."""


@dataclass
class Glyph:
    """One visible mark, or one point of a path.

    `ends` has, for each axis that places it, a category or the least and most value of each of its two ends. `mapped`
    has the values that scales turn into its colour, size and so on. `fields` are those of its ARIA description.
    """

    kind: str
    mark: str
    path: int
    ends: dict
    mapped: dict
    item: dict
    fields: list
    is_stacked: bool


@dataclass
class Scene:
    """`plots` has the glyphs of each group that has marks. `texts` has the role, text and group of each title."""

    plots: dict = field(default_factory=dict)
    texts: list = field(default_factory=list)
    legend: set = field(default_factory=set)
    brushes: int = 0
    paths: int = 0
    is_centred: bool = False


def draw(spec):
    if time.timezone or time.daylight:
        raise CannotJudge("times are compared in UTC")
    try:
        # Rounded stacks are drawn in groups that move them. Nothing else of the specification is changed.
        vega = vl_convert.vegalite_to_vega(re.sub(r'"cornerRadius\w*": [\d.]+', '"cornerRadius": 0', json.dumps(spec)))
        if any("url" in data for data in vega.get("data", [])) or '"type": "image"' in json.dumps(vega.get("marks")):
            raise CannotJudge("it needs a URL")
        _add_probes(
            vega, {}, '"ci0"' in json.dumps([one.get("transform") for one in vega.get("data", [])] + vega["marks"])
        )
        root = vl_convert.vega_to_scenegraph(vega, allowed_base_urls=[])["scenegraph"]
    except ValueError as error:
        raise CannotJudge(str(error)[:200]) from None
    scene = Scene(is_centred='"offset": "center"' in json.dumps([one.get("transform") for one in vega.get("data", [])]))
    _walk(root["items"][0], (), scene)
    return scene


def _add_probes(group, scales, has_bootstrap):
    """Beside each mark, add an empty one that is fed its items and describes them."""
    scales = {**scales, **{scale["name"]: scale for scale in group.get("scales", [])}}
    for mark in list(group.get("marks", [])):
        if mark["type"] == "group":
            _add_probes(mark, scales, has_bootstrap)
        elif "from" in mark and not mark["name"].endswith("voronoi"):
            update = mark["encode"]["update"]
            described = re.findall(r'datum\["(?:[^"\\]|\\.)*"\]', update.get("description", {}).get("signal", ""))
            described += [one.replace('_end"]', '"]') for one in described if one.endswith('_end"]')]
            parts = (
                [_ends(mark, axis, scales, has_bootstrap) for axis in "xy"],
                [_mapped(update, name) for name in STYLES],
                [f"datum.{name}" for name in ITEM],
                [_plain(f"datum.{name}") for name in described],
                [json.dumps(_is_stacked(update))],
                ["indexof(datum.mark.items, datum)" if mark["type"] in ("line", "area", "trail") else "0"],
            )
            signal = "[" + ", ".join(f"[{', '.join(part)}]" for part in parts) + "]"
            probe = {"type": "rule", "name": f"{PROBE}{mark['type']} {mark['name']}", "from": {"data": mark["name"]}}
            group["marks"].append({**probe, "encode": {"update": {"description": {"signal": signal}}}})


def _is_stacked(update):
    names = (str(rule.get("field")) for name in ("x", "y", "xc", "yc") for rule in _rules(update, name))
    return any(name.endswith("_end") and not name.startswith("bin_") for name in names)


def _plain(value):
    return f"(isDate({value}) ? time({value}) : {value})"


def _value(rule):
    if "field" not in rule:
        return rule["signal"].replace("datum", "datum.datum") if "signal" in rule else json.dumps(rule.get("value"))
    parts = re.findall(r'\["((?:[^"\\]|\\.)*)"\]|((?:[^.\[\\]|\\.)+)', rule["field"])
    names = (re.sub(r"\\(.)", r"\1", one or other) for one, other in parts)
    return "datum.datum" + "".join(f"[{json.dumps(name)}]" for name in names)


def _rules(update, name):
    given = update.get(name, [])
    return given if isinstance(given, list) else [given]


def _mapped(update, name):
    """Return an expression for the value behind a property, in a list that is empty if no scale gave it."""
    for rule in _rules(update, name):
        if "scale" in rule:
            value = _value(rule)
            return f"toString(scale('{rule['scale']}', {value})) === toString(datum.{name}) ? [{_plain(value)}] : []"
    return "[]"


def _scale_name(rule):
    found = re.match(r"""scale\(['"]([^'"]+)""", rule.get("signal", ""))
    return rule.get("scale") or (found and found[1])


def _ends(mark, axis, scales, has_bootstrap):
    update = mark["encode"]["update"]
    first, second = ((_rules(update, name) or _rules(update, f"{name}c") or [{}])[-1] for name in (axis, f"{axis}2"))
    if isinstance(first.get("field"), str) and not first.get("scale"):
        # A projection has put the pixels into the data.
        ends = ["datum.x, datum.y", "datum.x2, datum.y2" if second else "datum.x, datum.y"]
        places = [f"(invert('projection', [{end}]) || [])[{'xy'.index(axis)}]" for end in ends]
        return "['near', " + ", ".join(f"{place} - 1e-4, {place} + 1e-4" for place in places) + "]"
    if not (name := _scale_name(first) or _scale_name(second)):
        return "null"
    if scales[name]["type"] in ("band", "point"):
        values = [_plain(_value(rule if "scale" in rule else first)) for rule in (first, second)]
        return f"['category', {', '.join(values)}]"
    pixels = [f"datum.{axis}", f"datum.{axis}2" if _scale_name(second) else f"datum.{axis}"]
    if mark["type"] == "rect" and (_scale_name(second) or not second):
        pixels[1] = f"datum.{axis} + datum.{'width' if axis == 'x' else 'height'}"
    elif not _scale_name(first):
        pixels[0] = pixels[1]
    if mark["type"] != "rect" and not second and str(first.get("field")).endswith("_end"):
        pixels[1] = f"scale('{name}', {_value({'field': first['field'][:-3] + 'start'})})"
    slack = NUDGE if "offset" in first or "offset" in second else 1e-6
    if isinstance(first.get("offset"), int | float):
        slack += abs(first["offset"])
    elif isinstance(first.get("offset"), dict) and "scale" in first["offset"]:
        slack = f"abs(span(range('{first['offset']['scale']}'))) + abs(range('{first['offset']['scale']}')[0])"
    # A confidence interval is a new bootstrap each time.
    if re.match(r"ci[01]_|lower_|upper_", str(first.get("field"))) and has_bootstrap:
        slack = f"abs({pixels[0]} - ({pixels[1]})) / 3 + 1"
    bounds = (f"+invert('{name}', {pixel} {sign} ({slack}))" for pixel in pixels for sign in "-+")
    return f"['{'time' if scales[name]['type'] in ('time', 'utc') else 'near'}', {', '.join(bounds)}]"


def _walk(group, place, scene):
    for number, mark in enumerate(group.get("items", [])):
        name, role, items = mark.get("name") or "", mark.get("role"), mark.get("items", [])
        if name.startswith(PROBE):
            kind, _, name = name.removeprefix(PROBE).partition(" ")
            scene.paths += 1
            descriptions = sorted((item["description"] for item in items), key=lambda one: one[-1])
            glyphs = [_glyph(kind, name, scene.paths, one) for one in descriptions]
            seen = [one for one in glyphs if _is_visible(glyphs[0] if kind in ("line", "area") else one)]
            scene.plots.setdefault(place, []).extend(seen)
        elif name.endswith("_brush_bg"):
            scene.brushes += any(item.get("width") and item.get("height") for item in items)
        elif role == "axis":
            for axis in items:
                side = "x" if axis.get("orient") in ("top", "bottom") else "y"
                titles = (one for part in axis["items"] if part["role"] == "axis-title" for one in part["items"])
                scene.texts += [(side, text_of(one), place) for one in titles if text_of(one)]
        elif role in ("title-text", "title-subtitle", "legend-title"):
            scene.texts += [(role, text_of(item), place) for item in items if text_of(item)]
        elif role == "legend-label":
            scene.legend.update(map(text_of, items))
        elif mark["marktype"] == "group":
            for index, item in enumerate(items):
                _walk(item, place if name.endswith("pathgroup") else (*place, (number, index, role)), scene)


def text_of(item):
    text = item.get("text")
    text = json.dumps(text) if isinstance(text, bool) else text
    return "\n".join(map(str, text)) if isinstance(text, list) else "" if text is None else str(text)


def _glyph(kind, mark, path, description):
    ends, mapped, item, fields, (is_stacked,), _ = description
    item = {name: value for name, value in zip(ITEM, item, strict=True) if value is not None}
    if any(one and one[0] == "near" and one[1] is None for one in ends):
        item["defined"] = False
    mapped = {name: value[0] for name, value in zip(STYLES, mapped, strict=True) if value}
    return Glyph(
        kind,
        mark,
        path,
        {axis: one for axis, one in zip("xy", ends, strict=True) if one},
        mapped,
        item,
        fields,
        is_stacked,
    )


def _is_visible(glyph):
    item = glyph.item
    paints = [
        item.get(name) not in (None, "transparent", "none", "") and item.get(f"{name}Opacity", 1) and width
        for name, width in (("fill", 1), ("stroke", item.get("strokeWidth", 1)))
    ]
    is_there = all(item.get(name, 1) or name in glyph.mapped for name in ("opacity", "size"))
    is_there = is_there and (glyph.kind != "arc" or "endAngle" in item)
    is_there = is_there and (
        glyph.kind != "symbol" or "x" in item or "x" not in glyph.ends or glyph.ends["x"][0] != "near"
    )
    if glyph.kind in ("rect", "text", "symbol"):
        is_there = is_there and not any(ends[0] == "near" and None in ends for ends in glyph.ends.values())
    return any(paints) and is_there and (glyph.kind != "text" or text_of(item).strip())
