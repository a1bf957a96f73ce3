"""A data directory that each release wrote: its store, outputs, carried snapshots, data editions and audit trail."""

import io
import json
import tarfile

import nbformat
import pytest

from support import firecell
from support.hooks import serving
from support.jupyter import Client, text_of
from support.releases import assert_holds, assert_same_replies, each_release, read_json, resumes, unpack
from support.restart import Site
from support.tenant import client

CONFIG = """
[audit]
max_age_days = 36500

[[data]]
name = "sales"
path = "/proc/self/cwd/sales"

[[upstreams]]
name = "service"
url = "{service}"
methods = ["POST"]
paths = ["/**"]
credential_env = "SERVICE_CREDENTIAL"
"""
MAIN_HOLDS = {
    "stage, 'generator' in globals()": "last False",
    "rows.append(3), total(), alias['rows'] is rows": "None 6 True",
    "step(), double(2), double.cache_info().misses": "2 4 1",
    "point, point.colour is Colour.RED": "Point(x=3, colour=<Colour.RED: 1>) True",
    "isinstance(refusal, Refusal), refusal, refusal.code": "True code 7 7",
    "tail, np.shares_memory(tail, grid), grid.sum()": "[8190 8191] True 33550336",
    "frame.to_dict('list')": "{'n': [1, 2], 'word': ['a', 'é']}",
    "file.closed, file.name, environ is os.environ, shell is get_ipython()": "True note.txt True True",
    "os.getcwd(), '/tmp/extra' in sys.path": "/home/user/work True",
    "os.environ['GIVEN'], os.environ['SET_BY_CELL']": "at the start yes",
    "open('link').read(), os.path.samefile('twin', 'note.txt')": "kept True",
    "oct(os.stat('note.txt').st_mode), os.stat('note.txt').st_mtime == 10**9": "0o100640 True",
    "open('/tmp/holes', 'rb').read() == bytes(2**20) + b'end'": "True",
    "pd.get_option('display.max_rows'), random.random() == random.Random(1).random()": "7 True",
    "'def total' in __import__('inspect').getsource(total)": "True",
    "__import__('wave').__name__, __import__('httpx').__name__": "wave httpx",
    "open('/data/sales/latest.csv').read()": "North,3",
    "'FIRECELL_FORWARD_DB' in os.environ": "True",
}
pytestmark = each_release


@pytest.fixture
def names(release):
    return read_json(release / "store.json")["names"]


@pytest.fixture
def site(release, tmp_path, monkeypatch):
    unpack(release / "store.tar.xz", tmp_path / "data")
    # The source has changed since the stored edition was copied from it.
    (tmp_path / "sales").mkdir()
    (tmp_path / "sales/latest.csv").write_text("South,5\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERVICE_CREDENTIAL", "not-a-secret")
    with serving(lambda *_: (200, b"served")) as service, Site(tmp_path, "process") as site:
        (tmp_path / "firecell.toml").write_text(CONFIG.format(service=service))
        site.start("--config=firecell.toml")
        yield site


def test_all_reads_as_it_did_in_the_release(site, release, names):
    replies = read_json(release / "store.json")["replies"]
    assert_same_replies(site.http, replies)

    main = f"/v1/sandboxes/{names['main']}"
    retry = site.run(names["main"], "print(6 * 7)", key="once")
    assert retry["id"] == replies[f"{main}/executions"][1]["id"]
    assert site.http.get(f"{main}/executions/{retry['id']}/output").text == "42\n"
    events = site.http.get(f"{main}/executions/{retry['id']}/events").text.splitlines()
    assert [json.loads(event)["type"] for event in events] == ["text", "end"]
    cells = nbformat.reads(site.http.get(f"{main}/notebook").text, 4).cells
    assert [cell.cell_type for cell in cells if "stage = 'undone'" in cell.source] == ["markdown"]
    assert [cell.cell_type for cell in cells if "stage = 'last'" in cell.source] == ["code"]
    assert site.ask("GET", f"sandboxes/{names['ended']}", 404)["detail"].endswith("it was destroyed")
    for path in (main, f"/v1/checkpoints/{names['checkpoint']}"):
        with tarfile.open(fileobj=io.BytesIO(site.http.get(f"{path}/export").content)) as home:
            assert home.extractfile("upload.bin").read() == bytes(range(256))

    reached = {}
    for name in ("key", "sandbox_token", "other_key", "revoked_key"):
        with client(site.gateway, names[name]) as http:
            reached[name] = http.get(main).status_code, http.get(f"/v1/sandboxes/{names['jupyter']}").status_code
    assert reached == {
        "key": (200, 404),
        "sandbox_token": (200, 404),
        "other_key": (404, 404),
        "revoked_key": (401, 401),
    }
    assert set(site.states().values()) == {"paused"}


def test_the_audit_command_reads_the_file(release, tmp_path):
    unpack(release / "store.tar.xz", tmp_path / "data")
    shown = firecell("audit", "--json", "--data-dir=data", cwd=tmp_path)
    stored = read_json(release / "store.json")["replies"]["/v1/audit?limit=1000"]["entries"]
    assert_holds([json.loads(line) for line in shown.stdout.splitlines()], stored, shown.stderr)


@resumes
def test_a_paused_sandbox_resumes_with_its_variables_files_contexts_data_and_policy(site, names):
    box = names["main"]
    assert {expression: site.value(box, expression) for expression in MAIN_HOLDS} == MAIN_HOLDS
    second = site.run(box, "import os; print(stage, os.getcwd(), os.environ['GIVEN'])", context=names["context"])
    assert (second["stdout"], second["execution_count"]) == ("second context /home/user/report at the start\n", 2)

    assert site.value(box, "urllib.request.urlopen(os.environ['FIRECELL_UPSTREAM_SERVICE'], b'').read()") == "b'served'"
    assert "403" in site.run(box, "urllib.request.urlopen('http://old.invalid')")["error"]["message"]
    site.run(
        box,
        "import http.server, threading\n"
        "server = http.server.HTTPServer(('127.0.0.1', 8000), http.server.SimpleHTTPRequestHandler)\n"
        "threading.Thread(target=server.serve_forever).start()",
    )
    with client(site.gateway, "none") as stranger:
        del stranger.headers["Authorization"]
        assert stranger.get(f"{names['link']}note.txt").text == "kept"

    site.ask("POST", f"sandboxes/{box}/rollback", checkpoint="first")
    assert site.value(box, "stage, rows, open('/data/sales/latest.csv').read()") == "first [1, 2] North,3"
    assert site.value(site.create(data=["sales"]), "open('/data/sales/latest.csv').read()") == "South,5"

    # What this version adds goes behind what the release wrote, and both outlast a restart.
    site.ask("POST", f"sandboxes/{box}/pause")
    before = site.ask("GET", f"sandboxes/{box}/executions"), site.ask("GET", "audit?limit=1000")["entries"]
    site.restart("--config=firecell.toml")
    assert site.ask("GET", f"sandboxes/{box}/executions") == before[0]
    assert site.ask("GET", "audit?limit=1000")["entries"][: len(before[1])] == before[1]
    assert site.value(box, "stage") == "first"


def test_variables_that_another_python_saved_are_refused(site, names):
    for manifest in site.kept.glob("snapshots/*/manifest.json"):
        manifest.write_text(manifest.read_text().replace("cpython-311", "cpython-310"))
    site.restart("--config=firecell.toml")
    assert "made by cpython-310" in site.http.post(f"/v1/sandboxes/{names['main']}/resume").json()["detail"]


@resumes
def test_the_other_kinds_of_sandbox_resume(site, names):
    assert site.value(site.create(checkpoint=names["orphan"]), "stage, __import__('os').environ['GIVEN']") == (
        "outlived to the original"
    )

    box = names["files_only"]
    assert site.run(box, "1")["error"]["name"] == "SandboxPaused"
    site.ask("POST", f"sandboxes/{box}/resume")
    assert site.value(box, "open('note.txt').read(), 'lost' in globals()") == "only files False"

    with Client(site.gateway, names["kernel"]) as notebook:
        assert text_of(notebook.run("print(stage)")) == "notebook\n"
    # Only a sandbox that Jupyter's API made ends with its kernel.
    site.http.delete(f"/api/kernels/{names['kernel']}").raise_for_status()
    assert names["jupyter"] not in site.states()

    headers = {"X-Access-Token": names["e2b_token"], "E2b-Sandbox-Id": names["e2b"]}
    site.ask("POST", f"sandboxes/{names['e2b']}/resume")
    with client(site.gateway, "none") as e2b:
        del e2b.headers["Authorization"]
        assert e2b.get("/files", params={"path": "note.txt"}, headers=headers).text == "by E2B"
