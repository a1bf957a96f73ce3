"""Compare HTML: its tables and text, and then its tags, scripts and styles."""

import html
import re

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.html_parser import read_html
from firecell._eval.compare.noise import mask_ids
from firecell._eval.compare.tables import compare_pages
from firecell._eval.compare.text import compare_text

_FRAME = re.compile(r'<iframe sandbox="allow-scripts" [^<]*? srcdoc="([^"<]*+)"></iframe>')


def unframed(source: str) -> str:
    """Take HTML out of the frame in which a Jupyter client is sent any that has scripts."""
    return html.unescape(frame[1]) if (frame := _FRAME.fullmatch(source)) else source


def compare_html(old: str, new: str, findings: Findings) -> None:
    old, new = unframed(old), unframed(new)
    old_page, new_page = read_html(old), read_html(new)
    if old_page is None or new_page is None:
        compare_text("the HTML", mask_ids(old), mask_ids(new), findings)
        return
    count = len(findings.differences)
    compare_pages(old_page, new_page, findings)
    if len(findings.differences) == count:
        markup = findings.scratch()
        old_tags, new_tags = (mask_ids("\n".join(page.markup)) for page in (old_page, new_page))
        compare_text("the HTML's markup", old_tags, new_tags, markup)
        if markup.differences and not findings.ignores("styling"):
            findings.merge(markup)
