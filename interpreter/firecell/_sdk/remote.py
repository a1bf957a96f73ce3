"""A sandbox on a gateway, over HTTP."""

import contextlib
import functools
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from typing import Any, TypeVar, get_args
from urllib.parse import quote, urlencode

import httpx
import msgspec

from firecell._errors import (
    BackendUnavailable,
    CapacityExceeded,
    ExecutionNotFound,
    FirecellError,
    GatewayUnreachable,
    InvalidRequest,
    RateLimited,
    Unauthorized,
    error_for_code,
)
from firecell._models.checkpoints import (
    Checkpoint,
    CheckpointQuery,
    CheckpointRequest,
    ForkRequest,
    PauseRequest,
    RollbackRequest,
)
from firecell._models.commands import ExitEvent
from firecell._models.executions import (
    EndEvent,
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    FetchQuery,
    FollowQuery,
    OutputQuery,
)
from firecell._models.files import METADATA_HEADER, DeleteQuery, FileInfo, Listing, ListQuery, MoveRequest
from firecell._models.network import RequestedNetwork
from firecell._models.packages import Installation, InstallRequest
from firecell._models.parsing import checked_idempotency_key
from firecell._models.paths import relative_entry, relative_folder, relative_path
from firecell._models.problems import Problem
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell._models.tables import DownloadQuery, PageQuery, Table
from firecell._models.variables import Variables
from firecell._sdk.command_drivers import CommandDriver
from firecell._sdk.contexts import RemoteContexts
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import background_loop
from firecell._sdk.oversight import Desk
from firecell._sdk.pacing import Pacer
from firecell._sdk.ports import RemoteLinks
from firecell._sdk.trust import chosen_ca_file, client_context
from firecell._sdk.uploading import read_if_small, send_until_answered
from firecell._util import tracing

Model = TypeVar("Model")

_CONNECT_S = 10.0
_SILENCE_S = 120.0


class _Tagged(msgspec.Struct):
    type: str


async def _open_client(ca_file: str | None) -> httpx.AsyncClient:
    client = httpx.AsyncClient(
        verify=client_context(ca_file),
        limits=httpx.Limits(max_connections=None),
        # A proxy from the environment would see the token, and could not reach these hosts anyway.
        mounts={f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")},
    )
    background_loop().at_exit(client.aclose)
    return client


class Gateway:
    def __init__(self, client: httpx.AsyncClient, url: str, token: str, ca_file: str | None = None) -> None:
        self._client = client
        self._ca_file = ca_file
        self._url = url.rstrip("/")
        self._authorization = f"Bearer {token}"

    @classmethod
    async def at(cls, url: str | None, token: str | None, ca_file: LocalPath | None = None) -> "Gateway":
        url = url or os.environ.get("FIRECELL_URL", "")
        token = (token or os.environ.get("FIRECELL_TOKEN", "")).strip()
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest(f"a gateway's url (or FIRECELL_URL) starts with http:// or https://, not {url!r}")
        if not (token and token.isascii() and token.isprintable()):
            raise Unauthorized("a gateway needs its token, in printable ASCII: pass `token` or set FIRECELL_TOKEN")
        trusted = chosen_ca_file(ca_file) if url.startswith("https") else None
        client = await background_loop().shared(("http", trusted), functools.partial(_open_client, trusted))
        return cls(client, url, token, trusted)

    async def create(self, request: SandboxRequest, backend: str) -> "RemoteConnection":
        info = await self.call("POST", "/sandboxes", SandboxInfo, request, patient=request.checkpoint is not None)
        connection = RemoteConnection(self, info.id)
        if backend not in ("auto", info.backend):
            await connection.destroy()
            raise BackendUnavailable(f"the {backend} backend was asked for, and the gateway's is {info.backend}")
        return connection

    async def call(
        self,
        method: str,
        path: str,
        model: type[Model],
        body: object = None,
        headers: dict[str, str] | None = None,
        patient: bool = False,
    ) -> Model:
        content = None if body is None else msgspec.json.encode(body)
        async with self.exchange(method, path, content, headers, patient) as response:
            reply: Model = _decode(await response.aread() or b"null", model)
        return reply

    async def download(self, path: str, patient: bool = False) -> AsyncGenerator[bytes]:
        async with self.exchange("GET", path, patient=patient) as response:
            async for chunk in response.aiter_bytes():
                yield chunk

    async def events(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], kinds: Any = Event
    ) -> AsyncGenerator[Any]:
        """`kinds` is a cell's union of events, or a command's."""
        event, known = None, {kind.__struct_config__.tag for kind in get_args(kinds)}
        headers = {"Accept": "application/x-ndjson", **headers}
        async with self.exchange(method, path, body, headers, patient=True) as response:
            async for line in _lines(response.aiter_bytes()):
                # A later gateway may have more kinds of event.
                if _decode(line, _Tagged).type in known:
                    event = _decode(line, kinds)
                    yield event
        if not isinstance(event, EndEvent | ExitEvent):
            subject = "cell" if kinds is Event else "command"
            raise GatewayUnreachable(f"the gateway's stream stopped before the {subject}'s end")

    @contextlib.asynccontextmanager
    async def exchange(
        self,
        method: str,
        path: str,
        content: bytes | AsyncIterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
        patient: bool = False,
    ) -> AsyncIterator[httpx.Response]:
        """Be `patient` for a cell, which may wait its turn and then be silent for as long as its timeout allows."""
        headers = {"Authorization": self._authorization, "Content-Type": "application/json", **(headers or {})}
        headers |= tracing.headers()
        url = f"{self._url}/v1{path}"
        timeout = httpx.Timeout(_SILENCE_S, connect=_CONNECT_S, read=None if patient else _SILENCE_S)
        body, pacer = await read_if_small(content) if isinstance(content, AsyncIterable) else content, Pacer()
        try:
            if isinstance(body, AsyncIterable):
                client = await background_loop().shared(("uploads", self._ca_file), lambda: _open_client(self._ca_file))
                request = client.build_request(method, url, content=body, headers=headers, timeout=timeout)
                if not (response := await send_until_answered(client, request)).is_success:
                    raise _to_error(response, response.content)
                yield response
                return
            while True:
                async with self._client.stream(method, url, content=body, headers=headers, timeout=timeout) as response:
                    if response.is_success:
                        yield response
                        return
                    refusal = _to_error(response, await response.aread())
                if not (isinstance(refusal, RateLimited) and await pacer.waited(refusal.retry_after)):
                    raise refusal
        except (httpx.TransportError, httpx.InvalidURL) as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            advice = "; for a private authority, pass `ca_file` or set FIRECELL_CA_FILE" if is_untrusted else ""
            raise GatewayUnreachable(f"no answer from the gateway at {self._url}: {error!r}{advice}") from None


class RemoteConnection:
    def __init__(self, gateway: Gateway, sandbox_id: str) -> None:
        self.id = sandbox_id
        self._gateway = gateway
        self._path = f"/sandboxes/{_segment(sandbox_id)}"

    def route(self, suffix: str) -> tuple[Gateway, str]:
        """For what only a sandbox on a gateway has."""
        return self._gateway, self._path + suffix

    def commands(self) -> CommandDriver:
        from firecell._sdk.remote_commands import RemoteCommands

        return RemoteCommands(self._gateway, self._path)

    def desk(self) -> Desk:
        from firecell._sdk.remote_desk import RemoteDesk

        return RemoteDesk(self._gateway)

    def links(self) -> RemoteLinks:
        return RemoteLinks(*self.route("/links"))

    async def install(self, request: InstallRequest) -> Installation:
        return await self._gateway.call("POST", f"{self._path}/packages", Installation, request, patient=True)

    def contexts(self) -> RemoteContexts:
        return RemoteContexts(*self.route("/contexts"))

    async def info(self) -> SandboxInfo:
        return await self._gateway.call("GET", self._path, SandboxInfo)

    async def update(self, update: SandboxUpdate) -> SandboxInfo:
        return await self._gateway.call("PATCH", self._path, SandboxInfo, update)

    async def set_network(self, request: RequestedNetwork) -> SandboxInfo:
        return await self._gateway.call("PUT", f"{self._path}/network", SandboxInfo, request)

    async def submit(self, request: ExecutionRequest, key: str | None) -> ExecutionInfo:
        headers = {"Prefer": "respond-async", **_key_header(key)}
        return await self._gateway.call("POST", f"{self._path}/executions", ExecutionInfo, request, headers)

    async def run(self, request: ExecutionRequest, key: str | None) -> Execution:
        path = f"{self._path}/executions"
        return await self._gateway.call("POST", path, Execution, request, _key_header(key), patient=True)

    def stream(self, request: ExecutionRequest, key: str | None) -> AsyncGenerator[Event]:
        return self._gateway.events("POST", f"{self._path}/executions", msgspec.json.encode(request), _key_header(key))

    async def executions(self) -> list[ExecutionInfo]:
        return await self._gateway.call("GET", f"{self._path}/executions", list[ExecutionInfo])

    async def outcome(self, execution_id: str) -> Execution:
        path = self._execution_path(execution_id) + _query(FetchQuery(wait=True))
        return await self._gateway.call("GET", path, Execution, patient=True)

    def follow(self, execution_id: str, query: FollowQuery) -> AsyncGenerator[Event]:
        return self._gateway.events("GET", f"{self._execution_path(execution_id)}/events{_query(query)}", None, {})

    def output(self, execution_id: str, query: OutputQuery) -> AsyncGenerator[bytes]:
        return self._gateway.download(f"{self._execution_path(execution_id)}/output{_query(query)}")

    def notebook(self) -> AsyncGenerator[bytes]:
        return self._gateway.download(f"{self._path}/notebook")

    async def variables(self) -> Variables:
        return await self._gateway.call("GET", f"{self._path}/variables", Variables, patient=True)

    async def table_page(self, handle: str, query: PageQuery) -> Table:
        path = f"{self._path}/tables/{_segment(handle)}{_query(query)}"
        return await self._gateway.call("GET", path, Table, patient=True)

    def table_file(self, handle: str, query: DownloadQuery) -> AsyncGenerator[bytes]:
        return self._gateway.download(f"{self._path}/tables/{_segment(handle)}/file{_query(query)}", patient=True)

    async def interrupt(self) -> None:
        await self._gateway.call("POST", f"{self._path}/interrupt", type(None))

    async def restart(self) -> None:
        await self._gateway.call("POST", f"{self._path}/restart", type(None))

    async def destroy(self) -> None:
        await self._gateway.call("DELETE", self._path, type(None))

    async def checkpoint(self, request: CheckpointRequest) -> Checkpoint:
        return await self._gateway.call("POST", f"{self._path}/checkpoints", Checkpoint, request, patient=True)

    async def checkpoints(self, of_all: bool) -> list[Checkpoint]:
        query = _query(CheckpointQuery(sandbox=None if of_all else self.id))
        return await self._gateway.call("GET", f"/checkpoints{query}", list[Checkpoint])

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        await self._gateway.call("DELETE", f"/checkpoints/{_segment(checkpoint_id)}", type(None))

    def export_checkpoint(self, checkpoint_id: str) -> AsyncGenerator[bytes]:
        return self._gateway.download(f"/checkpoints/{_segment(checkpoint_id)}/export")

    async def roll_back(self, request: RollbackRequest) -> None:
        await self._gateway.call("POST", f"{self._path}/rollback", SandboxInfo, request, patient=True)

    async def fork(self, request: ForkRequest) -> list["RemoteConnection"]:
        children = await self._gateway.call("POST", f"{self._path}/fork", list[SandboxInfo], request, patient=True)
        return [RemoteConnection(self._gateway, child.id) for child in children]

    async def pause(self, request: PauseRequest) -> SandboxInfo:
        return await self._gateway.call("POST", f"{self._path}/pause", SandboxInfo, request, patient=True)

    async def resume(self) -> SandboxInfo:
        return await self._gateway.call("POST", f"{self._path}/resume", SandboxInfo, patient=True)

    def export(self) -> AsyncGenerator[bytes]:
        return self._gateway.download(f"{self._path}/export")

    async def write_file(
        self,
        path: str,
        chunks: AsyncIterable[bytes],
        size: int | None,
        metadata: Mapping[str, str] | None = None,
        mode: int | None = None,
    ) -> None:
        headers = {"Content-Type": "application/octet-stream"} | ({} if size is None else {"Content-Length": str(size)})
        headers |= {METADATA_HEADER + name: value for name, value in (metadata or {}).items()}
        headers |= _mode_header(mode)
        async with self._gateway.exchange("PUT", self._file_path(path), chunks, headers) as response:
            await response.aread()

    def read_file(self, path: str) -> AsyncGenerator[bytes]:
        return self._gateway.download(self._file_path(path))

    async def delete_file(self, path: str, query: DeleteQuery) -> None:
        path = self._file_path(relative_entry(path) if query.recursive else path)
        await self._gateway.call("DELETE", path + _query(query), type(None))

    async def list_folder(self, folder: str, query: ListQuery) -> Listing:
        return await self._gateway.call("GET", self._folder_path(folder) + _query(query), Listing)

    async def stat(self, path: str) -> FileInfo:
        return await self._gateway.call("GET", f"{self._path}/entries/{_quoted(path)}", FileInfo)

    async def usage(self) -> list[UsageSample]:
        return await self._gateway.call("GET", f"{self._path}/usage", list[UsageSample])

    async def make_folder(self, folder: str, mode: int | None = None) -> None:
        await self._gateway.call("PUT", self._folder_path(folder), type(None), headers=_mode_header(mode))

    async def move(self, request: MoveRequest) -> None:
        await self._gateway.call("POST", f"{self._path}/move", type(None), request)

    def _execution_path(self, execution_id: str) -> str:
        if not execution_id:
            raise ExecutionNotFound("this sandbox has no execution ''")
        return f"{self._path}/executions/{_segment(execution_id)}"

    def _file_path(self, path: str) -> str:
        return f"{self._path}/files/{_quoted(relative_path(path))}"

    def _folder_path(self, folder: str) -> str:
        return f"{self._path}/folders/{_quoted(relative_folder(folder))}"


def _quoted(path: str) -> str:
    """A proxy may merge two slashes, which would turn an absolute path into one in the home."""
    return f"%2F{quote(path[1:])}" if path.startswith("/") else quote(path)


def _segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def _query(fields: msgspec.Struct) -> str:
    return "?" + urlencode({name: value for name, value in msgspec.structs.asdict(fields).items() if value is not None})


def _key_header(key: str | None) -> dict[str, str]:
    return {"Idempotency-Key": checked} if (checked := checked_idempotency_key(key)) else {}


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """httpx's own line reader also splits at U+2028 and the like, which JSON text may hold."""
    pieces: list[bytes] = []
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pieces, end])
            pieces.clear()
        pieces.append(rest)


def _decode(body: bytes, model: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=model)
    except msgspec.DecodeError as error:
        raise FirecellError(f"the reply is not that of a firecell gateway: {error}") from None


def _to_error(response: httpx.Response, body: bytes) -> FirecellError:
    try:
        problem = msgspec.json.decode(body, type=Problem)
    except msgspec.DecodeError:
        return FirecellError(f"{response.url.host} answered {response.status_code}: {body[:200]!r}")
    if problem.code == Unauthorized.code:
        return Unauthorized("the gateway did not accept the token")
    error = error_for_code(problem.code)(problem.detail)
    if isinstance(error, CapacityExceeded) and (seconds := response.headers.get("Retry-After", "")).isdecimal():
        error.retry_after = int(seconds)
    return error


def _mode_header(mode: int | None) -> dict[str, str]:
    return {} if mode is None else {"File-Mode": f"{mode:o}"}
