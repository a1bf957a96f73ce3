"""Ask a kernel for its variables, and for more of a table. Each query waits among the cells.

A table's file passes through as bytes: nothing on the host reads it.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

import msgspec

from firecell._agent.messages import Message
from firecell._agent.streams import Reply, decode
from firecell._audit.auditor import Auditor
from firecell._errors import CapacityExceeded, FirecellError, RequestTooLarge, SandboxFailed, TableNotFound
from firecell._kernels.results import MAX_JSON_ITEMS, count_items
from firecell._models.tables import DownloadQuery, PageQuery, Table, checked_handle
from firecell._models.variables import Variables
from firecell._sandbox.contexts import ContextService
from firecell._sandbox.lifecycle import Lifecycle
from firecell_guest._wire import WireError

Model = TypeVar("Model")

# Text takes more room than the numbers that it spells.
_FILE_BYTES_PER_BYTE_OF_MEMORY = 4
# Even an empty chunk counts, so that no download is endless.
_LEAST_CHARGE_BYTES = 2**16
_NOT_KEPT = "it made way for newer tables, its kernel was replaced, or it is another sandbox's; display it again"
_REFUSALS: dict[str, type[FirecellError]] = {kind.code: kind for kind in (CapacityExceeded, RequestTooLarge)}


class QueryService:
    def __init__(self, lifecycle: Lifecycle, contexts: ContextService, auditor: Auditor) -> None:
        self._lifecycle = lifecycle
        self._contexts = contexts
        self._auditor = auditor
        self._max_file_mb = _FILE_BYTES_PER_BYTE_OF_MEMORY * lifecycle.stored.value.shape.memory_mb

    async def variables(self) -> Variables:
        variables, _ = await self._answer({"about": "variables"}, Variables)
        return variables

    async def page(self, handle: str, query: PageQuery) -> Table:
        content = {"about": "page", "handle": checked_handle(handle), "window": msgspec.structs.asdict(query)}
        table, _ = await self._answer(dict(content), Table)
        if len(table.rows) > query.limit:
            raise SandboxFailed("the kernel sent more rows than were asked for")
        return msgspec.structs.replace(table, handle=handle, offset=query.offset)

    @contextlib.asynccontextmanager
    async def download(self, handle: str, query: DownloadQuery) -> AsyncIterator[AsyncIterator[bytes]]:
        """Read a table as a file. Each chunk is a query, so a slow reader holds up no cell and fills no buffer."""
        names: dict[str, object] = {"handle": checked_handle(handle), "download": secrets.token_hex(8)}
        is_done = False

        async def chunks(buffers: Sequence[bytes]) -> AsyncIterator[bytes]:
            nonlocal is_done
            room = self._max_file_mb * 2**20
            while True:
                chunk = b"".join(buffers)
                if (room := room - max(len(chunk), _LEAST_CHARGE_BYTES)) < 0:
                    raise RequestTooLarge(f"the table's file is over {self._max_file_mb:,} MiB")
                if chunk:
                    yield chunk
                if is_done:
                    return
                is_done, buffers = await self._answer({"about": "continue_download", **names}, bool)

        self._lifecycle.jobs.check_room()
        try:
            is_done, buffers = await self._answer({"about": "start_download", "format": query.format, **names}, bool)
            self._auditor.record("download", table=handle, format=query.format)
            yield chunks(buffers)
        finally:
            if not is_done:
                self._lifecycle.jobs.start(self._ask({"about": "drop_download", **names}))

    async def _answer(self, content: dict[str, object], model: type[Model]) -> tuple[Model, Sequence[bytes]]:
        self._lifecycle.jobs.check_room()
        return _read(await self._lifecycle.jobs.run(self._ask(content)), model, content.get("handle"))

    async def _ask(self, content: dict[str, object]) -> Message | FirecellError:
        """Send a query under its context's lock. A failure is returned, since nobody may be left to catch it."""
        context = self._contexts.for_table(str(content.get("handle")))
        try:
            async with self._lifecycle.locks.context(context):
                return await (await self._contexts.kernel_of(context)).query(content)
        except FirecellError as failure:
            return failure


def _read(answer: Message | FirecellError, model: type[Model], handle: object) -> tuple[Model, Sequence[bytes]]:
    if isinstance(answer, FirecellError):
        raise answer
    try:
        reply = decode(answer.content, Reply)
        if reply.error is None:
            if count_items(reply.value) > MAX_JSON_ITEMS:
                raise WireError("it is too complex")
            return decode(reply.value, model), answer.buffers
    except WireError as error:
        raise SandboxFailed(f"the kernel's answer cannot be used: {error}") from None
    if reply.error.code == TableNotFound.code:
        raise TableNotFound(f"table {handle} is not kept: {_NOT_KEPT}")
    if reply.error.code == "query-failed":
        raise TableNotFound(f"table {handle} is a query that now fails: {reply.error.message}")
    if kind := _REFUSALS.get(reply.error.code):
        raise kind(reply.error.message)
    raise SandboxFailed(f"the kernel could not answer: {reply.error.message}")
