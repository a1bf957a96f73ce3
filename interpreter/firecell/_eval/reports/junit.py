"""JUnit XML, with a test case for each task."""

from collections import Counter
from xml.etree.ElementTree import ElementTree, indent

from firecell._eval.output_folder import JUNIT, OutputFolder, atomic_write
from firecell._eval.reports.elements import add, cut_middle, element
from firecell._eval.results import TaskResult

_MAX_DETAIL_CHARS = 20_000


def write_junit(output: OutputFolder, results: list[TaskResult]) -> None:
    counts = Counter(result.status for result in results)
    totals = {
        "name": "firecell eval",
        "tests": str(len(results)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"]),
        "time": _seconds(sum(result.wall_ms for result in results)),
    }
    root = element("testsuites", **totals)
    suite = add(root, "testsuite", skipped="0", **totals)
    for result in results:
        case = add(suite, "testcase", name=result.id, classname=result.notebook, time=_seconds(result.wall_ms))
        if result.status != "passed":
            tag = "failure" if result.status == "failed" else "error"
            add(case, tag, _details(output, result), message=result.explanation(), type=result.cause or "stopped")
        not_compared = (f"not compared in {what}" for what in result.not_compared)
        if remarks := list(filter(None, [result.resume_note(), *not_compared, *result.warnings])):
            add(case, "system-out", "\n".join(remarks))
    indent(root)
    with atomic_write(output.path / JUNIT) as file:
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _details(output: OutputFolder, result: TaskResult) -> str:
    lines = []
    for number, cell in enumerate(output.executed_cells(result), 1):
        if (cell_result := cell.result) and cell_result.status == "failed":
            lines.append(f"cell {number}: {cell_result.message}")
            lines += [line for difference in cell_result.differences for line in difference.lines]
            lines += [line for shown in cell.outputs for line in shown.get("traceback", ())]
    return cut_middle("\n".join(lines) or result.explanation(), _MAX_DETAIL_CHARS)


def _seconds(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.3f}"
