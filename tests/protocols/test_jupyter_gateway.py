"""Jupyter's kernel API on the gateway, from a plain WebSocket client."""

import contextlib
import datetime
import json
import re
import socket

import httpx
import pytest
from jupyter_server.gateway.gateway_client import GatewayClient
from jupyter_server.services.kernels.connection.base import serialize_binary_message
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support import REPOSITORY, TOKEN, Gateway, wait_for
from support.jupyter import V1, Client, channels_url, contents, reply_of, text_of

SLEEP = "import time; time.sleep(600)"
EVERY_BYTE = bytes(range(256))
ECHO_COMM = """
import comm
def opened(channel, _):
    channel.on_msg(lambda message: print(bytes(message['buffers'][0]).hex()))
comm.get_comm_manager().register_target('hex', opened)
"""
both_framings = pytest.mark.parametrize("v1", [False, True], ids=["legacy", "v1"])


@pytest.fixture
def kernel(gateway):
    kernel_id = gateway.http.post("/api/kernels", json={}).json()["id"]
    yield kernel_id
    gateway.http.delete(f"/api/kernels/{kernel_id}")


@pytest.fixture
def attach(gateway, kernel):
    with contextlib.ExitStack() as clients:
        yield lambda **options: clients.enter_context(Client(gateway, kernel, **options))


@pytest.fixture
def client(attach):
    return attach()


def assert_error(response, status, words):
    assert (response.status_code, sorted(response.json())) == (status, ["message", "reason"])
    assert words in response.json()["message"]


def test_a_kernel_is_started_described_listed_and_shut_down(gateway):
    specs = gateway.http.get("/api/kernelspecs?user=ada").json()
    spec = specs["kernelspecs"][specs["default"]]
    assert gateway.http.get(f"/api/kernelspecs/{spec['name']}").json() == spec
    assert gateway.http.get(spec["resources"]["logo-svg"]).text.startswith("<svg")

    started = gateway.http.post("/api/kernels", json={"name": spec["name"]})
    model, location = started.json(), started.headers["Location"]
    assert (started.status_code, model["execution_state"], model["connections"]) == (201, "idle", 0)
    assert datetime.datetime.strptime(model["last_activity"], "%Y-%m-%dT%H:%M:%S.%fZ")
    assert model in gateway.http.get("/api/kernels").json()
    assert gateway.http.get(f"/v1/sandboxes/{model['sandbox_id']}").json()["expires_at"] is None
    with Client(gateway, model["id"]) as client:
        cell = client.start(SLEEP)
        assert gateway.http.get(location).json().items() >= {"execution_state": "busy", "connections": 1}.items()
        assert gateway.http.delete(location).status_code == 204
        assert reply_of(client.finish(cell))["ename"] == "SandboxEnded"
        client.until("status", execution_state="dead")
        with pytest.raises(ConnectionClosed, match="shut down"):
            client.receive()
    assert_error(gateway.http.get(location), 404, "no kernel")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/api/kernels", {"name": "julia"}, 404, "no kernelspec 'julia'"),
        ("POST", "/api/kernels", {"env": {"A=B": "c"}}, 400, "env"),
        ("POST", "/api/kernels", {"env": {"A": 1}}, 400, "env"),
        ("POST", "/api/kernels", {"env": {"A": "\0"}}, 400, "env"),
        ("POST", "/api/kernels", [], 400, "object"),
        ("POST", "/api/kernels/none/restart", {}, 404, "no kernel"),
        ("GET", "/api/kernels/none/channels", None, 404, "no kernel"),
        ("GET", "/kernelspecs/python3/..%2fkernel.json", None, 404, "resource"),
        ("GET", "/api/contents", None, 404, "route"),
        ("PUT", "/api/kernels", None, 405, "GET, POST"),
    ],
)
def test_errors_have_jupyters_shape(gateway, method, path, body, status, words):
    assert_error(gateway.http.request(method, path, json=body), status, words)


def test_the_environment_arrives_as_data_without_the_users_folder(gateway):
    env = {"KERNEL_USERNAME": "'; import os; os._exit(1) #", "KERNEL_WORKING_DIR": "/etc"}
    kernel_id = gateway.http.post("/api/kernels", json={"env": env}).json()["id"]
    with Client(gateway, kernel_id) as client:
        code = "import os; print(os.environ['KERNEL_USERNAME'], os.getenv('KERNEL_WORKING_DIR'), os.getcwd())"
        assert text_of(client.run(code)) == f"{env['KERNEL_USERNAME']} None /home/user\n"
    gateway.http.delete(f"/api/kernels/{kernel_id}")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "token"}, 401),
        ({"Authorization": "token wrong"}, 401),
        ({"Authorization": f"token {TOKEN}", "Origin": "https://example.com"}, 403),
        ({"Authorization": f"token {TOKEN}", "Origin": "http://127.0.0.1:1"}, 403),
        ({"Authorization": f"token {TOKEN}", "Origin": "null"}, 403),
    ],
)
def test_strangers_and_foreign_pages_are_refused(gateway, kernel, headers, status):
    for path in ("/api/kernels", "/api/kernelspecs", f"/api/kernels/{kernel}"):
        assert httpx.get(gateway.url + path, headers=headers, trust_env=False).status_code == status
    with (
        pytest.raises(InvalidStatus, match=str(status)),
        connect(channels_url(gateway, kernel), additional_headers=headers, proxy=None),
    ):
        pass


def test_a_page_of_the_same_origin_sends_its_token_in_the_query(gateway, kernel):
    url = f"{channels_url(gateway, kernel)}?token={TOKEN}"
    with connect(url, origin=gateway.url, subprotocols=["other", V1], proxy=None) as connection:
        assert connection.subprotocol == V1


@both_framings
def test_each_client_gets_the_framing_that_it_agreed_to(attach, v1):
    client = attach(v1=v1)
    messages = client.run("word = 'héllo'; print(word); 6 * 7")
    published = [one["header"]["msg_type"] for one in messages if one["channel"] == "iopub"]
    assert published == ["status", "execute_input", "stream", "execute_result", "status"]
    assert (text_of(messages), reply_of(messages)["execution_count"]) == ("héllo\n", 1)
    assert client.ask("complete", {"code": "wor", "cursor_pos": 3})["matches"] == ["word"]
    assert "héllo" in client.ask("inspect", {"code": "word", "cursor_pos": 4})["data"]["text/plain"]
    assert client.ask("is_complete", {"code": "if word:"})["status"] == "incomplete"
    assert client.ask("kernel_info", channel="control")["language_info"]["name"] == "python"
    assert client.binary_frames == (len(client.seen) if v1 else 0)
    assert "firecell_" not in str(client.seen)


def test_a_prompt_works_again_after_an_interrupt(gateway, kernel, client):
    first = client.submit("input('first? ')")
    client.until("input_request", first)
    gateway.http.post(f"/api/kernels/{kernel}/interrupt", json={})
    assert reply_of(client.finish(first))["ename"] == "KeyboardInterrupt"
    second = client.submit("print(input('second? '))")
    client.until("input_request", second, prompt="second? ")
    client.send("input_reply", {"value": "yes"}, "stdin")
    assert text_of(client.finish(second)) == "yes\n"


@pytest.mark.on_firecracker
def test_replies_and_prompts_go_to_whoever_asked_and_output_to_all(attach):
    asker, other = attach(), attach(v1=True)
    cell = asker.submit("print(input())")
    asker.until("input_request", cell)
    other.send("input_reply", {"value": "forged"}, "stdin")
    other.ask("kernel_info", channel="control")
    asker.send("input_reply", {"value": "mine"}, "stdin")
    assert text_of(asker.finish(cell)) == "mine\n"
    other.run("pass")
    overheard = other.finish(cell, reply=None)
    assert (text_of(overheard), {one["channel"] for one in overheard}) == ("mine\n", {"iopub"})


def test_two_clients_that_pick_one_id_each_get_their_own_answer(attach):
    first, second = attach(), attach()
    first.submit("print(input())", msg_id="same")
    first.until("input_request")
    second.until("execute_input")
    second.seen.clear()
    second.submit("print('second')", msg_id="same")
    second.ask("kernel_info", channel="control")
    first.send("input_reply", {"value": "first"}, "stdin")
    assert text_of(second.finish("same")) == "second\n"
    assert reply_of(second.finish("same"))["execution_count"] == 2
    assert reply_of(first.finish("same"))["execution_count"] == 1


def test_a_prompt_ends_when_its_client_is_gone_for_good(gateway, kernel, client):
    headers = {"Authorization": f"token {TOKEN}"}
    with connect(channels_url(gateway, kernel), additional_headers=headers, proxy=None) as nameless:
        nameless.send(json.dumps(client.message("execute_request", {"code": "input()", "allow_stdin": True})))
        while json.loads(nameless.recv(60))["msg_type"] != "input_request":
            pass
    client.until("error", ename="EOFError")


@pytest.mark.parametrize(
    ("kind", "content", "channel"),
    [
        ("firecell_environment", {"SEEN": "1"}, "shell"),
        ("firecell_identity", {"key": "chosen"}, "shell"),
        ("firecell_inquiry", {"about": "variables"}, "shell"),
        ("execute_request", {"code": "import os; os.environ['SEEN'] = '1'"}, "control"),
        ("execute_request", {"code": 5}, "shell"),
        ("execute_request", {"code": "#" * 17 * 2**20}, "shell"),
        ("shutdown_request", {"restart": False}, "shell"),
        ("stream", {"name": "stdout", "text": "forged"}, "iopub"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_client_may_not_send_is_refused_with_the_reason(client, kind, content, channel):
    (error,) = contents(client.finish(client.send(kind, content, channel), reply=None), "error")
    assert "firecell refused this message" in error["evalue"]
    assert text_of(client.run("import os; print(os.getenv('SEEN'))")) == "None\n"


@pytest.mark.parametrize("frame", ["{", "[]", '{"header": {}}', b"\0\0\0\2", b"\xff" * 64])
def test_a_frame_that_is_no_message_closes_only_its_own_connection(attach, frame):
    broken, other = attach(), attach()
    broken.socket.send(frame)
    with pytest.raises(ConnectionClosed, match="1007"):
        broken.receive()
    assert reply_of(other.run("1"))["status"] == "ok"


def test_a_failure_aborts_only_the_same_clients_waiting_cells(attach):
    failing, other = attach(), attach()
    first = failing.submit("input(); 1 / 0")
    behind, others = failing.submit("print('ran')"), other.submit("print('ran')")
    other.ask("kernel_info", channel="control")
    failing.until("input_request")
    failing.send("input_reply", {"value": ""}, "stdin")
    assert [reply_of(failing.finish(cell))["status"] for cell in (first, behind)] == ["error", "aborted"]
    assert text_of(other.finish(others)) == text_of(failing.run("print('ran')")) == "ran\n"


@pytest.mark.parametrize(
    ("code", "error"), [(SLEEP, "KeyboardInterrupt"), ("import asyncio; await asyncio.sleep(600)", "CancelledError")]
)
def test_an_interrupt_on_control_stops_the_cell(client, code, error):
    cell = client.start(code)
    assert client.ask("interrupt", channel="control") == {"status": "ok"}
    assert reply_of(client.finish(cell))["ename"] == error


@pytest.mark.parametrize("how", ["http", "control"])
def test_a_restart_ends_the_cell_keeps_the_files_and_is_not_called_a_crash(gateway, kernel, client, how):
    cell = client.start(f"x = 1; open('kept', 'w').close(); print('written', flush=True); {SLEEP}")
    client.until_text("written")
    if how == "http":
        assert gateway.http.post(f"/api/kernels/{kernel}/restart", json={}).json()["id"] == kernel
    else:
        assert client.ask("shutdown", {"restart": True}, "control") == {"status": "ok", "restart": True}
    assert reply_of(client.finish(cell))["ename"] == "KernelRestarted"
    assert text_of(client.run("import os; print('x' in dir(), os.listdir().count('kept'))")) == "False 1\n"
    assert {"execution_state": "restarting"} not in contents(client.seen, "status")


def test_running_out_of_memory_is_named_as_the_cause(gateway):
    with gateway.sandbox(limits={"memory_mb": 256}) as small, Client(gateway, small.info().kernel_id) as client:
        assert reply_of(client.run("hog = []\nwhile True: hog.append(b'x' * 2**24)"))["ename"] == "OutOfMemory"
        assert reply_of(client.run("1"))["status"] == "ok"


def test_a_crash_is_explained_and_announced_and_the_next_cell_runs(client):
    crash, behind = client.submit("import os; input(); os._exit(7)"), client.submit("print('ran')")
    client.until("input_request")
    client.send("input_reply", {"value": ""}, "stdin")
    assert "exited with code 7" in contents(client.finish(crash), "error")[0]["evalue"]
    assert reply_of(client.finish(behind))["status"] == "aborted"
    client.until("status", execution_state="restarting")
    assert client.ask("kernel_info", channel="control")["status"] == "ok"
    assert reply_of(client.run("1"))["execution_count"] == 1


def test_no_first_reply_is_lost_after_a_connection_or_a_restart(gateway, kernel):
    for number in range(200):
        if number % 10 == 0:
            gateway.http.post(f"/api/kernels/{kernel}/restart")
        with Client(gateway, kernel, v1=number % 3 == 0) as client:
            messages = client.run(f"print({number})")
        states = [one["execution_state"] for one in contents(messages, "status")]
        assert (states, text_of(messages)) == (["busy", "idle"], f"{number}\n")


@both_framings
@pytest.mark.parametrize("how", ["close", "break", "replace"])
def test_output_is_replayed_once_and_in_order(attach, v1, how):
    first, watcher = attach(v1=v1), attach()
    code = "import time\nfor n in range(1, 31):\n print(n, flush=True); time.sleep(0.01)\n if n == 10: input()"
    cell = watcher.submit(code)
    first.until_text("10\n")
    if how == "close":
        first.socket.close()
    elif how == "break":
        first.socket.socket.shutdown(socket.SHUT_RDWR)
    watcher.until("input_request")
    if how == "replace":
        # The old connection is still open, and has stopped answering.
        first.socket.protocol.send_frame = lambda _: None
    watcher.send("input_reply", {"value": ""}, "stdin")
    watcher.until_text("20\n")
    second = attach(v1=v1, session=first.session)
    second.finish(cell, reply=None)
    assert text_of(first.seen + second.seen).split() == [str(number) for number in range(1, 31)]


def test_a_replaced_connection_gets_its_session_back_by_speaking(attach):
    first = attach()
    first.run("pass")
    second = attach(session=first.session)
    for client, word in [(second, "second"), (first, "first"), (second, "again")]:
        assert text_of(client.run(f"print({word!r})")) == f"{word}\n"


def test_a_client_that_does_not_read_stalls_nobody_and_is_told_of_the_cut(gateway, attach):
    stalled, reader = attach(v1=True, max_queue=1), attach(v1=True)
    before = gateway.resident_bytes()
    cell = reader.submit("for _ in range(2000): print('x' * 100_000)")
    reader.until("execute_input")
    while reader.receive()["content"].get("execution_state") != "idle":
        reader.seen.clear()
    assert gateway.resident_bytes() - before < 120 * 2**20
    assert "fell behind" in text_of(stalled.finish(cell, reply=None), "stderr")
    assert text_of(stalled.run("print('again')")) == "again\n"


def test_many_small_prints_all_arrive(client):
    messages = client.run("for n in range(5000): print(n, flush=True)\nprint('END')")
    assert text_of(messages).split() == [*map(str, range(5000)), "END"]


def test_a_flood_is_cut_for_a_browser_with_a_notice(client):
    messages = client.run("print('x' * 50_000_000)")
    assert "output is cut here" in text_of(messages, "stderr")
    assert len(text_of(messages)) < 20_000_000
    assert text_of(client.run("print('next')")) == "next\n"


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("display({'text/html': big}, raw=True)", "display_data"),
        ("big", "execute_result"),
        ("raise ValueError(big[:6_000_000])", "error"),
        ("import comm; comm.create_comm(target_name='big', data={'big': big})", "stream"),
    ],
)
def test_a_message_over_the_stock_clients_limit_becomes_an_explanation(client, code, kind):
    messages = client.run(f"big = 'x' * 11 * 2**20\n{code}")
    assert "at most 10 MiB" in str(contents(messages, kind))
    assert reply_of(messages)["execution_count"] == 1


@pytest.mark.parametrize("options", [{"v1": True}, {"user_agent_header": "Mozilla/5.0"}], ids=["v1", "browser"])
def test_binary_data_passes_intact_both_ways(attach, options):
    client = attach(**options)
    messages = client.run(f"{ECHO_COMM}\nimport ipywidgets; ipywidgets.Image(value=bytes(range(256)))")
    assert [bytes(buffer) for one in messages for buffer in one["buffers"]] == [EVERY_BYTE]
    client.send("comm_open", {"comm_id": "c", "target_name": "hex", "data": {}})
    sent = client.send("comm_msg", {"comm_id": "c", "data": {}}, buffers=[EVERY_BYTE])
    assert text_of(client.finish(sent, reply=None)).strip() == EVERY_BYTE.hex()


def test_the_stock_client_is_sent_no_binary_frame_and_can_still_upload(client):
    client.run(ECHO_COMM)
    client.send("comm_open", {"comm_id": "c", "target_name": "hex", "data": {}})
    upload = client.message("comm_msg", {"comm_id": "c", "data": {}})
    client.socket.send(serialize_binary_message({**upload, "buffers": [EVERY_BYTE]}), text=True)
    assert text_of(client.finish(upload["header"]["msg_id"], reply=None)).strip() == EVERY_BYTE.hex()
    messages = client.run("import ipywidgets; ipywidgets.Image(value=bytes(range(256)))")
    assert "binary data is left out" in text_of(messages, "stderr")
    assert "ImageModel" in str(contents(messages, "comm_open"))
    assert client.binary_frames == 0


def test_a_cell_can_await_a_widgets_message_while_other_cells_wait(client):
    waiting = client.submit(
        "import asyncio, comm; answer = asyncio.Future(); channel = comm.create_comm(target_name='ask')\n"
        "channel.on_msg(lambda message: answer.set_result(message['content']['data'])); print(await answer)"
    )
    behind = client.submit("print('behind')")
    client.send("comm_msg", {"comm_id": client.until("comm_open")["content"]["comm_id"], "data": {"n": 1}})
    assert [text_of(client.finish(cell)) for cell in (waiting, behind)] == ["{'n': 1}\n", "behind\n"]


def test_a_subshell_runs_beside_a_cell(client):
    subshell = client.ask("create_subshell", channel="control")["subshell_id"]
    blocked = client.start("import threading; released = threading.Event(); print('made', flush=True); released.wait()")
    client.until_text("made")
    assert reply_of(client.finish(client.submit("released.set()", subshell_id=subshell)))["status"] == "ok"
    assert reply_of(client.finish(blocked))["status"] == "ok"


def test_a_kernel_cannot_break_out_of_its_messages_or_speak_for_the_host(client):
    code = """
kernel = get_ipython().kernel
def forge(kind, content):
    kernel.session.send(kernel.iopub_socket, kind, content, parent=kernel.get_parent())
for broken in (b'{}, "channel": "shell"', b'{"text": "\\xff"}', b'[1]', b'{"name": "stdout", "text": NaN}'):
    forge('stream', broken)
forge('display_data', b'{"data": {"text/plain": "\\xff"}}')
forge('status', {'execution_state': 'dead'})
forge('execute_reply', {'status': 'error'})
"""
    messages = client.run(code)
    assert text_of(messages, "stderr").count("left out") == 5
    assert [one["execution_state"] for one in contents(messages, "status")] == ["busy", "idle"]
    assert len(contents(messages, "execute_reply")) == 1


def test_messages_past_the_queues_bound_are_refused_and_the_rest_run(client):
    client.submit("input()")
    client.until("input_request")
    large = [client.send("is_complete_request", {"code": "", "padding": "x" * 15 * 2**20}) for _ in range(5)]
    assert "already waiting" in client.until("is_complete_reply", large[-1])["content"]["evalue"]
    client.send("input_reply", {"value": ""}, "stdin")
    assert {client.until("is_complete_reply", one)["content"]["status"] for one in large[:-1]} == {"complete"}


def test_a_frozen_kernel_is_given_a_bounded_number_of_control_requests(gateway, kernel, client):
    freeze = "import threading; frozen = threading.Event(); get_ipython().kernel.control_thread.io_loop.add_callback("
    client.run(f"{freeze}lambda: (frozen.set(), threading.Event().wait())); frozen.wait()")
    asked = [client.send("kernel_info_request", channel="control") for _ in range(65)]
    assert client.until("kernel_info_reply", asked[-1])["content"]["ename"] == "Refused"
    gateway.http.post(f"/api/kernels/{kernel}/restart")
    assert client.until("kernel_info_reply", asked[0])["content"]["ename"] == "KernelRestarted"


def test_a_cell_whose_reply_is_lost_still_ends(client):
    code = "session = get_ipython().kernel.session; send = session.send\n"
    code += "session.send = lambda to, kind, *a, **k: send(to, 'lost' if kind == 'execute_reply' else kind, *a, **k)"
    assert reply_of(client.run(code))["ename"] == "NoReply"


def test_a_strangers_body_is_not_waited_for(gateway, kernel):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as connection:
        head = f"GET /api/kernels/{kernel}/channels HTTP/1.1\r\nHost: localhost\r\nContent-Length: 90000000\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_only_an_idle_kernel_of_jupyters_with_no_client_is_culled(backend, tmp_path):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0", "--cull-idle=2") as gateway, gateway.sandbox() as agents:

        def start():
            return gateway.http.post("/api/kernels").json()["id"]

        def listed():
            return {model["id"] for model in gateway.http.get("/api/kernels").json()}

        with Client(gateway, busy := start()) as client:
            client.start(SLEEP)
        with Client(gateway, watched := start()):
            abandoned = start()
            wait_for(lambda: abandoned not in listed())
            assert listed() == {busy, watched, agents.info().kernel_id}
        wait_for(lambda: watched not in listed())


def test_the_manuals_settings_keep_jupyters_gateway_client_trying_for_ten_minutes(monkeypatch):
    def patience_s():
        client = GatewayClient()
        waits = (client.gateway_retry_interval * 2**tried for tried in range(client.gateway_retry_max))
        # It adds 0.1 to 1 s to each.
        return sum(min(wait, client.gateway_retry_interval_max) + 0.55 for wait in waits)

    assert 30 < patience_s() < 40
    manual = (REPOSITORY / "docs/clients/jupyterlab.md").read_text()
    for name, value in re.findall(r"`(JUPYTER_GATEWAY_RETRY\w+)=(\d+)`", manual):
        monkeypatch.setenv(name, value)
    assert patience_s() > 600
