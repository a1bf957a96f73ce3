"""Turn a cell's events into a notebook's outputs, in the order in which they came."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from firecell._errors import SandboxFailed
from firecell._eval.document import valid_bundle
from firecell._kernels.output import MAX_STREAM_CHARS
from firecell._kernels.results import decoded_size
from firecell._kernels.screen import Screen
from firecell._models.executions import ClearEvent, EndEvent, Event, Execution, Result, ResultEvent, TextEvent
from firecell._sources.notebooks import Json
from firecell_guest._wire import CHART_MIME, TABLE_MIME

# The key, in an output's metadata, of what firecell adds for a later comparison.
METADATA_KEY = "firecell"

_MAX_PIECES = 2000


class _Text(NamedTuple):
    stream: str
    screen: Screen


def collect_outputs(events: Iterable[Event]) -> tuple[Execution, list[Json]]:
    """Wait for a cell's end, and return its Execution and outputs.

    Events give only the order. The content is the Execution's, which is capped and has each display's last state.
    """
    # None is the place of a result.
    pieces: list[_Text | None] = []
    room = 4 * MAX_STREAM_CHARS
    for event in events:
        if isinstance(event, EndEvent):
            return event.execution, _outputs(event.execution, pieces)
        if isinstance(event, ClearEvent):
            pieces, room = [], 4 * MAX_STREAM_CHARS
        elif len(pieces) >= _MAX_PIECES:
            continue
        elif isinstance(event, ResultEvent):
            pieces.append(None)
        elif isinstance(event, TextEvent) and room > 0:
            room -= len(event.text)
            if not (last := pieces[-1] if pieces else None) or last.stream != event.stream:
                pieces.append(last := _Text(event.stream, Screen(MAX_STREAM_CHARS)))
            last.screen.add(event.text)
    raise SandboxFailed("the cell's output stopped before its end")


def _outputs(execution: Execution, pieces: list[_Text | None]) -> list[Json]:
    # Text that was cut, or rewritten across other output, goes whole to the place where its stream began.
    whole = {
        stream: text
        for stream, text in (("stdout", execution.stdout), ("stderr", execution.stderr))
        if text != "".join(piece.screen.text() for piece in pieces if piece and piece.stream == stream)
    }
    results = iter(execution.results)
    outputs = []
    for piece in pieces:
        if piece is None:
            outputs += [display_of(result, execution) for result in [next(results, None)] if result]
        elif piece.stream in whole:
            outputs.append(_stream(piece.stream, whole[piece.stream]))
            whole[piece.stream] = ""
        else:
            outputs.append(_stream(piece.stream, piece.screen.text()))
    outputs += [_stream(stream, text) for stream, text in whole.items()]
    outputs += [display_of(result, execution) for result in results]
    if error := execution.error:
        traceback = (error.traceback or f"{error.name}: {error.message}").split("\n")
        outputs.append({"output_type": "error", "ename": error.name, "evalue": error.message, "traceback": traceback})
    return [output for output in outputs if output.get("text") != ""]


def estimated_bytes(value: object) -> int:
    return decoded_size(
        {"": msgspec.Raw(json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace"))}
    )


def count_of(execution: Execution) -> int | None:
    """Return the execution count if it is positive. The guest reports it, and the format allows no negative one."""
    return execution.execution_count if (execution.execution_count or 0) > 0 else None


def _stream(name: str, text: str) -> Json:
    return {"output_type": "stream", "name": name, "text": text}


def display_of(result: Result, execution: Execution) -> Json:
    data = valid_bundle(result.mime)
    if result.table and not result.table.origin:
        data[TABLE_MIME] = msgspec.to_builtins(msgspec.structs.replace(result.table, handle=None))
    if result.chart:
        data[CHART_MIME] = msgspec.json.decode(msgspec.json.encode(result.chart))
    metadata = {name: value for name, value in result.metadata.items() if name != METADATA_KEY}
    if result.display_id is not None:
        metadata[METADATA_KEY] = {"display_id": result.display_id, "is_update": result.is_update}
    output = {"output_type": "display_data", "data": data, "metadata": metadata}
    if result.is_value:
        return output | {"output_type": "execute_result", "execution_count": count_of(execution)}
    return output
