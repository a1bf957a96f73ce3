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


def write_page(output: OutputFolder, results: list[TaskResult]) -> None:
    results = sorted(results, key=lambda result: _ORDER.index(result.status))
    room = MAX_SHOWN_BYTES
    index = element("table", class_="index")
    # The index comes first, and can only point to a cell once that is known to be on the page.
    with tempfile.TemporaryFile() as sections:
        for number, result in enumerate(results, 1):
            section = _section(result, anchor := f"task-{number}")
            if room > 0 and (cells := output.executed_cells(result)):
                CellRenderer(section, _MAX_BYTES_OF_ONE, anchor).render(cells)
            elif result.executed:
                why = "They could not be read back." if room > 0 else "The report is full."
                add(section, "p", f"The cells are only in the executed notebook. {why}", class_="remark")
            cell = f"{anchor}-{result.failed_cell}"
            _add_row(index, result, cell if section.find(f"div[@id='{cell}']") is not None else anchor)
            room -= sections.write(_html(section) + b"\n")
        sections.seek(0)
        with atomic_write(output.path / REPORT) as file:
            top = _html(_top(results, index))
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


def _top(results: list[TaskResult], index: Element) -> Element:
    counts = Counter(result.status for result in results)
    top = element("header", id="index")
    add(top, "p", "firecell eval", class_="product")
    add(top, "h1", f"{counts['passed']:,} of {len(results):,} passed")
    chips = add(top, "p", class_="chips")
    for status in _ORDER:
        if counts[status]:
            add(chips, "span", f"{counts[status]:,} {status}", class_=f"badge {status}")
    if partly := sum(bool(result.not_compared) for result in results):
        add(chips, "span", f"{partly:,} not wholly compared", class_="badge")
    add(top, "nav").append(index)
    return top


def _add_row(index: Element, result: TaskResult, target: str) -> None:
    row = add(index, "tr")
    add(add(row, "td"), "span", result.status, class_=f"badge {result.status}")
    add(add(add(row, "td"), "a", href=f"#{target}"), "bdi", result.id)
    add(add(row, "td", class_="reason"), "a", clipped(result.explanation()), href=f"#{target}")
    add(row, "td", f"{result.grading.passed} of {result.grading.total}" if result.grading else "")
    add(row, "td", f"{result.wall_ms / 1000:,.1f} s" if result.executed else "")


def _section(result: TaskResult, anchor: str) -> Element:
    section = element("details", class_="notebook", id=anchor, **({} if result.status == "passed" else {"open": ""}))
    summary = add(section, "summary")
    add(summary, "span", result.status, class_=f"badge {result.status}")
    add(summary, "bdi", result.id, class_="name")
    details = ["not wholly compared"] if result.not_compared else []
    if result.resumed_after:
        details.append(f"resumed after cell {result.resumed_after}")
    if result.grading:
        details.append(f"grading {result.grading.passed} of {result.grading.total}")
    if result.executed:
        details += [f"{result.wall_ms / 1000:,.1f} s", f"{result.peak_memory_bytes / 2**20:,.0f} MiB"]
    add(summary, "span", " · ".join(details), class_="facts")
    if result.message:
        add(summary, "span", result.explanation(), class_="why")
    if result.executed:
        add(section, "p", f"{result.notebook} → {result.executed}", class_="paths")
    if result.setup:
        add(section, "p", f"Set-up: {result.setup}", class_="paths")
    for warning in result.warnings:
        add(section, "p", warning, class_="remark")
    return section
