"""A kernel's variables, and the rest of the tables that it displayed."""

from firecell._models.tables import DownloadQuery, PageQuery, Table
from firecell._models.variables import Variables
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_TABLE = f"{SANDBOX}/tables/{{handle}}"
_MEDIA = {"parquet": "application/vnd.apache.parquet", "csv": "text/csv; charset=utf-8"}


async def list_variables(call: Call) -> Variables:
    return await call.sandbox.queries.variables()


async def page_table(call: Call) -> Table:
    return await call.sandbox.queries.page(call.path["handle"], call.query)


async def download_table(call: Call) -> None:
    async with call.sandbox.queries.download(call.path["handle"], call.query) as chunks:
        await call.response.send_all(_MEDIA[call.query.format], chunks)


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("GET", f"{SANDBOX}/variables", "List the variables", list_variables, reply=Variables),
    Route("GET", _TABLE, "Fetch a page of a table", page_table, reply=Table, query=PageQuery),
    Route(
        "GET",
        f"{_TABLE}/file",
        "Fetch a whole table",
        download_table,
        reply=bytes,
        media=(*_MEDIA.values(),),
        query=DownloadQuery,
    ),
)
