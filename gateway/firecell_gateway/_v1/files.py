"""Files and folders."""

import contextlib
import re

from firecell._errors import InvalidRequest
from firecell._models.files import DeleteQuery, FileInfo, Listing, ListQuery, MoveRequest, metadata_in
from firecell._sandbox.archives import FolderArchive
from firecell_gateway._web.access import Audience
from firecell_gateway._web.body import RequestBody
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_FILE = f"{SANDBOX}/files/{{path}}"
_FOLDER = f"{SANDBOX}/folders/{{path}}"
_ARCHIVE = f"{SANDBOX}/archives/{{path}}"
_TAR = "application/x-tar"


async def write_file(call: Call) -> None:
    metadata = metadata_in(call.response.request.headers.get_all())
    await call.sandbox.files.write(call.path["path"], _plain_body(call), call.size, metadata, _mode(call))


async def read_file(call: Call) -> None:
    async with call.sandbox.files.read(call.path["path"]) as (size, chunks):
        await call.response.send_all("application/octet-stream", chunks, size)


async def delete_file(call: Call) -> None:
    await call.sandbox.files.delete(call.path["path"], call.query.recursive)


async def move_file(call: Call) -> None:
    await call.sandbox.files.move(call.request)


async def list_folder(call: Call) -> Listing:
    return await call.sandbox.files.list(call.path["path"], call.query)


async def stat_file(call: Call) -> FileInfo:
    return await call.sandbox.files.stat(call.path["path"])


async def make_folder(call: Call) -> None:
    await call.sandbox.files.make_folder(call.path["path"], _mode(call))


async def pack_folder(call: Call) -> None:
    archive = await FolderArchive.of(call.sandbox.files, call.path["path"])
    call.response.set_header("Entries-Left-Out", archive.left_out)
    async with contextlib.aclosing(archive.chunks()) as chunks:
        await call.response.send_all(_TAR, chunks)


async def unpack_archive(call: Call) -> None:
    await call.sandbox.files.unpack(call.path["path"], _plain_body(call), call.size)


def _mode(call: Call) -> int | None:
    if (mode := call.header("File-Mode")) and not re.fullmatch("0?[0-7]{1,3}", mode):
        raise InvalidRequest("`File-Mode` is permission bits in octal, such as 755")
    return int(mode, 8) if mode else None


def _plain_body(call: Call) -> RequestBody:
    if call.header("Content-Type").startswith("multipart/form-data"):
        raise InvalidRequest("send the file's own bytes as the body, not a multipart form")
    return call.body


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route(
        "PUT",
        _FILE,
        "Store a file, with any X-Metadata-NAME headers as its metadata, and File-Mode as its mode if it is new",
        write_file,
        204,
        request=bytes,
    ),
    Route("GET", _FILE, "Fetch a file", read_file, reply=bytes),
    Route("DELETE", _FILE, "Delete a file or a folder", delete_file, 204, query=DeleteQuery),
    Route("POST", f"{SANDBOX}/move", "Move a file or a folder", move_file, 204, MoveRequest),
    Route("GET", f"{SANDBOX}/entries/{{path}}", "Describe a file or a folder", stat_file, reply=FileInfo),
    Route("GET", _FOLDER, "List a folder", list_folder, reply=Listing, query=ListQuery),
    Route("PUT", _FOLDER, "Make a folder, with File-Mode as its mode if it is new", make_folder, 204),
    Route("GET", _ARCHIVE, "Fetch a folder as a tar archive", pack_folder, reply=bytes, media=(_TAR,)),
    Route("PUT", _ARCHIVE, "Unpack a tar archive into a folder", unpack_archive, 204, request=bytes, media=(_TAR,)),
)
