"""What the proxy makes of requests and replies, in memory."""

import asyncio
import gzip
import socket

import pytest

from firecell._egress.contacts import MAX_LISTED, OTHER_HOSTS, ContactCounter, ContactKey
from firecell._egress.proxy import RateLimiter
from firecell._http.streams import GuestStream
from firecell_guest._wire import Frame, FrameStream, Kind, WireError, encode
from support.proxy import CREDENTIAL, PUBLIC, run_exchange


def request(line, *headers, body=""):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: x.test", *headers, "", body]).encode()


def test_a_name_that_is_not_allowed_is_not_looked_up_and_the_status_line_has_the_rule():
    for asked, rule in (("CONNECT data.b.test:443", "data.b.test"), ("GET http://a.test:8080/", "a.test:8080")):
        exchange = run_exchange(request(asked))
        assert exchange.looked_up == exchange.dialled == []
        assert exchange.status_line.startswith("HTTP/1.1 403 ")
        assert f'ask for "{rule}" in network.allow' in exchange.status_line


def test_a_name_is_looked_up_once_and_only_a_checked_address_is_dialled():
    exchange = run_exchange(request("CONNECT a.test:443", body="early"), b"late", answers=["10.0.0.1", "::1", PUBLIC])
    assert (exchange.looked_up, exchange.dialled) == (["a.test"], [(PUBLIC, 443)])
    assert (exchange.to_server, exchange.to_guest) == (b"early", b"HTTP/1.1 200 Connected\r\n\r\nlate")
    assert [(one.outcome, one.bytes_sent, one.bytes_received) for one in exchange.contacts] == [("allowed", 5, 4)]


@pytest.mark.parametrize("answer", ["127.0.0.1", "169.254.0.1", "::ffff:10.0.0.1", "64:ff9b::7f00:1", PUBLIC])
def test_an_allowed_name_that_leads_inward_is_refused(answer):
    exchange = run_exchange(request("GET http://a.test/"), answers=[answer], own=[PUBLIC])
    assert (exchange.dialled, [one.outcome for one in exchange.contacts]) == ([], ["refused"])
    assert answer.encode() not in exchange.to_guest


def test_the_server_gets_one_request_for_the_host_that_was_checked():
    headers = [
        "Connection: X-Hop, Transfer-Encoding",
        "X-Hop: 1",
        "Proxy-Authorization: p",
        "Upgrade: h2c",
        "X-Kept: 1",
    ]
    body = "2;x=y\r\nab\r\n0\r\nHost: b.test\r\n\r\nGET /second HTTP/1.1\r\nHost: b.test\r\n\r\n"
    exchange = run_exchange(request("POST http://A.test.?q", *headers, "Transfer-Encoding: Chunked", body=body))
    assert exchange.to_server == (
        b"POST /?q HTTP/1.1\r\nHost: a.test\r\nX-Kept: 1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        b"2\r\nab\r\n0\r\n\r\n"
    )
    assert exchange.to_guest == b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (request("POST http://a.test/", "Content-Length: 4", "Transfer-Encoding: chunked"), 400),
        (request("POST http://a.test/", "Content-Length: 4", "Content-Length: 5"), 400),
        (request("POST http://a.test/", "Transfer-Encoding : chunked"), 400),
        (request("POST http://a.test/", "Transfer-Encoding: gzip, chunked"), 400),
        (request("GET http://a.test@b.test/"), 400),
        (request("GET http://b.test#@a.test/"), 400),
        (request("GET http://0x7f.1/"), 400),
        (request("GET https://a.test/"), 400),
        (request("CONNECT a.test"), 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (request("GET http://a.test/", "X: " + "x" * 2**16), 431),
        (b"GET " + b"x" * 2**20, 431),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_doubtful_request_goes_nowhere(sent, status):
    exchange = run_exchange(sent)
    assert (exchange.looked_up, exchange.status_line.split()[1]) == ([], str(status))
    assert [one.outcome for one in exchange.contacts] == ["refused"]


def test_a_reply_that_is_cut_short_does_not_pass_for_a_whole_one():
    exchange = run_exchange(request("GET http://a.test/"), b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok")
    assert (exchange.to_guest.endswith(b"\r\n\r\nok"), exchange.was_whole) == (True, False)


def test_an_upstream_gets_the_credential_and_only_harmless_headers():
    tricks = ["Authorization: mine", "X-HTTP-Method-Override: DELETE", "X-Original-URL: /admin", "Range: bytes=0-3"]
    exchange = run_exchange(request("GET /api/items/%41%20b?q=/..", *tricks, "Accept-Encoding: gzip", "Accept: a/b"))
    assert exchange.to_server == (
        b"GET /v1/items/A%20b?q=/.. HTTP/1.1\r\nHost: api.test\r\nAccept: a/b\r\nAccept-Encoding: identity\r\n"
        b"Authorization: Bearer " + CREDENTIAL + b"\r\nConnection: close\r\n\r\n"
    )


def test_an_upstream_is_not_called_outside_its_methods_and_paths():
    escapes = (
        r".. %2e%2e .%2E %252e%252e ..;x ..%20 ..%2fadmin ..\admin ..%5cadmin %ef%bc%8e%ef%bc%8e %c0%ae . %00 a%3f"
    )
    lines = [f"GET /api/items/{segment}/admin" for segment in [*escapes.split(), "", "a#"]]
    lines += ["DELETE /api/items/1", "get /api/items/1", "GET /api", "GET /api/itemsx", "GET /api//b.test/items/1"]
    lines += ["POST /api/items/1?a&%5Fmethod=DELETE", "GET /other/items/1", "GET /api@b.test/items/1"]
    for line in lines:
        exchange = run_exchange(request(line))
        assert (exchange.looked_up, [one.outcome for one in exchange.contacts]) == ([], ["refused"]), line


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 401 $\r\nX-Seen: Bearer $\r\nSet-Cookie: session=sk-live\r\n\r\n{'key': '$'}",
        b"HTTP/1.1 103 $\r\nLink: $\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: $\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n7\r\nsk-live\r\nb\r\n/AbC+123xyz\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(b"sk-live", 0, mtime=0),
        b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nsk-live/AbC",
        b"not HTTP: $\r\n\r\n",
    ],
    ids=["plain", "interim and trailer", "chunks", "compressed", "cut short", "malformed"],
)
def test_an_echo_of_the_credential_does_not_come_back(reply):
    exchange = run_exchange(request("GET /api/items/1"), reply.replace(b"$", CREDENTIAL), piece_bytes=5)
    assert exchange.to_guest.startswith(b"HTTP/1.1 ")
    assert b"sk-live" not in exchange.to_guest + repr(exchange.contacts).encode()


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("http://b.test/x", "http://b.test/x"),
        ("2", "http://127.0.0.1:3128/api/items/2"),
        ("http://api.test/v1/items/3?a", "http://127.0.0.1:3128/api/items/3?a"),
        ("/login", "http://api.test/login"),
    ],
)
def test_a_redirect_is_left_to_the_client(location, shown):
    exchange = run_exchange(request("GET /api/items/1"), f"HTTP/1.1 302 Found\r\nLocation: {location}\r\n\r\n".encode())
    assert exchange.looked_up == ["api.test"]
    assert f"\r\nLocation: {shown}\r\n".encode() in exchange.to_guest


def test_a_flood_of_refusals_is_summed_and_hides_nothing_that_was_reached():
    async def count():
        contacts = ContactCounter(reported.extend)
        contacts.count(ContactKey("before.test", 80, "allowed"), 1)
        contacts.begin()
        for number in range(1000):
            contacts.count(ContactKey(f"{number}.test", 80, "refused"), 1)
        contacts.count(ContactKey("a.test", 80, "allowed"), 1, sent=7)
        return contacts.end()

    reported = []
    *listed, others, reached = asyncio.run(count())
    assert (len(listed), others.host, others.connections) == (MAX_LISTED, OTHER_HOSTS, 1000 - MAX_LISTED)
    assert (reached.host, reached.bytes_sent) == ("a.test", 7)
    assert [one.host for one in reported] == ["before.test"]


def test_connections_come_in_a_burst_and_then_at_the_rate():
    pace = RateLimiter(4)
    assert [pace.delay_s(100) for _ in range(6)] == [0, 0, 0, 0, 0.25, 0.5]
    assert [pace.delay_s(1000) for _ in range(5)] == [0, 0, 0, 0, 0.25]


def test_an_agents_large_frame_is_refused_by_its_header():
    async def read():
        ours, theirs = socket.socketpair()
        guest = GuestStream(FrameStream(*await asyncio.open_connection(sock=ours)))
        with theirs:
            theirs.sendall(encode(Frame(Kind.DATA, [bytes(2**16 + 1)]))[:100])
        try:
            await guest.read()
        finally:
            guest.close()

    with pytest.raises(WireError, match="past the limits"):
        asyncio.run(read())
