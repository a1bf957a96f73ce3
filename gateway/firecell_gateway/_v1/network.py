"""A sandbox's network policy, its ports, and links to them."""

from firecell._models.network import RequestedNetwork
from firecell._models.ports import Link, LinkRequest, NewLink, parse_port
from firecell._models.sandboxes import SandboxInfo
from firecell_gateway._previews import head_of, serve_port
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_LINKS = f"{SANDBOX}/links"
_PORT = f"{SANDBOX}/ports/{{port}}"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


async def set_network(call: Call) -> SandboxInfo:
    return await call.sandbox.set_network(call.request.policy(), may_widen=call.caller.sandbox_id is None)


async def make_link(call: Call) -> NewLink:
    call.response.set_header("Cache-Control", "no-store")
    gateway_url = f"{head_of(call.response).scheme}://{call.response.request.host.lower()}"
    return await call.response.ingress.make_link(call.sandbox, call.request, call.caller, gateway_url)


async def list_links(call: Call) -> list[Link]:
    return call.response.ingress.links(call.sandbox, call.caller)


async def revoke_link(call: Call) -> None:
    await call.response.ingress.revoke_link(call.sandbox, call.path["key"], call.caller)


def _port_route(method: str) -> Route:
    async def call_port(call: Call) -> None:
        sandbox_id, head = call.sandbox.id, head_of(call.response)
        port = parse_port(call.path["port"])
        await serve_port(
            call, head, call.response.ingress.by_token(head, call.caller, sandbox_id, port, _PORT.count("/"))
        )

    # OpenAPI wants a name for each.
    call_port.__name__ = f"{method.lower()}_port"
    summary = "Pass a request or a WebSocket to a server in the sandbox, whose reply may have any status"
    path = f"{_PORT}/{{path}}"
    return Route(method, path, summary, call_port, request=bytes, reply=bytes, media=("*/*",), passes_query_on=True)


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("PUT", f"{SANDBOX}/network", "Replace the network policy", set_network, 200, RequestedNetwork, SandboxInfo),
    Route("POST", _LINKS, "Make a link to one port", make_link, 201, LinkRequest, NewLink),
    Route("GET", _LINKS, "List a sandbox's links", list_links, reply=list[Link]),
    Route("DELETE", f"{_LINKS}/{{key}}", "Revoke a link", revoke_link, 204),
    *map(_port_route, _METHODS),
)
