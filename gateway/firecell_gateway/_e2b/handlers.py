"""How each kind of E2B's requests is authenticated, which sandbox it is for, and how it is answered or refused."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from tornado.iostream import StreamClosedError

from firecell._errors import (
    CapacityExceeded,
    InvalidRequest,
    SandboxFailed,
    SandboxNotFound,
    SandboxPaused,
    Unauthorized,
    error_for_code,
)
from firecell._models.callers import Caller
from firecell._models.problems import LOSS_REMEDY
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b import connect, tokens
from firecell_gateway._web.handler import Call, Handler

DEFAULT_TIMEOUT_S = 300
# The SDKs go by these words.
NOT_FOUND = "The sandbox was not found"

_NO_ROUTE = (
    "firecell does not serve this part of E2B's API, which has its template builds, volumes, secrets and retention"
)
_SIGNED_OPERATIONS = {"GET": "read", "POST": "write"}


class _E2bHandler(Handler):
    _protocol = "e2b"
    _loss_advice = f" First {LOSS_REMEDY}. Then fork it, or take its snapshot, again."

    def _problem(self, status: int, code: str, detail: str) -> tuple[str, bytes]:
        return "application/json", msgspec.json.encode({"code": status, "message": detail})


class ControlHandler(_E2bHandler):
    """The handler for the control plane, which takes an API key."""

    def _authenticate(self) -> Caller:
        return self._access.caller_with(
            self.request.headers.get("X-API-Key", "").encode("latin-1"),
            "set E2B_API_KEY to the gateway's token, or to a tenant's key that has not ended",
        )

    def _write_problem(self, status: int, code: str, detail: str) -> None:
        if not issubclass(error_for_code(code), CapacityExceeded):
            self.set_header("Should-Retry", "false")
        if code == "route-not-found":
            # The SDKs would take 404 for a sandbox that has ended.
            status, detail = 501, _NO_ROUTE
        elif status == 409 and code != SandboxPaused.code:
            # To them, 409 says that the sandbox is already paused, and is no error.
            status = 400
        super()._write_problem(status, code, detail)


class TrafficHandler(_E2bHandler):
    """The handler for requests into a sandbox. An ended one, another's and a wrong token all get one answer."""

    def _authenticate(self) -> Caller:
        headers, keyring = self.request.headers, self._access.keyring
        query = {name: self.decode_argument(values[-1]) for name, values in self.request.query_arguments.items()}
        operation = _SIGNED_OPERATIONS.get(str(self.request.method))
        if "signature" in query and operation and self.route_path == "/files":
            caller = tokens.caller_with_signature(keyring, operation, query)
            self.path_kwargs = {"id": str(caller.sandbox_id)}
            return caller
        if not ("X-Access-Token" in headers or tokens.TRAFFIC_HEADER in headers):
            raise Unauthorized("send the sandbox's `envdAccessToken` as `X-Access-Token`")
        if not (sandbox_id := headers.get("E2b-Sandbox-Id")):
            raise InvalidRequest("name the sandbox in the header `E2b-Sandbox-Id`")
        self.path_kwargs = {**self.path_kwargs, "id": sandbox_id}
        self.caller = known = self._caller_for(sandbox_id)
        tenant = self._manager.tenant_of(sandbox_id)
        if known and tenant and known.may_access(tenant, sandbox_id):
            return known
        raise SandboxNotFound("it has ended, or the token is not good for it")

    def _caller_for(self, sandbox_id: str) -> Caller | None:
        return self._access.keyring.caller_with(self.request.headers.get("X-Access-Token", "").encode("latin-1"))

    def _write_problem(self, status: int, code: str, detail: str) -> None:
        has_ended = code == SandboxFailed.code and not self._manager.is_live(self.path_kwargs["id"])
        if has_ended or code in (SandboxNotFound.code, SandboxPaused.code):
            # The SDKs would take 404 for a missing file.
            status, code, detail = 502, SandboxNotFound.code, f"{NOT_FOUND}: {detail}"
        super()._write_problem(status, code, detail)


class ContextsHandler(TrafficHandler):
    """The handler for contexts, to which the SDKs send only the traffic token."""

    def _caller_for(self, sandbox_id: str) -> Caller | None:
        given = self.request.headers.get(tokens.TRAFFIC_HEADER, "")
        holder = tokens.caller_with_traffic_token(self._access.keyring, sandbox_id, given)
        return holder or super()._caller_for(sandbox_id)


class RpcHandler(TrafficHandler):
    """The handler for Connect calls, which have their own form of error."""

    def _problem(self, status: int, code: str, detail: str) -> tuple[str, bytes]:
        return "application/json", msgspec.json.encode(connect.error_of(status, code, detail))


def sandbox_for_traffic(call: Call) -> LiveSandbox:
    """Return the sandbox that a request goes into. If that is paused, the work that follows wakes it."""
    sandbox = call.sandbox
    if sandbox.is_paused:
        if not (stored := sandbox.stored()).auto_resume:
            raise SandboxPaused("it is paused, and `connect` wakes it")
        if (stored.ttl_s or 1) < 1:
            # It was paused by a timeout of 0, which would pause it again at once.
            sandbox.set_ttl(default_ttl(call))
    return sandbox


def default_ttl(call: Call, wanted_s: float = DEFAULT_TIMEOUT_S) -> float:
    """Return the default, within the operator's ceiling. Only a time that the client chose is refused for that."""
    ceilings = call.view.backend_info().ceilings
    return min(wanted_s, *(ceilings.get(name, wanted_s) for name in ("ttl", "lifetime")))


@contextlib.asynccontextmanager
async def kept_alive(
    response: Handler, keepalive: bytes, every_s: float
) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """Give a function that sends a piece, and meanwhile send `keepalive` every `every_s` seconds."""
    # Of two flushes that are under way, Tornado completes only the later.
    one_at_a_time = asyncio.Lock()

    async def send(piece: bytes) -> None:
        async with one_at_a_time:
            await response.send(piece)

    async def send_keepalives() -> None:
        with contextlib.suppress(StreamClosedError):
            while True:
                await asyncio.sleep(every_s)
                await send(keepalive)

    keepalives = asyncio.create_task(send_keepalives())
    try:
        yield send
    finally:
        keepalives.cancel()
