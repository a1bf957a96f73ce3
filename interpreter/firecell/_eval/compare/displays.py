"""Compare two displays, in every form that both have."""

import contextlib
import json
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from firecell._eval.compare.charts import chart_data, plotted_numbers, specification, with_fields_of
from firecell._eval.compare.duckdb_tables import compare_box, is_box
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.full_tables import compare_full_tables
from firecell._eval.compare.html import compare_html
from firecell._eval.compare.noise import mask_ids
from firecell._eval.compare.older_tables import has_new_labels, values_only, without_details
from firecell._eval.compare.pictures import PDF, PICTURE_TYPES, compare_pictures
from firecell._eval.compare.stored import StoredOutput
from firecell._eval.compare.tables import compare_drawn, compare_spacing, compare_tables
from firecell._eval.compare.text import compare_text
from firecell._eval.compare.tolerances import mismatches
from firecell._eval.compare.widgets import WIDGET_MIME, description_of
from firecell._eval.results import DiffSide
from firecell._jupyter.sanitize.bundles import sanitize_bundle
from firecell._jupyter.sanitize.markup import MarkupSanitizer
from firecell._models.charts import Chart
from firecell._models.tables import Table
from firecell._sources.notebooks import Json
from firecell_guest._wire import CHART_MIME, TABLE_MIME, WireError

Model = TypeVar("Model")

_HTML, _PLAIN = "text/html", "text/plain"
_NAMES = {
    _PLAIN: "the result",
    "text/markdown": "the Markdown",
    "text/latex": "the LaTeX",
    "application/json": "the JSON",
}
_STYLER_TABLE = '<table id="T_'
_WITHHELD = "is left out, because it could run script"


def compare_displays(old: StoredOutput, new: StoredOutput, findings: Findings) -> None:
    old, new = _with_frames_only(old), _with_frames_only(new)
    found = findings.scratch()
    _compare(old, new, found)
    if found.differences and (sanitized := _as_sent_to_jupyter(old, new)):
        _compare(old, sanitized, as_sent := findings.scratch())
        if not as_sent.differences:
            found = as_sent
            if _WITHHELD in old.data.get(_PLAIN, ""):
                found.note_not_compared("an output that the stored notebook has only a notice of")
    if found.differences and not any(one.sides for one in found.differences):
        found.differences[0].sides = [DiffSide(bundle=_to_draw(one.data)) for one in (old, new)]
    findings.merge(found)


def _compare(old: StoredOutput, new: StoredOutput, findings: Findings) -> None:
    if CHART_MIME in new.data and _PLAIN not in old.data:
        # firecell names a Plotly chart that has only HTML.
        new = replace(new, data={mime: value for mime, value in new.data.items() if mime != _PLAIN})
    with_style = "styling" not in findings.tolerances.ignore
    if WIDGET_MIME in old.data and WIDGET_MIME in new.data:
        compare_text("the widget", description_of(old), description_of(new), findings)
        findings.note_not_compared("the rest of a widget's state, and any change to it after it was shown")
    elif (old_spec := specification(old.data, with_style)) and (new_spec := specification(new.data, with_style)):
        findings.add_mismatches("the chart", mismatches(old_spec, new_spec, findings.tolerances))
    elif TABLE_MIME in new.data and (old.data.keys() & {_HTML, _PLAIN, TABLE_MIME}):
        _compare_table(old, new, findings)
    elif (kinds := _kinds(old.data)) != (new_kinds := _kinds(new.data)):
        lines = ["-" + old.first_line, "+" + new.first_line]
        findings.add_difference(f"the output is {', '.join(new_kinds)}, where {', '.join(kinds)} is stored", lines)
    else:
        _compare_forms(old.data, new.data, findings)


def _compare_forms(old: Json, new: Json, findings: Findings) -> None:
    """Compare the MIME types, richest first, until one differs. A chart's data is compared in any case."""
    for mime in sorted(_kinds(old), key=lambda mime: (mime not in PICTURE_TYPES, mime != _HTML, mime == _PLAIN)):
        if findings.differences:
            break
        if mime in (*PICTURE_TYPES, PDF):
            compare_pictures(mime, old[mime], new[mime], findings)
        elif mime == _HTML:
            compare_html(old[mime], new[mime], findings)
        elif isinstance(old[mime], str) and isinstance(new[mime], str):
            one, other = (mask_ids(side[mime]) if mime.endswith("script") else side[mime] for side in (old, new))
            compare_text(_NAMES.get(mime, f"the {mime}"), one, other, findings)
        else:
            findings.add_mismatches(
                _NAMES.get(mime, f"the {mime}"), mismatches(old[mime], new[mime], findings.tolerances)
            )
    if (old_chart := _typed(old, CHART_MIME, Chart)) and (new_chart := _typed(new, CHART_MIME, Chart)):
        sides = chart_data(old_chart), chart_data(new_chart)
        if ("annotations" in old[CHART_MIME]) != ("annotations" in new[CHART_MIME]):
            sides = with_fields_of(sides[0], old[CHART_MIME]), with_fields_of(sides[1], old[CHART_MIME])
            if sides[0] != sides[1]:
                sides = plotted_numbers(old_chart, new_chart)
                findings.note_not_compared("the names and places in a chart that an earlier firecell read")
        findings.add_mismatches("the chart", mismatches(*sides, findings.tolerances))


def _compare_table(old: StoredOutput, new: StoredOutput, findings: Findings) -> None:
    old_table, new_table = _typed(old.data, TABLE_MIME, Table), _typed(new.data, TABLE_MIME, Table)
    old_whole, new_whole = old.metadata.firecell.table, new.metadata.firecell.table
    if old_table and new_table:
        # Entries without this field were stored before a table had all of its labels.
        if "last_rows" not in old.data[TABLE_MIME]:
            new_table = without_details(new_table)
            if has_new_labels(old_table, new_table, is_styled=_STYLER_TABLE in new.data.get(_HTML, "")):
                # The drawing below has the labels. The digest of the whole table includes the old ones.
                old_table, new_table, old_whole = values_only(old_table), values_only(new_table), None
        compare_tables(old_table, new_table, findings)
    if old_whole is not None and not findings.differences:
        compare_full_tables(old_whole, new_whole or {}, findings)
    if findings.differences:
        return
    # The drawing has the styling and the last rows, and is all that Jupyter stores.
    drawn = findings.scratch()
    if new_table and is_box(old.data.get(_PLAIN, "")) and not is_box(new.data.get(_PLAIN, "")):
        compare_box(old.data[_PLAIN], new_table, drawn)
    elif _HTML in old.data and _HTML in new.data:
        compare_html(old.data[_HTML], new.data[_HTML], drawn)
        if not (drawn.differences or old_table):
            compare_spacing(old.data.get(_PLAIN, ""), new.data.get(_PLAIN, ""), drawn)
    else:
        compare_drawn(old.data.get(_PLAIN, ""), new.data.get(_PLAIN, ""), drawn)
    if old_table and (old_whole or not old_table.truncated):
        drawn.not_compared = [what for what in drawn.not_compared if "--ignore" in what]
    elif old_table:
        drawn.note_not_compared(
            f"the stored table's rows past its first {len(old_table.rows):,}, and other parts that it lacks"
        )
    findings.merge(drawn)


def _with_frames_only(output: StoredOutput) -> StoredOutput:
    """Drop the table of an array or a summary, which is compared as Jupyter stores it."""
    entry = output.data.get(TABLE_MIME)
    return replace(output, data=_to_draw(output.data)) if isinstance(entry, dict) and entry.get("origin") else output


def _kinds(bundle: Json) -> list[str]:
    return sorted(bundle.keys() - {TABLE_MIME, CHART_MIME})


def _as_sent_to_jupyter(old: StoredOutput, new: StoredOutput) -> StoredOutput | None:
    """Return the new output as a firecell kernel gives it to JupyterLab, which may be what saved the stored one."""
    if not old.data.keys() & {TABLE_MIME, CHART_MIME}:
        with contextlib.suppress(WireError, ValueError):
            plain = json.dumps({mime: value for mime, value in new.data.items() if mime in _kinds(new.data)})
            data = msgspec.json.decode(msgspec.json.encode(sanitize_bundle(msgspec.Raw(plain), MarkupSanitizer())))
            if _WITHHELD in old.data.get(_PLAIN, "") and len(old.data) == 1:
                data = {_PLAIN: data.get(_PLAIN, "")}
            data |= {TABLE_MIME: new.data[TABLE_MIME]} if TABLE_MIME in new.data else {}
            return StoredOutput("display_data", data=data) if data != new.data else None
    return None


def _to_draw(bundle: Json) -> Json:
    return {mime: value for mime, value in bundle.items() if mime != TABLE_MIME}


def _typed(bundle: Json, mime: str, model: type[Model]) -> Model | None:
    with contextlib.suppress(KeyError, ValueError):
        return msgspec.convert(bundle[mime], model)
    return None
