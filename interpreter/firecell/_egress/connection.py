"""One connection out of a sandbox: learn where it is going, check that, connect, and carry it."""

import asyncio
import contextlib
import os
import re
import ssl
from collections.abc import Callable

import h11

from firecell._egress.contacts import ContactCounter, ContactKey
from firecell._egress.dialer import Dialer
from firecell._egress.errors import EgressError, EgressFailed, EgressRefused
from firecell._egress.policy import EgressPolicy, is_loopback
from firecell._egress.upstreams import UpstreamCall, authority
from firecell._http.forwarding import Exchange, ReplyFilter, end_to_end
from firecell._http.streams import ByteStream, CountingStream, tunnel
from firecell._models.network_rules import Address, Target, parse_target
from firecell_guest._wire import WireError

_UNKNOWN = Target("(unknown)", 0)
_CONNECT_S = 30.0
_EACH_ADDRESS_S = 10.0
_MAX_ADDRESSES = 16
_PLAIN_URL = re.compile(r"http://([^/?#]*)([^#]*)", re.IGNORECASE)
_UPSTREAM_PATH = re.compile(r"/([a-z][a-z0-9_]{0,39})((?:[/?].*)?)")


class EgressConnection:
    def __init__(
        self, guest: ByteStream, policy: Callable[[], EgressPolicy], contacts: ContactCounter, dialler: Dialer
    ) -> None:
        self._guest = guest
        self._policy = policy
        self._contacts = contacts
        self._dialler = dialler
        self._exchange = Exchange(guest)
        self._target = _UNKNOWN
        self._upstream: str | None = None
        self._checks: list[Callable[[EgressPolicy], object]] = []
        self._server: ByteStream | None = None
        self._speaks_http = True
        self._wants_body = True

    async def serve(self, forward: str | None, turned_away: EgressRefused | None = None) -> None:
        """`forward` names the one that the connection came to, if not to the proxy."""
        self._speaks_http = forward is None
        with contextlib.suppress(OSError, WireError):
            stop: Exception | None = turned_away
            try:
                if not turned_away:
                    await (self._serve_proxy() if forward is None else self._serve_forward(forward))
            except* EgressError as stops:
                stop = stops.exceptions[0]
            except* (OSError, WireError):
                pass
            finally:
                self._checks.clear()
                if self._server:
                    self._server.close()
            if isinstance(stop, EgressError):
                await self._explain(stop)

    def is_still_allowed(self) -> bool:
        """If not, that is recorded, and the caller cuts it."""
        try:
            for check in self._checks:
                check(self._policy())
        except EgressRefused:
            self._count(EgressRefused("the connection was cut by a change of policy"))
            self._checks.clear()
            if self._server:
                self._server.close()
            return False
        return True

    async def _serve_forward(self, name: str) -> None:
        target = self._policy().forward(name)
        await tunnel(self._guest, await self._reach(target))

    async def _serve_proxy(self) -> None:
        request = await self._exchange.read_request()
        asked, self._wants_body = request.target.decode(), request.method != b"HEAD"
        if request.method == b"CONNECT":
            server = await self._reach(_target_of(asked, None))
            self._speaks_http = False
            await self._guest.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            await server.write(self._exchange.unread)
            await tunnel(self._guest, server)
            return
        if url := _PLAIN_URL.fullmatch(asked):
            target = _target_of(url[1], 80)
            try:
                server = await self._reach(target)
            except EgressRefused:
                # It may be for a server in the sandbox that is not up yet, and any reply would pass for that server's.
                self._speaks_http = not is_loopback(target.host)
                raise
            # The client's own Host could name another site on the same server.
            headers = [(b"Host", authority(target, "http").encode()), *end_to_end(request)]
            path = url[2] if url[2].startswith("/") else f"/{url[2]}"
            await self._exchange.pass_on(request, path.encode(), headers, server, ReplyFilter())
        elif local := _UPSTREAM_PATH.fullmatch(asked):
            await self._call_upstream(request, local[1], local[2])
        else:
            raise EgressRefused("ask this proxy for an http:// URL, for CONNECT HOST:PORT, or for /UPSTREAM/PATH", 400)
        await self._guest.write_eof()

    async def _call_upstream(self, request: h11.Request, name: str, path: str) -> None:
        self._upstream = name
        self._require(lambda policy: policy.upstream(name))
        upstream = self._policy().upstream(name)
        _, self._target, _ = upstream.endpoint
        call = UpstreamCall(upstream, request, path)
        # The operator chose this server, so its address may be any.
        server = await self._connect(lambda address: None, call.tls)
        await self._exchange.pass_on(request, call.path.encode(), call.headers(), server, call)

    async def _reach(self, target: Target) -> ByteStream:
        self._target = target
        self._require(lambda policy: policy.check_target(target))

        def admit(address: Address) -> None:
            del self._checks[1:]
            self._policy().check_address(target, address)
            is_the_hosts = self._dialler.is_host_address(address)
            self._require(lambda policy: policy.check_address(target, address, is_the_hosts))

        return await self._connect(admit, lambda: None)

    def _require(self, check: Callable[[EgressPolicy], object]) -> None:
        """Now, and whenever the policy changes."""
        check(self._policy())
        self._checks.append(check)

    async def _connect(self, admit: Callable[[Address], None], tls: Callable[[], ssl.SSLContext | None]) -> ByteStream:
        """The name is looked up once, and the address that is checked is the one that is dialled."""
        target = self._target
        stop: EgressError | None = None
        try:
            async with asyncio.timeout(_CONNECT_S):
                for address in (await self._dialler.resolve(target))[:_MAX_ADDRESSES]:
                    try:
                        admit(address)
                        async with asyncio.timeout(_EACH_ADDRESS_S):
                            return self._counted(await self._dialler.connect(address, target, tls()))
                    except EgressRefused as refusal:
                        stop = stop or refusal
                    except OSError as error:
                        stop = EgressFailed(f"{target} cannot be reached: {_cause(error)}")
        except TimeoutError:
            raise EgressFailed(f"{target} did not answer within {_CONNECT_S:g} s", 504) from None
        raise stop or EgressFailed(f"no address was found for {target.host}")

    def _counted(self, server: ByteStream) -> ByteStream:
        key = ContactKey(*self._target, "allowed", upstream=self._upstream)
        self._contacts.count(key, connections=1)
        self._server = CountingStream(server, lambda sent, received: self._contacts.count(key, 0, sent, received))
        return self._server

    def _count(self, stop: EgressError) -> None:
        # One that was made has been counted as allowed.
        connections = 0 if self._server else 1
        self._contacts.count(ContactKey(*self._target, stop.outcome, str(stop), self._upstream), connections)

    async def _explain(self, stop: EgressError) -> None:
        """Where it is too late for words, or the protocol has none, the client sees a reset."""
        self._count(stop)
        if self._speaks_http and not self._exchange.has_replied:
            await self._guest.write(stop.as_http(self._wants_body))
            await self._guest.write_eof()


def _target_of(text: str, default_port: int | None) -> Target:
    try:
        return parse_target(text, default_port)
    except ValueError:
        raise EgressRefused("the host or the port is not valid; an address must be in its usual form", 400) from None


def _cause(error: OSError) -> str:
    """asyncio's own message has the address, which the sandbox has no need to know."""
    if isinstance(error, ssl.SSLError):
        return "its certificate is not trusted" if isinstance(error, ssl.SSLCertVerificationError) else "TLS failed"
    return os.strerror(error.errno) if error.errno else "it does not answer"
