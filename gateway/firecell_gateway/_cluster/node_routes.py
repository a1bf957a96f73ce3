"""The routes that only a cluster has. Each worker answers for its own node, and a gateway asks them all."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from firecell._cluster.models import NEEDS_DATABASE, Standing
from firecell._errors import InvalidRequest, NodeNotFound
from firecell._manager.manager import Manager
from firecell._models.nodes import Drained, DrainRequest, Node
from firecell_gateway._web.handler import Call, Route

# The routes can be listed without the extra `cluster`.
if TYPE_CHECKING:
    from firecell._cluster.ownership import Ownership
    from firecell._cluster.scheduler import NodeScheduler

_ALL = "/v1/nodes"
_ONE = f"{_ALL}/{{node}}"
_ONLY_WITH_DATABASE = {
    ("POST", "/v1/keys"): "a tenant's key",
    ("GET", "/v1/audit"): "the whole audit trail (each node has its own, and a sandbox's can be read)",
}


class NodeRoutes:
    def __init__(
        self,
        manager: Manager,
        scheduler: "NodeScheduler",
        ownership: "Ownership",
        standing: Callable[[], Standing],
        stop: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._scheduler = scheduler
        self._ownership = ownership
        self._standing = standing
        self._stop = stop

    def routes(self) -> list[Route]:
        return [
            Route("GET", _ALL, "List the cluster's nodes", self.list_nodes, reply=list[Node]),
            Route("POST", f"{_ONE}/drain", "Move a node's sandboxes away", self.drain_node, 200, DrainRequest, Drained),
            Route("POST", f"{_ONE}/reopen", "Let a drained node have sandboxes again", self.reopen_node, 204),
            Route("POST", f"{_ONE}/restart", "Replace an idle node's worker", self.restart_node, 204),
        ]

    async def list_nodes(self, call: Call) -> list[Node]:
        own = self._standing()
        state, count = "draining" if own.is_draining else "ready", len(self._manager.all())
        return [
            Node(id=own.node, address=own.host, state=state, backend=own.backend, images=[*own.images], sandboxes=count)
        ]

    async def drain_node(self, call: Call) -> Drained:
        self._check_is_this(call)
        return await self._ownership.drain(call.request)

    async def reopen_node(self, call: Call) -> None:
        self._check_is_this(call)
        self._scheduler.is_draining = False

    async def restart_node(self, call: Call) -> None:
        self._check_is_this(call)
        if running := sum(not one.is_paused for one in self._manager.all()):
            raise InvalidRequest(f"the node has {running:,} running sandboxes; drain it first")
        if frozen := sum(one.stored().needs_its_machine for one in self._manager.all()):
            raise InvalidRequest(f"the node has {frozen:,} frozen sandboxes that would lose something; drain it first")
        self._scheduler.is_draining = True
        self._stop()

    def _check_is_this(self, call: Call) -> None:
        if call.path["node"] != self._standing().node:
            raise NodeNotFound(f"there is no worker on a node {call.path['node'][:100]!r}")


def without_database(route: Route) -> Route:
    async def refuse(call: Call) -> None:
        raise InvalidRequest(f"on a cluster, {_ONLY_WITH_DATABASE[route.method, route.path]} {NEEDS_DATABASE}")

    return dataclasses.replace(route, action=refuse) if (route.method, route.path) in _ONLY_WITH_DATABASE else route
