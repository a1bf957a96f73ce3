"""`Nodes`: the operator's control of a cluster's nodes."""

import builtins
from typing import TypeVar
from urllib.parse import quote

from firecell._models.nodes import Drained, DrainRequest, Node
from firecell._models.parsing import build_request
from firecell._sdk.twins import GatewayPart, blocking, on_loop

Model = TypeVar("Model")


class _NodesBase(GatewayPart):
    async def _post(self, node: Node | str, action: str, model: type[Model], body: object = None) -> Model:
        path = f"/nodes/{quote(node.id if isinstance(node, Node) else node, safe='')}/{action}"
        return await (await self._gateway()).call("POST", path, model, body, may_wait=True)


class AsyncNodes(_NodesBase):
    """`Nodes` for asyncio."""

    @on_loop
    async def list(self) -> builtins.list[Node]:
        return await (await self._gateway()).call("GET", "/nodes", builtins.list[Node], may_wait=True)

    @on_loop
    async def drain(self, node: Node | str, *, accept_loss: bool = False, timeout: float = 600) -> Drained:
        """Move a node's sandboxes and checkpoints to other nodes, and give it no more."""
        request = build_request(DrainRequest, accept_loss=accept_loss, timeout=timeout)
        return await self._post(node, "drain", Drained, request)

    @on_loop
    async def reopen(self, node: Node | str) -> None:
        """Let a drained node have sandboxes again."""
        await self._post(node, "reopen", type(None))

    @on_loop
    async def restart(self, node: Node | str) -> None:
        """Replace a node's worker, which must have no running sandbox, by one with a gateway's present settings."""
        await self._post(node, "restart", type(None))


class Nodes(_NodesBase):
    """The nodes behind a cluster's gateway. `token` is the operator's; the arguments have `Sandbox`'s defaults."""

    list = blocking(AsyncNodes.list)
    drain = blocking(AsyncNodes.drain)
    reopen = blocking(AsyncNodes.reopen)
    restart = blocking(AsyncNodes.restart)
