"""Links to the servers that run in a sandbox."""

import abc
from typing import TYPE_CHECKING

from firecell._errors import KeyNotFound
from firecell._models.parsing import build_request
from firecell._models.ports import DEFAULT_LINK_TTL_S, Link, LinkRequest, NewLink
from firecell._sdk.loop import background_loop

if TYPE_CHECKING:
    from firecell._sdk.remote import Gateway


class Links(abc.ABC):
    """One sandbox's. They are called on the background loop."""

    @abc.abstractmethod
    async def make(self, request: LinkRequest) -> NewLink: ...

    @abc.abstractmethod
    async def all(self) -> list[Link]: ...

    @abc.abstractmethod
    async def revoke(self, link_id: str) -> None: ...


class RemoteLinks(Links):
    def __init__(self, gateway: "Gateway", path: str) -> None:
        self._gateway = gateway
        self._path = path

    async def make(self, request: LinkRequest) -> NewLink:
        return await self._gateway.call("POST", self._path, NewLink, request)

    async def all(self) -> list[Link]:
        return await self._gateway.call("GET", self._path, list[Link])

    async def revoke(self, link_id: str) -> None:
        # A whole URL holds the secret, which must not travel in another.
        if not (link_id.isascii() and link_id.isalnum()):
            raise KeyNotFound("there is no link with that id")
        await self._gateway.call("DELETE", f"{self._path}/{link_id}", type(None))


class Ports:
    """Links to a server in the sandbox, for a person's browser or for a program."""

    def __init__(self, links: Links) -> None:
        self._links = links

    def link(
        self, port: int, *, ttl: float = DEFAULT_LINK_TTL_S, name: str | None = None, embed_in: str | None = None
    ) -> NewLink:
        """Whoever has its `url` or `direct_url` reaches that port for `ttl` seconds. They cannot be had again.

        `embed_in` is the origin of a page that may show it in a frame.
        """
        request = build_request(LinkRequest, port=port, ttl=ttl, name=name, embed_in=embed_in)
        return background_loop().wait(self._links.make(request))

    def links(self) -> list[Link]:
        """Oldest first."""
        return background_loop().wait(self._links.all())

    def revoke(self, link: Link | str) -> None:
        """End it at once, with its open requests and WebSockets."""
        background_loop().wait(self._links.revoke(link.id if isinstance(link, Link) else link))


class AsyncPorts:
    def __init__(self, links: Links) -> None:
        self._links = links

    async def link(
        self, port: int, *, ttl: float = DEFAULT_LINK_TTL_S, name: str | None = None, embed_in: str | None = None
    ) -> NewLink:
        request = build_request(LinkRequest, port=port, ttl=ttl, name=name, embed_in=embed_in)
        return await background_loop().wait_async(self._links.make(request))

    async def links(self) -> list[Link]:
        return await background_loop().wait_async(self._links.all())

    async def revoke(self, link: Link | str) -> None:
        await background_loop().wait_async(self._links.revoke(link.id if isinstance(link, Link) else link))
