"""Installed kernels, through the provisioner and through `argv`, with jupyter_client and the programs built on it."""

import contextlib
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import jupyter_kernel_test
import nbformat
import psutil
import pytest
import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from jupyter_client.session import Session
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from firecell import BackendUnavailable, GatewayUnreachable, InvalidRequest, Unauthorized
from firecell._provisioner import gateway_channel as gateway_link
from firecell._provisioner.daemon_client import private_folder
from firecell._provisioner.magics import TransferMagic, split_cell
from firecell._provisioner.messages import iopub_message, reply_message, request_message
from firecell._provisioner.request_tracker import RequestTracker
from firecell._provisioner.sandboxes import open_sandbox
from firecell._provisioner.settings import KernelspecSettings
from firecell._sdk.loop import background_loop
from support import FIRECELL, TOKEN, WHY_NO_MICROVM, firecell, is_running, wait_for
from support.kernel import WAIT_S, TcpProxy, ZmqClient, daemons_of, install, running, sandbox_ids, scratch_variables

SANDBOX_ID = "import socket; print(socket.gethostname())"
PROGRAMS = Path(sys.executable).parent


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in scratch_variables(folder).items():
            patch.setenv(name, value)
        yield folder
    for daemon in daemons_of(os.getpid()):
        assert Path(os.readlink(f"/proc/{daemon.pid}/fd/2")).read_text() == ""
        daemon.terminate()
        wait_for(lambda: not is_running(daemon))  # noqa: B023


@pytest.fixture(scope="module")
def specs(scratch, backend, gateway):
    for route in ("provisioner", "argv"):
        install(f"embedded-{route}", route == "provisioner", backend=backend, offers=["*.csv", "data/public"])
        install(f"remote-{route}", route == "provisioner", url=gateway.url, offers=["*.csv", "data/public"])


@pytest.fixture(params=["embedded-provisioner", "embedded-argv", "remote-provisioner", "remote-argv"])
def any_spec(request, specs):
    return request.param


@pytest.fixture(params=["embedded-provisioner", "remote-provisioner"])
def kernel(request, specs, tmp_path):
    with running(request.param, tmp_path) as pair:
        yield pair


@pytest.fixture
def client(kernel):
    return kernel[1]


@pytest.fixture
def embedded(specs, tmp_path):
    with running("embedded-provisioner", tmp_path) as pair:
        yield pair


def test_jupyter_kernel_test_passes(specs):
    class Kernel(jupyter_kernel_test.KernelTests):
        kernel_name = "embedded-provisioner"
        language_name = "python"
        file_extension = ".py"
        code_hello_world = "print('hello, world')"
        code_stderr = "import sys; print('oops', file=sys.stderr)"
        completion_samples = ({"text": "zi", "matches": {"zip"}},)
        complete_code_samples = ("1",)
        incomplete_code_samples = ("def f():",)
        invalid_code_samples = ("import = 7q",)
        code_page_something = "zip?"
        code_generate_error = "1 / 0"
        code_execute_result = ({"code": "1 + 2", "result": "3"},)
        code_display_data = ({"code": "import IPython.display as d; display(d.HTML('<b>'))", "mime": "text/html"},)
        code_inspect_sample = "zip"
        code_clear_output = "import IPython.display as d; d.clear_output()"

    class Welcome(jupyter_kernel_test.IopubWelcomeTests):
        kernel_name = "embedded-provisioner"
        support_iopub_welcome = True

    for case in (Kernel, Welcome):
        case.setUpClass()
        try:
            # A sandbox keeps no history database.
            for name in [name for name in dir(case) if name.startswith("test_") and name != "test_history"]:
                getattr(case(name), name)()
            # jupyter_client's heartbeat thread spins for good if it is stopped before it has begun.
            wait_for(lambda: case.kc.hb_channel._running)  # noqa: B023
        finally:
            case.tearDownClass()


def test_a_kernel_is_interrupted_restarted_crashed_and_shut_down(any_spec, tmp_path, gateway):
    with running(any_spec, tmp_path) as (manager, client):
        sandbox = client.stdout_of(f"x = 1; open('kept', 'w').write('here'); {SANDBOX_ID}")
        assert sandbox.startswith("sb")
        assert (sandbox in sandbox_ids(gateway)) == any_spec.startswith("remote")

        for mode in ("message", "signal"):
            manager.kernel_spec.interrupt_mode = mode
            cell = client.start("while True: pass")
            manager.interrupt_kernel()
            assert client.finish(cell)["ename"] == "KeyboardInterrupt"

        client.start("while True: pass")
        manager.restart_kernel()
        assert client.stdout_of("print('x' in dir(), open('kept').read())") == "False here"
        with contextlib.closing(ZmqClient(manager)) as latecomer:
            assert latecomer.run("1")["execution_count"] == 2

        assert client.run("import os; os._exit(1)")["ename"] == "KernelDied"
        client.until("status", execution_state="restarting")
        assert client.stdout_of("print(open('kept').read())") == "here"
        assert manager.is_alive()
    assert sandbox not in sandbox_ids(gateway)
    assert not list(private_folder().glob(f"{Path(manager.ip).name}-*"))


def test_a_forced_restart_keeps_files(kernel):
    manager, client = kernel
    client.run("x = 1; open('kept', 'w').write('here')")
    client.start("import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass")
    manager.restart_kernel(now=True)
    assert client.stdout_of("print('x' in dir(), open('kept').read())") == "False here"


def test_a_prompt_is_asked_interrupted_and_asked_again(kernel):
    manager, client = kernel
    cell = client.channels.execute("input('first? ')")
    assert client.channels.get_stdin_msg(timeout=WAIT_S)["content"]["prompt"] == "first? "
    manager.interrupt_kernel()
    assert client.finish(cell)["ename"] == "KeyboardInterrupt"
    cell = client.channels.execute("print(input('second? '))")
    assert client.channels.get_stdin_msg(timeout=WAIT_S)["content"]["prompt"] == "second? "
    client.channels.input("Zoë")
    assert client.finish(cell)["stdout"] == "Zoë\n"


def test_a_managers_request_is_not_confused_with_a_cell_of_the_same_id(kernel):
    manager, _ = kernel
    manager.kernel_spec.interrupt_mode = "message"
    twin = manager.client()
    twin.start_channels(hb=False)
    try:
        cell = twin.execute("input()")
        twin.get_stdin_msg(timeout=WAIT_S)
        manager.interrupt_kernel()
        answer = twin.get_shell_msg(timeout=WAIT_S)
        assert (answer["parent_header"]["msg_id"], answer["content"]["ename"]) == (cell, "KeyboardInterrupt")
    finally:
        twin.stop_channels()


def test_binary_widget_data_is_intact_both_ways(client):
    every_byte = bytes(range(256)) * 4096
    made = client.run("import ipywidgets as w; image = w.Image(value=bytes(range(256)) * 4096); up = w.FileUpload()")
    opened = {
        one["content"]["data"]["state"]["_model_name"]: one
        for one in made["messages"]
        if one["msg_type"] == "comm_open"
    }
    assert list(map(bytes, opened["ImageModel"]["buffers"])) == [every_byte]

    file = {"name": "all.bin", "type": "", "size": len(every_byte), "last_modified": 0}
    data = {"method": "update", "state": {"value": [file]}, "buffer_paths": [["value", 0, "content"]]}
    content = {"comm_id": opened["FileUploadModel"]["content"]["comm_id"], "data": data}
    send = client.channels.session.send
    send(client.channels.shell_channel.socket, "comm_msg", content, buffers=[every_byte])
    assert client.stdout_of("print(up.value[0].content == image.value)") == "True"

    too_large = send(client.channels.shell_channel.socket, "comm_msg", content, buffers=[bytes(40 * 2**20)])
    assert "over 16 MiB" in client.until("error", too_large["msg_id"])["content"]["evalue"]
    assert client.stdout_of("print(len(up.value[0].content))") == str(len(every_byte))


def test_no_first_reply_is_lost(kernel):
    manager, bystander = kernel
    for number in range(200):
        if number % 50 == 49:
            manager.restart_kernel(now=True)
        with contextlib.closing(ZmqClient(manager)) as newcomer:
            outcome = newcomer.run(f"print({number})")
        states = [one["content"]["execution_state"] for one in outcome["messages"] if one["msg_type"] == "status"]
        assert (states, outcome["stdout"]) == (["busy", "idle"], f"{number}\n")
        # With a subscriber already there, output does not wait for the newcomer's subscription.
        if number == 100:
            bystander.channels.iopub_channel.socket.unsubscribe(b"")


def test_endpoints_are_private_and_answer_heartbeats_beside_a_busy_cell(embedded):
    manager, client = embedded
    assert manager.transport == "ipc"
    endpoint = Path(f"{manager.ip}-{manager.iopub_port}").resolve()
    assert stat.S_IMODE(endpoint.parent.stat().st_mode) == 0o700
    client.start("while True: pass")
    with manager.connect_hb() as heartbeat:
        heartbeat.send(b"ping")
        assert heartbeat.poll(WAIT_S * 1000)
        assert heartbeat.recv() == b"ping"


def test_only_fresh_signed_messages_are_obeyed(embedded):
    _, client = embedded
    client.run("count = 0")
    socket, session = client.channels.shell_channel.socket, client.channels.session
    content = {"code": "count += 1", "silent": False}
    for key in (b"wrong", b""):
        Session(key=key).send(socket, "execute_request", content)
    for frames in ([b"noise"], [b"<IDS|MSG>", b"x"], *[session.serialize(session.msg("execute_request", content))] * 2):
        socket.send_multipart(frames)
    assert client.stdout_of("print(count)") == "1"


def test_curve_keys_keep_strangers_from_reading_a_tcp_port(specs, tmp_path):
    with (
        running("remote-argv", tmp_path, transport_encryption="required") as (manager, client),
        client.channels.context.socket(zmq.SUB) as stranger,
    ):
        stranger.subscribe(b"")
        stranger.connect(f"tcp://{manager.ip}:{manager.iopub_port}")
        assert client.stdout_of("import time; time.sleep(0.5); print('secret')") == "secret"
        assert not stranger.poll(0)


def test_a_relative_ipc_address_is_in_the_kernels_folder(specs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running("remote-argv", tmp_path, transport="ipc", ip="kernel") as (_, client):
        assert client.stdout_of("print(6 * 7)") == "42"
    assert list(tmp_path.iterdir()) == []


def test_a_guest_cannot_have_a_console_open_a_file(embedded):
    write = "get_ipython().payload_manager.write_payload"
    code = f"{write}(dict(source='edit_magic', filename='/etc/passwd')); {write}(dict(source='page', data={{}}))"
    assert [payload["source"] for payload in embedded[1].run(code)["payload"]] == ["page"]


def test_a_slow_client_gets_every_line(embedded):
    _, client = embedded
    cell = client.channels.execute("for n in range(2500): print(n, flush=True)")
    client.channels.shell_channel.socket.poll(WAIT_S * 1000)
    assert client.finish(cell)["stdout"].split() == list(map(str, range(2500)))


def test_a_client_that_does_not_read_costs_bounded_memory_and_is_told_of_the_cut(embedded):
    manager, client = embedded
    client.channels.iopub_channel.socket.close()
    client.channels.iopub_channel.socket = stalled = client.channels.context.socket(zmq.SUB)
    stalled.rcvhwm = 1
    stalled.subscribe(b"")
    stalled.connect(f"ipc://{manager.ip}-{manager.iopub_port}")
    client.run("1")
    (daemon,) = daemons_of(os.getpid())
    before = daemon.memory_info().rss
    cell = client.channels.execute("for _ in range(250): display({'text/plain': 'x' * 2**20}, raw=True)")
    assert client.channels.shell_channel.socket.poll(WAIT_S * 1000)
    assert daemon.memory_info().rss - before < 120 * 2**20
    outcome = client.finish(cell)
    assert any("output is cut here" in one["content"].get("text", "") for one in outcome["messages"])


def test_a_stalled_subscriber_does_not_hold_up_another_for_good(embedded):
    manager, client = embedded
    client.until("iopub_welcome")
    with client.channels.context.socket(zmq.SUB) as stalled:
        stalled.rcvhwm = 1
        stalled.subscribe(b"")
        stalled.connect(f"ipc://{manager.ip}-{manager.iopub_port}")
        assert stalled.poll(WAIT_S * 1000)
        outcome = client.run("for _ in range(60): display({'text/plain': 'x' * 2**16}, raw=True)")
    assert [one["msg_type"] for one in outcome["messages"]].count("display_data") == 60


@pytest.mark.parametrize("sign", ["a reply is missing", "a long time has passed"])
def test_no_cell_is_sent_again_once_the_gateway_may_have_forgotten_the_session(sign, monkeypatch):
    resumption = RequestTracker()
    cells = [request_message("client", "shell", "execute_request", {"code": code}) for code in "12"]
    for cell in cells:
        resumption.add(cell)
        assert resumption.next_to_send() == cell
    if sign == "a reply is missing":
        busy = iopub_message(cells[0].header, "status", {"execution_state": "busy"})
        assert (resumption.receive(busy), resumption.receive(busy)) == ([busy], [])
    else:
        monkeypatch.setattr("firecell._provisioner.request_tracker._SESSION_S", -1)
    resumption.reconnected()
    probe = resumption.next_to_send()
    answers = resumption.receive(reply_message("shell", probe.type, probe.header, {"status": "ok"}))
    assert [(one.type, one.parent_header) for one in answers] == [
        (kind, cell.header) for cell in cells for kind in ("error", "execute_reply", "status")
    ]
    assert (json.loads(answers[1].content)["ename"], resumption.next_to_send()) == ("ReplyLost", None)


def test_a_sandbox_on_a_gateway_is_held_by_a_lease_that_is_renewed(gateway, monkeypatch):
    monkeypatch.setattr(gateway_link, "_RENEWAL_S", 0.05)
    loop = background_loop()
    connection, link = loop.wait(open_sandbox(KernelspecSettings(url=gateway.url), TOKEN))

    async def close():
        link.close()
        await link.receive()
        await connection.destroy()

    first = loop.wait(connection.info()).expires_at
    wait_for(lambda: loop.wait(connection.info()).expires_at > first)
    loop.wait(close())


def test_an_interrupt_stops_a_transfer(scratch, gateway, tmp_path):
    (tmp_path / "firecell-in").write_text("data")
    with (
        contextlib.closing(TcpProxy(gateway.port)) as proxy,
        running(install("wire", url=proxy.url), tmp_path) as (manager, client),
    ):
        proxy.swallows = True
        cell = client.channels.execute("%upload firecell-in")
        wait_for(lambda: b"HTTP" in proxy.swallowed)
        manager.interrupt_kernel()
        assert client.finish(cell)["ename"] == "KeyboardInterrupt"
        proxy.cut()
        assert client.stdout_of("import os; print(os.listdir())") == "[]"


def test_a_dropped_connection_loses_and_doubles_nothing(scratch, gateway, tmp_path):
    with (
        contextlib.closing(TcpProxy(gateway.port)) as proxy,
        running(install("wire", url=proxy.url), tmp_path) as (_, client),
    ):
        counting = client.channels.execute("import time\nfor n in range(30): print(n, flush=True); time.sleep(0.03)")
        queued = client.channels.execute("runs = ['queued']")
        client.until("stream", counting)
        proxy.swallows = True
        wait_for(lambda: proxy.swallowed)
        proxy.cut()
        assert client.finish(counting)["stdout"].split() == list(map(str, range(30)))
        assert client.finish(queued)["status"] == "ok"
        assert client.stdout_of("print(*runs)") == "queued"

        proxy.swallows = True
        swallowed = client.channels.execute(f"runs.append('swallowed')  # {'x' * 5000}")
        wait_for(lambda: len(proxy.swallowed) > 5000)
        proxy.cut()
        later = client.channels.execute("runs.append('later'); print(*runs)")
        assert client.finish(swallowed)["status"] == "ok"
        assert client.finish(later)["stdout"] == "queued swallowed later\n"

        proxy.refuses = True
        proxy.cut()
        waiting = client.channels.execute("print(len(runs))")
        assert "still trying" in client.until("stream", waiting, name="stderr")["content"]["text"]
        proxy.refuses = False
        assert client.finish(waiting)["stdout"] == "3\n"


@pytest.mark.parametrize("name", ["remote-provisioner", "remote-argv"])
def test_a_kernel_whose_sandbox_is_destroyed_dies_and_restarts_in_a_new_one(specs, name, gateway, tmp_path):
    with running(name, tmp_path) as (manager, client):
        sandbox = client.stdout_of(SANDBOX_ID)
        cell = client.start("while True: pass")
        gateway.http.delete(f"/v1/sandboxes/{sandbox}")
        assert client.finish(cell)["status"] == "error"
        wait_for(lambda: not manager.is_alive())
        manager.restart_kernel(now=True)
        with contextlib.closing(ZmqClient(manager)) as again:
            # The first client subscribes again too, and the bridge cannot tell whose subscription it has waited for.
            again.until("iopub_welcome")
            assert again.stdout_of(SANDBOX_ID) in sandbox_ids(gateway) - {sandbox}


def test_a_killed_client_leaves_nothing_behind(specs, gateway, tmp_path):
    program = """if True:
        import sys
        from jupyter_client.manager import start_new_kernel
        kernels = [start_new_kernel(kernel_name=name) for name in sys.argv[1:]]
        print("ready", flush=True)
        sys.stdin.read()
    """
    before, names = sandbox_ids(gateway), ["embedded-provisioner", "remote-provisioner", "remote-argv"]
    environment = {**os.environ, "TMPDIR": str(tmp_path.parent)}
    command = [sys.executable, "-c", program, *names]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline() == b"ready\n"
        (daemon,) = daemons_of(process.pid)
        launchers = psutil.Process(process.pid).children(recursive=True)
        # Ending one kernel's process tree must not take the others' sandboxes with it.
        assert daemon not in launchers
        descendants = [*launchers, daemon, *daemon.children(recursive=True)]
        assert len(sandbox_ids(gateway) - before) == 2
        assert not any(TOKEN in " ".join(one.cmdline()) for one in descendants if is_running(one))
        process.kill()
    wait_for(lambda: not any(map(is_running, descendants)))
    assert sandbox_ids(gateway) <= before
    assert list((tmp_path.parent / private_folder().name).iterdir()) == []


def test_a_killed_launcher_leaves_no_sandbox(specs, gateway, tmp_path):
    with running("remote-argv", tmp_path) as (manager, client):
        sandbox = client.stdout_of(SANDBOX_ID)
        manager.shutdown_kernel(now=True)
    wait_for(lambda: sandbox not in sandbox_ids(gateway))


def test_files_go_in_and_come_back_in_the_order_of_the_cells(client, tmp_path):
    (tmp_path / "firecell-in/deep").mkdir(parents=True)
    (tmp_path / "firecell-in/deep/all bytes.bin").write_bytes(bytes(range(256)))
    (tmp_path / "sales.csv").write_text("north")
    cells = [
        "import os, time; time.sleep(0.2); print(os.path.exists('sales.csv'))",
        "# Data\n%upload *.csv firecell-in\nprint(open('sales.csv').read())",
        "time.sleep(0.2); os.mkdir('out'); os.symlink('/etc', 'out/link'); os.rename('firecell-in', 'out/in')",
        "%download out",
        "open('a b.txt', 'w').write('made')\n%download 'a b.txt'\n",
        "os.remove('a b.txt')",
    ]
    outcomes = [client.finish(cell) for cell in list(map(client.channels.execute, cells))]
    assert [(one["status"], one["execution_count"]) for one in outcomes] == [("ok", n) for n in range(1, 7)]
    assert outcomes[0]["stdout"] == "False\n"
    assert outcomes[1]["stdout"] == "Uploaded *.csv: 1 file, 5 bytes\nUploaded firecell-in: 1 file, 256 bytes\nnorth\n"
    assert (tmp_path / "firecell-out/out/in/deep/all bytes.bin").read_bytes() == bytes(range(256))
    assert not os.path.lexists(tmp_path / "firecell-out/out/link")
    assert (tmp_path / "firecell-out/a b.txt").read_text() == "made"


def test_a_failure_stops_the_transfers_and_cells_behind_it(embedded, tmp_path):
    _, client = embedded
    slowly = "import time; time.sleep(0.5); open('a', 'w').close()"
    for cells, statuses in [
        ([f"{slowly}; 1 / 0", "%download a", "1"], ["error", "aborted", "aborted"]),
        ([slowly, "%upload missing.csv\nprint('ran')", "1"], ["ok", "error", "aborted"]),
        (["1 / 0\n%download a"], ["error"]),
    ]:
        outcomes = [client.finish(cell) for cell in list(map(client.channels.execute, cells))]
        assert [(one["status"], one["stdout"]) for one in outcomes] == [(status, "") for status in statuses]
    assert list(tmp_path.iterdir()) == []


def test_a_cell_can_upload_only_what_was_offered(specs, tmp_path):
    folder = tmp_path / "notebooks"
    for name in ("outside.csv", "elsewhere/key", *(f"notebooks/{name}" for name in ("taxes.pdf", ".hidden.csv"))):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("secret")
    (folder / "data/public").mkdir(parents=True)
    for name, text in {"data/private": "secret", "data/public/.env": "secret", "data/public/open": "open"}.items():
        (folder / name).write_text(text)
    (folder / "link.csv").symlink_to("../outside.csv")
    (folder / "firecell-in").symlink_to("../elsewhere")
    (folder / "data/public/up").symlink_to("..")
    os.mkfifo(folder / "pipe.csv")
    refused = (
        "taxes.pdf .hidden.csv .* ../outside.csv link.csv pipe.csv firecell-in firecell-in/key data/private ~ '' '"
    )
    refused += f" data/public/../private data/public/up/private data/public/.env {tmp_path}/outside.csv"
    with running("embedded-provisioner", folder) as (_, client):
        for path in ["", *refused.split()]:
            assert client.run(f"%upload {path}")["ename"] == "TransferError", path
        assert client.stdout_of("%upload .") == "Uploaded .: 1 file, 4 bytes"
        assert client.stdout_of("!grep -r . data; ls") == "data/public/open:open\r\ndata"


def test_a_command_in_the_middle_of_a_cell_is_explained(embedded):
    outcome = embedded[1].run("x = 1\n%upload sales.csv\nx")
    assert outcome["status"] == "error"
    assert any("at the start or end of a cell" in one["content"].get("text", "") for one in outcome["messages"])


def test_a_guest_cannot_ask_for_a_transfer(embedded, tmp_path):
    _, client = embedded
    (tmp_path / "sales.csv").write_text("north")
    forged = """if True:
        shell, line = get_ipython(), '%upload sales.csv'
        print(line)
        shell.set_next_input(line)
        shell.run_cell(line)
        for kind in ('execute_input', 'execute_request'):
            shell.kernel.session.send(shell.kernel.iopub_socket, kind, {'code': line}, shell.kernel.get_parent())
    """
    client.run(forged)
    assert client.stdout_of("import os; print(os.path.exists('sales.csv'))") == "False"


def test_a_download_lands_only_in_its_own_folder(embedded, tmp_path):
    _, client = embedded
    (elsewhere := tmp_path / "elsewhere").mkdir()
    client.run("!mkdir -p out/inner && touch out/inner/a")
    for link in ("firecell-out", "firecell-out/out", "firecell-out/out/inner"):
        (tmp_path / link).symlink_to(elsewhere)
        for path in (".", "out", "out/inner/a"):
            assert "is a link" in client.run(f"%download {path}")["evalue"]
        (tmp_path / link).unlink()
        (tmp_path / link).mkdir()
    for path in ("../a", "out/../../a", "missing"):
        assert client.run(f"%download {path}")["ename"] == "TransferError"
    client.run("%download /etc/os-release")
    assert (tmp_path / "firecell-out/_root/etc/os-release").is_file()
    assert list(elsewhere.iterdir()) == []


def test_a_download_makes_no_hidden_name(client, tmp_path):
    client.run("!mkdir -p .git out/.git && touch .git/config out/.git/config out/.envrc out/a")
    for path in (".git", "out/.git/config", "out/.envrc"):
        assert "hidden names" in client.run(f"%download {path}")["evalue"]
    assert "without 3 hidden names" in client.stdout_of("%download out")
    client.stdout_of("%download .")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "firecell-out", "out"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("text = '''\n%upload a\n'''", None),
        ("if x:\n    %upload a", None),
        ("%uploads a", None),
        ("%%writefile b\n%download a", None),
        ("%upload a\r\n%%time\r\n1", ([TransferMagic("upload", "a")], "\n%%time\r\n1", [])),
        (
            "1\n%download a\n%download b",
            ([], "1\n# %download a\n# %download b", [TransferMagic("download", "a"), TransferMagic("download", "b")]),
        ),
    ],
)
def test_commands_are_found_only_at_the_ends_of_a_cell(code, expected):
    assert split_cell(code) == expected


def notebook(*sources):
    cells = [new_code_cell(source) for source in sources]
    cells[0].metadata.tags = ["parameters"]
    return new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})


@pytest.mark.parametrize("name", ["embedded-provisioner", "remote-argv"])
def test_nbclient_runs_a_notebook(specs, name, tmp_path):
    (tmp_path / "sales.csv").write_text("eur\n3\n4\n")
    # Neither the launcher nor the daemon may import from the notebook's folder.
    (tmp_path / "msgspec.py").write_text("raise SystemExit('imported')")
    document = notebook("%upload sales.csv", "import pandas as pd; sales = pd.read_csv('sales.csv'); sales.plot();")
    NotebookClient(document, kernel_name=name, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert document.cells[0].outputs[0].text.startswith("Uploaded")
    assert "image/png" in document.cells[1].outputs[-1].data


def test_papermill_passes_parameters_and_gets_a_file_back(specs, tmp_path):
    nbformat.write(notebook("n = 1", "open('result', 'w').write(str(2 * n))\n%download result"), tmp_path / "in.ipynb")
    command = [PROGRAMS / "papermill", "in.ipynb", "out.ipynb", "-k", "remote-provisioner", "-p", "n", "21"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "firecell-out/result").read_text() == "42"


def test_jupyter_console_runs_what_is_typed(specs, tmp_path):
    command = [PROGRAMS / "jupyter-console", "--kernel=remote-provisioner", "--simple-prompt"]
    done = subprocess.run(command, cwd=tmp_path, input="import os; os.getcwd()\n", capture_output=True, text=True)
    assert "'/home/user'" in done.stdout, done.stderr


def test_jupyter_run_runs_a_script_through_argv(specs, tmp_path):
    (tmp_path / "script.py").write_text("import os; print(os.getcwd())")
    command = [PROGRAMS / "jupyter-run", "--kernel=remote-argv", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "/home/user\n"), done.stderr


def test_install_keeps_the_token_private_and_rm_removes_it(gateway, tmp_path):
    env = {**scratch_variables(tmp_path), "FIRECELL_TOKEN": TOKEN}
    done = firecell(
        "kernel", "install", "--url", gateway.url, "--offer", "./data/", "--trust-output", cwd=tmp_path, env=env
    )
    assert done.returncode == 0, done.stderr
    (holder,) = [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN in path.read_text()]
    assert (stat.S_IMODE(holder.stat().st_mode), holder.is_relative_to(tmp_path / "config")) == (0o600, True)
    folder = tmp_path / "jupyter/kernels/firecell"
    settings = json.loads((folder / "firecell.json").read_text())
    assert (settings["offers"], settings["trust_output"]) == (["firecell-in", "data"], True)
    spec = KernelSpecManager(kernel_dirs=[str(folder.parent)]).get_kernel_spec("firecell")
    assert spec.metadata["kernel_provisioner"]["provisioner_name"] == "firecell"
    assert firecell("kernel", "rm", cwd=tmp_path, env=env).returncode == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("arguments", "token", "status", "cause"),
    [
        ("install --url {url}", "wrong", 3, "did not accept the token"),
        ("install --url {url}", "", 3, "set FIRECELL_TOKEN"),
        ("install --url http://me:secret@127.0.0.1", TOKEN, 2, "no password"),
        ("install --offer ../data", "", 2, "within the notebook's folder"),
        ("install --name ../up", "", 2, "a kernel's name"),
        ("install --name python3", "", 2, "not a firecell kernel"),
        ("rm python3", "", 2, "not a firecell kernel"),
        ("rm", "", 2, "there is no kernel"),
    ],
)
def test_a_refused_command_names_the_cause_and_changes_nothing(gateway, tmp_path, arguments, token, status, cause):
    (local := tmp_path / "jupyter/kernels/python3/kernel.json").parent.mkdir(parents=True)
    local.write_text("{}")
    env = {**scratch_variables(tmp_path), "FIRECELL_TOKEN": token}
    done = firecell(
        "kernel",
        *arguments.format(url=gateway.url).split(),
        cwd=tmp_path,
        env=env,
    )
    assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [local]


def test_a_failed_start_raises_its_cause(gateway):
    closed = TcpProxy(gateway.port)
    closed.close()
    failures = [
        ({"url": gateway.url, "token": "wrong"}, Unauthorized, "did not accept the token"),
        ({"url": gateway.url, "token": None}, Unauthorized, "no token"),
        ({"url": closed.url}, GatewayUnreachable, closed.url),
        ({"version": 2}, InvalidRequest, "a later firecell"),
    ]
    if WHY_NO_MICROVM:
        failures.append(({"backend": "firecracker"}, BackendUnavailable, "firecracker backend is not ready"))
    for settings, kind, cause in failures:
        manager = KernelManager(kernel_name=install("failing", **settings))
        with pytest.raises(kind, match=cause):
            manager.start_kernel()
        manager.cleanup_resources()


@pytest.mark.parametrize(("change", "cause"), [({"key": ""}, "has no key"), ({"ip": "0.0.0.0"}, "only on loopback")])
def test_an_unsafe_connection_file_is_refused(specs, scratch, tmp_path, change, cause):
    path, addresses = write_connection_file(str(tmp_path / "connection.json"), key=b"key")
    Path(path).write_text(json.dumps({**addresses, **change}))
    done = firecell("kernel", "launch", scratch / "jupyter/kernels/remote-argv", path, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_a_kernelspec_of_the_first_format_still_starts(scratch, backend, tmp_path):
    (folder := scratch / "jupyter/kernels/first").mkdir(parents=True, exist_ok=True)
    argv = [FIRECELL[0], "-P", "-m", "firecell", "kernel", "launch", str(folder), "{connection_file}"]
    settings = {"version": 1, "url": None, "backend": backend, "memory_mb": None, "offers": ["firecell-in"]}
    (folder / "firecell.json").write_text(json.dumps(settings))
    for metadata in ({}, {"kernel_provisioner": {"provisioner_name": "firecell"}}):
        spec = {"argv": argv, "display_name": "First", "language": "python", "interrupt_mode": "signal"}
        (folder / "kernel.json").write_text(json.dumps({**spec, "metadata": metadata}))
        with running("first", tmp_path) as (_, client):
            assert client.stdout_of("print(6 * 7)") == "42"
