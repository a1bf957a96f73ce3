"""Keys, what one tenant can learn of another, and tokens for a single sandbox."""

import asyncio
import json
import socket
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from firecell import AsyncKeys, AsyncSandbox, Forbidden, InvalidRequest, KeyNotFound, Keys, Sandbox, Unauthorized
from firecell._models.callers import Caller
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Call, Route
from support import TOKEN, firecell, stdout_of, wait_for
from support.jupyter import Client, text_of
from support.tenant import SECRET, ask, assert_hidden, client, handshake, made, new_key, populated, registered_routes

# To add to this is to let a sub-agent do more. docs/operations/tenants.md has the list too.
OPEN_TO_A_SANDBOX_TOKEN = """
    health openapi describe_backend list_sandboxes get_sandbox interrupt_cell restart_kernel resume
    run_cell list_executions get_execution follow_execution get_output get_notebook
    get_usage stat_file write_file read_file delete_file move_file list_folder make_folder pack_folder unpack_archive
    list_variables page_table download_table set_network
    make_link list_links revoke_link install_packages
    get_port head_port post_port put_port patch_port delete_port options_port
    run_command list_commands get_command await_command follow_command write_stdin signal_command resize_terminal
    watch_folder
    e2b_health e2b_read_file e2b_write_files e2b_execute e2b_create_context e2b_list_contexts e2b_restart_context
    e2b_remove_context e2b_start e2b_follow e2b_stream_input e2b_list_processes e2b_send_input e2b_send_signal
    e2b_close_stdin e2b_resize e2b_stat e2b_make_dir e2b_move e2b_list_dir e2b_remove e2b_watch_dir e2b_create_watcher
    e2b_get_watcher_events e2b_remove_watcher
    create_context list_contexts get_context interrupt_context restart_context remove_context
    list_specs get_spec get_logo list_kernels start_kernel get_kernel shut_down interrupt restart
"""


@pytest.fixture(scope="module")
def acme(gateway):
    """A tenant with a populated sandbox, and a second one."""
    token = new_key(gateway, "acme")["token"]
    with client(gateway, token) as http, Sandbox(gateway.url, token) as other:
        names = populated(http)
        yield SimpleNamespace(token=token, http=http, names=names, path=f"/v1/sandboxes/{names['id']}", other=other)
        http.delete(f"/v1/checkpoints/{names['checkpoint']}")
        http.delete(f"/v1/sandboxes/{names['id']}")


def assert_untouched(acme):
    assert made(acme.http.get(acme.path))["state"] == "running"
    assert [cell["id"] for cell in made(acme.http.get(f"{acme.path}/executions"))] == [acme.names["execution"]]
    assert acme.http.get(f"{acme.path}/files/secret.txt").text == SECRET
    assert [one["id"] for one in made(acme.http.get(f"{acme.path}/checkpoints"))] == [acme.names["checkpoint"]]
    assert [one["id"] for one in made(acme.http.get(f"{acme.path}/tokens"))] == [acme.names["key"]]


def test_no_route_shows_a_tenant_anothers_things(gateway, acme):
    assert_hidden(gateway, new_key(gateway, "rival")["token"], acme.names)
    assert_untouched(acme)


def test_no_route_shows_a_sandbox_token_its_tenants_other_things(gateway, acme):
    assert_hidden(gateway, acme.other.tokens.create().token, acme.names)
    assert_untouched(acme)


def test_the_walk_fails_for_a_key_that_does_reach_them(gateway, acme):
    listing = [route for route in registered_routes() if route.action.__name__ == "list_sandboxes"]
    with mock.patch("support.tenant.registered_routes", return_value=listing), pytest.raises(AssertionError):
        assert_hidden(gateway, new_key(gateway, "acme")["token"], acme.names)


def test_the_operator_reaches_every_tenant_and_a_fork_stays_its_tenants(gateway, acme):
    with Sandbox.connect(acme.other.id, gateway.url, TOKEN).fork()[0] as child:
        assert child.info().tenant == "acme"
        assert Sandbox.connect(child.id, gateway.url, acme.token).info().id == child.id
        assert_hidden(gateway, acme.other.tokens.create().token, {**acme.names, "id": child.id})


def test_a_new_route_is_closed_until_it_is_opened_and_then_has_no_manager():
    assert Route("GET", "/v1/new", "A route that nobody has thought about", mock.Mock()).audience is Audience.OPERATOR
    call = Call(mock.Mock(), mock.Mock(), mock.Mock(caller=Caller(tenant="acme", key="fck0")), {}, mock.Mock(), None)
    with pytest.raises(Forbidden):
        _ = call.manager


def test_a_sandbox_token_is_refused_all_but_the_listed_routes_of_its_own_sandbox(gateway, acme):
    token = made(acme.http.post(f"{acme.path}/tokens"))
    routes, listed = registered_routes(), set(OPEN_TO_A_SANDBOX_TOKEN.split())
    assert listed <= {route.action.__name__ for route in routes}
    with client(gateway, token["token"]) as http:
        for route in routes:
            if route.action.__name__ not in listed:
                assert ask(http, route, acme.names).status_code == 403, (route.method, route.path)
        assert http.post("/api/kernels").status_code == 403
        wider = {"allow": ["host.invalid"]}
        assert [one.put(f"{acme.path}/network", json=wider).status_code for one in (http, acme.http)] == [403, 200]
        assert made(http.put(f"{acme.path}/network", json={}))["network"]["allow"] == []
        assert [one["id"] for one in made(http.get("/v1/sandboxes"))] == [acme.names["id"]]
    acme.http.delete(f"{acme.path}/tokens/{token['id']}")
    assert_untouched(acme)


def test_a_sub_agent_works_in_its_sandbox_and_cannot_end_it(gateway, acme):
    kernel = made(acme.http.post("/api/kernels"))
    owner = Sandbox.connect(kernel["sandbox_id"], gateway.url, acme.token)
    token = owner.tokens.create(name="helper")
    assert token.token not in repr(token)
    box = Sandbox.connect(owner.id, gateway.url, token.token)
    box.files.write("n.txt", "6")
    assert stdout_of(box, "n = int(open('n.txt').read()) * 7; print(n)") == "42"
    with Client(gateway, kernel["id"], token=token.token) as jupyter:
        assert text_of(jupyter.run("print(n)")) == "42\n"
    with client(gateway, token.token) as http:
        assert http.delete(f"/api/kernels/{kernel['id']}").status_code == 204
    with pytest.raises(Forbidden, match="owner"):
        box.close()
    assert stdout_of(owner, "print(n)") == "42"
    owner.close()
    with pytest.raises(Unauthorized):
        box.info()
    assert_hidden(gateway, new_key(gateway, "rival")["token"], {**acme.names, "id": owner.id, "kernel": kernel["id"]})


def test_a_session_id_does_not_take_over_another_keys_session(gateway, acme):
    kernel = acme.other.info().kernel_id
    with Client(gateway, kernel, session="same", token=acme.token) as owner:
        owner.run("1")
        with Client(gateway, kernel, session="same", token=acme.other.tokens.create().token) as helper:
            helper.run("2")
            assert made(acme.http.get(f"/api/kernels/{kernel}"))["connections"] == 2


@pytest.mark.parametrize("user", ["the key", "a token that it made"])
def test_revoking_a_key_ends_all_that_is_open(gateway, acme, user):
    key, box = new_key(gateway, "acme"), acme.other
    token = (
        key["token"] if user == "the key" else Sandbox.connect(box.id, gateway.url, key["token"]).tokens.create().token
    )
    path, kernel = f"/v1/sandboxes/{box.id}", box.info().kernel_id
    cell = {"code": "import time; print('begun', flush=True); time.sleep(60)"}

    def begin(head):
        connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)
        connection.sendall(f"{head}\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
        return connection

    with (
        client(gateway, token) as http,
        Client(gateway, kernel, token=token) as jupyter,
        http.stream("POST", f"{path}/executions", json=cell, headers={"Accept": "application/x-ndjson"}) as stream,
        begin(f"GET {path}/executions/{stream.headers['Execution-Id']}?wait=true HTTP/1.1") as waiting,
        begin(f"PUT {path}/files/half.txt HTTP/1.1\r\nContent-Length: 10") as upload,
    ):
        lines = stream.iter_lines()
        assert "begun" in next(lines)
        assert gateway.http.delete(f"/v1/keys/{key['id']}").status_code == 204
        upload.sendall(b"0123456789")
        assert [one.recv(12) for one in (waiting, upload)] == [b"HTTP/1.1 401"] * 2
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)
        with pytest.raises(ConnectionClosed, match=r"1008.*revoked"):
            jupyter.until("no such message")
        assert http.get(path).status_code == handshake(gateway, token, kernel)[0] == 401
    box.interrupt()
    assert box.executions.get(stream.headers["Execution-Id"]).status == "interrupted"
    assert "half.txt" not in [entry.path for entry in box.files.list()]
    assert key["id"] not in [one.made_by for one in box.tokens.list()]


def test_a_client_that_ignores_the_close_runs_nothing_more(gateway, acme):
    token = acme.other.tokens.create()
    with Client(gateway, acme.other.info().kernel_id, token=token.token) as jupyter:
        jupyter.run("late = False")
        message = json.dumps(jupyter.message("execute_request", {"code": "late = True"})).encode()
        # The library's own reader would answer the close.
        with jupyter.socket.protocol_mutex:
            acme.other.tokens.revoke(token)
            jupyter.socket.socket.sendall(b"\x81\xfe" + len(message).to_bytes(2) + bytes(4) + message)
            acme.other.run("pass")
            assert stdout_of(acme.other, "print(late)") == "False"


def test_a_token_expires_with_its_open_websocket(gateway, acme):
    kernel, token = acme.other.info().kernel_id, acme.other.tokens.create(ttl=2)
    with Client(gateway, kernel, token=token.token) as jupyter, pytest.raises(ConnectionClosed, match="expired"):
        jupyter.until("no such message")
    assert handshake(gateway, token.token, kernel)[0] == 401
    wait_for(lambda: token.id not in [one.id for one in acme.other.tokens.list()])


def test_a_token_lasts_no_longer_than_the_key_that_made_it(gateway, acme):
    key = Keys(gateway.url, TOKEN).create("acme", ttl=600)
    assert Sandbox.connect(acme.other.id, gateway.url, key.token).tokens.create(ttl=6000).expires_at == key.expires_at


def test_only_the_whole_token_is_accepted_and_only_its_hash_is_kept(gateway):
    key = new_key(gateway, "hashed")
    token, secret = key["token"], key["token"].partition("_")[2]
    other = new_key(gateway, "hashed")["id"]
    for wrong in (key["id"], secret, token[:-1], f"{token}0", f"{other}_{secret}", token.upper()):
        with client(gateway, wrong) as http:
            assert http.get("/v1/sandboxes").status_code == 401
    stored = b"".join(file.read_bytes() for file in [*gateway.data_dir.glob("kept/store.*"), gateway.log])
    assert key["id"].encode() in stored
    assert secret.encode() not in stored + gateway.http.get("/v1/keys").content


@pytest.mark.parametrize("tenant", ["", "default", "Acme", "a b", "acme\n", "a" * 64, "-a"])
def test_a_tenants_name_is_checked(gateway, tenant):
    with pytest.raises(InvalidRequest, match="tenant"):
        Keys(gateway.url, TOKEN).create(tenant)


def test_keys_and_tokens_with_asyncio(gateway, acme):
    async def use():
        keys = AsyncKeys(gateway.url, TOKEN)
        key = await keys.create("asynchronous", name="ci", ttl=600)
        assert [(one.id, one.name) for one in await keys.list("asynchronous")] == [(key.id, "ci")]
        await keys.revoke(key.token)
        with pytest.raises(KeyNotFound):
            await keys.revoke(key)
        box = await AsyncSandbox.connect(acme.other.id, gateway.url, acme.token)
        token = await box.tokens.create()
        assert token.id in [one.id for one in await box.tokens.list()]
        await box.tokens.revoke(token)
        with pytest.raises(Unauthorized):
            await AsyncSandbox.connect(box.id, gateway.url, token.token)

    asyncio.run(use())


def test_an_embedded_sandbox_has_no_tokens(box):
    with pytest.raises(InvalidRequest, match="gateway"):
        box.tokens.create()


def test_the_key_command(gateway, tmp_path):
    def key(*arguments, token=TOKEN):
        return firecell("key", *arguments, cwd=tmp_path, env={"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": token})

    token = key("create", "shell", "--name", "two\nlines\x1b[31m").stdout.strip()
    (listed,) = json.loads(key("list", "shell", "--json").stdout)
    _, row = key("list", "shell").stdout.splitlines()
    assert (row.split()[:2], row.split()[3:]) == ([listed["id"], "shell"], ["never", "two", "lines"])
    refused = key("list", token=token)
    assert (refused.returncode, refused.stderr) == (3, "firecell: only the operator's token may do this\n")
    assert json.loads(key("revoke", listed["id"], "--json").stdout) == {"revoked": listed["id"]}
    assert Keys(gateway.url, TOKEN).list("shell") == []
