"""Any request from a guest, and any reply from a server. All is in memory: nothing is looked up or dialled."""

import posixpath
from urllib.parse import unquote

import h11

from support.proxy import CREDENTIAL, OK, PUBLIC, run_exchange

_THEN = b"\n==\n"
_CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\nX: y\r\n\r\n"
_ECHO = b"HTTP/1.1 302 $\r\nLocation: /v1/$\r\nConnection: a, b\r\n\r\n$"

SEEDS = [
    b"\x40" + request + _THEN + reply
    for request in (
        b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\nhello",
        b"CONNECT [::ffff:10.0.0.1]:443 HTTP/1.0\r\n\r\n",
        b"GET http://A.test.:80/x?y HTTP/1.1\r\nHost: b.test\r\nConnection: close, x\r\n\r\n",
        b"HEAD http://a.test HTTP/1.0\r\n\r\n",
        b"POST http://a.test/ HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n" + _CHUNKED,
        b"POST /api/items/%41/../b?_method=PUT HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nab",
        b"GET /api/items/a/b?c HTTP/1.1\r\nHost: a\r\nAccept: */*\r\n\r\n",
    )
    for reply in (OK, _ECHO, b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\n" + _CHUNKED)
]


def check(data):
    """Check one input. Its first byte is the size of the pieces. `$` in the reply stands for the credential."""
    request, _, reply = data[1:].partition(_THEN)
    exchange = run_exchange(request, reply.replace(b"$", CREDENTIAL), piece_bytes=data[0] + 1 if data else 1)
    assert set(exchange.looked_up) <= {"a.test", "api.test"}
    assert exchange.dialled in ([], [(PUBLIC, 80)], [(PUBLIC, 443)])
    is_upstream = exchange.looked_up == ["api.test"]
    assert CREDENTIAL not in (exchange.to_guest if is_upstream else exchange.to_server)
    if exchange.to_server and not request.startswith(b"CONNECT "):
        sent = _only_request(exchange.to_server)
        assert dict(sent.headers)[b"host"].decode() in (exchange.looked_up[0], "a.test:443")
        if is_upstream:
            path = posixpath.normpath(unquote(unquote(sent.target.decode().partition("?")[0])))
            assert sent.method in (b"GET", b"POST")
            assert f"{path}/".startswith("/v1/items/")


def _only_request(data):
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(data)
    request = parser.next_event()
    while parser.next_event() not in (h11.NEED_DATA, h11.PAUSED):
        pass
    assert parser.trailing_data[0] == b""
    return request
