"""Export a sandbox's history as a Jupyter notebook that runs again. Only one cell is in memory at a time."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import msgspec

from firecell._execution.record import Record
from firecell._models.contexts import LANGUAGES, MAIN_CONTEXT
from firecell._models.executions import Execution, TextEvent
from firecell._models.stored import UndoneRanges
from firecell_guest._wire import WIDGET_MIME

_Json = dict[str, Any]

_METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}
_RESET = "# The kernel was replaced here: its variables were lost, and the files were kept.\n%reset -f"
_SAFE_EXIT = "# In Jupyter these would end the kernel, and not just the cell.\nfrom sys import exit, exit as quit"
_UNFINISHED = {"timeout": "ran past its time limit", "interrupted": "was interrupted", "died": "ended its kernel"}
# The only types whose value the format lets be more than text.
_JSON_TYPE = re.compile(r"application/(.*\+)?json")


async def notebook_chunks(records: list[Record], forgotten: int, undone: UndoneRanges) -> AsyncGenerator[bytes]:
    yield b'{"nbformat":4,"nbformat_minor":5,"metadata":%b,"cells":[' % msgspec.json.encode(_METADATA)
    separator = b"\n"
    for cell in _cells(records, forgotten, undone):
        yield separator + msgspec.json.encode(cell)
        separator = b",\n"
        await asyncio.sleep(0)
    yield b"\n]}\n"


def _cells(records: list[Record], missing: int, undone: UndoneRanges) -> Iterator[_Json]:
    deaths = None
    oldest = records[0].number if records else missing
    undone_places = {place for start, end in undone for place in range(max(start, oldest), end)}
    for record in records:
        if (code := record.code and record.code.read()) is None:
            missing += 1
            continue
        if missing:
            yield _gap(f"{record.id}-gap", missing)
        if record.context != MAIN_CONTEXT:
            missing = 0
            yield _unrun_cell(record, code.decode(), f"was sent to the context `{record.context}`")
            continue
        if record.number in undone_places:
            # Any death since the state that came back was undone too.
            deaths, missing = None, 0
            yield _unrun_cell(record, code.decode(), "was rolled back or never ran")
            continue
        if deaths not in (None, record.deaths_before):
            yield _code_cell(f"{record.id}-reset", _RESET, None, [], [])
        deaths, missing = record.deaths_before, 0
        if record.exited:
            yield _code_cell(f"{record.id}-exit", _SAFE_EXIT, None, [], [])
        yield _cell(record, code.decode())
    if missing:
        yield _gap("gap", missing)


def _cell(record: Record, code: str) -> _Json:
    if fate := _UNFINISHED.get(record.status):
        # Run again, it could hang or take the kernel with it.
        return _unrun_cell(record, code, fate)
    execution = record.stored_outcome()
    outputs = list(_outputs(execution)) if execution else [_stream("stderr", "[firecell: output not kept]\n")]
    return _code_cell(record.id, code, record.execution_count, outputs, ["raises-exception"] if record.raised else [])


def _unrun_cell(record: Record, code: str, fate: str) -> _Json:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    language = record.context if record.context in LANGUAGES else ""
    return _note(record.id, f"This cell {fate}, so it is not run again.\n\n{fence}{language}\n{code}\n{fence}")


def _outputs(execution: Execution) -> Iterator[_Json]:
    for output in execution.outputs():
        if isinstance(output, TextEvent):
            yield _stream(output.stream, output.text)
            continue
        mime = output.result.mime
        data = {name: value for name, value in mime.items() if isinstance(value, str) or _JSON_TYPE.fullmatch(name)}
        if WIDGET_MIME in data:
            # The notebook has no state of widgets, so their text is what a reader sees.
            data["text/plain"] = output.result.text
        yield {"output_type": "display_data", "data": data, "metadata": {}}
    if error := execution.error:
        traceback = error.traceback.split("\n")
        yield {"output_type": "error", "ename": error.name, "evalue": error.message, "traceback": traceback}


def _stream(name: str, text: str) -> _Json:
    return {"output_type": "stream", "name": name, "text": text}


def _code_cell(cell_id: str, code: str, count: int | None, outputs: list[_Json], tags: list[str]) -> _Json:
    return {
        "cell_type": "code",
        "id": cell_id,
        "metadata": {"tags": tags} if tags else {},
        # The count is the guest's word, and the format allows no negative one.
        "execution_count": count if count and count > 0 else None,
        "source": code,
        "outputs": outputs,
    }


def _gap(cell_id: str, count: int) -> _Json:
    return _note(cell_id, f"The code of the cells that ran here, {count:,} in all, is not kept.")


def _note(cell_id: str, text: str) -> _Json:
    return {"cell_type": "markdown", "id": cell_id, "metadata": {}, "source": text}
