"""The host's queries to a kernel between cells: its variables, and more of a table that it displayed."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from firecell_guest._kernel.cache_warming import warm_table_path
from firecell_guest._kernel.variables import list_variables
from firecell_guest._results.quiet import quietly
from firecell_guest._results.tables.fields import QueryRefused
from firecell_guest._results.tables.from_duckdb import RelationSource
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._results.tables.pages import page

_MAX_DOWNLOADS = 4
_CHUNK_BYTES = 4 * 2**20
# A cell may be waiting to run.
_CHUNK_S = 1.0
_MAX_MESSAGE_CHARS = 1000


class _Download:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._unsent = bytearray()
        self._is_made = False

    @property
    def is_done(self) -> bool:
        return self._is_made and not self._unsent

    def next_chunk(self) -> bytes:
        deadline = time.monotonic() + _CHUNK_S
        while len(self._unsent) < _CHUNK_BYTES and not self._is_made and time.monotonic() < deadline:
            piece = next(self._pieces, None)
            self._unsent += piece or b""
            self._is_made = piece is None
        chunk = bytes(self._unsent[:_CHUNK_BYTES])
        del self._unsent[:_CHUNK_BYTES]
        return chunk


class QueryHandler:
    def __init__(self) -> None:
        self._downloads: OrderedDict[str, _Download] = OrderedDict()

    def answer(self, query: dict[str, Any], shell: Any) -> tuple[dict[str, Any], list[bytes]]:
        """Answer a query. Return the content of the reply, and its buffers."""
        try:
            with quietly():
                value, buffers = self._answer(query, shell)
            return {"value": value}, buffers
        except BaseException as error:
            self._downloads.pop(query.get("download", ""), None)
            code = error.code if isinstance(error, QueryRefused) else "failed"
            message = str(error) if isinstance(error, QueryRefused) else f"{type(error).__name__}: {error}"
            return {"error": {"code": code, "message": message[:_MAX_MESSAGE_CHARS]}}, []

    def _answer(self, query: dict[str, Any], shell: Any) -> tuple[object, list[bytes]]:
        match query:
            case {"about": "variables"}:
                return list_variables(shell.user_ns, shell.user_ns_hidden), []
            case {"about": "page", "handle": handle, "window": window}:
                return page(HANDLES.get(handle), **window), []
            case {"about": "start_download", "download": name, "handle": handle, "format": file_format}:
                self._start_download(name, handle, file_format)
                return self._continue_download(name)
            case {"about": "continue_download", "download": name}:
                return self._continue_download(name)
            case {"about": "drop_download", "download": name}:
                self._downloads.pop(name, None)
                return None, []
            case {"about": "rehearsal"}:
                warm_table_path(shell)
                return None, []
        raise ValueError("the query is not known")

    def _start_download(self, name: str, handle: str, file_format: str) -> None:
        # Imported late: most kernels never need Parquet, and every fork would carry it.
        from firecell_guest._results.tables.exports import csv_pieces, parquet_pieces

        if len(self._downloads) >= _MAX_DOWNLOADS:
            raise QueryRefused("capacity-exceeded", f"{_MAX_DOWNLOADS} tables are being downloaded already")
        if isinstance(source := HANDLES.get(handle), RelationSource):
            room = f"{HANDLES.budget_bytes // 2**20} MiB that is kept for tables"
            raise QueryRefused(
                "request-too-large", f"the query's result is over the {room}; write it to a file in a cell"
            )
        self._downloads[name] = _Download(parquet_pieces(source) if file_format == "parquet" else csv_pieces(source))

    def _continue_download(self, name: str) -> tuple[bool, list[bytes]]:
        """Return whether the next chunk is the last, and the chunk."""
        if (download := self._downloads.get(name)) is None:
            raise QueryRefused("table-not-found", "the download is not known")
        chunk = download.next_chunk()
        if download.is_done:
            del self._downloads[name]
        return download.is_done, [chunk]
