"""`box.ports`."""

from firecell._models.parsing import build_request
from firecell._models.ports import DEFAULT_LINK_TTL_S, Link, LinkRequest, NewLink
from firecell._sdk.twins import SandboxPart, blocking, on_loop


class AsyncPorts(SandboxPart):
    """`Ports` for asyncio."""

    @on_loop
    async def link(
        self, port: int, *, ttl: float = DEFAULT_LINK_TTL_S, name: str | None = None, embed_in: str | None = None
    ) -> NewLink:
        """Make a link. Whoever has its `url` or `direct_url` reaches the port for `ttl` seconds.

        Those two cannot be fetched again. `embed_in` is the origin of a page that may show it in a frame.
        """
        request = build_request(LinkRequest, port=port, ttl=ttl, name=name, embed_in=embed_in)
        return await self._driver.links.create(request)

    @on_loop
    async def links(self) -> list[Link]:
        """List the links, oldest first."""
        return await self._driver.links.list()

    @on_loop
    async def revoke(self, link: Link | str) -> None:
        """End a link at once, with its open requests and WebSockets."""
        await self._driver.links.revoke(link.id if isinstance(link, Link) else link)


class Ports(SandboxPart):
    """Links to a server in the sandbox, for a person's browser or for a program."""

    link = blocking(AsyncPorts.link)
    links = blocking(AsyncPorts.links)
    revoke = blocking(AsyncPorts.revoke)
