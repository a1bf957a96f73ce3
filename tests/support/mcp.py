"""The official MCP client, for tests that are not coroutines."""

import contextlib
import functools
import json
import os
import sys

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from support.docs import examples

PATH = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"


def manuals_entry(place, **replacements):
    text = examples("docs/clients/mcp.md", "json")[place]
    for old, new in replacements.items():
        text = text.replace(old, new)
    return json.loads(text)["mcpServers"]["firecell"]


def sandboxes_of_mcp(gateway):
    return [one["id"] for one in gateway.http.get("/v1/sandboxes").json() if one["metadata"] == {"origin": "mcp"}]


def has_begun(gateway, sandbox):
    return gateway.http.get(f"/v1/sandboxes/{sandbox}/files/begun").is_success


class BlockingClient:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def begin(self, tool, **arguments):
        """Start a call and return its future. Cancelling that cancels the call."""
        return self.portal.start_task_soon(functools.partial(self.client.call_tool, tool, arguments))

    def call(self, tool, **arguments):
        return self.begin(tool, **arguments).result()

    def said(self, tool, *, is_error=False, **arguments):
        answer = self.call(tool, **arguments)
        assert answer.is_error == is_error, answer.content[0].text
        return answer.content[0].text


@contextlib.asynccontextmanager
async def _transport(entry):
    if "url" in entry:
        async with (
            httpx2.AsyncClient(headers=entry["headers"], timeout=90, trust_env=False) as http,
            streamable_http_client(entry["url"], http_client=http) as streams,
        ):
            yield streams
    else:
        inherited = {name: os.environ[name] for name in ("FIRECELL_DATA_DIR",) if name in os.environ}
        environment = {"PATH": PATH, **inherited, **entry.get("env", {})}
        server = StdioServerParameters(command=entry["command"], args=entry["args"], env=environment)
        async with stdio_client(server, errlog=sys.__stderr__) as streams:
            yield streams


@contextlib.contextmanager
def connected(entry, mode="auto"):
    """Yield a client of the server that `entry` describes, in the form of a client's configuration."""
    client = Client(_transport(entry), mode=mode)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield BlockingClient(portal, client)
