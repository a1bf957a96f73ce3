"""envd's own routes: whether a sandbox runs, and its files' bytes."""

import contextlib
import posixpath

from msgspec import Struct

from firecell._errors import DiskFull, InvalidRequest, RequestTooLarge, SandboxPaused
from firecell._models.files import metadata_in
from firecell_gateway._e2b.accounts import Account
from firecell_gateway._e2b.handlers import sandbox_for_traffic
from firecell_gateway._e2b.uploads import uploads_in
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Call, Route, open_to


class _FileQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    path: str = ""
    username: str | None = None
    signature: str | None = None
    signature_expiration: str | None = None


async def e2b_health(call: Call) -> None:
    if call.view.sandbox(call.path["id"]).is_paused:
        raise SandboxPaused("it is paused")


async def e2b_read_file(call: Call) -> None:
    account = Account(sandbox_for_traffic(call), call.query.username)
    async with account.files.read(account.absolute(call.query.path)) as (size, chunks):
        await call.response.send_all("application/octet-stream", chunks, size)


async def e2b_write_files(call: Call) -> list[object]:
    account, written = Account(sandbox_for_traffic(call), call.query.username), list[object]()
    metadata = metadata_in(call.response.request.headers.get_all())
    async with contextlib.aclosing(uploads_in(call)) as uploads:
        async for name, chunks in uploads:
            if call.query.path and written:
                raise InvalidRequest("with a `path` there is one file; the first was stored, and the others were not")
            if not (target := call.query.path or name):
                raise InvalidRequest("name the file by the query's `path` or by its part's `filename`")
            target = account.absolute(target)
            try:
                await account.files.write(target, chunks, metadata=metadata)
            except RequestTooLarge as error:
                raise DiskFull(str(error)) from None
            entry = {"name": posixpath.basename(target), "type": "file", "path": target}
            written.append({**entry, "metadata": metadata} if metadata else entry)
    return written


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("GET", "/health", "", e2b_health, 204),
    Route("GET", "/files", "", e2b_read_file, query=_FileQuery),
    Route("POST", "/files", "", e2b_write_files, request=bytes, query=_FileQuery),
)
