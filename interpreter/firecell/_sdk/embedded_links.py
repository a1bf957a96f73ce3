"""Links to an embedded sandbox's servers, which a listener in this process serves."""

from typing import TYPE_CHECKING

from firecell._manager.manager import Manager
from firecell._models.callers import OPERATOR
from firecell._models.ports import Link, LinkRequest, NewLink
from firecell._sdk.loop import background_loop
from firecell._sdk.ports import Links

if TYPE_CHECKING:
    from firecell._ingress.link_server import LinkServer


class EmbeddedLinks(Links):
    def __init__(self, manager: Manager, sandbox_id: str) -> None:
        self._manager = manager
        self._sandbox_id = sandbox_id

    async def make(self, request: LinkRequest) -> NewLink:
        listener = await self._listener()
        return await listener.access.make_link(self._manager.get(self._sandbox_id), request, OPERATOR, listener.url)

    async def all(self) -> list[Link]:
        return (await self._listener()).access.links(self._manager.get(self._sandbox_id), OPERATOR)

    async def revoke(self, link_id: str) -> None:
        await (await self._listener()).access.revoke_link(self._manager.get(self._sandbox_id), link_id, OPERATOR)

    async def _listener(self) -> "LinkServer":
        from firecell._ingress.link_server import LinkServer

        async def start() -> LinkServer:
            listener = await LinkServer(self._manager).start()
            background_loop().at_exit(listener.close)
            return listener

        return await background_loop().shared((LinkServer, self._manager), start)
