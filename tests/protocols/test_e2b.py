"""E2B's SDKs, unchanged, against a gateway."""

import asyncio
import io
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from firecell_gateway._e2b.connect import STREAM_TYPE, frame
from support import REPOSITORY, TOKEN, Gateway, wait_for
from support.e2b import info_of, pointed_at
from support.hooks import write_config
from support.network import Web, serving
from support.tenant import new_key

JAVASCRIPT = REPOSITORY / "tests/e2b_js"
TELL_HOST = """
import http.server, threading
class Teller(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{self.headers['Host']}".encode())
threading.Thread(target=http.server.HTTPServer(("127.0.0.1", 8000), Teller).serve_forever).start()
"""


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with serving(Web, directory=tmp_path_factory.mktemp("web")) as server:
        yield server


@pytest.fixture(scope="module")
def site(backend, web, tmp_path_factory):
    folder = tmp_path_factory.mktemp("e2b")
    settings = f"""
        network = {{permit = ["*.one.invalid", "two.invalid:8443"], allow_private = ["{web.place}"]}}
        e2b = {{public_ports = true, templates = {{analysis = "default"}}}}
        quotas.tenants.popular = {{requests_per_second = 0.001, request_burst = 3}}
    """
    arguments = (f"--backend={backend}", "--pool=1", f"--config={write_config(folder, settings)}")
    with Gateway(folder, *arguments) as gateway, pointed_at(gateway):
        yield gateway


@pytest.fixture(scope="module")
def shared(site):
    with Sandbox.create(envs={"WHO": "sandbox"}, network={"allow_public_traffic": False}, timeout=3000) as sandbox:
        yield sandbox


@pytest.mark.on_firecracker
def test_a_cell_gives_its_text_value_and_error(shared):
    seen = []
    run = shared.run_code("import sys; print('é\\u2028'); print(2, file=sys.stderr); 'a'", on_stdout=seen.append)
    assert (run.logs.stdout, run.logs.stderr, run.text) == (["é\u2028\n"], ["2\n"], "a")
    assert [one.line for one in seen] == run.logs.stdout
    failed = shared.run_code("1 / 0")
    assert (failed.error.name, failed.execution_count) == ("ZeroDivisionError", run.execution_count + 1)
    values = {"{'a': [1, None]}": {"a": [1, None]}, "{1, 2}": None, "[float('nan')]": None, "[1e999]": None}
    assert {code: shared.run_code(code).results[0].json for code in values} == values
    assert shared.run_code("from PIL import Image; Image.new('RGB', (2, 2)).show()").results[0].png
    who = "import os; os.environ['WHO']"
    assert [shared.run_code(who, envs={"WHO": "cell"}).text, shared.run_code(who).text] == ["cell", "sandbox"]


def test_a_frames_data_is_whole_or_absent_and_results_keep_their_order(shared):
    run = shared.run_code("""
import pandas as pd
display(pd.DataFrame({"n": range(12_000)}, index=pd.Index(range(12_000, 0, -1), name="left")))
display(pd.DataFrame({f"c{n}": [n] for n in range(1200)}))
display(pd.DataFrame({"n": range(600_000)}))
for rows in (1, 101): display(pd.DataFrame([[1, 2]] * rows, columns=["twin", "twin"]))
pd.DataFrame({"when": pd.to_datetime(["2024-01-02", None])}, index=["a", "b"])
""")
    assert [result.data for result in run.results] == [
        {"n": list(range(12_000))},
        {f"c{n}": [n] for n in range(1200)},
        *[None] * 3,
        {"when": ["2024-01-02T00:00:00", None]},
    ]


def test_each_kind_of_chart_arrives_as_data(shared):
    (result,) = shared.run_code("""
import matplotlib.pyplot as plt
figure, (line, bar, pie, box, dots, heat) = plt.subplots(6, figsize=(3, 6), dpi=30); figure.suptitle("All")
line.plot([1, 2], [10, 100]); line.set(xlabel="Time (s)", yscale="log", xticks=[1, 1.5, 2])
bar.barh(["a", "b"], [3, 4], label="sold"); bar.set_xlabel("Mass [kg]")
pie.pie([9, 1], labels=["no", "yes"])
box.boxplot([[1, 2, 3, 4, 50]], tick_labels=["only"])
dots.scatter(["x"], [5])
heat.imshow([[1, 2]]);
""").results
    line, bar, pie, box, dots, heat = result.chart.elements
    assert result.png
    assert (result.chart.type, result.chart.title, heat.type) == ("superchart", "All", "unknown")
    assert [(one.label, one.points) for one in line.elements] == [("Line 0", [(1, 10), (2, 100)])]
    assert (line.x_unit, line.y_scale) == ("s", "log")
    assert (line.x_ticks, line.x_tick_labels) == ([1, 1.5, 2], ["1.0", "1.5", "2.0"])
    assert [(one.label, one.group, one.value) for one in bar.elements] == [("a", "sold", 3), ("b", "sold", 4)]
    assert (bar.x_label, bar.y_unit) == (None, "kg")
    assert [(one.label, one.angle) for one in pie.elements] == [("no", 324), ("yes", 36)]
    assert [(one.label, one.min, one.median, one.max, one.outliers) for one in box.elements] == [
        ("only", 1, 3, 4, [50])
    ]
    assert (dots.x_scale, dots.elements[0].points) == ("categorical", [("x", 5)])


def test_a_client_that_gives_up_ends_its_own_cell_and_no_other(shared, site):
    def statuses():
        return [one["status"] for one in site.http.get(f"/v1/sandboxes/{shared.sandbox_id}/executions").json()]

    def hang_ups():
        return len(re.findall("route=/execute .*status=499", site.log.read_text()))

    def give_up(_):
        raise InterruptedError

    before = hang_ups()
    with pytest.raises(InterruptedError):
        shared.run_code("import os, time; kept = 1; print(flush=True); time.sleep(100)", on_stdout=give_up)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(shared.run_code, "while not os.path.exists('go'): time.sleep(0.01)\nkept")
        wait_for(lambda: statuses()[-2:] == ["interrupted", "running"])
        headers = {"E2b-Sandbox-Id": shared.sandbox_id, "X-Access-Token": TOKEN}
        with site.http.stream("POST", "/execute", json={"code": "kept = 2"}, headers=headers):
            assert statuses()[-1] == "waiting"
        wait_for(lambda: hang_ups() == before + 2)
        shared.files.write("go", "")
        assert first.result().text == "1"
    assert shared.run_code("kept").text == "1"


def test_contexts_share_files_and_not_variables(shared):
    context = shared.create_code_context(cwd="/tmp/elsewhere")
    shared.run_code("own = 1; open('made.txt', 'w').write('here')", context=context)
    assert (shared.files.read("/tmp/elsewhere/made.txt"), shared.run_code("own").error.name) == ("here", "NameError")
    listed = shared.list_code_contexts()
    assert (listed[0].language, listed[-1].id, listed[-1].cwd) == ("python", context.id, "/tmp/elsewhere")
    shared.restart_code_context(context)
    assert shared.run_code("own", context=context).error.name == "NameError"
    shared.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        shared.run_code("1", context=context)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_a_file_arrives_unchanged_in_each_form(shared, options):
    data = os.urandom(200_000) + b"\r\n--\r\n" + bytes(300_000)
    written = shared.files.write(" forms/é +%22.bin", io.BytesIO(data), metadata={"By": "me"}, **options)
    assert (written.path, written.metadata) == ("/home/user/ forms/é +%22.bin", {"by": "me"})
    assert shared.files.read(written.path, format="bytes") == data
    assert shared.files.get_info(written.path).metadata == {"by": "me"}


def test_folders_are_made_listed_moved_and_removed_inside_the_home_and_out(shared):
    files = shared.files
    files.write_files([{"path": 'tree/a/"b".txt', "data": "bb"}, {"path": "~/tree/c.txt", "data": "c"}])
    assert [files.make_dir("tree/d/e"), files.make_dir("tree/x/../d")] == [True, False]
    shared.commands.run("ln -s c.txt tree/link; ln -s absent tree/broken")
    assert [one.name for one in files.list("tree")] == ["a", "broken", "c.txt", "d", "link"]
    assert [one.name for one in files.list("tree", depth=2)] == ["a", '"b".txt', "broken", "c.txt", "d", "e", "link"]
    link, file = files.get_info("tree/link"), files.get_info("tree/c.txt")
    assert (link.type, link.symlink_target) == (e2b.FileType.SYMLINK, "/home/user/tree/c.txt")
    assert (file.size, file.permissions, file.owner) == (1, "-rw-r--r--", "user")
    assert files.rename("tree", "/tmp/moved").type == e2b.FileType.DIR
    assert (files.read('/tmp/moved/a/"b".txt'), files.exists("tree")) == ("bb", False)
    for _ in range(2):
        files.remove("/tmp/moved")
    with pytest.raises(e2b.FileNotFoundException):
        files.list("/tmp/moved")
    with pytest.raises(e2b.InvalidArgumentException, match=r"Read-only|denied"):
        files.write("/usr/mine", "")


def test_a_watcher_hears_of_what_was_just_done(shared):
    shared.files.make_dir("watched/deep")
    watcher = shared.files.watch_dir("watched", recursive=True, include_entry=True)
    shared.files.write("watched/deep/new.txt", "new")
    first = wait_for(watcher.get_new_events)[0]
    assert (first.name, first.type, first.entry.size) == ("deep/new.txt", e2b.FilesystemEventType.CREATE, 3)
    watcher.stop()
    with pytest.raises(e2b.FileNotFoundException):
        shared.files.watch_dir("absent")


def test_a_signed_url_is_good_for_its_own_path_operation_and_time(shared):
    upload, download = shared.upload_url("signed.txt", use_signature_expiration=600), shared.download_url("signed.txt")
    with httpx.Client(trust_env=False) as http:
        assert http.post(upload, files={"file": b"sent"}).json()[0]["path"] == "/home/user/signed.txt"
        assert http.get(download).text == "sent"
        expired = http.get(shared.download_url("signed.txt", use_signature_expiration=-5))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}
        wrong = [
            http.get(upload),
            http.post(download, content=b"other"),
            http.get(download.replace("signed.txt", "other.txt")),
            http.post(upload.replace("expiration=", "expiration=1"), content=b"other"),
            http.get(download.replace("/files", "/health")),
        ]
    assert [response.status_code for response in wrong] == [401] * 5


@pytest.mark.on_firecracker
def test_commands_run_take_input_and_end(shared):
    done = shared.commands.run("echo $WHO $MORE; pwd >&2", envs={"MORE": "é"}, cwd="/tmp")
    assert (done.stdout, done.stderr) == ("sandbox é\n", "/tmp\n")
    assert shared.commands.run("python3 -c 'import pandas; print(1)'").stdout == "1\n"
    with pytest.raises(e2b.CommandExitException) as failure:
        shared.commands.run("exit 7")
    assert failure.value.exit_code == 7
    cat = shared.commands.run("cat", background=True, stdin=True)
    assert [one.args[-1] for one in shared.commands.list() if one.pid == cat.pid] == ["cat"]
    cat.disconnect()
    again = shared.commands.connect(cat.pid)
    again.send_stdin("fed")
    again.close_stdin()
    assert again.wait().stdout == "fed"
    sleeper = shared.commands.run("sleep 100", background=True)
    assert [sleeper.kill(), shared.commands.kill(999_999)] == [True, False]
    with pytest.raises(e2b.TimeoutException):
        shared.commands.run("sleep 100", timeout=0.3)
    wait_for(lambda: not shared.commands.list())


def test_input_comes_as_a_stream_too_and_a_spoilt_stream_ends_with_its_cause(site, shared):
    def last_frame_for(body):
        headers = {"E2b-Sandbox-Id": shared.sandbox_id, "X-Access-Token": TOKEN, "Content-Type": STREAM_TYPE}
        reply = site.http.post("/process.Process/StreamInput", content=body, headers=headers).content
        return json.loads(reply.removeprefix(frame({}))[5:])

    head = shared.commands.run("head -c 4", background=True, stdin=True)
    start, data = frame({"start": {"process": {"pid": head.pid}}}), frame({"data": {"input": {"stdin": b"ab"}}})
    assert {last_frame_for(body)["error"]["code"] for body in (data, start[:-1], frame([]))} == {"invalid_argument"}
    assert last_frame_for(start + data + frame({"keepalive": {}}) + data) == {}
    assert head.wait().stdout == "abab"


def test_a_terminal_takes_its_size(shared):
    terminal, shown = shared.pty.create(e2b.PtySize(rows=20, cols=70)), bytearray()
    shared.pty.resize(terminal.pid, e2b.PtySize(rows=21, cols=91))
    shared.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.extend).exit_code == 0
    assert b"21 91" in shown


def test_a_port_takes_the_traffic_token_unless_it_is_public_and_its_host_can_be_masked(site, shared):
    def visit(sandbox, token=None):
        headers = {"Host": sandbox.get_host(8000), **({"E2B-Traffic-Access-Token": token} if token else {})}
        return httpx.get(site.url, headers=headers, trust_env=False, timeout=60)

    with Sandbox.create(network={"mask_request_host": "app.invalid:${PORT}"}) as public:
        assert [one.run_code(TELL_HOST).error for one in (shared, public)] == [None, None]
        assert public.get_host(8000) == f"8000-{public.sandbox_id}.localhost:{site.port}"
        assert visit(public).text == "app.invalid:8000"
        assert visit(shared, shared.traffic_access_token).text == shared.get_host(8000)
        assert [visit(shared, token).status_code for token in (None, public.traffic_access_token)] == [403, 403]
    only_traffic = {"E2b-Sandbox-Id": shared.sandbox_id, "X-Access-Token": shared.traffic_access_token}
    assert (
        httpx.post(f"{site.url}/execute", json={"code": "1"}, headers=only_traffic, trust_env=False).status_code == 502
    )


def test_strangers_do_not_use_up_the_requests_of_a_sandboxs_owner(site):
    with pointed_at(site, new_key(site, "popular")["token"]), Sandbox.create() as sandbox:
        with httpx.Client(headers={"Host": sandbox.get_host(8000)}, trust_env=False, timeout=60) as http:
            assert [http.get(site.url).status_code for _ in range(4)] == [502, 502, 502, 429]
        assert sandbox.is_running()


def test_a_paused_sandbox_waits_for_connect_and_keeps_its_tokens(site):
    with Sandbox.create("analysis", timeout=1000, cpu_count=1, memory_mb=700) as sandbox:
        sandbox.run_code("kept = 1")
        sandbox.files.write("kept.txt", "kept", metadata={"a": "b"})
        (metric,) = sandbox.get_metrics()
        assert (metric.cpu_count, metric.mem_total) == (1, 700 * 2**20)
        assert 0 < metric.disk_used < metric.mem_used < metric.mem_total
        assert [sandbox.pause(), sandbox.pause(), sandbox.is_running()] == [True, False, False]
        with pytest.raises(e2b.TimeoutException, match="paused"):
            sandbox.files.read("kept.txt")
        again = Sandbox.connect(sandbox.sandbox_id, timeout=2000)
        assert again.download_url("kept.txt") == sandbox.download_url("kept.txt")
        assert (sandbox.run_code("kept").text, sandbox.files.get_info("kept.txt").metadata) == ("1", {"a": "b"})
        end_at = sandbox.get_info().end_at
        assert sandbox.connect(timeout=10).get_info().end_at == end_at < sandbox.connect(timeout=3000).get_info().end_at
        sandbox.pause(keep_memory=False)
        assert (sandbox.connect().run_code("kept").error.name, sandbox.files.read("kept.txt")) == ("NameError", "kept")
    assert [sandbox.kill(), sandbox.is_running()] == [False, False]
    with pytest.raises(e2b.SandboxNotFoundException):
        sandbox.get_info()


def test_a_timeout_can_pause_and_traffic_then_wakes(site):
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.run_code("kept = 1")
        sandbox.set_timeout(0)
        wait_for(lambda: sandbox.get_info().state == "paused")
        assert sandbox.run_code("kept").text == "1"


def test_work_that_its_sandboxs_end_cuts_short_does_not_pass_for_done(site):
    sandbox = Sandbox.create()
    command = sandbox.commands.run("sleep 100", background=True)
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code("import time; print(1, flush=True); time.sleep(100)", on_stdout=lambda _: sandbox.kill())
    with pytest.raises(e2b.TimeoutException, match="killed"):
        command.wait()


def test_forks_and_named_snapshots_hold_the_state_and_lists_come_in_pages(site):
    mark = {"a&b=": "é %41+"}
    with Sandbox.create(metadata=mark, idempotency_key="once") as parent:
        assert Sandbox.create(metadata=mark, idempotency_key="once").sandbox_id == parent.sandbox_id
        parent.run_code("n = 1")
        old = parent.create_snapshot("ready")
        parent.run_code("n = 2")
        new = parent.create_snapshot("ready")
        with parent.fork()[0] as child, Sandbox.create("ready") as copy:
            assert [one.run_code("n").text for one in (child, copy)] == ["2", "2"]
            pages = Sandbox.list(e2b.SandboxQuery(metadata=mark), limit=1)
            listed = [[one.sandbox_id for one in pages.next_items()] for _ in range(2)]
            assert (listed, pages.has_next) == ([[child.sandbox_id], [parent.sandbox_id]], False)
    assert Sandbox.list_snapshots(name="ready").next_items() == [new, old]
    assert [e2b.Template.exists(name) for name in ("base", "analysis", "ready", "absent")] == [True, True, True, False]
    assert [Sandbox.delete_snapshot(name) for name in (old.snapshot_id, "ready", "ready")] == [True, True, False]


def test_network_rules_open_no_more_than_the_operator_permits(site, shared, web):
    def allowed(**rules):
        shared.update_network(rules)
        return info_of(site, shared)["network"]["allow"]

    fetch = f"""
import urllib.request, urllib.error
try: print(urllib.request.urlopen('http://{web.place}/').status)
except urllib.error.URLError as refusal: print(refusal.reason.strerror)
"""
    everything, shut = ["*.one.invalid", "two.invalid:8443"], [e2b.ALL_TRAFFIC]
    assert info_of(site, shared)["network"]["allow"] == everything
    assert shared.run_code(fetch).logs.stdout == ["Connection refused\n"]
    assert allowed(allow_internet_access=False) == allowed(deny_out=shut) == []
    assert allowed(deny_out=shut, allow_out=["a.one.invalid", "TWO.invalid"]) == ["a.one.invalid", "two.invalid:8443"]
    assert allowed(deny_out=shut, allow_out=["127.0.0.1/32"]) == [web.place]
    assert shared.run_code(fetch).logs.stdout == ["200\n"]
    for rules, cause in [
        ({"allow_out": ["three.invalid"]}, "network.permit"),
        ({"allow_out": ["127.0.0.2"]}, "private"),
        ({"allow_out": ["127.0.0.0/8"]}, "range"),
        ({"deny_out": ["0.0.0.0/1"]}, "denying"),
        ({"deny_out": ["one.invalid"]}, "no address"),
    ]:
        with pytest.raises(e2b.SandboxException, match=cause):
            allowed(**rules)
    assert info_of(site, shared)["network"]["allow"] == [web.place]
    assert allowed(deny_out=["127.0.0.0/8"]) == allowed() == everything


def test_what_is_not_enforced_is_refused(site, shared):
    before = site.http.get("/v1/sandboxes").json()
    for cause, attempt in {
        "mcp": lambda: Sandbox.create("base", mcp={"any": {}}),
        "volumes": lambda: Sandbox.create(volume_mounts={"/mnt": "one"}),
        "maskRequestHost": lambda: Sandbox.create(network={"mask_request_host": "one.invalid\r\nA: b"}),
        "httpsPorts": lambda: Sandbox.create(network={"https_ports": [443]}),
        "rules": lambda: Sandbox.create(network={"rules": {"one.invalid": [{"transform": {"headers": {"a": "b"}}}]}}),
        "no image": lambda: Sandbox.create("absent"),
        "'root'": lambda: shared.commands.run("id", user="root"),
        "user 'root'": lambda: shared.files.write("x", "", user="root"),
        "no root": lambda: shared.files.list(".", user="root"),
        "language": lambda: shared.run_code("1", language="java"),
        "does not serve": lambda: shared.set_paused_retention(3600),
    }.items():
        with pytest.raises(e2b.SandboxException, match=cause):
            attempt()
    assert len(site.http.get("/v1/sandboxes").json()) == len(before)


def test_a_tenant_reaches_its_own_by_either_api_until_its_key_ends(site, shared):
    key = new_key(site, "acme")
    made = site.http.post("/v1/sandboxes", headers={"Authorization": f"Bearer {key['token']}"}).json()
    with pointed_at(site, key["token"]):
        assert [one.sandbox_id for one in Sandbox.list().next_items()] == [made["id"]]
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.connect(shared.sandbox_id)
        own = Sandbox.connect(made["id"])
        assert (own.run_code("6 * 7").text, own.get_info().allow_internet_access) == ("42", False)
        own.connect()
        entries = site.http.get(f"/v1/sandboxes/{made['id']}/audit").json()["entries"]
        (cell,) = [one for one in entries if one.get("code")]
        (grant,) = [one for one in entries if "token_made" in one.get("details", {})]
        assert (grant["caller"]["key"], grant["details"]["token_made"]) == (key["id"], cell["caller"]["key"])
        assert (cell["code"], cell["caller"]["tenant"], cell["caller"]["protocol"]) == ("6 * 7", "acme", "e2b")
        site.http.delete(f"/v1/keys/{key['id']}")
        assert not own.is_running()
        assert httpx.get(own.download_url("x"), trust_env=False).status_code == 401
        with pytest.raises(e2b.AuthenticationException):
            own.get_info()
    assert site.http.delete(f"/v1/sandboxes/{made['id']}").status_code == 204


def test_the_asynchronous_sdk(shared):
    async def use():
        sandbox, events = await AsyncSandbox.connect(shared.sandbox_id), asyncio.Queue()
        assert (await sandbox.run_code("6 * 7")).text == "42"
        await sandbox.files.make_dir("async")
        watch = await sandbox.files.watch_dir("async", events.put_nowait)
        await sandbox.files.write("async/new.txt", "new")
        assert (await events.get()).name == "new.txt"
        await watch.stop()
        assert (await sandbox.commands.run("cat async/new.txt")).stdout == "new"
        with pytest.raises(e2b.TimeoutException):
            await sandbox.commands.run("sleep 100", timeout=0.3)
        async with await AsyncSandbox.create() as other:
            assert await other.is_running()

    asyncio.run(use())


@pytest.mark.skipif(not (JAVASCRIPT / "node_modules").exists(), reason="run `npm ci --prefix tests/e2b_js` first")
def test_the_javascript_sdk(site):
    done = subprocess.run([shutil.which("node"), JAVASCRIPT / "tour.mjs"], capture_output=True, text=True, timeout=100)
    assert done.stdout.split() == ["code", "files", "commands", "lifecycle"], done.stderr
