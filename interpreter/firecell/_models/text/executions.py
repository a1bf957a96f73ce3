"""A whole Execution within a budget of characters, for a model's context."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from firecell._errors import InvalidRequest
from firecell._models.executions import CellError, Execution, FileChange, Result
from firecell._models.text.charts import chart_text
from firecell._models.text.fitting import fit_lines, fit_text, notice
from firecell._models.text.markup import html_to_text
from firecell._models.text.notices import limit_lines, loss_list, network_lines
from firecell._models.text.tables import table_text

_GAP = "\n\n"
# A part with less room than this would say nothing, so whole parts give way instead.
_USEFUL_CHARS = 200
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BANNER = re.compile(r"\A-{20,}\n\S+ +Traceback \(most recent call last\)\n")
_DEFAULT_REPR = re.compile(r"<[^\n]*>")


class _Part(NamedTuple):
    whole: str
    fit: Callable[[int], str]
    unit: str = "results"

    @property
    def least(self) -> int:
        return min(len(self.whole), _USEFUL_CHARS)

    def within(self, room: int) -> str:
        return self.whole if len(self.whole) <= room else self.fit(room)


def render(execution: Execution, max_chars: int) -> str:
    if isinstance(max_chars, bool) or not isinstance(max_chars, int) or max_chars < 0:
        raise InvalidRequest(f"`max_chars` must be a whole number, 0 or more, not {max_chars!r}")
    status, others = _status_part(execution), _other_parts(execution, max_chars)
    if not others:
        return status.within(max_chars) if status else fit_text("(no output)", max_chars)
    texts = []
    if status:
        # It may take half, and whatever the others do not need.
        spare = max_chars - sum(len(_GAP) + len(part.whole) for part in others)
        room = max(spare, max_chars // 2, min(status.least, max_chars - len(_GAP) - 1))
        texts.append(status.within(room))
    room = max_chars - sum(len(text) + len(_GAP) for text in texts)
    if room < 1:
        return fit_text(_GAP.join(part.whole for part in filter(None, [status, *others])), max_chars)
    return _GAP.join([*texts, *_shared(others, room)])


def _shared(parts: list[_Part], room: int) -> list[str]:
    """Divide the room among the parts: short ones stay whole, and long ones share the rest equally."""
    kept = _those_that_fit(parts, room)
    if not kept:
        return [fit_text(_GAP.join(part.whole for part in parts), room)]
    room -= len(_GAP) * (len(kept) - 1)
    texts = [""] * len(kept)
    for done, index in enumerate(sorted(range(len(kept)), key=lambda index: len(kept[index].whole))):
        texts[index] = kept[index].within(room // (len(kept) - done))
        room -= len(texts[index])
    return texts


def _those_that_fit(parts: list[_Part], room: int) -> list[_Part]:
    """Drop parts until the rest fit, and put a notice in their place. The middle results go first."""
    results = [index for index, part in enumerate(parts) if part.unit == "results"]
    # The last result is the value of the cell, and goes last.
    order = sorted(results[:-1], key=lambda index: abs(2 * index - results[0] - results[-1]))
    order += [index for index, part in reversed(list(enumerate(parts))) if part.unit != "results"] + results[-1:]
    for count in range(len(parts)):
        gone = set(order[:count])
        kept = [part for index, part in enumerate(parts) if index not in gone]
        if gone:
            kept.insert(min(gone), _text_part(_left_out([parts[index].unit for index in sorted(gone)])))
        is_last_try = count == len(parts) - 1 and room >= _USEFUL_CHARS
        if is_last_try or sum(part.least + len(_GAP) for part in kept) - len(_GAP) <= room:
            return kept
    return []


def _left_out(units: list[str]) -> str:
    names = [f"{units.count(unit):,} results" if unit == "results" else unit for unit in dict.fromkeys(units)]
    return notice(f"{', '.join(names)} cut")


def _status_part(execution: Execution) -> _Part | None:
    if not (head := _status_lines(execution)):
        return None
    error = execution.error
    traceback = _BANNER.sub("", error.traceback).strip("\n").removesuffix(_summary(error)).rstrip() if error else ""

    def with_traceback(lines: str) -> str:
        return f"{lines}\n{traceback}" if traceback else lines

    def fit(room: int) -> str:
        # A long list of losses gives way first, down to a third of the room.
        excess = len(with_traceback(head)) - room
        lines = _status_lines(execution, max(len(loss_list(execution.losses)) - excess, room // 3))
        if not traceback or room < _USEFUL_CHARS:
            return fit_text(with_traceback(lines), room, head_share=1 if traceback else 0.7)
        shown = fit_text(lines, max(room * 2 // 3, room - len(traceback) - 1), head_share=0.7)
        return f"{shown}\n{fit_text(traceback, room - len(shown) - 1)}"

    return _Part(with_traceback(head), fit)


def _summary(error: CellError) -> str:
    return f"{error.name}: {error.message}" if error.message else error.name


def _status_lines(execution: Execution, room_for_losses: int | None = None) -> str:
    lines = []
    if error := execution.error:
        where = f" at line {error.line}" if error.line else ""
        status = "Error" if execution.status == "error" else execution.status.capitalize()
        lines.append(f"{status}{where}: {_summary(error)}")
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
    if execution.truncated:
        lines.append(notice("some output was past the sandbox's limits, and is cut"))
    return "\n".join(lines)


def _other_parts(execution: Execution, max_chars: int) -> list[_Part]:
    streams = {"output since the last cell": execution.late_output, "stdout": execution.stdout}
    streams["stderr"] = execution.stderr
    parts = [_text_part(f"{name}:\n{_plain(text)}", name) for name, text in streams.items() if text.strip()]
    parts += (_result_part(result, max_chars) for result in execution.results)
    if execution.files:
        lines = list(map(_file_line, execution.files))
        parts.append(_Part("\n".join(lines), lambda room: fit_lines(lines, room, "files"), "the list of files"))
    return parts


def _result_part(result: Result, max_chars: int) -> _Part:
    if table := result.table:
        return _Part(table_text(table), lambda room: table_text(table, room))
    if (chart := result.chart) and (text := chart_text(chart, max_chars)):
        return _Part(text, lambda room: chart_text(chart, room))
    return _text_part(_result_text(result) or "(an empty display)")


def _result_text(result: Result) -> str:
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
        words, unread = html_to_text(mime["text/html"])
        cut = f"\n{notice(f'{unread:,} characters of HTML cut')}" if unread else ""
        return f"HTML: {words or '(no text)'}{cut}"
    return own_text or str(mime.get("text/latex") or result.text)


def _text_part(text: str, unit: str = "results") -> _Part:
    return _Part(text, lambda room: fit_text(text, room), unit)


def _plain(text: str) -> str:
    return _COLOUR_CODES.sub("", text).rstrip("\r\n")


def _file_line(file: FileChange) -> str:
    path = file.path if file.path.isprintable() else json.dumps(file.path, ensure_ascii=False)
    return f"File {file.change}: {path}" + ("" if file.change == "deleted" else f" ({file.size:,} bytes)")
