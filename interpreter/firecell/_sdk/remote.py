"""A sandbox on a gateway, over HTTP."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from typing import Any, TypeVar, get_args
from urllib.parse import quote

import httpx
import msgspec

from firecell._errors import (
    BackendUnavailable,
    FirecellError,
    GatewayUnreachable,
    InvalidRequest,
    Unauthorized,
    error_for_code,
)
from firecell._models.executions import EndEvent, Event, Execution, ExecutionRequest
from firecell._models.paths import relative_path
from firecell._models.problems import Problem
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate
from firecell._sdk.loop import background_loop

Model = TypeVar("Model")

_CONNECT_S = 10.0
_SILENCE_S = 120.0
_EVENT_TYPES = {kind.__struct_config__.tag for kind in get_args(Event)}


class _Tagged(msgspec.Struct):
    type: str


async def _open_client() -> httpx.AsyncClient:
    client = httpx.AsyncClient(
        limits=httpx.Limits(max_connections=None),
        # A proxy from the environment would see the token, and could not reach these hosts anyway.
        mounts={f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")},
    )
    background_loop().at_exit(client.aclose)
    return client


class Gateway:
    def __init__(self, client: httpx.AsyncClient, url: str, token: str) -> None:
        self._client = client
        self._url = url.rstrip("/")
        self._authorization = f"Bearer {token}"

    @classmethod
    async def at(cls, url: str | None, token: str | None) -> "Gateway":
        url = url or os.environ.get("FIRECELL_URL", "")
        token = (token or os.environ.get("FIRECELL_TOKEN", "")).strip()
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest(f"a gateway's url (or FIRECELL_URL) starts with http:// or https://, not {url!r}")
        if not (token and token.isascii() and token.isprintable()):
            raise Unauthorized("a gateway needs its token, in printable ASCII: pass `token` or set FIRECELL_TOKEN")
        return cls(await background_loop().shared("http", _open_client), url, token)

    async def create(self, request: SandboxRequest, backend: str) -> "RemoteConnection":
        info = await self.call("POST", "", SandboxInfo, request)
        connection = RemoteConnection(self, info.id)
        if backend not in ("auto", info.backend):
            await connection.destroy()
            raise BackendUnavailable(f"the {backend} backend was asked for, and the gateway's is {info.backend}")
        return connection

    async def call(self, method: str, path: str, model: type[Model], body: object = None) -> Model:
        async with self.exchange(method, path, None if body is None else msgspec.json.encode(body)) as response:
            reply: Model = _decode(await response.aread() or b"null", model)
        return reply

    @contextlib.asynccontextmanager
    async def exchange(
        self,
        method: str,
        path: str,
        content: bytes | AsyncIterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        headers = {"Authorization": self._authorization, "Content-Type": "application/json", **(headers or {})}
        url = f"{self._url}/v1/sandboxes{path}"
        # A cell may wait its turn, and then be silent for as long as its own timeout allows.
        is_cell = method == "POST" and path.endswith("/executions")
        timeout = httpx.Timeout(_SILENCE_S, connect=_CONNECT_S, read=None if is_cell else _SILENCE_S)
        try:
            async with self._client.stream(method, url, content=content, headers=headers, timeout=timeout) as response:
                if not response.is_success:
                    raise _to_error(response, await response.aread())
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise GatewayUnreachable(f"no answer from the gateway at {self._url}: {error!r}") from None


class RemoteConnection:
    def __init__(self, gateway: Gateway, sandbox_id: str) -> None:
        self.id = sandbox_id
        self._gateway = gateway
        self._path = "/" + quote(sandbox_id, safe="").replace(".", "%2E")

    async def info(self) -> SandboxInfo:
        return await self._gateway.call("GET", self._path, SandboxInfo)

    async def update(self, update: SandboxUpdate) -> SandboxInfo:
        return await self._gateway.call("PATCH", self._path, SandboxInfo, update)

    async def run(self, request: ExecutionRequest) -> Execution:
        return await self._gateway.call("POST", f"{self._path}/executions", Execution, request)

    async def stream(self, request: ExecutionRequest) -> AsyncGenerator[Event]:
        body, headers = msgspec.json.encode(request), {"Accept": "application/x-ndjson"}
        event = None
        async with self._gateway.exchange("POST", f"{self._path}/executions", body, headers) as response:
            async for line in _lines(response.aiter_bytes()):
                # A later gateway may have more kinds of event.
                if _decode(line, _Tagged).type in _EVENT_TYPES:
                    event = _decode(line, Event)
                    yield event
        if not isinstance(event, EndEvent):
            raise GatewayUnreachable("the gateway's stream stopped before the cell's end")

    async def interrupt(self) -> None:
        await self._gateway.call("POST", f"{self._path}/interrupt", type(None))

    async def restart(self) -> None:
        await self._gateway.call("POST", f"{self._path}/restart", type(None))

    async def destroy(self) -> None:
        await self._gateway.call("DELETE", self._path, type(None))

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], size: int | None) -> None:
        headers = {"Content-Type": "application/octet-stream"} | ({} if size is None else {"Content-Length": str(size)})
        async with self._gateway.exchange("PUT", self._file_path(path), chunks, headers) as response:
            await response.aread()

    async def read_file(self, path: str) -> AsyncGenerator[bytes]:
        async with self._gateway.exchange("GET", self._file_path(path)) as response:
            async for chunk in response.aiter_bytes():
                yield chunk

    async def delete_file(self, path: str) -> None:
        await self._gateway.call("DELETE", self._file_path(path), type(None))

    def _file_path(self, path: str) -> str:
        return f"{self._path}/files/{quote(relative_path(path))}"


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
    return error_for_code(problem.code)(problem.detail)
