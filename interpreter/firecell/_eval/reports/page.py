"""The HTML report. It holds no markup from a notebook, and its policy would let none run script or load anything."""

import base64
import hashlib
import shutil
import tempfile
from collections import Counter
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from firecell._eval.compare.findings import clipped
from firecell._eval.output_folder import REPORT, OutputFolder, atomic_write
from firecell._eval.reports.cells import CellRenderer
from firecell._eval.reports.elements import add, element
from firecell._eval.results import TaskResult, TaskStatus

MAX_SHOWN_BYTES = 64 * 2**20
# Of that, so that one notebook cannot crowd out the rest.
_MAX_BYTES_OF_ONE = 8 * 2**20
_ORDER: tuple[TaskStatus, ...] = ("failed", "error", "passed")


def write_page(store: OutputFolder, verdicts: list[TaskResult]) -> None:
    verdicts = sorted(verdicts, key=lambda verdict: _ORDER.index(verdict.status))
    room = MAX_SHOWN_BYTES
    index = element("table", class_="index")
    # The index comes first, and can only point to a cell once that is known to be on the page.
    with tempfile.TemporaryFile() as sections:
        for number, verdict in enumerate(verdicts, 1):
            section = _section(verdict, anchor := f"task-{number}")
            if room > 0 and (cells := store.executed_cells(verdict)):
                CellRenderer(section, _MAX_BYTES_OF_ONE, anchor).render(cells)
            elif verdict.executed:
                why = "They could not be read back." if room > 0 else "The report is full."
                add(section, "p", f"The cells are only in the executed notebook. {why}", class_="remark")
            cell = f"{anchor}-{verdict.failed_cell}"
            _add_row(index, verdict, cell if section.find(f"div[@id='{cell}']") is not None else anchor)
            room -= sections.write(_html(section) + b"\n")
        sections.seek(0)
        with atomic_write(store.folder / REPORT) as file:
            top = _html(_top(verdicts, index))
            file.write(b'<!DOCTYPE html>\n<html lang="en">%b<body>%b<main>\n' % (_html(_head()), top))
            shutil.copyfileobj(sections, file)
            file.write(b'</main><a class="back" href="#index">Index</a></body></html>\n')


def _html(tree: Element) -> bytes:
    return tostring(tree, "unicode", method="html").encode()


def _head() -> Element:
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = element("head")
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", "firecell eval")
    add(head, "style", style)
    return head


def _top(verdicts: list[TaskResult], index: Element) -> Element:
    counts = Counter(verdict.status for verdict in verdicts)
    top = element("header", id="index")
    add(top, "p", "firecell eval", class_="product")
    add(top, "h1", f"{counts['passed']:,} of {len(verdicts):,} passed")
    chips = add(top, "p", class_="chips")
    for status in _ORDER:
        if counts[status]:
            add(chips, "span", f"{counts[status]:,} {status}", class_=f"badge {status}")
    if partly := sum(bool(verdict.not_compared) for verdict in verdicts):
        add(chips, "span", f"{partly:,} not wholly compared", class_="badge")
    add(top, "nav").append(index)
    return top


def _add_row(index: Element, verdict: TaskResult, target: str) -> None:
    row = add(index, "tr")
    add(add(row, "td"), "span", verdict.status, class_=f"badge {verdict.status}")
    add(add(add(row, "td"), "a", href=f"#{target}"), "bdi", verdict.id)
    add(add(row, "td", class_="reason"), "a", clipped(verdict.explanation()), href=f"#{target}")
    add(row, "td", f"{verdict.grading.passed} of {verdict.grading.total}" if verdict.grading else "")
    add(row, "td", f"{verdict.wall_ms / 1000:,.1f} s" if verdict.executed else "")


def _section(verdict: TaskResult, anchor: str) -> Element:
    section = element("details", class_="notebook", id=anchor, **({} if verdict.status == "passed" else {"open": ""}))
    summary = add(section, "summary")
    add(summary, "span", verdict.status, class_=f"badge {verdict.status}")
    add(summary, "bdi", verdict.id, class_="name")
    facts = ["not wholly compared"] if verdict.not_compared else []
    if verdict.resumed_after:
        facts.append(f"resumed after cell {verdict.resumed_after}")
    if verdict.grading:
        facts.append(f"grading {verdict.grading.passed} of {verdict.grading.total}")
    if verdict.executed:
        facts += [f"{verdict.wall_ms / 1000:,.1f} s", f"{verdict.peak_memory_bytes / 2**20:,.0f} MiB"]
    add(summary, "span", " · ".join(facts), class_="facts")
    if verdict.message:
        add(summary, "span", verdict.explanation(), class_="why")
    if verdict.executed:
        add(section, "p", f"{verdict.notebook} → {verdict.executed}", class_="paths")
    if verdict.setup:
        add(section, "p", f"Set-up: {verdict.setup}", class_="paths")
    for warning in verdict.warnings:
        add(section, "p", warning, class_="remark")
    return section
