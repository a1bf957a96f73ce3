"""JUnit XML, with a test case for each task."""

from collections import Counter
from xml.etree.ElementTree import ElementTree, indent

from firecell._eval.output_folder import JUNIT, OutputFolder, atomic_write
from firecell._eval.reports.elements import add, cut_middle, element
from firecell._eval.results import TaskResult

_MAX_DETAIL_CHARS = 20_000


def write_junit(store: OutputFolder, verdicts: list[TaskResult]) -> None:
    counts = Counter(verdict.status for verdict in verdicts)
    totals = {
        "name": "firecell eval",
        "tests": str(len(verdicts)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"]),
        "time": _seconds(sum(verdict.wall_ms for verdict in verdicts)),
    }
    root = element("testsuites", **totals)
    suite = add(root, "testsuite", skipped="0", **totals)
    for verdict in verdicts:
        case = add(suite, "testcase", name=verdict.id, classname=verdict.notebook, time=_seconds(verdict.wall_ms))
        if verdict.status != "passed":
            tag = "failure" if verdict.status == "failed" else "error"
            add(case, tag, _details(store, verdict), message=verdict.explanation(), type=verdict.cause or "stopped")
        not_compared = (f"not compared in {what}" for what in verdict.not_compared)
        if remarks := list(filter(None, [verdict.resume_note(), *not_compared, *verdict.warnings])):
            add(case, "system-out", "\n".join(remarks))
    indent(root)
    with atomic_write(store.folder / JUNIT) as file:
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _details(store: OutputFolder, verdict: TaskResult) -> str:
    lines = []
    for number, cell in enumerate(store.executed_cells(verdict), 1):
        if (judged := cell.verdict) and judged.status == "failed":
            lines.append(f"cell {number}: {judged.message}")
            lines += [line for difference in judged.differences for line in difference.lines]
            lines += [line for output in cell.outputs for line in output.get("traceback", ())]
    return cut_middle("\n".join(lines) or verdict.explanation(), _MAX_DETAIL_CHARS)


def _seconds(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.3f}"
