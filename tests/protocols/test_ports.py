"""Programs that reach a server in a sandbox: with a token, by a link's path, and by the port's own host name."""

import asyncio
import datetime
import hashlib
import random
from unittest import mock
from urllib.parse import unquote, urlsplit

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed

from firecell import AsyncSandbox, Forbidden, InvalidRequest, KeyNotFound, Keys, Sandbox
from firecell._config import load_config
from firecell._ingress.headers import PathHeaderPolicy
from firecell._sandbox.ports import PortConnector
from firecell_guest._wire.network import PROXY_PORT
from support import TOKEN, wait_for
from support.ports import PortClient, secret_of
from support.programs.port_app import PORT, RAW_PORT, start_in

BIG = random.Random(1).randbytes(3_000_000)


@pytest.fixture(scope="module")
def served(gateway):
    with gateway.sandbox() as box:
        yield start_in(box)


@pytest.fixture(scope="module")
def embedded(backend):
    with Sandbox(backend=backend) as box:
        yield start_in(box)


@pytest.fixture(params=["token", "path", "host", "embedded path", "embedded host"])
def client_for(request, backend):
    box = request.getfixturevalue("embedded" if "embedded" in request.param else "served")

    def client_for(port=PORT):
        if request.param == "token":
            return PortClient.by_token(request.getfixturevalue("gateway"), box.id, port)
        link = box.ports.link(port)
        return PortClient(link.direct_url) if "path" in request.param else PortClient.by_cookie(link)

    return client_for


def test_a_new_sandbox_listens_on_no_port_but_its_proxys(new_box):
    with new_box() as box:
        rows = box.run("import pathlib; print(pathlib.Path('/proc/net/tcp').read_text())").stdout.splitlines()[1:-1]
    assert [int(row.split()[1].partition(":")[2], 16) for row in rows] == [PROXY_PORT]


def test_requests_and_replies_pass_whole(client_for):
    http = client_for().http
    told = http.delete("/echo/a%2Fb%20c?x=%26&x=2&&y").json()
    assert (told["method"], told["uri"]) == ("DELETE", "/echo/a%2Fb%20c?x=%26&x=2&&y")
    for body in (BIG, iter([BIG[:10], BIG[10:]])):
        assert http.put("/echo", content=body).json()["sha256"] == hashlib.sha256(BIG).hexdigest()
    page, head, missing = http.get("/"), http.head("/"), http.get("/v1/sandboxes")
    assert (page.headers["Content-Type"], page.headers["Firecell-Port"]) == ("text/html", str(PORT))
    assert (head.headers["Content-Length"], head.content) == (str(len(page.content)), b"")
    assert (missing.status_code, missing.text) == (404, "missing")
    assert http.get("/", headers={"If-None-Match": page.headers["ETag"]}).status_code == 304
    with http.stream("GET", "/events") as events:
        assert next(lines := events.iter_lines()) == "first"
        http.post("/state")
        assert list(lines) == ["second"]


def test_a_websocket_carries_both_ways_and_closes_with_its_reason(client_for):
    port_client = client_for()
    with port_client.socket(
        "/socket?careful", subprotocols=["a", "b"], origin=f"http://{port_client.parts.netloc}"
    ) as line:
        assert line.subprotocol == "b"
        for message in ("é", BIG):
            line.send(message)
            assert line.recv(60) == message.upper()
        line.send("close")
        with pytest.raises(ConnectionClosed, match=r"4001 .* as asked"):
            line.recv(60)


def test_a_client_that_reads_nothing_holds_the_server_back_and_its_leaving_ends_the_reply(client_for):
    http, seen = client_for().http, []

    def has_stalled():
        seen.append(http.get("/state").json()["flooded"])
        return len(seen) > 3 and seen[-1] == seen[-4]

    with http.stream("GET", "/flood"):
        wait_for(has_stalled)
        assert seen[-1] < 2**26
    wait_for(lambda: not http.get("/state").json()["flooding"])


def test_a_hostile_reply_is_refused_or_visibly_cut(client_for):
    http, ok = client_for(RAW_PORT).http, b"HTTP/1.1 200 OK\r\n"
    for reply in (
        b"",
        b"SSH-2.0\r\n\r\n",
        b"HTTP/1.1 999 No\r\n\r\n",
        b"HTTP/1.1 101 Unasked\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n",
        b"HTTP/1.1 103 Again\r\n\r\n" * 50 + ok + b"\r\n",
        ok + b"X-A: b\r\n" * 300 + b"\r\n",
        ok + b"X-A: " + b"b" * 70_000 + b"\r\n\r\n",
        ok + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    ):
        assert http.post("/", content=reply).json()["code"] == "port-unreachable", reply[:40]
    for cut in (b"Content-Length: 9\r\n\r\nab", b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"):
        with pytest.raises(httpx.TransportError):
            http.post("/", content=ok + cut)
    smuggled = http.post(
        "/", content=ok + b"X-A: \x01\r\nFirecell-Port: 1\r\nContent-Length: 2\r\n\r\nab" + ok + b"\r\n"
    )
    assert (smuggled.text, smuggled.headers["Firecell-Port"], smuggled.headers.get("X-A")) == ("ab", "8001", None)
    assert http.post("/", content=ok + b"Set-Cookie: a=b ; Domain=localhost\r\n\r\n").status_code == 200
    assert http.post("/", content=b"HTTP/1.0 200 OK\r\n\r\nto the end").text == "to the end"
    assert http.post("/", content=b"HTTP/1.1 204 \r\nContent-Length: 5\r\n\r\n").status_code == 204


def test_no_credential_reaches_the_guest_and_the_apps_own_do_on_its_own_origin(gateway, served):
    link = served.ports.link(PORT)
    sent = {"X-API-Key": TOKEN, "Referer": f"{gateway.url}/?token={TOKEN}", "E2B-Traffic-Access-Token": "e2b-token"}
    sent |= {"X-Forwarded-Access-Token": "proxys-token", "X-App": "kept"}
    cookies = f"session=apps-token; other={TOKEN}; firecell-link={secret_of(link)}"
    for port_client in (
        PortClient.by_token(gateway, served.id),
        PortClient(link.direct_url, Authorization="Basic proxys-token"),
    ):
        told = port_client.http.get("/echo", headers={**sent, "Cookie": cookies})
        assert told.json()["headers"]["x-app"] == "kept"
        assert not any(secret in told.text for secret in ("-token", secret_of(link)))
    for authorization, seen in ((f"Bearer {TOKEN}", None), ("Bearer apps", "Bearer apps")):
        headers = {**sent, "Cookie": cookies, "Authorization": authorization}
        told = PortClient(link.url).http.get(f"/echo?a=1&firecell_link={secret_of(link)}&b", headers=headers).json()
        assert (told["uri"], told["headers"].pop("cookie")) == ("/echo?a=1&b", "session=apps-token")
        assert told["headers"].get("authorization") == seen
        assert not any(secret in str(told) for secret in ("-token", secret_of(link)))


def test_a_reply_on_the_gateways_origin_can_neither_run_there_nor_leave_anything(gateway, served):
    port_client = PortClient.by_token(gateway, served.id)
    lasting = ["Set-Cookie", "Service-Worker-Allowed", "Clear-Site-Data", "Refresh", "WWW-Authenticate", "Alt-Svc"]
    lasting += ["Strict-Transport-Security", "X-Accel-Redirect", "Access-Control-Allow-Origin", "Link"]
    reply = port_client.replying(
        *((name, "x") for name in [*lasting, "X-Total"]), ("Content-Security-Policy", "img-src *")
    )
    assert [name for name in [*lasting, "X-Total"] if name in reply.headers] == ["X-Total"]
    own, ours = reply.headers.get_list("Content-Security-Policy")
    assert (own, ours.split()[0], "allow-same-origin" in ours) == ("img-src *", "sandbox", False)
    assert port_client.http.get("/app.js", headers={"Service-Worker": "script"}).status_code == 403
    for location, passed in {
        "/v1/keys": f"{port_client.prefix}/v1/keys",
        "../../next?a=b": f"{port_client.prefix}/next?a=b",
        f"http://localhost:{PORT}": f"{port_client.prefix}/",
        f"{gateway.url}/v1/keys": None,
        "/%2e%2e/%2e%2e/files/x": None,
    }.items():
        assert port_client.replying(("Location", location), status=307).headers.get("Location") == passed


@given(st.lists(st.sampled_from([*"/\\.?#@:;[ \ta", "..", "%2e", "%2F", "//", "http:", "localhost:80"])).map("".join))
def test_no_redirect_leads_out_of_the_apps_path(location):
    fields = dict(PathHeaderPolicy(80, "/app", lambda _: False).response_headers([("Location", location)], "/a/b"))
    if passed := fields.get("Location"):
        followed = httpx.URL("http://gateway.test/app/a/b").join(passed)
        assert (followed.host, followed.path[:5]) == ("gateway.test", "/app/")
        assert ".." not in unquote(urlsplit(passed).path).replace("\\", "/").split("/")


@pytest.mark.on_firecracker
def test_a_link_opens_one_port_and_nothing_else(gateway, served):
    link = served.ports.link(PORT, name="demo")
    secret = secret_of(link)
    assert link.url == f"http://{PORT}-{served.id}.localhost:{gateway.port}/?firecell_link={secret}"
    assert secret not in repr(link) + gateway.log.read_text() + repr(served.audit()) + repr(served.ports.links())
    assert (served.ports.links()[-1].name, served.tokens.list()) == ("demo", [])
    assert gateway.http.get("/v1/sandboxes", headers={"Authorization": f"Bearer {secret}"}).status_code == 401
    assert PortClient.by_token(gateway, served.id, token=secret).http.get("/").status_code == 401
    assert PortClient(link.direct_url.replace(secret, TOKEN)).http.get("/").status_code == 401
    rival = Keys(gateway.url, TOKEN).create("rival").token
    assert PortClient(link.url, Authorization=f"Bearer {rival}").http.get("/").status_code == 404
    assert PortClient(link.url, Authorization=f"Bearer {TOKEN}").http.get("/v1/sandboxes").text == "missing"
    for elsewhere in (f"{RAW_PORT}-{served.id}", f"{PORT}-sb{'0' * 20}"):
        port_client = PortClient(link.url.replace(f"{PORT}-{served.id}", elsewhere), Cookie=f"firecell-link={secret}")
        assert port_client.http.get("/", params={"firecell_link": secret}).status_code == 401
    entry = PortClient(link.url).http.get(f"/a?b=c&firecell_link={secret}", headers={"Accept": "text/html"})
    assert (entry.status_code, entry.headers["Location"]) == (303, f"{link.url.partition('?')[0]}a?b=c")
    remote = gateway.http.post(
        f"/v1/sandboxes/{served.id}/links", json={"port": 1}, headers={"Host": "far.test"}
    ).json()
    assert remote["url"] == remote["direct_url"]


def test_a_link_ends_with_its_time_its_revocation_or_its_key_and_cuts_what_is_open(gateway, embedded):
    keys = Keys(gateway.url, TOKEN)
    key = keys.create("acme", ttl=600)
    box = start_in(Sandbox(gateway.url, key.token))
    token = box.tokens.create()
    helper = Sandbox.connect(box.id, gateway.url, token.token)
    owners, helpers, last = box.ports.link(PORT), helper.ports.link(PORT), box.ports.link(PORT, ttl=9000)
    assert (last.expires_at, [one.id for one in helper.ports.links()]) == (key.expires_at, [helpers.id])
    with pytest.raises(KeyNotFound):
        helper.ports.revoke(owners)
    brief = PortClient(box.ports.link(PORT, ttl=0.1).direct_url)
    wait_for(lambda: brief.http.get("/").status_code == 401)
    local = embedded.ports.link(PORT)
    for link, end in (
        (local, lambda: embedded.ports.revoke(local)),
        (owners, lambda: box.ports.revoke(owners.id)),
        (helpers, lambda: box.tokens.revoke(token)),
        (last, lambda: keys.revoke(key)),
    ):
        port_client = PortClient.by_cookie(link)
        with port_client.socket() as line, port_client.http.stream("GET", "/events") as events:
            end()
            with pytest.raises(ConnectionClosed):
                line.recv(60)
            with pytest.raises(httpx.TransportError):
                events.read()
        assert port_client.http.get("/").status_code == 401
    gateway.http.delete(f"/v1/sandboxes/{box.id}")


def test_requests_share_an_entry_in_the_trail(served):
    link = served.ports.link(PORT)
    for path in ("/style.css", "/echo?password=x", "/style.css"):
        PortClient(link.direct_url).http.get(path)
    (entry,) = [entry for entry in served.audit() if entry.caller and entry.caller.key == link.id]
    assert (entry.event, entry.caller.protocol, entry.details["requests"]) == ("port", "port", 3)
    assert (entry.details["port"], entry.details["paths"]) == (PORT, ["GET /style.css", "GET /echo"])
    assert min(entry.details["bytes_sent"], entry.details["bytes_received"]) > 100


def test_bad_ports_are_refused_with_the_cause(gateway, served):
    async def make(port):
        box = await AsyncSandbox.connect(served.id, gateway.url, TOKEN)
        await box.ports.revoke(link := await box.ports.link(port, ttl=60))
        return link.expires_at - link.created_at, link.id in [one.id for one in await box.ports.links()]

    assert asyncio.run(make(1)) == (datetime.timedelta(seconds=60), False)
    with pytest.raises(InvalidRequest, match="65535"):
        asyncio.run(make(65_536))
    with pytest.raises(Forbidden, match="leads out"):
        asyncio.run(make(PROXY_PORT))
    for port, status in {"0": 400, "http": 400, "70000": 400, PROXY_PORT: 403, 8002: 502}.items():
        refusal = PortClient.by_token(gateway, served.id, port).http.get("/")
        assert (refusal.status_code, "port" in refusal.json()["detail"]) == (status, True)
        assert "Firecell-Port" not in refusal.headers


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("[ports]\nenabled = false", "ports.enabled"), ("[[hooks.before]]\ncommand = ['false']", "allow_uninspected")],
)
def test_the_operator_or_a_hook_closes_the_ports(settings, cause, tmp_path):
    (config := tmp_path / "firecell.toml").write_text(settings)
    ports = PortConnector(mock.Mock(), mock.Mock(), load_config(config))
    with pytest.raises(Forbidden, match=cause):
        asyncio.run(ports.connection(PORT, "GET /").__aenter__())
