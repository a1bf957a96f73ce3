"""`Keys` and `box.tokens`: the operator's keys for tenants, and tokens for one sandbox. Both need a gateway."""

import builtins
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from firecell._errors import InvalidRequest, KeyNotFound
from firecell._models.keys import Key, KeyQuery, KeyRequest, NewKey, TokenRequest
from firecell._models.parsing import build_request
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.twins import GatewayPart, SandboxPart, blocking, on_loop

if TYPE_CHECKING:
    from firecell._sdk.remote import GatewayClient


class AsyncKeys(GatewayPart):
    """`Keys` for asyncio."""

    @on_loop
    async def create(self, tenant: str, *, name: str | None = None, ttl: float | None = None) -> NewKey:
        """Make a key for a tenant. Its `token` cannot be fetched again."""
        request = build_request(KeyRequest, tenant=tenant, name=name, ttl=ttl)
        return await (await self._gateway()).call("POST", "/keys", NewKey, request)

    @on_loop
    async def list(self, tenant: str | None = None) -> builtins.list[Key]:
        """List the keys of one tenant or of all, oldest first."""
        gateway = await self._gateway()
        query = "" if tenant is None else "?" + urlencode({"tenant": build_request(KeyQuery, tenant=tenant).tenant})
        return await gateway.call("GET", f"/keys{query}", builtins.list[Key])

    @on_loop
    async def revoke(self, key: Key | str) -> None:
        """End a key at once, with its open requests and the sandbox tokens that it made."""
        await (await self._gateway()).call("DELETE", f"/keys/{_id_of(key)}", type(None))


class Keys(GatewayPart):
    """A gateway's keys for its tenants. `token` is the operator's; the arguments have the defaults of `Sandbox`."""

    create = blocking(AsyncKeys.create)
    list = blocking(AsyncKeys.list)
    revoke = blocking(AsyncKeys.revoke)


class AsyncTokens(SandboxPart):
    """`Tokens` for asyncio."""

    @on_loop
    async def create(self, *, name: str | None = None, ttl: float | None = None) -> NewKey:
        """Make a token for `Sandbox.connect`. Its `token` cannot be fetched again."""
        request = build_request(TokenRequest, name=name, ttl=ttl)
        gateway, path = _tokens_route(self._driver)
        return await gateway.call("POST", path, NewKey, request)

    @on_loop
    async def list(self) -> builtins.list[Key]:
        """List the sandbox's tokens, oldest first."""
        gateway, path = _tokens_route(self._driver)
        return await gateway.call("GET", path, builtins.list[Key])

    @on_loop
    async def revoke(self, token: Key | str) -> None:
        """End a token at once, with its open requests."""
        gateway, path = _tokens_route(self._driver)
        await gateway.call("DELETE", f"{path}/{_id_of(token)}", type(None))


class Tokens(SandboxPart):
    """Tokens that are good for this sandbox alone, to hand to a sub-agent."""

    create = blocking(AsyncTokens.create)
    list = blocking(AsyncTokens.list)
    revoke = blocking(AsyncTokens.revoke)


def _tokens_route(driver: SandboxDriver) -> tuple["GatewayClient", str]:
    from firecell._sdk.remote import RemoteSandbox

    if not isinstance(driver, RemoteSandbox):
        raise InvalidRequest("an embedded sandbox has no address to use a token at; make it on a gateway")
    return driver.gateway, f"{driver.path}/tokens"


def _id_of(key: Key | str) -> str:
    # A whole token begins with its id, and the rest must not travel in an address.
    key_id = key.id if isinstance(key, Key) else key.partition("_")[0]
    if not (key_id.isascii() and key_id.isalnum()):
        raise KeyNotFound("there is no key or token with that id")
    return key_id
