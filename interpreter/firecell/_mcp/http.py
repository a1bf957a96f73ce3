"""The server over streamable HTTP: a token, a check of the Host, and a sandbox for each session."""

import asyncio
import hmac
import socket
from collections.abc import Sequence

import uvicorn
from mcp import types
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from firecell._mcp.server import RequestContext, SandboxAccess, new_server
from firecell._mcp.session import McpSession, SessionRegistry
from firecell._models.parsing import MAX_JSON_REQUEST_BYTES

PATH = "/mcp"
_MAX_SESSIONS = 1000
# A session outlasts its sandbox by this long, so that a client that returns can be told what became of it.
_SESSION_GRACE_S = 3600


class McpApplication:
    """The ASGI application, which checks each request and then passes it to the MCP library."""

    def __init__(self, registry: SessionRegistry, access: SandboxAccess, token: str, names: Sequence[str]) -> None:
        self._registry = registry
        self._authorization = f"bearer {token}".encode()
        self._sessions: dict[str, McpSession] = {}
        hosts = [f"{name}{port}" for name in ("127.0.0.1", "localhost", "[::1]", *names) for port in ("", ":*")]
        origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
        self._security = TransportSecurityMiddleware(
            TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
        )
        self.manager = StreamableHTTPSessionManager(
            new_server(access, self._session_of),
            session_idle_timeout=registry.idle_s + _SESSION_GRACE_S,
            max_request_body_size=MAX_JSON_REQUEST_BYTES,
            max_sessions=_MAX_SESSIONS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if refusal := await self._security.validate_request(request) or self._refusal(request):
            return await refusal(scope, receive, send)

        async def send_once_closed(message: Message) -> None:
            is_deleted = request.method == "DELETE" and message.get("status") == 200
            if is_deleted and (session := self._sessions.pop(request.headers[MCP_SESSION_ID_HEADER], None)):
                await session.close()
            await send(message)

        return await self.manager.handle_request(scope, receive, send_once_closed)

    def _refusal(self, request: Request) -> Response | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(f"{scheme.lower()} {token.strip()}".encode(), self._authorization):
            text = "Send this server's token, as `Authorization: Bearer TOKEN`."
            return PlainTextResponse(text, 401, {"WWW-Authenticate": "Bearer"})
        if request.scope["path"].removesuffix("/") != PATH:
            return PlainTextResponse(f"MCP is at {PATH}.", 404)
        # Later versions have no sessions over HTTP, so nothing would tie a call to its sandbox. Clients fall
        # back on any error but those versions' own, such as UNSUPPORTED_PROTOCOL_VERSION.
        wanted = request.headers.get(MCP_PROTOCOL_VERSION_HEADER)
        if wanted not in (None, *HANDSHAKE_PROTOCOL_VERSIONS):
            error = {
                "code": types.INVALID_REQUEST,
                "message": "a sandbox belongs to a session, so this server takes only the versions that have them",
                "data": {"supported": HANDSHAKE_PROTOCOL_VERSIONS, "requested": wanted},
            }
            return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
        return None

    def _session_of(self, context: RequestContext) -> McpSession:
        """Find or make a request's session.

        The MCP library has checked the id. It does not say when a session expires, so the least recent are forgotten.
        """
        assert context.request
        session_id = context.request.headers[MCP_SESSION_ID_HEADER]
        session = self._sessions.pop(session_id) if session_id in self._sessions else McpSession(self._registry)
        self._sessions[session_id] = session
        if len(self._sessions) > 10 * _MAX_SESSIONS:
            del self._sessions[next(key for key, one in self._sessions.items() if one not in self._registry.holders)]
        return session


async def serve_http(application: McpApplication, listener: socket.socket, stop: asyncio.Event) -> None:
    config = uvicorn.Config(
        application, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    async with application.manager.run():
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: stop.set())
        try:
            await stop.wait()
        finally:
            server.should_exit = True
            await serving
