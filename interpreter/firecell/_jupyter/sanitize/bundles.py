"""Sanitize a MIME bundle: which entries pass, and in what form."""

from msgspec import Raw

from firecell._agent.streams import decode
from firecell._jupyter.sanitize.markup import MarkupSanitizer, is_plain_markdown, without_tex_links
from firecell_guest._wire import WireError

# JupyterLab shows these as text, as a tree or in an <img>, where not even an SVG runs script.
_AS_THEY_ARE = {
    "text/plain",
    "application/json",
    "application/vnd.jupyter.widget-view+json",
    *(f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp", "bmp", "svg+xml")),
}
_HTML, _MARKDOWN, _LATEX = "text/html", "text/markdown", "text/latex"
PLOTLY = "application/vnd.plotly.v1+json"
# No client renders this type. It keeps the chart in a saved notebook, for `firecell eval --compare`.
WITHHELD_PLOTLY = "application/vnd.firecell.withheld-plotly+json"


def left_out(what: str) -> str:
    """Word the notice that stands in for something unsafe."""
    return f"[firecell: {what} is left out, because it could run script with your rights; see --trust-output]"


def sanitize_bundle(bundle: Raw, markup: MarkupSanitizer) -> dict[str, object]:
    entries = decode(bundle, dict[str, Raw])
    kept: dict[str, object] = {name: entries[name] for name in entries if name in _AS_THEY_ARE}
    if _LATEX in entries:
        kept[_LATEX] = without_tex_links(_text(entries[_LATEX]))
    if _HTML in entries:
        kept[_HTML] = markup.sanitize_html(_text(entries[_HTML]))
    if _MARKDOWN in entries:
        if is_plain_markdown(source := _text(entries[_MARKDOWN])):
            kept[_MARKDOWN] = source
        elif _HTML not in kept:
            # The client's own parser might find a tag where ours finds none.
            kept[_HTML] = markup.render_markdown(source)
    if kept.keys() <= {"text/plain"} and (
        refused := next((name for name in entries if name not in (*kept, WITHHELD_PLOTLY)), None)
    ):
        hint = "\nIPython.display.HTML(fig.to_html()) draws it in a frame." if PLOTLY in entries else ""
        words = f"{_text(entries['text/plain'])}\n" if kept else ""
        kept["text/plain"] = f"{words}{left_out(f'{refused[:80]!r} output')}{hint}"
    if chart := entries.get(PLOTLY) or entries.get(WITHHELD_PLOTLY):
        kept[WITHHELD_PLOTLY] = chart
    return kept


def _text(value: Raw) -> str:
    """Decode a text, which a notebook's file may hold as a list of lines."""
    try:
        return decode(value, str)
    except WireError:
        return "".join(decode(value, list[str]))
