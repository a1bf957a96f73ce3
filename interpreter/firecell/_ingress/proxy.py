"""Proxy one request to a server in a sandbox. The server is hostile, so its reply is bounded and filtered."""

from firecell._errors import Forbidden, InvalidRequest, PortUnreachable
from firecell._http.forwarding import Forwarder, HttpClient, ReplyFilter, ReplyLimits
from firecell._http.messages import MAX_HEAD_BYTES, BadReply, BadRequest, Headers, ReplyHead, ReplyTimeout, RequestHead
from firecell._ingress.access import PortGrant
from firecell._ingress.headers import OriginHeaderPolicy
from firecell._sandbox.sandbox import LiveSandbox

_LIMITS = ReplyLimits(timeout_s=300.0, max_headers=256, max_interim_replies=8)
_WITHOUT_LENGTH = (101, 204, 304)


async def proxy_request(sandbox: LiveSandbox, head: RequestHead, grant: PortGrant, client: HttpClient) -> None:
    """Serve a request that has been granted. If this raises once the reply has begun, the caller must hang up."""
    port = grant.policy.port
    sandbox.ports.check_open(port)
    if head["service-worker"]:
        raise Forbidden("a preview may not have a service worker, which would outlast its link and see the next one")
    if grant.reply:
        status, headers = grant.reply
        await client.begin(ReplyHead.standard(status, [*headers, *grant.policy.security_headers()]))
        return
    headers = _request_headers(head, grant, sandbox.stored().host_mask)
    wants_websocket = head.method == "GET" and head["upgrade"].lower() == "websocket"
    try:
        forwarder = Forwarder(head, grant.target, headers, _LIMITS, upgrade=wants_websocket)
        async with sandbox.ports.connection(port, f"{head.method} {grant.target.partition('?')[0]}") as server:
            await forwarder.run(client, server, _PortReply(grant))
    except BadRequest as error:
        raise InvalidRequest(str(error)) from None
    except ReplyTimeout:
        raise PortUnreachable(f"the server on port {port} did not answer within {_LIMITS.timeout_s:g} s") from None
    except BadReply:
        limits = f"{_LIMITS.max_headers} headers or {MAX_HEAD_BYTES:,} bytes of them"
        raise PortUnreachable(f"the reply from port {port} is cut short, is not HTTP, or has over {limits}") from None


def _request_headers(head: RequestHead, grant: PortGrant, host_mask: str | None) -> Headers:
    headers = grant.policy.request_headers(head.headers)
    if host_mask and isinstance(grant.policy, OriginHeaderPolicy):
        host = host_mask.replace("${PORT}", str(grant.policy.port))
        return [(name, host if name == "Host" else value) for name, value in headers]
    return headers


class _PortReply(ReplyFilter):
    def __init__(self, grant: PortGrant) -> None:
        self._grant = grant

    def filter_head(self, reply: ReplyHead) -> ReplyHead:
        policy = self._grant.policy
        headers = [*policy.response_headers(reply.headers, self._grant.target), ("Firecell-Port", str(policy.port))]
        if reply.content_length and reply.status not in _WITHOUT_LENGTH:
            headers.append(("Content-Length", str(int(reply.content_length))))
        return ReplyHead.standard(reply.status, headers)
