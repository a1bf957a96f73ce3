"""Compare all that a cell put out. Text is joined by stream, since its pieces and their order vary between runs."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from firecell._core.output import MAX_STREAM_CHARS
from firecell._eval.compare.displays import compare_displays
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.text import compare_text, lines_of, on_screen
from firecell._eval.document import sound_bundle
from firecell._sources.notebooks import Json, tags_of

CUT_OUTPUT = "what was cut from the output, or from the list of files"

_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
_CAPTURING_WIDGET = re.compile(r"\b(?:interactive|Output)\(")
_CUT = re.compile(r"^\[firecell: ([\d,]{1,20}) (characters|results) cut\]$", re.MULTILINE)
_OPENS_PAGER = re.compile(
    r"^(?:\?|[\w.%*]+\?\?? *$|%%?(?:pinfo2?|psource|pdoc|pfile|pycat|prun|psearch|magic|quickref)\b)", re.MULTILINE
)


class _Output(Struct):
    output_type: Literal["stream", "display_data", "execute_result", "error"]
    name: str = "stdout"
    text: Any = ""
    data: Json = {}
    ename: str = ""
    evalue: str = ""


def compare_cell(stored: Json, outputs: list[Json], tolerance: float) -> Findings:
    findings = Findings()
    if "skip-compare" in tags_of(stored):
        findings.note("its outputs, as its tag skip-compare asks")
    elif not stored.get("outputs") and stored.get("execution_count") is None:
        if outputs:
            findings.note("its outputs, because the notebook was saved without running it")
    else:
        try:
            old, new = (msgspec.convert(side or [], list[_Output]) for side in (stored.get("outputs"), outputs))
            new = _without_page(stored["source"], old, new, findings)
            _compare(*_cut_alike(old, new, findings), tolerance, findings)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            findings.differ(f"the outputs cannot be read: {error}")
    return findings


def _without_page(source: str, old: list[_Output], new: list[_Output], findings: Findings) -> list[_Output]:
    """JupyterLab stores the answer to `len?` as the cell's last output, and nbclient does not store it."""
    old_count, new_count = (sum(bool(one.data) for one in side) for side in (old, new))
    if new_count == old_count + 1 and new[-1].output_type == "display_data" and _OPENS_PAGER.search(source):
        findings.note("a page of help, which is not stored")
        return new[:-1]
    return new


def _cut_alike(old: list[_Output], new: list[_Output], findings: Findings) -> tuple[list[_Output], list[_Output]]:
    """Jupyter stores the middle of a long output, which a cell's caps leave out here."""
    old_results, new_results = ([one for one in side if one.data] for side in (old, new))
    for place, result in enumerate(new_results):
        if cut := _CUT.fullmatch(str(result.data.get("text/plain"))):
            count = int(f"0{cut[1]}".replace(",", ""))
            if count and len(old_results) == len(new_results) - 1 + count:
                old_results[place : place + count] = [result]
                old = [one for one in old if not one.data] + old_results
                findings.note(CUT_OUTPUT)
            break
    if _CUT.search(_stream(new, "stdout")) and not _CUT.search(printed := _stream(old, "stdout")):
        old = [one for one in old if (one.output_type, one.name) != ("stream", "stdout")]
        old.append(_Output("stream", text=on_screen(printed, MAX_STREAM_CHARS)))
        findings.note(CUT_OUTPUT)
    return old, new


def _compare(old: list[_Output], new: list[_Output], tolerance: float, findings: Findings) -> None:
    compare_text("the error", _errors(old), _errors(new), tolerance, findings)
    if any(_WIDGET_MIME in one.data and _CAPTURING_WIDGET.search(_first_line(one.data)) for one in old):
        findings.note("its outputs, which Jupyter may have kept in a widget")
        return
    compare_text("the printed text", _stream(old, "stdout"), _stream(new, "stdout"), tolerance, findings)
    if lines_of(_stream(old, "stderr")) != lines_of(_stream(new, "stderr")):
        findings.note("stderr, which differs")
    old_displays, new_displays = _displays(old, findings), _displays(new, findings)
    if len(old_displays) != len(new_displays):
        sides = (("-", old_displays), ("+", new_displays))
        lines = [sign + _first_line(bundle) for sign, bundles in sides for bundle in bundles[:10]]
        findings.differ(f"the number of results is {len(new_displays)}, where {len(old_displays)} is stored", lines)
    else:
        for pair in zip(old_displays, new_displays, strict=True):
            compare_displays(*pair, tolerance, findings)


def _errors(outputs: list[_Output]) -> str:
    return "\n".join(f"{one.ename}: {one.evalue}" for one in outputs if one.output_type == "error")


def _stream(outputs: list[_Output], name: str) -> str:
    return "".join(str(one.text) for one in outputs if one.output_type == "stream" and one.name == name)


def _displays(outputs: list[_Output], findings: Findings) -> list[Json]:
    bundles = [sound_bundle(one.data) for one in outputs if one.output_type in ("display_data", "execute_result")]
    shown = [bundle for bundle in bundles if _WIDGET_MIME not in bundle and not _only_loads_scripts(bundle)]
    if len(shown) < len(bundles):
        findings.note("a widget, or an output that is only a script")
    return shown


def _only_loads_scripts(bundle: Json) -> bool:
    """Plotly and others send one before a first chart, or do not, by the front end that they find."""
    html = bundle["text/html"].strip() if bundle.keys() == {"text/html"} else ""
    return html.startswith("<script") and html.endswith("</script>")


def _first_line(bundle: Json) -> str:
    return str(bundle.get("text/plain") or ", ".join(bundle)).strip().partition("\n")[0]
