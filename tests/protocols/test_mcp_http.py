"""`firecell mcp --http`: who gets in, and the sandboxes of its sessions."""

import contextlib
import os
import re
import subprocess

import httpx
import psutil
import pytest

from support import TOKEN, firecell, wait_for
from support.docs import examples
from support.mcp import PATH, connected, has_begun, manuals_entry, sandboxes_of_mcp

pytestmark = pytest.mark.process_only

HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}},
}


@contextlib.contextmanager
def serving(script, folder, gateway):
    """Yield its process and what it has printed."""
    log = folder / "mcp.log"
    environment = {**os.environ, "PATH": PATH, "FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}
    with log.open("wb") as output, subprocess.Popen(["bash", "-c", script], env=environment, stderr=output) as server:
        try:
            wait_for(lambda: "/mcp\n" in log.read_text() or server.poll() is not None, 90)
            assert server.poll() is None, log.read_text()
            yield server, log.read_text()
        finally:
            server.terminate()
    assert (server.returncode, "Traceback" in log.read_text()) == (0, False), log.read_text()


def entry_for(said, token="YOUR-TOKEN"):
    return manuals_entry(2, **{"8890": re.search(r":(\d+)/mcp", said)[1], "YOUR-TOKEN": token})


@pytest.fixture(scope="module")
def served(gateway, tmp_path_factory):
    (script,) = examples("docs/clients/mcp.md", "sh")
    script = script.replace("8890", "0 --max-sandboxes 2 --hostname cells.example.com")
    with serving(script, tmp_path_factory.mktemp("mcp"), gateway) as (server, said):
        yield server, entry_for(said)


def count_on(gateway):
    return len(sandboxes_of_mcp(gateway))


def checkpoints_on(gateway):
    return sum(one["name"] == "by-http" for one in gateway.http.get("/v1/checkpoints").json())


def test_the_manuals_lines_reach_the_server(served):
    server, entry = served
    listening = [one for one in psutil.Process(server.pid).net_connections() if one.status == "LISTEN"]
    assert [one.laddr.ip for one in listening] == ["127.0.0.1"]
    with connected(entry) as client:
        client.said("run_code", code="answer = 6 * 7")
        assert client.said("run_code", code="answer") == "42"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Authorization": "bearer YOUR-TOKEN", "Host": "cells.example.com"}, 200),
        ({"Origin": "http://localhost:6274"}, 200),
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer YOUR-TOKE"}, 401),
        ({"Authorization": f"Bearer {TOKEN}"}, 401),
        ({"Authorization": b"Bearer \xe9"}, 401),
        ({"Host": "rebound.example.com"}, 421),
        ({"Host": "localhost.example.com:8890"}, 421),
        ({"Origin": "http://rebound.example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Mcp-Session-Id": "0" * 32}, 404),
    ],
)
def test_a_request_needs_the_token_and_a_known_name(served, gateway, headers, status):
    _, entry = served
    headers = {**entry["headers"], "Accept": "application/json, text/event-stream", **headers}
    assert httpx.post(entry["url"], json=HELLO, headers=headers, trust_env=False, timeout=60).status_code == status
    assert count_on(gateway) == 0


def test_a_version_without_sessions_gets_the_error_on_which_clients_fall_back(served):
    _, entry = served
    headers = {**entry["headers"], "Mcp-Protocol-Version": "2026-07-28"}
    probe = {"jsonrpc": "2.0", "id": 1, "method": "server/discover", "params": {}}
    reply = httpx.post(entry["url"], json=probe, headers=headers, trust_env=False, timeout=60)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], "2025-11-25" in error["data"]["supported"]) == (400, -32600, True)


def test_each_session_has_its_own_sandbox_within_a_bound(served, gateway):
    _, entry = served
    with connected(entry) as first, connected(entry) as third:
        first.said("write_file", path="mine", content="first")
        with connected(entry, mode="legacy") as second:
            second.said("read_file", path="mine", is_error=True)
            second.said("checkpoint", name="by-http")
            assert "all 2 of this server's sandboxes" in third.said("run_code", code="1", is_error=True)
        assert (count_on(gateway), checkpoints_on(gateway)) == (1, 0)
        assert (third.said("run_code", code="1"), first.said("read_file", path="mine")) == ("1", "first")
    assert count_on(gateway) == 0


def test_cancelling_interrupts_the_cell(served, gateway):
    code = "import time\ntry:\n    open('begun', 'w').close(); time.sleep(200)\nexcept KeyboardInterrupt: heard = True"
    with connected(served[1]) as client:
        running = client.begin("run_code", code=code)
        (sandbox,) = wait_for(lambda: sandboxes_of_mcp(gateway))
        wait_for(lambda: has_begun(gateway, sandbox))
        running.cancel()
        assert client.said("run_code", code="heard") == "True"


def test_an_idle_sandbox_ends_and_its_client_is_told(gateway, tmp_path):
    with serving("firecell mcp --http --port 0 --idle 1", tmp_path, gateway) as (_, said):
        entry = entry_for(said, token=re.search(r"the token is (\S+)", said)[1])
        with connected(entry) as client:
            assert client.said("run_code", code="import time; time.sleep(1.2); 'not idle'") == "'not idle'"
            wait_for(lambda: count_on(gateway) == 0)
            assert "it was not used for 1 s" in client.said("run_code", code="1", is_error=True)
            assert client.said("run_code", code="'time' in dir()") == "False"


def test_a_stop_ends_the_sandboxes_of_open_sessions(gateway, tmp_path):
    with serving("FIRECELL_MCP_TOKEN=YOUR-TOKEN firecell mcp --http --port 0", tmp_path, gateway) as (_, said):
        entry = entry_for(said)
        headers = {**entry["headers"], "Accept": "application/json, text/event-stream"}
        with httpx.Client(headers=headers, trust_env=False, timeout=60) as http:
            http.headers["Mcp-Session-Id"] = http.post(entry["url"], json=HELLO).headers["Mcp-Session-Id"]
            call = {"name": "checkpoint", "arguments": {"name": "by-http"}}
            http.post(entry["url"], json={**HELLO, "method": "tools/call", "params": call})
        assert (count_on(gateway), checkpoints_on(gateway)) == (1, 1)
    assert (count_on(gateway), checkpoints_on(gateway)) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [(["--port=1"], 2, "--port needs --http"), (["--http", "--port=0"], 3, "did not accept the token")],
)
def test_a_server_that_cannot_work_does_not_start(gateway, tmp_path, arguments, status, cause):
    done = firecell("mcp", *arguments, cwd=tmp_path, env={"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": "wrong"})
    assert (done.returncode, cause in done.stderr, done.stdout) == (status, True, "")
