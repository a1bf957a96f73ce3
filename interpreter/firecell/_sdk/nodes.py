"""The operator's hold on a cluster's nodes."""

import builtins
from typing import Any
from urllib.parse import quote

from firecell._models.nodes import Drained, DrainRequest, Node
from firecell._models.parsing import build_request
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import background_loop


class _Calls:
    """They are made on the background loop."""

    def __init__(self, url: str | None, token: str | None, ca_file: LocalPath | None) -> None:
        self._address = (url, token, ca_file)

    async def list(self) -> builtins.list[Node]:
        nodes: builtins.list[Node] = await self._call("GET", "/nodes", builtins.list[Node])
        return nodes

    async def drain(self, node: Node | str, accept_loss: bool, timeout: float) -> Drained:
        request = build_request(DrainRequest, accept_loss=accept_loss, timeout=timeout)
        drained: Drained = await self._call("POST", _path(node, "drain"), Drained, request)
        return drained

    async def tell(self, node: Node | str, action: str) -> None:
        await self._call("POST", _path(node, action), type(None))

    async def _call(self, method: str, path: str, model: Any, body: object = None) -> Any:
        from firecell._sdk.remote import Gateway

        return await (await Gateway.at(*self._address)).call(method, path, model, body, patient=True)


def _path(node: Node | str, action: str) -> str:
    return f"/nodes/{quote(node.id if isinstance(node, Node) else node, safe='')}/{action}"


class Nodes:
    """The nodes behind a cluster's gateway. `token` is the operator's; the arguments have `Sandbox`'s defaults."""

    def __init__(self, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None) -> None:
        self._calls = _Calls(url, token, ca_file)

    def list(self) -> builtins.list[Node]:
        return background_loop().wait(self._calls.list())

    def drain(self, node: Node | str, *, accept_loss: bool = False, timeout: float = 600) -> Drained:
        """Move its sandboxes and checkpoints to other nodes, and give it no more."""
        return background_loop().wait(self._calls.drain(node, accept_loss, timeout))

    def reopen(self, node: Node | str) -> None:
        """Let a drained node have sandboxes again."""
        background_loop().wait(self._calls.tell(node, "reopen"))

    def restart(self, node: Node | str) -> None:
        """Replace its worker, which must have no running sandbox, by one with a gateway's present settings."""
        background_loop().wait(self._calls.tell(node, "restart"))


class AsyncNodes:
    """`Nodes`, to be awaited."""

    def __init__(self, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None) -> None:
        self._calls = _Calls(url, token, ca_file)

    async def list(self) -> builtins.list[Node]:
        return await background_loop().wait_async(self._calls.list())

    async def drain(self, node: Node | str, *, accept_loss: bool = False, timeout: float = 600) -> Drained:
        return await background_loop().wait_async(self._calls.drain(node, accept_loss, timeout))

    async def reopen(self, node: Node | str) -> None:
        await background_loop().wait_async(self._calls.tell(node, "reopen"))

    async def restart(self, node: Node | str) -> None:
        await background_loop().wait_async(self._calls.tell(node, "restart"))
