"""The drivers that reach a gateway over HTTP. They load no backend, so they work on any system."""

from firecell._sdk.remote.gateway import GatewayClient
from firecell._sdk.remote.parts import RemoteAudit
from firecell._sdk.remote.sandbox import RemoteSandbox

__all__ = ["GatewayClient", "RemoteAudit", "RemoteSandbox"]
