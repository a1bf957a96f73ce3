"""Compare all that a cell put out."""

import re
from functools import partial

import msgspec

from firecell._eval.compare.displays import compare_displays
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.html import unframed
from firecell._eval.compare.stored import StoredOutput, read_outputs, stream_of, with_stream
from firecell._eval.compare.text import compare_text, on_screen
from firecell._eval.compare.tolerances import Tolerances
from firecell._eval.compare.widgets import WIDGET_MIME, StoredWidgets
from firecell._eval.markers import markers_of
from firecell._kernels.output import MAX_STREAM_CHARS
from firecell._sources.notebooks import Json
from firecell._util.capped import cap_text
from firecell_guest._wire import CHART_MIME

CUT = re.compile(r"^\[firecell: ([\d,]{1,20}) (characters|results) cut\]$", re.MULTILINE)

_OPENS_PAGER = re.compile(
    r"^(?:\?|[\w.%*]+\?\?? *$|%%?(?:pinfo2?|psource|pdoc|pfile|pycat|prun|psearch|magic|quickref)\b)", re.MULTILINE
)
_CHOOSES_AGG = re.compile(r"""(?:\b(?:use|switch_backend)\(["']|%matplotlib +)agg\b""", re.IGNORECASE)
_CANNOT_SHOW = re.compile(r"^.*UserWarning: FigureCanvas\w+ is non-interactive.*\n(?:  .*\n)?", re.MULTILINE)


class Baseline:
    """What a comparison must know of the stored notebook beyond one cell."""

    def __init__(self, metadata: Json, cells: list[Json]) -> None:
        self.widgets = StoredWidgets(metadata, cells)
        self.uses_agg = any(_CHOOSES_AGG.search(cell["source"]) for cell in cells)


def compare_cell(
    stored: Json, outputs: list[Json], baseline: Baseline, tolerances: Tolerances, is_cut: bool
) -> Findings:
    """Compare a cell's new outputs with the stored ones. `is_cut` says that some of the new ones are missing."""
    findings = Findings(tolerances)
    is_wanted = markers_of(stored).compare
    if is_wanted is False:
        findings.note_not_compared("its outputs, as its marker asks")
    elif not is_wanted and findings.ignores("unmarked"):
        pass
    elif not stored.get("outputs") and stored.get("execution_count") is None:
        if outputs:
            findings.cannot_check("the notebook was saved without its outputs")
    else:
        try:
            old, new = read_outputs(stored.get("outputs")), read_outputs(outputs)
            old, new = _cut_alike(*_as_jupyter_stores(stored, old, new, baseline.uses_agg, findings), findings)
            _compare(old, new, found := findings.scratch())
            if found.differences and baseline.widgets.may_have_caught(stored):
                found = findings.scratch()
                new = baseline.widgets.without_caught(stored, old, new, partial(_are_same, tolerances), found)
                _compare(old, new, found)
            findings.merge(found)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            findings.add_difference(f"the outputs cannot be read: {error}")
        if is_cut:
            findings.cannot_check("it put out more than can be kept")
    return findings


def _as_jupyter_stores(
    stored: Json, old: list[StoredOutput], new: list[StoredOutput], is_agg: bool, findings: Findings
) -> tuple[list[StoredOutput], list[StoredOutput]]:
    """Drop the outputs that only firecell shows, unless that is stored too."""
    old, new = ([one for one in side if not _only_loads_plotly(one.data)] for side in (old, new))
    surplus = sum(bool(one.data) for one in new) - sum(bool(one.data) for one in old)
    # JupyterLab stores the answer to `len?` as the cell's last output, and nbclient does not store it.
    if surplus == 1 and new[-1].output_type == "display_data" and _OPENS_PAGER.search(stored["source"]):
        findings.note_not_compared("a page of help, which is not stored")
        return old, new[:-1]
    if surplus > 0 and "firecell" not in stored["metadata"]:
        unshown = [
            one for one in new if isinstance(chart := one.data.get(CHART_MIME), dict) and (is_agg or chart.get("files"))
        ]
        if dropped := {id(one) for one in unshown[-surplus:]}:
            findings.note_not_compared("a figure that Jupyter did not show, and so did not store")
            new = [one for one in new if id(one) not in dropped]
    if is_agg:
        old, new = (with_stream(side, "stderr", _CANNOT_SHOW.sub("", stream_of(side, "stderr"))) for side in (old, new))
    return old, new


def _cut_alike(
    old: list[StoredOutput], new: list[StoredOutput], findings: Findings
) -> tuple[list[StoredOutput], list[StoredOutput]]:
    """If one side has only the two ends of a long output, cut the other too."""
    for name in ("stdout", "stderr"):
        texts = [stream_of(side, name) for side in (old, new)]
        if any(is_cut := [bool(CUT.search(text)) for text in texts]):
            texts = [
                text if cut else cap_text(on_screen(text), MAX_STREAM_CHARS)
                for text, cut in zip(texts, is_cut, strict=True)
            ]
            old, new = with_stream(old, name, texts[0]), with_stream(new, name, texts[1])
            findings.note_not_compared("the middle of a long output, which was cut")
    return _with_cut_of(new, old, findings), _with_cut_of(old, new, findings)


def _with_cut_of(model: list[StoredOutput], outputs: list[StoredOutput], findings: Findings) -> list[StoredOutput]:
    models, results = ([one for one in side if one.data] for side in (model, outputs))
    for place, result in enumerate(models):
        if cut := CUT.fullmatch(result.first_line):
            findings.note_not_compared("the middle of a long output, which was cut")
            count = int(f"0{cut[1]}".replace(",", ""))
            if count and len(results) == len(models) - 1 + count:
                results[place : place + count] = [result]
                return [one for one in outputs if not one.data] + results
            break
    return outputs


def _compare(old: list[StoredOutput], new: list[StoredOutput], findings: Findings) -> None:
    compare_text("the error", _errors(old), _errors(new), findings)
    compare_text("the printed text", stream_of(old, "stdout"), stream_of(new, "stdout"), findings)
    old_displays, new_displays = _displays(old, findings), _displays(new, findings)
    if len(old_displays) != len(new_displays):
        sides = (("-", old_displays), ("+", new_displays))
        lines = [sign + one.first_line for sign, displays in sides for one in displays[:10]]
        findings.add_difference(
            f"the number of results is {len(new_displays)}, where {len(old_displays)} is stored", lines
        )
    else:
        for pair in zip(old_displays, new_displays, strict=True):
            compare_displays(*pair, findings)
    compare_text("stderr", stream_of(old, "stderr"), stream_of(new, "stderr"), stderr := findings.scratch())
    if stderr.differences and not findings.ignores("stderr"):
        findings.merge(stderr)


def _are_same(tolerances: Tolerances, old: StoredOutput, new: StoredOutput) -> bool:
    compare_displays(old, new, findings := Findings(tolerances))
    return not findings.differences


def _errors(outputs: list[StoredOutput]) -> str:
    return "\n".join(f"{one.ename}: {one.evalue}" for one in outputs if one.output_type == "error")


def _displays(outputs: list[StoredOutput], findings: Findings) -> list[StoredOutput]:
    return [one for one in outputs if one.data and not (WIDGET_MIME in one.data and findings.ignores("widgets"))]


def _only_loads_plotly(bundle: Json) -> bool:
    """Recognise the script that Plotly sends before a first chart, or does not, by the front end that it finds."""
    html = unframed(bundle["text/html"]).strip() if bundle.keys() == {"text/html"} else ""
    return html.startswith("<script") and html.endswith("</script>") and "window.PlotlyConfig" in html[:200]
