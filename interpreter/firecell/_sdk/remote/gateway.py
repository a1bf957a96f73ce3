"""The HTTP client of a gateway: authorization, retries, event streams and errors."""

import asyncio
import contextlib
import functools
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from typing import Any, TypeVar, get_args
from urllib.parse import quote, urlencode

import httpx
import msgspec

from firecell._errors import (
    CapacityExceeded,
    FirecellError,
    GatewayUnreachable,
    InvalidRequest,
    RateLimited,
    Unauthorized,
    error_for_code,
)
from firecell._models.commands import ExitEvent
from firecell._models.executions import EndEvent, Event
from firecell._models.problems import LOSS_ADVICE, Problem
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import background_loop
from firecell._sdk.remote.large_bodies import read_if_small, send_until_answered
from firecell._sdk.remote.tls import chosen_ca_file, client_context
from firecell._util import tracing

Model = TypeVar("Model")

_CONNECT_S = 10.0
_SILENCE_S = 120.0
_RETRY_FOR_S = 30.0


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


class GatewayClient:
    def __init__(self, client: httpx.AsyncClient, url: str, token: str, ca_file: str | None = None) -> None:
        self._client = client
        self._ca_file = ca_file
        self._url = url.rstrip("/")
        self._authorization = f"Bearer {token}"

    @classmethod
    async def open(cls, url: str | None, token: str | None, ca_file: LocalPath | None = None) -> "GatewayClient":
        """Check the address and the token, which default to the environment's. Nothing is sent yet."""
        url = url or os.environ.get("FIRECELL_URL", "")
        token = (token or os.environ.get("FIRECELL_TOKEN", "")).strip()
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest(f"a gateway's url (or FIRECELL_URL) starts with http:// or https://, not {url!r}")
        if not (token and token.isascii() and token.isprintable()):
            raise Unauthorized("a gateway needs its token, in printable ASCII: pass `token` or set FIRECELL_TOKEN")
        trusted = chosen_ca_file(ca_file) if url.startswith("https") else None
        client = await background_loop().shared(("http", trusted), functools.partial(_open_client, trusted))
        return cls(client, url, token, trusted)

    async def call(
        self,
        method: str,
        path: str,
        model: type[Model],
        body: object = None,
        headers: dict[str, str] | None = None,
        may_wait: bool = False,
    ) -> Model:
        content = None if body is None else msgspec.json.encode(body)
        async with self.exchange(method, path, content, headers, may_wait) as response:
            reply: Model = decode_reply(await response.aread() or b"null", model)
        return reply

    async def download(self, path: str, may_wait: bool = False) -> AsyncGenerator[bytes]:
        async with self.exchange("GET", path, may_wait=may_wait) as response:
            async for chunk in response.aiter_bytes():
                yield chunk

    async def events(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], kinds: Any = Event
    ) -> AsyncGenerator[Any]:
        """Stream the events of a cell or a command. `kinds` is the union of their types."""
        event, known = None, {kind.__struct_config__.tag for kind in get_args(kinds)}
        headers = {"Accept": "application/x-ndjson", **headers}
        async with self.exchange(method, path, body, headers, may_wait=True) as response:
            async for line in split_lines(response.aiter_bytes()):
                # A later gateway may have more kinds of event.
                if event_type(line) in known:
                    event = decode_reply(line, kinds)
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
        may_wait: bool = False,
    ) -> AsyncIterator[httpx.Response]:
        """Send a request and give its successful response. One that was refused for its rate is sent again.

        `may_wait` lifts the read timeout, since a cell may queue and then be silent for as long as it may run.
        """
        headers = {"Authorization": self._authorization, "Content-Type": "application/json", **(headers or {})}
        headers |= tracing.headers()
        url = f"{self._url}/v1{path}"
        timeout = httpx.Timeout(_SILENCE_S, connect=_CONNECT_S, read=None if may_wait else _SILENCE_S)
        body = await read_if_small(content) if isinstance(content, AsyncIterable) else content
        retry_until = time.monotonic() + _RETRY_FOR_S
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
                if not isinstance(refusal, RateLimited) or time.monotonic() + refusal.retry_after > retry_until:
                    raise refusal
                # Threads that were refused together should not return together.
                await asyncio.sleep(refusal.retry_after + random.random() / 2)
        except (httpx.TransportError, httpx.InvalidURL) as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            advice = "; for a private authority, pass `ca_file` or set FIRECELL_CA_FILE" if is_untrusted else ""
            raise GatewayUnreachable(f"no answer from the gateway at {self._url}: {error!r}{advice}") from None


def path_segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def query_string(fields: msgspec.Struct) -> str:
    return "?" + urlencode({name: value for name, value in msgspec.structs.asdict(fields).items() if value is not None})


async def split_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Split a body at newlines. httpx's line reader also splits at U+2028 and the like, which JSON text may hold."""
    pieces: list[bytes] = []
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pieces, end])
            pieces.clear()
        pieces.append(rest)


def event_type(line: bytes) -> str:
    tagged: _Tagged = decode_reply(line, _Tagged)
    return tagged.type


def decode_reply(body: bytes, model: Any) -> Any:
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
    error = error_for_code(problem.code)(problem.detail.removesuffix(LOSS_ADVICE))
    if isinstance(error, CapacityExceeded) and (seconds := response.headers.get("Retry-After", "")).isdecimal():
        error.retry_after = int(seconds)
    return error
