"""`box.tables`."""

from pathlib import Path

from firecell._errors import InvalidRequest, TableNotFound
from firecell._models.parsing import build_request
from firecell._models.tables import DEFAULT_PAGE_ROWS, DownloadQuery, FileFormat, PageQuery, Table, checked_handle
from firecell._sdk import local
from firecell._sdk.drivers import read_all
from firecell._sdk.local import LocalPath
from firecell._sdk.twins import SandboxPart, blocking, on_loop


class AsyncTables(SandboxPart):
    """`Tables` for asyncio."""

    @on_loop
    async def page(
        self, table: Table | str, *, offset: int = 0, limit: int = DEFAULT_PAGE_ROWS, column_offset: int = 0
    ) -> Table:
        """Fetch up to `limit` rows from `offset` on: fewer if they are large, and none past the end."""
        query = build_request(PageQuery, offset=offset, limit=limit, column_offset=column_offset)
        return await self._driver.table_page(_handle(table), query)

    @on_loop
    async def read(self, table: Table | str, format: FileFormat = "parquet") -> bytes:
        """Return the whole table as the bytes of a file."""
        return await read_all(self._driver.table_file(_handle(table), build_request(DownloadQuery, format=format)))

    @on_loop
    async def download(self, table: Table | str, destination: LocalPath, format: FileFormat | None = None) -> None:
        """Save the whole table, by default in the format that the name ends in."""
        suffix = Path(destination).suffix.lower()
        if format is None and suffix not in (".parquet", ".csv"):
            raise InvalidRequest(f"{Path(destination).name!r} ends in neither .parquet nor .csv; pass `format`")
        query = build_request(DownloadQuery, format=suffix[1:] if format is None else format)
        await local.save(self._driver.table_file(_handle(table), query), destination)


class Tables(SandboxPart):
    """The whole of each table that a cell displayed. `table` is the result's Table, or its handle."""

    page = blocking(AsyncTables.page)
    read = blocking(AsyncTables.read)
    download = blocking(AsyncTables.download)


def _handle(table: object) -> str:
    if not isinstance(table, Table | str):
        raise InvalidRequest(f"`table` must be a result's Table or its handle, not {type(table).__name__}")
    if (handle := table.handle if isinstance(table, Table) else table) is None:
        raise TableNotFound("this table has no handle: it was not kept")
    return checked_handle(handle)
