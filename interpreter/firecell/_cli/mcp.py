"""`firecell mcp`: its options, its token and its stop."""

import argparse
import asyncio
import functools
import ipaddress
import logging
import os
import secrets
import signal
import socket

from firecell._cli.terminal import note
from firecell._errors import InvalidRequest
from firecell._mcp.server import SandboxAccess, serve_stdio
from firecell._mcp.session import SessionRegistry
from firecell._sdk.sandbox import AsyncSandbox

_HTTP_ONLY = ("host", "port", "hostname", "max_sandboxes")


def main(arguments: argparse.Namespace) -> int:
    for name in _HTTP_ONLY:
        if getattr(arguments, name) is not None and not arguments.http:
            raise InvalidRequest(f"--{name.replace('_', '-')} needs --http")
    new_sandbox = functools.partial(
        AsyncSandbox,
        arguments.url,
        backend=arguments.backend,
        image=arguments.image,
        root=arguments.root,
        limits={"memory_mb": arguments.memory_mb},
        data=arguments.data,
        network={"allow": arguments.allow, "upstreams": arguments.upstream},
        metadata={"origin": "mcp"},
        ca_file=arguments.ca_file,
    )
    # It checks its arguments, and starts nothing until it is awaited.
    new_sandbox()
    idle_s = arguments.idle or (3600 if arguments.http else 86_400)
    registry = SessionRegistry(new_sandbox, arguments.max_sandboxes or 16, idle_s, arguments.max_chars)
    logging.basicConfig(format="firecell: %(message)s")
    access = SandboxAccess(arguments.allow, arguments.upstream, arguments.data or [], bool(arguments.root))
    asyncio.run(_serve(arguments, registry, access))
    return 0


async def _serve(arguments: argparse.Namespace, registry: SessionRegistry, access: SandboxAccess) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(stop.set))
    try:
        await (
            _serve_http(arguments, registry, access, stop) if arguments.http else serve_stdio(registry, access, stop)
        )
    finally:
        await registry.close()


async def _serve_http(
    arguments: argparse.Namespace, registry: SessionRegistry, access: SandboxAccess, stop: asyncio.Event
) -> None:
    from firecell._mcp.http import PATH, McpApplication, serve_http

    given = os.environ.get("FIRECELL_MCP_TOKEN", "").strip()
    if not (given.isascii() and given.isprintable()):
        raise InvalidRequest("FIRECELL_MCP_TOKEN must be printable ASCII, because it travels in a header")
    token = given or secrets.token_urlsafe(32)
    host = arguments.host or "127.0.0.1"
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, 8890 if arguments.port is None else arguments.port), family=family) as listener:
        # A wrong backend, gateway or key is then the operator's error now, and not each client's later.
        await (await registry.new_sandbox()).close()
        address, port = listener.getsockname()[:2]
        if not given:
            note(f"FIRECELL_MCP_TOKEN is not set, so the token is {token}")
        if not ipaddress.ip_address(address).is_loopback:
            note("This is plain HTTP, beyond loopback: put a proxy with TLS in front, or the token can be overheard.")
        note(f"firecell: MCP is listening on http://{name}:{port}{PATH}")
        await serve_http(McpApplication(registry, access, token, [name, *(arguments.hostname or ())]), listener, stop)
