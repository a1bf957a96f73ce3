"""The tools as an MCP server, and that server on stdin and stdout."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import anyio
import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from firecell._errors import FirecellError
from firecell._mcp.replies import ToolReply
from firecell._mcp.session import McpSession, SessionRegistry
from firecell._mcp.tools import TOOLS, describe_tool
from firecell._models.parsing import parse_request
from firecell._models.text.fitting import fit_text

RequestContext = ServerRequestContext[Any, Any]


class SandboxAccess(NamedTuple):
    """The hosts, upstreams, data sources and rights that the model is told its sandbox can use."""

    hosts: Sequence[str]
    upstreams: Sequence[str]
    data: Sequence[str]
    root: bool = False

    def instructions(self) -> str:
        lines = [
            "These tools share one private Linux sandbox, in which Python has pandas and matplotlib. It cannot see the "
            "user's files: put what it needs there with write_file. Nothing in it outlasts this session.",
            f"Its network reaches only: {', '.join(self.hosts)}." if self.hosts else "It cannot reach the internet.",
            *(f"The service {name} is at the URL in $FIRECELL_UPSTREAM_{name.upper()}." for name in self.upstreams),
            *(f"Read-only data is in /data/{name}." for name in self.data),
            *(["`sudo` needs no password."] if self.root else []),
        ]
        return " ".join(lines)


def new_server(access: SandboxAccess, session_of: Callable[[RequestContext], McpSession]) -> Server[Any]:
    tools = [describe_tool(name, bool(access.hosts or access.upstreams)) for name in TOOLS]

    async def list_tools(context: RequestContext, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: RequestContext, request: types.CallToolRequestParams) -> types.CallToolResult:
        if request.name not in TOOLS:
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {request.name[:100]!r}; try {', '.join(TOOLS)}")
        # Some clients send null for each argument that the model left out.
        given = {name: value for name, value in (request.arguments or {}).items() if value is not None}
        try:
            tool = parse_request(msgspec.json.encode(given), TOOLS[request.name])
        except FirecellError as error:
            return ToolReply(fit_text(f"The arguments are not valid: {error}", 500), is_error=True).to_result([])
        return await session_of(context).call(tool, context.session.report_progress)

    return Server(
        "firecell",
        version=version("firecell"),
        instructions=access.instructions(),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


class _Stdin(anyio.AsyncFile[str]):
    """A reader of stdin that, unlike the MCP library's, lets the process exit at a signal before a line comes."""

    def __init__(self) -> None:
        super().__init__(open(0, encoding="utf-8-sig", errors="replace", closefd=False))  # noqa: SIM115

    async def readline(self) -> str:
        line: concurrent.futures.Future[str] = concurrent.futures.Future()
        line.set_running_or_notify_cancel()

        def read() -> None:
            try:
                line.set_result(self.wrapped.readline())
            except OSError:
                line.set_result("")

        threading.Thread(target=read, daemon=True).start()
        return await asyncio.wrap_future(line)


async def serve_stdio(registry: SessionRegistry, access: SandboxAccess, stop: asyncio.Event) -> None:
    session = McpSession(registry)
    server = new_server(access, lambda _: session)

    async def serve() -> None:
        async with stdio_server(_Stdin()) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    serving = asyncio.create_task(serve())
    serving.add_done_callback(lambda _: stop.set())
    try:
        await stop.wait()
        await session.close()
        if serving.done():
            serving.result()
    finally:
        serving.cancel()
