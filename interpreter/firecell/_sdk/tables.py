"""The SDK's work on tables. It runs on the background loop."""

from pathlib import Path

from firecell._errors import InvalidRequest, TableNotFound
from firecell._models.parsing import build_request
from firecell._models.tables import DownloadQuery, PageQuery, Table, checked_handle
from firecell._sdk import local
from firecell._sdk.connection import Connection
from firecell._sdk.local import LocalPath
from firecell._sdk.operations import joined


async def page(connection: Connection, table: Table | str, offset: int, limit: int, column_offset: int) -> Table:
    query = build_request(PageQuery, offset=offset, limit=limit, column_offset=column_offset)
    return await connection.table_page(_handle(table), query)


async def read(connection: Connection, table: Table | str, file_format: str) -> bytes:
    return await joined(connection.table_file(_handle(table), build_request(DownloadQuery, format=file_format)))


async def download(connection: Connection, table: Table | str, destination: LocalPath, file_format: str | None) -> None:
    suffix = Path(destination).suffix.lower()
    if file_format is None and suffix not in (".parquet", ".csv"):
        raise InvalidRequest(f"{Path(destination).name!r} ends in neither .parquet nor .csv; pass `format`")
    query = build_request(DownloadQuery, format=suffix[1:] if file_format is None else file_format)
    await local.save(connection.table_file(_handle(table), query), destination)


def _handle(table: object) -> str:
    if not isinstance(table, Table | str):
        raise InvalidRequest(f"`table` must be a result's Table or its handle, not {type(table).__name__}")
    if (handle := table.handle if isinstance(table, Table) else table) is None:
        raise TableNotFound("this table has no handle: it was not kept")
    return checked_handle(handle)
