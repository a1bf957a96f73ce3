"""Fetch what an Execution leaves out of a cell's outputs, so that a comparison, now or later, covers that too."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from firecell._errors import FirecellError, SandboxFailed
from firecell._eval.compare.cells import CUT
from firecell._eval.compare.full_tables import FullTable, digest_table, pack_table
from firecell._eval.compare.text import on_screen
from firecell._eval.outputs import METADATA_KEY, collect_outputs, estimated_bytes
from firecell._kernels.output import MAX_STREAM_CHARS
from firecell._models.executions import (
    MAX_FILE_CHANGES,
    ClearEvent,
    EndEvent,
    Event,
    Execution,
    Result,
    ResultEvent,
    TextEvent,
)
from firecell._models.tables import FileFormat, Table
from firecell._sdk.sandbox import Sandbox
from firecell._sources.notebooks import Json
from firecell._util.capped import cap_text

MAX_ADDED_BYTES = 64 * 2**20
MAX_TABLE_VALUES = 20_000_000
_PAGE_ROWS = 10_000
_MAX_PAGED_VALUES = 1_000_000
_MAX_PAGES = 1000

_LEFT_OUT = "[firecell: left out as malformed or too complex"


class FullOutputFetcher:
    """The fetcher for one notebook, to which it adds a bounded amount."""

    def __init__(self) -> None:
        self._budget_bytes = MAX_ADDED_BYTES

    def reserve(self, size: int) -> bool:
        """Take room for `size` more bytes. Return False if there is not enough."""
        if fits := size <= self._budget_bytes:
            self._budget_bytes -= size
        return fits

    def complete(self, box: Sandbox, execution: Execution, outputs: list[Json]) -> tuple[list[Json], bool]:
        """Return a cell's outputs with what was cut, and whether they now hold all that the cell put out."""
        texts = [execution.stdout, execution.stderr, *(result.text for result in execution.results)]
        is_whole = not execution.truncated or len(execution.files) >= MAX_FILE_CHANGES
        if execution.truncated and any(map(CUT.search, texts)):
            is_whole = False
            if events := _uncut(box, execution):
                uncut, longer = collect_outputs(events)
                if is_whole := self.reserve(max(0, estimated_bytes(longer) - estimated_bytes(outputs))):
                    execution, outputs = uncut, longer
        displays = (output for output in outputs if "data" in output)
        for result, output in zip(execution.results, displays, strict=True):
            if result.table and result.table.truncated and not result.table.origin:
                metadata = output["metadata"].setdefault(METADATA_KEY, {})
                metadata["table"] = self._whole(box, result.table)
        return outputs, is_whole and not any(_LEFT_OUT in result.text for result in execution.results)

    def _whole(self, box: Sandbox, table: Table) -> FullTable:
        if not table.total_is_lower_bound and table.total_rows * table.total_columns <= MAX_TABLE_VALUES:
            with contextlib.suppress(FirecellError), tempfile.TemporaryDirectory() as folder:
                download = partial(_downloaded, box, table, Path(folder, "table"))
                if table.total_rows * table.total_columns > _MAX_PAGED_VALUES:
                    return digest_table(download)
                whole = pack_table(_pages(box, table), download)
                if not self.reserve(len(whole.get("rows", ""))):
                    del whole["rows"]
                return whole
        return {}


def _pages(box: Sandbox, table: Table) -> Iterator[Table]:
    """Yield pages, whose values are spelled as a preview's. A CSV file would not tell a null from an empty text."""
    row = column = 0
    for _ in range(_MAX_PAGES):
        page = box.tables.page(table, offset=row, limit=_PAGE_ROWS, column_offset=column)
        yield page
        if (row := row + len(page.rows)) >= table.total_rows:
            row, column = 0, column + len(page.columns)
            if column >= table.total_columns:
                return
    raise SandboxFailed("the table has too many pages")


def _downloaded(box: Sandbox, table: Table, path: Path, file_format: FileFormat) -> Path:
    box.tables.download(table, path, file_format)
    return path


def _uncut(box: Sandbox, execution: Execution) -> list[Event] | None:
    """Fetch the cell's events, ending in an Execution with nothing cut. None if they were not all kept."""
    events: list[Event] = []
    try:
        for event in box.executions.follow(execution.id):
            if isinstance(event, ClearEvent):
                events.clear()
            elif not isinstance(event, EndEvent):
                events.append(event)
    except FirecellError:
        return None
    texts = {}
    for stream in ("stdout", "stderr"):
        text = "".join(event.text for event in events if isinstance(event, TextEvent) and event.stream == stream)
        texts[stream] = on_screen(text)
        if cap_text(texts[stream], MAX_STREAM_CHARS) != getattr(execution, stream):
            return None
    results = _with_middle(execution.results, [event.result for event in events if isinstance(event, ResultEvent)])
    if results is None:
        return None
    return [*events, EndEvent(execution=replace(execution, results=results, **texts))]


def _with_middle(ends: list[Result], shown: list[Result]) -> list[Result] | None:
    """Put the cut results back between the Execution's own, which have the last state of each updated display."""
    for place, result in enumerate(ends):
        if (cut := CUT.fullmatch(result.text)) and cut[2] == "results":
            count = int(f"0{cut[1]}".replace(",", ""))
            is_all = len(shown) == len(ends) - 1 + count
            return [*ends[:place], *shown[place : place + count], *ends[place + 1 :]] if is_all else None
    return ends
