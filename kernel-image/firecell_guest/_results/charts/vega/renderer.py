"""A program that has vl-convert draw a Vega-Lite specification, and prints the data behind each mark.

Its input is what `engine.py` prepares. It imports nothing of firecell's, so that it starts quickly.
"""

import contextlib
import json
import mmap
import os
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any

Spec = dict[str, Any]

# The style that names a unit, the format that names a channel in its tooltip, and the first line of a renamed label.
TAG = "firecell_tag"

_MAPPING_BYTES = 2**22
_TAGGED_FIELD = re.compile(rf'{TAG}\((datum(?:\["(?:[^"\\]|\\.)*"\])+), "(\w+)"\)')
_CONVERSIONS = {
    "time": "isValid({0}) ? time(toDate({0})) : null",
    "number": "toNumber({0})",
    "name": "isDate({0}) ? utcFormat({0}, '%Y-%m-%dT%H:%M:%S') : isArray({0}) ? join({0}, ' ') "
    ": isObject({0}) ? toString({0}) : {0}",
}
_PROPERTIES = (
    *("x", "y", "text", "fill", "stroke", "opacity", "fillOpacity", "strokeOpacity", "strokeWidth", "strokeDash"),
    *("size", "fontSize", "shape", "angle", "endAngle"),
)


def render(request: Spec) -> Spec:
    """Return the `marks` of each unit, the `labels` that expressions give to ticks and legends, and other `values`."""
    import vl_convert

    spec = vl_convert.vegalite_to_vega(request["spec"])
    names: dict[int, list[str]] = {}
    _instrument(spec, request["units"], names)
    values = ", ".join(f"({one})" for one in request["expressions"])
    spec.setdefault("marks", []).append({"type": "group", "name": TAG, "encode": {"update": _describing(values)}})
    spec["autosize"] = "none"
    found: Spec = {"marks": [], "labels": [], "values": []}
    _collect(vl_convert.vega_to_scenegraph(spec, allowed_base_urls=[])["scenegraph"], [], names, found)
    return found


def _describing(values: str) -> Spec:
    # A description is the one property that can carry any list out of Vega.
    return {"description": {"signal": f"[{values}]"}}


def _instrument(group: Spec, units: list[Spec], names: dict[int, list[str]]) -> None:
    for data in group.get("data", []):
        if data.pop("url", None) is not None:
            data.pop("format", None)
    marks = group.get("marks", [])
    for mark in marks:
        update = mark.setdefault("encode", {}).setdefault("update", {})
        tooltip = update.pop("tooltip", {})
        for name in ("href", "url", "description"):
            update.pop(name, None)
        if mark["type"] == "group":
            if mark.get("name", "").endswith("cell") and "facet" in mark.get("from", {}):
                update.update(_describing(", ".join(_headings(mark, marks))))
            _instrument(mark, units, names)
        elif tags := [style for style in mark.get("style", []) if style.startswith(TAG)]:
            number = int(tags[0].removeprefix(TAG))
            columns = _columns(units[number], tooltip.get("signal", ""), update)
            names[number] = list(columns)
            update.update(_describing(", ".join([str(number), *(f"({one})" for one in columns.values())])))


def _headings(cell: Spec, siblings: list[Spec]) -> Iterator[str]:
    prefix = cell["name"].removesuffix("cell")
    titles = {one.get("name"): one["title"] for one in siblings if "title" in one}
    sides = [titles.get(f"{prefix}{side}_header") or titles.get(f"{prefix}{side}_footer") for side in ("row", "column")]
    for title in list(filter(None, sides)) or [cell["title"]]:
        yield f"({title['text']['signal'].replace('parent[', 'datum[')})"


def _columns(unit: Spec, tooltip: str, update: Spec) -> dict[str, str]:
    """Return an expression for each column. The tooltip tells which field Vega-Lite made for each channel."""
    columns: dict[str, str] = {}
    for field, name in _TAGGED_FIELD.findall(tooltip):
        conversion = _CONVERSIONS[unit["kinds"][name]]
        if name in columns:
            # A point that Vega adds to a stack has only the middle of its bin.
            middle = conversion.format(field.replace('_end"]', '_mid"]'))
            ends = {name: columns[name], f"{name}_end": conversion.format(field)}
            columns.update({key: f"isValid({field}) ? ({one}) : ({middle})" for key, one in ends.items()})
        else:
            columns[name] = conversion.format(field)
    for name, expression in unit["expressions"].items():
        columns[name] = _CONVERSIONS[unit["kinds"][name]].format(f"({expression})")
    for name in unit["conditional"]:
        choices = [one for one in update.values() if isinstance(one, list)]
        rules = next((one for one in choices if any(rule.get("scale", "").endswith(name) for rule in one)), None)
        if rules:
            tests = "".join(f"({rule['test']}) ? {int('scale' in rule)} : " for rule in rules if "test" in rule)
            columns[f"{name}_applies"] = tests + str(int("scale" in rules[-1] and "test" not in rules[-1]))
    return columns


def _collect(mark: Spec, cell: list[Any], names: dict[int, list[str]], found: Spec) -> None:
    items = mark.get("items", [])
    if mark.get("name") == TAG:
        found["values"] = items[0]["description"]
    elif mark["marktype"] == "group":
        for place, item in enumerate(items):
            headings = item.get("description")
            inner = [*cell, *([place, one] for one in headings)] if isinstance(headings, list) else cell
            for child in item.get("items", []):
                _collect(child, inner, names, found)
    elif mark.get("role") in ("axis-label", "legend-label"):
        texts = (item.get("text") for item in items)
        found["labels"] += [[cell, *text[1:]] for text in texts if isinstance(text, list) and text[:1] == [TAG]]
    elif items and isinstance(items[0].get("description"), list):
        numbers, *columns = zip(*(item["description"] for item in items), strict=True)
        values = dict(zip(names[numbers[0]], map(list, columns), strict=True))
        present = set().union(*items).intersection(_PROPERTIES)
        drawn = {name: [item.get(name) for item in items] for name in present}
        found["marks"].append({"unit": numbers[0], "cell": cell, "count": len(items), "values": values, "drawn": drawn})


def _seem_larger(size: int) -> list[mmap.mmap]:
    """Add about this many bytes to the resident size, by mapping the same few pages again and again.

    When memory runs out, Linux ends the process whose size and score add up to the most. A kernel's size includes
    what it shares with other sandboxes, which can outweigh even the highest score.
    """
    with contextlib.suppress(OSError), open("/proc/self/statm") as statm:
        # gVisor counts no shared pages, and its agent ends this process first anyway.
        if int(statm.read().split()[2]):
            # The input is a file in memory, and has been read.
            pages = sys.stdin.fileno()
            os.ftruncate(pages, _MAPPING_BYTES)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            return [mmap.mmap(pages, _MAPPING_BYTES, flags) for _ in range(size // _MAPPING_BYTES)]
    return []


if __name__ == "__main__":
    shared, text = sys.stdin.buffer.readline(), sys.stdin.buffer.read()
    mappings = _seem_larger(int(shared))
    given = json.loads(text)
    # It ends by itself, even if the kernel is killed while it waits.
    signal.alarm(given["seconds"])
    sys.path.append(given["packages"])
    sys.stdout.write(json.dumps(render(given)))
    sys.stdout.flush()
    # Unloading Vega takes longer than is worth waiting for.
    os._exit(0)
