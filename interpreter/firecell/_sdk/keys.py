"""The operator's keys for tenants, and an owner's tokens for one sandbox. Both need a gateway."""

import abc
import builtins
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from firecell._errors import InvalidRequest, KeyNotFound
from firecell._models.keys import Key, KeyQuery, KeyRequest, NewKey, TokenRequest
from firecell._models.parsing import build_request
from firecell._sdk.connection import Connection
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import background_loop

if TYPE_CHECKING:
    from firecell._sdk.remote import Gateway


class _Collection(abc.ABC):
    """The routes under one path. They are called on the background loop."""

    @abc.abstractmethod
    async def open(self) -> tuple["Gateway", str]:
        """The gateway, and the path."""

    async def create(self, request: TokenRequest) -> NewKey:
        gateway, path = await self.open()
        return await gateway.call("POST", path, NewKey, request)

    async def list(self, tenant: str | None = None) -> builtins.list[Key]:
        gateway, path = await self.open()
        query = "" if tenant is None else "?" + urlencode({"tenant": build_request(KeyQuery, tenant=tenant).tenant})
        return await gateway.call("GET", path + query, builtins.list[Key])

    async def revoke(self, key: Key | str) -> None:
        gateway, path = await self.open()
        # A whole token begins with its id, and the rest must not travel in an address.
        key_id = key.id if isinstance(key, Key) else key.partition("_")[0]
        if not (key_id.isascii() and key_id.isalnum()):
            raise KeyNotFound("there is no key or token with that id")
        await gateway.call("DELETE", f"{path}/{key_id}", type(None))


class _OfGateway(_Collection):
    def __init__(self, url: str | None, token: str | None, ca_file: LocalPath | None) -> None:
        self._address = (url, token, ca_file)

    async def open(self) -> tuple["Gateway", str]:
        from firecell._sdk.remote import Gateway

        return await Gateway.at(*self._address), "/keys"


class _OfSandbox(_Collection):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def open(self) -> tuple["Gateway", str]:
        from firecell._sdk.remote import RemoteConnection

        if not isinstance(self._connection, RemoteConnection):
            raise InvalidRequest("an embedded sandbox has no address to use a token at; make it on a gateway")
        return self._connection.route("/tokens")


class Keys:
    """A gateway's keys for its tenants. `token` is the operator's; the arguments have the defaults of `Sandbox`."""

    def __init__(self, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None) -> None:
        self._keys = _OfGateway(url, token, ca_file)

    def create(self, tenant: str, *, name: str | None = None, ttl: float | None = None) -> NewKey:
        """Its `token` cannot be had again."""
        return background_loop().wait(self._keys.create(build_request(KeyRequest, tenant=tenant, name=name, ttl=ttl)))

    def list(self, tenant: str | None = None) -> builtins.list[Key]:
        """Oldest first."""
        return background_loop().wait(self._keys.list(tenant))

    def revoke(self, key: Key | str) -> None:
        """End it at once, with its open requests and the sandbox tokens that it made."""
        background_loop().wait(self._keys.revoke(key))


class AsyncKeys:
    """Each method does what the one of the same name on `Keys` does."""

    def __init__(self, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None) -> None:
        self._keys = _OfGateway(url, token, ca_file)

    async def create(self, tenant: str, *, name: str | None = None, ttl: float | None = None) -> NewKey:
        request = build_request(KeyRequest, tenant=tenant, name=name, ttl=ttl)
        return await background_loop().wait_async(self._keys.create(request))

    async def list(self, tenant: str | None = None) -> builtins.list[Key]:
        return await background_loop().wait_async(self._keys.list(tenant))

    async def revoke(self, key: Key | str) -> None:
        await background_loop().wait_async(self._keys.revoke(key))


class Tokens:
    """Tokens that are good for this sandbox alone, to hand to a sub-agent."""

    def __init__(self, connection: Connection) -> None:
        self._tokens = _OfSandbox(connection)

    def create(self, *, name: str | None = None, ttl: float | None = None) -> NewKey:
        """Its `token` serves for `Sandbox.connect`, and cannot be had again."""
        return background_loop().wait(self._tokens.create(build_request(TokenRequest, name=name, ttl=ttl)))

    def list(self) -> builtins.list[Key]:
        """Oldest first."""
        return background_loop().wait(self._tokens.list())

    def revoke(self, token: Key | str) -> None:
        """End it at once, with its open requests."""
        background_loop().wait(self._tokens.revoke(token))


class AsyncTokens:
    def __init__(self, connection: Connection) -> None:
        self._tokens = _OfSandbox(connection)

    async def create(self, *, name: str | None = None, ttl: float | None = None) -> NewKey:
        return await background_loop().wait_async(self._tokens.create(build_request(TokenRequest, name=name, ttl=ttl)))

    async def list(self) -> builtins.list[Key]:
        return await background_loop().wait_async(self._tokens.list())

    async def revoke(self, token: Key | str) -> None:
        await background_loop().wait_async(self._tokens.revoke(token))
