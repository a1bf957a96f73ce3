"""Compare two MIME bundles, by the richest form that the stored one has."""

import contextlib
import re
from typing import TypeVar

import msgspec

from firecell._eval.compare.charts import chart_data, specification
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.markup import read_html
from firecell._eval.compare.tables import compare_drawn, compare_pages, compare_tables
from firecell._eval.compare.text import compare_text
from firecell._eval.compare.values import mismatches
from firecell._models.charts import Chart
from firecell._models.tables import Table
from firecell._sources.notebooks import Json
from firecell_guest._wire import CHART_MIME, TABLE_MIME

Model = TypeVar("Model")

PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml")
_SOURCE_TYPES = {"text/markdown": "the Markdown", "text/latex": "the LaTeX"}
_AXES = re.compile(r"<Figure size .{1,40} with (\d{1,9}) Axes>")


def compare_displays(old: Json, new: Json, tolerance: float, findings: Findings) -> None:
    count = len(findings.differences)
    _compare(old, new, tolerance, findings)
    is_unsure = _has_picture(old) and CHART_MIME not in old and not _same_picture(old, new)
    if is_unsure:
        findings.note("a picture, which is stored without its data and is not the same byte for byte")
    if is_unsure or len(findings.differences) > count:
        findings.stored_pictures += [{mime: old[mime]} for mime in PICTURE_TYPES if mime in old][:1]


def _compare(old: Json, new: Json, tolerance: float, findings: Findings) -> None:
    if old_table := _typed(old, TABLE_MIME, Table):
        _compare_table(old, new, old_table, tolerance, findings)
    elif old_spec := specification(old):
        if new_spec := specification(new):
            findings.differ_in_values("the chart", list(mismatches(old_spec, new_spec, tolerance)))
        else:
            _differ_in_kind("a Plotly or Vega-Lite chart", old, new, findings)
    elif old_chart := _typed(old, CHART_MIME, Chart):
        if new_chart := _typed(new, CHART_MIME, Chart):
            data = chart_data(old_chart, findings), chart_data(new_chart, findings)
            findings.differ_in_values("the chart", list(mismatches(*data, tolerance)))
        else:
            _differ_in_kind("a chart", old, new, findings)
    elif "text/html" in old and "text/html" in new:
        _compare_html(old, new, tolerance, findings)
    elif "application/json" in old and "application/json" in new:
        found = mismatches(old["application/json"], new["application/json"], tolerance)
        findings.differ_in_values("the JSON", list(found))
    elif mime := next((mime for mime in _SOURCE_TYPES if mime in old and mime in new), None):
        compare_text(_SOURCE_TYPES[mime], old[mime], new[mime], tolerance, findings)
    elif _has_picture(old):
        _compare_pictures(old, new, findings)
    else:
        _compare_plain(old, new, tolerance, findings)
        if others := sorted(old.keys() - {"text/plain"}):
            findings.note(f"an output's {', '.join(others)[:200]}")


def _compare_table(old: Json, new: Json, old_table: Table, tolerance: float, findings: Findings) -> None:
    if not (new_table := _typed(new, TABLE_MIME, Table)):
        _differ_in_kind("a table", old, new, findings)
        return
    count = len(findings.differences)
    compare_tables(old_table, new_table, tolerance, findings)
    if old_table.truncated and len(findings.differences) == count:
        # The drawing also has the last rows.
        drawn = Findings()
        compare = _compare_html if "text/html" in old and "text/html" in new else _compare_plain
        compare(old, new, tolerance, drawn)
        findings.differences += drawn.differences


def _compare_html(old: Json, new: Json, tolerance: float, findings: Findings) -> None:
    old_page, new_page = read_html(old["text/html"]), read_html(new["text/html"])
    if old_page is None:
        if old["text/html"] != new["text/html"]:
            findings.note("HTML that is too large or too malformed to read")
        _compare_plain(old, new, tolerance, findings)
    elif new_page is None:
        findings.differ("the HTML is too large or too malformed to read, and the stored HTML is not")
    else:
        compare_pages(old_page, new_page, tolerance, findings)
        is_only_tables = old_page.grids and not (old_page.is_opaque or new_page.is_opaque)
        if old["text/html"] != new["text/html"] and not is_only_tables:
            findings.note("what HTML holds besides its text, such as links, scripts and pictures")


def _compare_pictures(old: Json, new: Json, findings: Findings) -> None:
    counts = [int(found[1]) for bundle in (old, new) if (found := _AXES.match(bundle.get("text/plain", "")))]
    if not _has_picture(new):
        _differ_in_kind("a picture", old, new, findings)
    elif len(set(counts)) > 1:
        findings.differ_in_values("the figure", [("its number of axes", counts[0], counts[1])])


def _compare_plain(old: Json, new: Json, tolerance: float, findings: Findings) -> None:
    texts = old.get("text/plain", ""), new.get("text/plain", "")
    if TABLE_MIME in new:
        compare_drawn(*texts, tolerance, findings)
    else:
        compare_text("the result", *texts, tolerance, findings)


def _differ_in_kind(kind: str, old: Json, new: Json, findings: Findings) -> None:
    lines = [
        sign + line for sign, one in (("-", old), ("+", new)) for line in one.get("text/plain", "").split("\n")[:5]
    ]
    findings.differ(f"{kind} is stored, and the new output is not one", lines)


def _has_picture(bundle: Json) -> bool:
    return any(mime in bundle for mime in PICTURE_TYPES)


def _same_picture(old: Json, new: Json) -> bool:
    return any(
        "".join(old[mime].split()) == "".join(new.get(mime, "").split()) for mime in PICTURE_TYPES if mime in old
    )


def _typed(bundle: Json, mime: str, model: type[Model]) -> Model | None:
    with contextlib.suppress(KeyError, ValueError):
        return msgspec.convert(bundle[mime], model)
    return None
