"""A sandbox's network policy."""

from firecell._models.network import RequestedNetwork
from firecell._models.sandboxes import SandboxInfo
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to


async def set_network(call: Call) -> SandboxInfo:
    return await call.sandbox.set_network(call.request.policy(), may_widen=call.caller.sandbox_id is None)


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("PUT", f"{SANDBOX}/network", "Replace the network policy", set_network, 200, RequestedNetwork, SandboxInfo),
)
