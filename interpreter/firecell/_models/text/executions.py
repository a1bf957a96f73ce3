"""A whole Execution within a budget of characters, for a model's context."""

import itertools
import json
import re
from collections.abc import Iterator

from firecell._errors import InvalidRequest
from firecell._models.executions import CellError, Execution, FileChange, Result, ResultEvent, TextEvent
from firecell._models.text.advice import NETWORK_ADVICE
from firecell._models.text.charts import chart_text
from firecell._models.text.fitting import fit_lines, fit_text, notice
from firecell._models.text.markup import html_to_text
from firecell._models.text.notices import limit_lines, loss_list, network_lines
from firecell._models.text.parts import GAP, USEFUL_CHARS, Part, share_room, text_part
from firecell._models.text.printed import plain, without_repeated_warnings
from firecell._models.text.tables import prefers_own_text, table_text
from firecell._models.text.tracebacks import folded_message, folded_traceback
from firecell_guest._wire import WIDGET_MIME

# With more changes of stream than this between two results, headings would take much of the room.
_MAX_HEADED_TEXTS = 4
_LATE = "output since the last cell"
_EMPTY_HTML = re.compile(r"<pre[^<>]*+>\s*+</pre>\s*+")
_DEFAULT_REPR = re.compile(r"<[^\n]*>")


def render(execution: Execution, max_chars: int) -> str:
    if isinstance(max_chars, bool) or not isinstance(max_chars, int) or max_chars < 0:
        raise InvalidRequest(f"`max_chars` must be a whole number, 0 or more, not {max_chars!r}")
    status, others = _status_part(execution), _other_parts(execution, max_chars)
    if not others:
        return status.within(max_chars) if status else fit_text("(no output)", max_chars)
    texts = []
    if status:
        # It may take half, and whatever the others do not need.
        spare = max_chars - sum(len(GAP) + len(part.whole) for part in others)
        room = max(spare, max_chars // 2, min(status.least, max_chars - len(GAP) - 1))
        texts.append(status.within(room))
    room = max_chars - sum(len(text) + len(GAP) for text in texts)
    if room < 1:
        return fit_text(GAP.join(part.whole for part in filter(None, [status, *others])), max_chars)
    return GAP.join([*texts, *share_room(others, room)])


def _status_part(execution: Execution) -> Part | None:
    if not (head := _status_lines(execution)):
        return None
    error = execution.error
    traceback = folded_traceback(error) if error else ""

    def with_traceback(lines: str) -> str:
        return f"{lines}\n{traceback}" if traceback else lines

    def fit(room: int) -> str:
        # A long list of losses gives way first, down to a third of the room.
        excess = len(with_traceback(head)) - room
        lines = _status_lines(execution, max(len(loss_list(execution.losses)) - excess, room // 3))
        if not traceback or room < USEFUL_CHARS:
            return fit_text(with_traceback(lines), room, head_share=1 if traceback else 0.7)
        shown = fit_text(lines, max(room * 2 // 3, room - len(traceback) - 1), head_share=0.7)
        return f"{shown}\n{fit_text(traceback, room - len(shown) - 1)}"

    return Part(with_traceback(head), fit)


def _status_lines(execution: Execution, room_for_losses: int | None = None) -> str:
    lines = []
    if error := execution.error:
        where = f" at line {error.line}" if error.line else ""
        status = "Error" if execution.status == "error" else execution.status.capitalize()
        name = "" if error.name == status == "Timeout" else error.name
        lines.append(": ".join(filter(None, [status + where, name, folded_message(error)])))
    lines += limit_lines(execution.limits_hit)
    if execution.rolled_back:
        lines.append("The cell was rolled back: nothing that it did to variables or files is kept.")
    if execution.losses:
        rest = "" if any(one.startswith("all ") for one in execution.losses) else " Other variables are kept."
        lines.append(f"Lost: {loss_list(execution.losses, room_for_losses)}.{rest}")
    elif execution.state_lost:
        cause = "Some" if execution.rolled_back else "The kernel was replaced:"
        lines.append(f"{cause} earlier variables are gone.")
    lines += network_lines(execution)
    if any(contact.outcome == "refused" for contact in execution.network):
        lines.append(NETWORK_ADVICE)
    if execution.truncated:
        lines.append(notice("some output was past the sandbox's limits, and is cut"))
    return "\n".join(lines)


def _other_parts(execution: Execution, max_chars: int) -> list[Part]:
    late = plain(execution.late_output)
    parts = [text_part(f"{_LATE}:\n{late}", _LATE)] if late else []
    parts += _output_parts(execution, max_chars)
    if execution.files:
        lines = list(map(_file_line, execution.files))
        parts.append(Part("\n".join(lines), lambda room: fit_lines(lines, room, "files"), "the list of files"))
    return parts


def _output_parts(execution: Execution, max_chars: int) -> Iterator[Part]:
    """Yield the text and the results in order. stdout has a heading only at first, and after stderr."""
    last_heading = None
    warnings: set[str] = set()
    html_count = sum("text/html" in result.mime for result in execution.results)
    outputs = (one for one in execution.outputs() if _says_something(one, execution.error))
    for _, group in itertools.groupby(outputs, type):
        alike = list(group)
        yield from (_result_part(one.result, max_chars, html_count) for one in alike if isinstance(one, ResultEvent))
        for heading, text in _headed([one for one in alike if isinstance(one, TextEvent)], warnings):
            is_known, last_heading = heading == last_heading == "stdout", heading
            yield text_part(text if is_known else f"{heading}:\n{text}", "text")


def _says_something(output: TextEvent | ResultEvent, error: CellError | None) -> bool:
    if isinstance(output, TextEvent):
        text = plain(output.text)
        # IPython prints a UsageError as well as reporting it.
        return bool(text) and not (error and error.name == "UsageError" and text == f"UsageError: {error.message}")
    result = output.result
    if WIDGET_MIME in result.mime and result.kind == "text":
        # A closed widget has no text, and what an `Output` caught is among the cell's own outputs.
        return result.text not in ("", "Output()")
    # rich ends a live display with an empty one.
    return not (
        result.kind == "html" and not result.text.strip() and _EMPTY_HTML.fullmatch(result.mime.get("text/html", ""))
    )


def _headed(outputs: list[TextEvent], warnings: set[str]) -> list[tuple[str, str]]:
    texts: list[tuple[str, str]] = []
    for stream, group in itertools.groupby(outputs, lambda one: one.stream):
        text = plain("".join(one.text for one in group))
        texts.append((stream, without_repeated_warnings(text, warnings) if stream == "stderr" else text))
    if len(texts) <= _MAX_HEADED_TEXTS:
        return texts
    return [("stdout and stderr", "\n".join(text for _, text in texts))]


def _result_part(result: Result, max_chars: int, html_count: int) -> Part:
    if (table := result.table) and not prefers_own_text(table, result.text):
        return Part(table_text(table), lambda room: table_text(table, room))
    if (chart := result.chart) and (text := chart_text(chart, max_chars)):
        return Part(text, lambda room: chart_text(chart, room))
    return text_part(_result_text(result, html_count).strip("\n") or "(an empty display)")


def _result_text(result: Result, html_count: int) -> str:
    mime = result.mime
    # Many objects have no text of their own but the name of their class.
    own_text = "" if _DEFAULT_REPR.fullmatch(result.text) else result.text
    if result.kind in ("image", "chart"):
        kinds = ", ".join(name for name in mime if name.startswith("image/"))
        return f"Image ({kinds}): {result.text}" if kinds else result.text
    if "text/markdown" in mime:
        return str(mime["text/markdown"])
    if "application/json" in mime:
        return json.dumps(mime["application/json"], ensure_ascii=False)
    if "text/html" in mime and not own_text:
        words, unread = html_to_text(mime["text/html"], html_count)
        cut = f"\n{notice(f'{unread:,} characters of HTML cut')}" if unread else ""
        return ("HTML:\n" if "\n" in words else "HTML: ") + (words or "(no text)") + cut
    return own_text or str(mime.get("text/latex") or result.text)


def _file_line(file: FileChange) -> str:
    path = file.path if file.path.isprintable() else json.dumps(file.path, ensure_ascii=False)
    return f"File {file.change}: {path}" + ("" if file.change == "deleted" else f" ({file.size:,} bytes)")
