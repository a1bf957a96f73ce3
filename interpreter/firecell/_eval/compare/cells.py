"""Compare all that a cell put out. Text is joined by stream, since its pieces and their order vary between runs."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from firecell._eval.compare.displays import compare_displays
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.text import compare_text, lines_of
from firecell._eval.document import sound_bundle
from firecell._sources.notebooks import Json, tags_of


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
            _compare(old, new, tolerance, findings)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            findings.differ(f"the outputs cannot be read: {error}")
    return findings


def _compare(old: list[_Output], new: list[_Output], tolerance: float, findings: Findings) -> None:
    compare_text("the error", _errors(old), _errors(new), tolerance, findings)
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
    shown = [bundle for bundle in bundles if not _only_loads_scripts(bundle)]
    if len(shown) < len(bundles):
        findings.note("an output that is only a script")
    return shown


def _only_loads_scripts(bundle: Json) -> bool:
    """Plotly and others send one before a first chart, or do not, by the front end that they find."""
    html = bundle["text/html"].strip() if bundle.keys() == {"text/html"} else ""
    return html.startswith("<script") and html.endswith("</script>")


def _first_line(bundle: Json) -> str:
    return str(bundle.get("text/plain") or ", ".join(bundle)).strip().partition("\n")[0]
