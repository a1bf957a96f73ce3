"""Turn a cell's or a command's outcome into a Reply, within a budget of characters."""

import base64
import itertools
import math
from collections.abc import Callable
from typing import Any

import msgspec
from mcp import types
from msgspec.structs import replace

from firecell._kernels.output import Output
from firecell._mcp.replies import MAX_PICTURE_BYTES, PICTURE_TYPES, ToolReply, picture
from firecell._models.charts import POINT_FIELDS, Chart, Series
from firecell._models.commands import CommandResult
from firecell._models.executions import Execution, Result, TextEvent, Usage
from firecell._models.tables import Table
from firecell._models.text.charts import chart_text
from firecell._models.text.coordinates import magnitudes
from firecell._models.text.fitting import fit_text, notice
from firecell._models.text.notices import fitting_losses, loss_list
from firecell._models.text.printed import plain
from firecell._models.text.tracebacks import folded_message, folded_traceback

# As JSON, the same facts take more room, and a chart has its numbers where the text has a summary.
DATA_FACTOR = 4
MAX_PICTURES = 8
_MOST_RESULTS = 20
_LOSS_CHARS = 300
_LABEL_CHARS = 100

_Data = dict[str, Any]


def cell_reply(execution: Execution, max_chars: int) -> ToolReply:
    pictures, unsent = _pictures(execution.results)
    cut = f"\n{notice(f'{unsent:,} pictures are not sent: too many, too large or damaged')}" if unsent else ""
    return ToolReply(
        execution.to_text(max_chars - len(cut)) + cut,
        _largest(lambda room: _cell_data(execution, room), max_chars * DATA_FACTOR),
        pictures,
        is_error=execution.status != "ok",
        loss=_loss(execution),
    )


def command_reply(result: CommandResult, shown: Output, max_chars: int) -> ToolReply:
    """Answer for a command. `shown` was given its output as that came."""

    def data(room: int) -> _Data:
        head = {"status": result.status, "exit_code": result.exit_code, "message": _fitted(result.message, room // 4)}
        return head | _output(result, room)

    heading = f"Exit code {result.exit_code}" if result.status == "exited" else f"Status {result.status}"
    heading = fit_text(f"{heading}: {result.message}" if result.message else heading, max_chars // 4) + "\n\n"
    text = heading + _as_cell(result, shown).to_text(max_chars - len(heading))
    return ToolReply(text, _largest(data, max_chars * DATA_FACTOR), is_error=result.exit_code != 0)


def _loss(execution: Execution) -> str | None:
    if execution.losses:
        return f"this was reported as lost: {loss_list(execution.losses, _LOSS_CHARS)}"
    return "the kernel was replaced, so earlier variables are gone" if execution.state_lost else None


def _as_cell(result: CommandResult, shown: Output) -> Execution:
    """Present a command as a cell, so that its output, files and refused hosts are worded and cut as a cell's are."""
    return Execution(
        id=result.id,
        execution_count=None,
        status="ok",
        stdout=shown.text("stdout"),
        stderr=shown.text("stderr"),
        order=shown.order(),
        truncated=shown.truncated,
        state_lost=False,
        error=None,
        results=[],
        files=result.files,
        network=result.network,
        usage=Usage(wall_ms=result.wall_ms, cpu_ms=0, peak_memory_bytes=0),
    )


def _pictures(results: list[Result]) -> tuple[list[types.ImageContent], int]:
    found = [next((one.mime[mime] for mime in PICTURE_TYPES if mime in one.mime), None) for one in results]
    encoded = list(filter(None, found))
    sent: list[types.ImageContent] = []
    room = MAX_PICTURE_BYTES
    # The last ones are the likeliest to be what was wanted.
    for content in map(base64.b64decode, encoded[: -MAX_PICTURES - 1 : -1]):
        if len(content) <= room and (shown := picture(content)):
            sent.insert(0, shown)
            room -= len(content)
    return sent, len(encoded) - len(sent)


def _cell_data(execution: Execution, room: int) -> _Data:
    error = execution.error and {
        "name": fit_text(execution.error.name, room // 16),
        "message": fit_text(folded_message(execution.error), room // 8),
        "line": execution.error.line,
        "traceback": fit_text(folded_traceback(execution.error), room // 8),
    }
    data = {"status": execution.status, "error": error, "state_lost": execution.state_lost, **_output(execution, room)}
    if execution.losses:
        data["losses"] = fitting_losses(execution.losses, room // 8)
    if execution.limits_hit:
        data["limits_hit"] = execution.limits_hit
    kept = execution.results[-min(_MOST_RESULTS, 1 + room // 400) :]
    left = room - _size(data) - len('"results":[],')
    data["results"] = []
    for place, (result, label) in enumerate(zip(kept, _labels(execution)[-len(kept) :], strict=True)):
        placed = {"printed_before": label} if label else {}
        share = left // (len(kept) - place) - (_size(placed) if label else 1)
        data["results"].append(one := placed | _result_data(result, share))
        left -= _size(one) + 1
    data["truncated"] |= len(kept) < len(execution.results) or any("truncated" in one for one in data["results"])
    return data


def _labels(execution: Execution) -> list[str]:
    """Find the line that was printed just before each result, if text and results took turns."""
    labels, last = [], ""
    for output in execution.outputs():
        if not isinstance(output, TextEvent):
            labels.append(fit_text(last, _LABEL_CHARS, head_share=1))
            last = ""
        elif output.stream == "stdout":
            last = plain(output.text).strip().rpartition("\n")[2] or last
    has_turns = "stdout" in itertools.dropwhile("results".__ne__, (span.kind for span in execution.order))
    return labels if has_turns else [""] * len(labels)


def _output(outcome: Execution | CommandResult, room: int) -> _Data:
    stdout, stderr = fit_text(outcome.stdout, room // DATA_FACTOR), fit_text(outcome.stderr, room // DATA_FACTOR)
    files, network = outcome.files[: room // 400], outcome.network[: room // 2000]
    whole = (outcome.stdout, outcome.stderr, outcome.files, outcome.network)
    data = {"stdout": stdout, "stderr": stderr, "files": msgspec.to_builtins(files)}
    data |= {"network": msgspec.to_builtins(network)} if network else {}
    return data | {"truncated": outcome.truncated or (stdout, stderr, files, network) != whole}


def _result_data(result: Result, room: int) -> _Data:
    name, whole = ("table", result.table) if result.table else ("chart", result.chart)
    if whole is not None:
        most = None
        while most != 0:
            part = whole if most is None else _shortened(whole, most)
            data = {"kind": result.kind, name: part} | ({} if most is None else {"truncated": True})
            if _size(data) <= room:
                built: _Data = msgspec.to_builtins(data)
                return built
            most = max(room, 0) // 8 if most is None else most // 2
    words = chart_text(result.chart, max(room // 2, 0)) if result.chart else result.text
    text = fit_text(words, max(room // 2, 0))
    return {"kind": result.kind, "text": text} | ({"truncated": True} if whole or text != words else {})


def _shortened(whole: Table | Chart, most: int) -> Table | Chart:
    if isinstance(whole, Table):
        return replace(whole, rows=whole.rows[:most], last_rows=[], truncated=True)
    return replace(
        whole, axes=[replace(axes, series=[_downsampled(one, most) for one in axes.series]) for axes in whole.axes]
    )


def _downsampled(series: Series, most: int) -> Series:
    """Keep every nth point of a line, scatter or area, with its ends and extremes. A missing bar would mislead."""
    if series.type not in ("line", "scatter", "area") or len(series.x) <= most:
        return series
    count, heights = len(series.x), magnitudes(series.y)
    extremes = (choose(heights, key=heights.__getitem__, default=0) for choose in (min, max))
    kept = sorted({*range(0, count, math.ceil(count / most)), *extremes, count - 1})

    def some(values: list[Any]) -> list[Any]:
        return values and [values[index] for index in kept]

    encodings = [replace(one, values=some(one.values)) for one in series.encodings]
    return replace(series, encodings=encodings, **{name: some(getattr(series, name)) for name in POINT_FIELDS})


def _largest(make: Callable[[int], _Data], budget: int) -> _Data:
    """Shrink the room until the data fits the budget, since escapes and long names can make it overflow its room."""
    room = budget
    while _size(data := make(room)) > budget and room:
        room //= 2
    return data


def _fitted(text: str | None, room: int) -> str | None:
    return text and fit_text(text, room)


def _size(data: object) -> int:
    return len(msgspec.json.encode(data).decode())
