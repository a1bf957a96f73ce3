"""One connection out of a sandbox: learn where it is going, check that, connect, and carry its bytes."""

import asyncio
import contextlib
import os
import re
import ssl
from collections.abc import Callable

from firecell._egress.contacts import ContactCounter, ContactKey
from firecell._egress.dialer import Dialer
from firecell._egress.errors import EgressError, EgressFailed, EgressRefused
from firecell._egress.policy import EgressPolicy, is_loopback
from firecell._egress.upstreams import PlainReply, UpstreamCall, authority
from firecell._http.forwarding import Forwarder, StreamClient
from firecell._http.messages import BadReply, BadRequest, RequestHead, end_to_end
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
    """A connection from the guest. It keeps the checks that admitted it, so a new policy can run them again."""

    def __init__(
        self, guest: ByteStream, policy: Callable[[], EgressPolicy], contacts: ContactCounter, dialer: Dialer
    ) -> None:
        self._guest = guest
        self._policy = policy
        self._contacts = contacts
        self._dialer = dialer
        self._client = StreamClient(guest)
        self._target = _UNKNOWN
        self._upstream: str | None = None
        self._checks: list[Callable[[EgressPolicy], object]] = []
        self._server: ByteStream | None = None
        self._speaks_http = True
        self._wants_body = True

    async def serve(self, forward: str | None, rejection: EgressRefused | None = None) -> None:
        """Serve a connection to the named `forward`, or else to the proxy's own port. A `rejection` is its answer."""
        self._speaks_http = forward is None
        with contextlib.suppress(OSError, WireError):
            problem: Exception | None = rejection
            try:
                if not rejection:
                    await (self._serve_proxy() if forward is None else self._serve_forward(forward))
            except* EgressError as problems:
                problem = problems.exceptions[0]
            except* (OSError, WireError):
                pass
            finally:
                self._checks.clear()
                if self._server:
                    self._server.close()
            if isinstance(problem, EgressError):
                await self._report(problem)

    def is_still_allowed(self) -> bool:
        """Run the checks again. If one fails, record that, and the caller must abort the connection."""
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
        await tunnel(self._guest, await self._check_and_connect(target))

    async def _serve_proxy(self) -> None:
        try:
            await self._serve_request(await self._client.read_head())
        except BadRequest as error:
            raise EgressRefused(str(error), error.status) from None
        except BadReply:
            raise EgressFailed("the server's reply is cut short or is not HTTP") from None

    async def _serve_request(self, request: RequestHead) -> None:
        wanted, self._wants_body = request.target, request.method != "HEAD"
        if request.method == "CONNECT":
            server = await self._check_and_connect(_target_of(wanted, None))
            self._speaks_http = False
            await self._guest.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            await server.write(self._client.unread)
            await tunnel(self._guest, server)
            return
        if url := _PLAIN_URL.fullmatch(wanted):
            target = _target_of(url[1], 80)
            try:
                server = await self._check_and_connect(target)
            except EgressRefused:
                # It may be for a server in the sandbox that is not up yet, and any reply would pass for that server's.
                self._speaks_http = not is_loopback(target.host)
                raise
            # The client's own Host could name another site on the same server.
            headers = [("Host", authority(target, "http")), *end_to_end(request.headers)]
            path = url[2] if url[2].startswith("/") else f"/{url[2]}"
            await Forwarder(request, path, headers).run(self._client, server, PlainReply())
        elif local := _UPSTREAM_PATH.fullmatch(wanted):
            await self._call_upstream(request, local[1], local[2])
        else:
            raise EgressRefused("ask this proxy for an http:// URL, for CONNECT HOST:PORT, or for /UPSTREAM/PATH", 400)
        await self._client.finish()

    async def _call_upstream(self, request: RequestHead, name: str, path: str) -> None:
        self._upstream = name
        self._require(lambda policy: policy.upstream(name))
        upstream = self._policy().upstream(name)
        _, self._target, _ = upstream.endpoint
        call = UpstreamCall(upstream, request, path)
        # The operator chose this server, so its address may be any.
        server = await self._connect(lambda address: None, call.tls)
        await Forwarder(request, call.path, call.headers()).run(self._client, server, call)

    async def _check_and_connect(self, target: Target) -> ByteStream:
        self._target = target
        self._require(lambda policy: policy.check_target(target))

        def admit(address: Address) -> None:
            del self._checks[1:]
            self._policy().check_address(target, address)
            is_host_address = self._dialer.is_host_address(address)
            self._require(lambda policy: policy.check_address(target, address, is_host_address))

        return await self._connect(admit, lambda: None)

    def _require(self, check: Callable[[EgressPolicy], object]) -> None:
        """Run a check now, and again whenever the policy changes."""
        check(self._policy())
        self._checks.append(check)

    async def _connect(self, admit: Callable[[Address], None], tls: Callable[[], ssl.SSLContext | None]) -> ByteStream:
        """Connect to the target. Its name is resolved once, and the address that is checked is the one dialled."""
        target = self._target
        problem: EgressError | None = None
        try:
            async with asyncio.timeout(_CONNECT_S):
                for address in (await self._dialer.resolve(target))[:_MAX_ADDRESSES]:
                    try:
                        admit(address)
                        async with asyncio.timeout(_EACH_ADDRESS_S):
                            return self._counted(await self._dialer.connect(address, target, tls()))
                    except EgressRefused as refusal:
                        problem = problem or refusal
                    except OSError as error:
                        problem = EgressFailed(f"{target} cannot be reached: {_cause(error)}")
        except TimeoutError:
            raise EgressFailed(f"{target} did not answer within {_CONNECT_S:g} s", 504) from None
        raise problem or EgressFailed(f"no address was found for {target.host}")

    def _counted(self, server: ByteStream) -> ByteStream:
        key = ContactKey(*self._target, "allowed", upstream=self._upstream)
        self._contacts.count(key, connections=1)
        self._server = CountingStream(server, lambda sent, received: self._contacts.count(key, 0, sent, received))
        return self._server

    def _count(self, problem: EgressError) -> None:
        # One that was made has been counted as allowed.
        connections = 0 if self._server else 1
        self._contacts.count(ContactKey(*self._target, problem.outcome, str(problem), self._upstream), connections)

    async def _report(self, problem: EgressError) -> None:
        """Count the problem and tell the client. If a reply has begun, or it is not HTTP, it sees a reset."""
        self._count(problem)
        if self._speaks_http and not self._client.has_replied:
            await self._guest.write(problem.as_http(self._wants_body))
            await self._guest.write_eof()


def _target_of(text: str, default_port: int | None) -> Target:
    try:
        return parse_target(text, default_port)
    except ValueError:
        raise EgressRefused("the host or the port is not valid; an address must be in its usual form", 400) from None


def _cause(error: OSError) -> str:
    """Describe a failure to connect. asyncio's own message has the address, which the sandbox must not learn."""
    if isinstance(error, ssl.SSLError):
        return "its certificate is not trusted" if isinstance(error, ssl.SSLCertVerificationError) else "TLS failed"
    return os.strerror(error.errno) if error.errno else "it does not answer"
