"""Real clients in real sandboxes. Every server that they aim at was started here, on loopback."""

import asyncio
import hashlib
import json
import random
import shutil
import signal
import socket
import ssl
import subprocess
import zipfile
from types import SimpleNamespace

import pytest
import trustme

from firecell import AsyncSandbox, InvalidRequest, Network, NetworkNotPermitted, Sandbox
from support import TOKEN, Gateway, firecell, stdout_of, wait_for
from support.network import UppercaseHandler, Web, serving
from support.restart import Site

CREDENTIAL = "sk-test-4f9c2b7a1e"
BIG = random.Random(1).randbytes(5_000_000)
MOST_CONNECTIONS = 8

HELPERS = """
import json, os, socket, ssl, urllib.error, urllib.request

def get(url, data=None, **options):
    try:
        with urllib.request.urlopen(url, data, timeout=60, **options) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        return error.read()
    except ConnectionResetError:
        return b"cut"

def dial(name):
    host, port = os.environ[f"FIRECELL_FORWARD_{name}"].split(":")
    return socket.create_connection((host, int(port)), 60)

def answer(connection, data=b""):
    try:
        connection.sendall(data)
        return connection.recv(100).decode() or "closed"
    except ConnectionError:
        return "cut"
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    (folder / "page").write_text("hello")
    (folder / "big").write_bytes(BIG)
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "key").write_text(CREDENTIAL)
    with (
        serving(Web, directory=folder) as web,
        serving(Web, tls, directory=folder) as secure,
        serving(Web, directory=folder) as canary,
        serving(UppercaseHandler) as db,
        socket.socket() as deaf,
    ):
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{deaf.getsockname()[1]}"
        secure.place = f"localhost:{secure.port}"
        common = f'url = "https://{secure.place}"\nmethods = ["POST"]\npaths = ["/echo/*"]\ncredential_file = "key"'
        (config := folder / "firecell.toml").write_text(f"""
            [network]
            allow_private = {[web.place, secure.place, db.place, nowhere]}
            connections_per_sandbox = {MOST_CONNECTIONS}
            connections = {MOST_CONNECTIONS + 1}
            [[upstreams]]
            name = "api"
            ca_file = "ca.pem"
            {common}
            [[upstreams]]
            name = "untrusted"
            {common}
            [[upstreams]]
            name = "theirs"
            tenants = ["another"]
            {common}
        """)
        yield SimpleNamespace(
            folder=folder, config=config, web=web, secure=secure, canary=canary, db=db, nowhere=nowhere
        )
        assert canary.seen == []


@pytest.fixture(scope="module")
def served(backend, world, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("net"), f"--backend={backend}", "--pool=0", f"--config={world.config}") as one:
        yield one
    assert CREDENTIAL not in one.log.read_text()


@pytest.fixture(scope="module")
def shared(served, world):
    with served.sandbox() as sandbox:
        sandbox.files.upload(world.folder / "ca.pem", "ca.pem")
        stdout_of(sandbox, HELPERS)
        yield sandbox


@pytest.fixture
def box(shared):
    yield shared
    shared.set_network()


def value(box, expression):
    return stdout_of(box, f"print({expression})")


def page(box, place):
    """Its text, or else why the proxy refused it."""
    run = box.run(f"print(get('http://{place}/page').decode())", env={"no_proxy": ""})
    return next((one.reason for one in run.network if one.reason), run.stdout.strip())


def outcomes(run):
    return [(f"{one.host}:{one.port}", one.outcome) for one in run.network]


@pytest.mark.on_firecracker
def test_it_is_off_by_default_and_a_refusal_names_the_rule(served, world):
    place = world.canary.place
    with served.sandbox(env={"no_proxy": ""}) as box:
        assert box.info().network == Network()
        run = box.run(f"import urllib.request; urllib.request.urlopen('https://{place}/')")
        assert f'"{place}" in network.allow' in run.error.message
        assert f"--allow-private {place}" in run.error.message
        assert outcomes(run) == [(place, "refused")]
        assert box.run("1").network == []


def test_only_the_named_address_and_port_is_reached_and_only_through_the_proxy(box, world):
    box.set_network(["*:*", world.web.place])
    assert page(box, world.web.place) == "hello"
    for place in (world.canary.place, f"localhost:{world.canary.port}", f"[::ffff:7f00:1]:{world.canary.port}"):
        assert "private address" in page(box, place)
    # The operator permits this one, but a wildcard does not name it.
    assert "private address" in page(box, world.db.place)
    assert box.run(f"socket.create_connection(('127.0.0.1', {world.web.port}))").error.name == "ConnectionRefusedError"


def test_a_policy_that_is_refused_changes_nothing(served, box, world):
    box.set_network([world.web.place])
    with pytest.raises(NetworkNotPermitted, match=f"--allow-private {world.canary.place}"):
        box.set_network([world.canary.place])
    with pytest.raises(NetworkNotPermitted, match=r"on offer: api, untrusted$"):
        served.sandbox(network={"upstreams": ["theirs"]})
    with pytest.raises(InvalidRequest, match="no scheme"):
        box.set_network([f"http://{world.web.place}"])
    assert box.info().network == Network(allow=[world.web.place])


@pytest.mark.on_firecracker
def test_large_bodies_pass_whole_and_their_bytes_are_counted(box, world):
    box.set_network([world.web.place, world.secure.place])
    for url in (f"http://{world.web.place}", f"https://{world.secure.place}"):
        run = box.run(f"""
trust = ssl.create_default_context(cafile="ca.pem")
print(json.loads(get("{url}/echo", get("{url}/big", context=trust), context=trust))["sha256"])
""")
        assert run.stdout.strip() == hashlib.sha256(BIG).hexdigest(), run.error
        (contact,) = run.network
        assert (contact.outcome, contact.connections) == ("allowed", 2)
        assert all(len(BIG) < size < len(BIG) * 1.01 for size in (contact.bytes_sent, contact.bytes_received))


def test_a_server_that_is_down_is_a_failure_and_no_refusal(box, world):
    box.set_network([world.nowhere])
    run = box.run(f"print(get('http://{world.nowhere}/', bytes(3_000_000)))")
    assert "Connection refused" in run.stdout
    assert outcomes(run) == [(world.nowhere, "failed")]


@pytest.mark.parametrize("client", ["requests", "httpx"])
def test_python_clients_need_no_set_up_and_show_a_refusal(box, world, client):
    box.set_network([world.web.place, world.secure.place])
    trust = "'ca.pem'" if client == "requests" else "ssl.create_default_context(cafile='ca.pem')"
    stdout_of(box, f"import {client}")
    for url in (f"http://{world.web.place}", f"https://{world.secure.place}"):
        assert value(box, f"{client}.get('{url}/page', verify={trust}).text") == "hello"
    assert "in network.allow" in box.run(f"{client}.get('https://{world.canary.place}')").error.message


@pytest.mark.on_gvisor
@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("git")), reason="curl and git are not both installed")
def test_curl_and_git_need_no_set_up(box, world):
    git = "git -c user.name=a -c user.email=a@a.test -C repo"
    script = f"git init -q repo && cp page repo && {git} add page && {git} commit -qm a && {git} update-server-info"
    subprocess.run(script, shell=True, check=True, cwd=world.folder)
    box.set_network([world.web.place, world.secure.place])
    assert stdout_of(box, f"!curl -sS --cacert ca.pem https://{world.secure.place}/page") == "hello"
    assert stdout_of(box, f"!git clone -q http://{world.web.place}/repo/.git && cat repo/page") == "hello"
    assert "in network.allow" in box.run(f"!curl -sS https://{world.canary.place}").to_text()


def test_pip_needs_no_set_up(box, world):
    (project := world.folder / "simple/tiny").mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(project / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "WORD = 'installed'")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    box.set_network([world.web.place])
    said = stdout_of(box, f"%pip install --disable-pip-version-check -t . -i http://{world.web.place}/simple tiny")
    assert box.run("import tiny; print(tiny.WORD)").stdout == "installed\n", said


POLL = """
import httpx, requests, socket, subprocess, urllib.request

def failures(url):
    for fetch in (requests.get, httpx.get, urllib.request.urlopen):
        try:
            fetch(url)
        except Exception as error:
            yield type(error).__name__
    yield subprocess.run(["curl", "-so", "/dev/null", url]).returncode
"""


def test_a_local_port_where_nothing_listens_fails_as_on_any_machine(box, world, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    exec(POLL, plain := {})
    expected = str([*plain["failures"](f"http://{world.nowhere}/")])
    stdout_of(box, POLL)
    for allow in ([], ["*:*"], [world.web.place], []):
        box.set_network(allow)
        for host in ("localhost", "0.0.0.0", *([] if world.web.place in allow else ["127.0.0.1"])):
            assert value(box, f"[*failures('http://{host}:{world.canary.port}/')]") == expected, (allow, host)


@pytest.mark.parametrize(
    ("host", "address"),
    [("127.0.0.1", ""), ("127.0.0.2", ""), ("{socket.gethostname()}", ""), ("{socket.gethostname()}", "127.0.1.1")],
)
def test_one_that_is_asked_for_through_the_proxy_fails_until_its_server_is_up(box, world, host, address):
    box.set_network([world.web.place])
    run = box.run(f"""{POLL}
import http.server, threading
url = f"http://{host}:{world.canary.port}/ca.pem"
print(*failures(url))
with http.server.HTTPServer(("{address}", {world.canary.port}), http.server.SimpleHTTPRequestHandler) as own:
    threading.Thread(target=own.handle_request).start()
    print(requests.get(url).status_code)
""")
    assert run.stdout == "ProxyError ReadError ConnectionResetError 56\n200\n", run.error


def test_a_server_in_the_sandbox_is_still_reached_as_localhost(box):
    run = box.run("""
import http.server, threading
with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as own:
    threading.Thread(target=own.serve_forever, args=[0.01]).start()
    pages = [get(f"http://{host}:{own.server_port}/ca.pem?a") for host in ("localhost", "127.0.0.1")]
    with socket.create_connection(("127.0.0.1", 3128)) as tunnel:
        opened = answer(tunnel, f"CONNECT localhost:{own.server_port} HTTP/1.0\\r\\n\\r\\n".encode())
        print(opened.split()[1], answer(tunnel, b"HEAD / HTTP/1.0\\r\\n\\r\\n").split()[1])
    own.shutdown()
print(pages == [open("ca.pem", "rb").read()] * 2)
""")
    assert (run.stdout, run.network) == ("200 200\nTrue\n", []), run.error


def test_a_forward_carries_any_protocol_and_a_half_close(box, world):
    box.set_network(forwards={"db": world.db.place})
    run = box.run(
        "db = dial('DB'); print(answer(db), answer(db, b'abc')); db.shutdown(1); print(db.recv(9)); db.close()"
    )
    assert run.stdout == "hi ABC\nb'bye'\n"
    assert [(one.port, one.bytes_sent, one.bytes_received) for one in run.network] == [(world.db.port, 3, 8)]
    box.restart()
    assert stdout_of(box, f"{HELPERS}\nwith dial('DB') as db: print(answer(db))") == "hi"


def test_narrowing_cuts_a_running_cells_connection_and_spares_the_rest(box, world):
    box.set_network([world.web.place], forwards={"db": world.db.place})
    stdout_of(
        box,
        f"""
kept = socket.create_connection(("127.0.0.1", 3128))
answer(kept, b"CONNECT {world.web.place} HTTP/1.0\\r\\n\\r\\n")
""",
    )
    cell = box.submit("db = dial('DB'); print(answer(db), flush=True); print(answer(db))")
    wait_for(lambda: box.executions.output(cell.id))
    box.set_network([world.web.place])
    run = box.executions.get(cell.id)
    assert run.stdout == "hi\ncut\n"
    assert outcomes(run) == [(world.db.place, "allowed"), (world.db.place, "refused")]
    assert value(box, "answer(kept, b'HEAD /page HTTP/1.0\\r\\n\\r\\n').split()[1], kept.close()") == "200 None"


def test_connections_past_the_limit_are_refused_until_some_close(served, box, world):
    box.set_network([world.web.place], forwards={"db": world.db.place})
    stdout_of(box, f"held = [dial('DB') for _ in range({MOST_CONNECTIONS})]; assert set(map(answer, held)) == {{'hi'}}")
    assert f"has its {MOST_CONNECTIONS} connections open" in page(box, world.web.place)
    with served.sandbox(network=box.info().network) as neighbour:
        assert stdout_of(neighbour, f"{HELPERS}\ndb = dial('DB'); print(answer(db))") == "hi"
        assert "the host has as many" in page(neighbour, world.web.place)
    stdout_of(box, "for one in held: one.close()")
    wait_for(lambda: page(box, world.web.place) == "hello")
    assert value(box, f"{{get('http://{world.web.place}/page') for _ in range(30)}}") == "{b'hello'}"


@pytest.mark.on_firecracker
@pytest.mark.on_gvisor
def test_the_host_adds_the_credential_and_the_sandbox_never_has_it(box, world):
    box.set_network(upstreams=["api", "untrusted"])
    run = box.run("api = os.environ['FIRECELL_UPSTREAM_API']; print(get(api + '/echo/1?a=b', b'row').decode())")
    assert world.secure.seen[-1] == ("POST", "/echo/1?a=b", f"Bearer {CREDENTIAL}")
    assert json.loads(run.stdout)["key"] == "Bearer " + "*" * len(CREDENTIAL)
    assert [(one.upstream, one.port, one.outcome) for one in run.network] == [("api", world.secure.port, "allowed")]
    assert CREDENTIAL not in value(box, "dict(os.environ), open('/proc/self/environ').read()")
    calls = len(world.secure.seen)
    assert "takes only POST" in value(box, "get(api + '/echo/1')")
    assert "only the paths /echo/*" in value(box, "get(api + '/key', b'')")
    assert "not trusted" in value(box, "get(os.environ['FIRECELL_UPSTREAM_UNTRUSTED'] + '/echo/1', b'')")
    assert "private address" in page(box, world.secure.place)
    box.set_network()
    assert 'ask for "api" in network.upstreams' in value(box, "get(api + '/echo/1', b'')")
    assert len(world.secure.seen) == calls


def test_a_sandbox_token_can_only_narrow(served, box, world):
    box.set_network(["*:*", world.web.place])
    token = served.http.post(f"/v1/sandboxes/{box.id}/tokens").json()["token"]
    delegate = Sandbox.connect(box.id, served.url, token)
    for wider in ({"allow": [world.db.place]}, {"forwards": {"db": world.db.place}}, {"upstreams": ["api"]}):
        with pytest.raises(NetworkNotPermitted, match="only narrow"):
            delegate.set_network(**wider)
    delegate.set_network([world.web.place])
    assert box.info().network == Network(allow=[world.web.place])


def test_snapshots_keep_the_policy_of_today_and_copies_get_no_more(served, world):
    forwards = {"db": world.db.place}
    with served.sandbox(network={"allow": [world.web.place], "forwards": forwards}) as box:
        stdout_of(box, HELPERS)
        # A connection is open while the snapshot is taken.
        stdout_of(box, "import sys; sys.held = dial('DB'); assert answer(sys.held) == 'hi'")
        wide = box.checkpoint(accept_loss=True)
        assert page(box, world.web.place) == "hello"
        box.pause()
        box.set_network(forwards=forwards)
        assert value(box, "answer(dial('DB'))") == "hi"
        box.rollback(wide)
        (child,) = box.fork(accept_loss=True)
        with child, served.sandbox(checkpoint=wide) as copy:
            for one in (box, child, copy):
                assert one.info().network == Network(forwards=forwards)
                assert "in network.allow" in page(one, world.web.place)
                assert value(one, "answer(dial('DB'))") == "hi"
    with pytest.raises(NetworkNotPermitted, match="the checkpoint"):
        served.sandbox(checkpoint=wide, network={"allow": [world.web.place]})


def test_a_policy_outlasts_its_gateway_within_what_the_next_permits(backend, world, tmp_path):
    both = [f"--allow-private={world.web.place}", f"--allow-private={world.db.place}"]
    with Site(tmp_path, backend) as site:
        site.start(*both)
        box = site.create(network={"allow": [world.web.place, "*:*"]})
        site.run(box, HELPERS)
        saved = site.ask("POST", f"sandboxes/{box}/checkpoints")["id"]
        site.ask("PUT", f"sandboxes/{box}/network", allow=[world.web.place], forwards={"db": world.db.place})
        site.restart(both[1])
        assert site.ask("POST", "sandboxes", checkpoint=saved)["network"]["allow"] == [world.web.place]
        assert site.value(box, "answer(dial('DB'))") == "hi"
        assert "--allow-private" in site.run(box, f"get('http://{world.web.place}/page')")["network"][0]["reason"]
        site.ask("DELETE", f"sandboxes/{box}")


def test_a_gateway_that_stops_during_a_cell_keeps_its_contacts_in_the_trail(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        site.start("--on-stop=leave")
        site.run(box := site.create(), HELPERS)
        site.submit(box, "get('http://early.invalid/'); open('asked', 'w').close(); __import__('time').sleep(60)")
        wait_for(lambda: site.http.get(f"/v1/sandboxes/{box}/files/asked").is_success)
        site.stop(signal.SIGTERM)
        site.start()
        entries = site.ask("GET", f"sandboxes/{box}/audit")["entries"]
        assert [one["host"] for entry in entries for one in entry["network"]] == ["early.invalid"]
        site.ask("DELETE", f"sandboxes/{box}")


def test_the_async_sdk_sets_a_policy_embedded_and_remote(backend, served, world, monkeypatch):
    async def fetch(**where):
        async with AsyncSandbox(**where, network=Network(upstreams=["api"])) as box:
            await box.set_network([world.web.place])
            run = await box.run(f"{HELPERS}\nprint(get('http://{world.web.place}/page'))")
        assert run.status == "ok", run
        return run.stdout

    monkeypatch.setenv("FIRECELL_CONFIG", str(world.config))
    assert asyncio.run(fetch(backend=backend)) == asyncio.run(fetch(url=served.url, token=TOKEN)) == "b'hello'\n"


def test_run_takes_rules(served, world, tmp_path):
    code = f"{HELPERS}\nprint(get('http://{world.web.place}/page')); _ = get('http://{world.canary.place}/')"
    remote = {"FIRECELL_URL": served.url, "FIRECELL_TOKEN": TOKEN}
    done = firecell("run", "--allow", world.web.place, "-c", code, cwd=tmp_path, env=remote)
    assert (done.returncode, done.stdout) == (0, "b'hello'\n")
    assert f"Network: {world.canary.place} is a private address" in done.stderr
