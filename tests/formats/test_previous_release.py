"""An upgrade from the last release, for what no fixture can hold: machine snapshots, and sandboxes that are running.

Those keep the release's guest code, so this also tests the host against the release's agent. `.ci/previous-release`
unpacks the release and names its folder in FIRECELL_TEST_RELEASE. Without that, nothing here is collected.
"""

import compileall
import hashlib
import inspect
import io
import os
import signal
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import pytest

from firecell import Sandbox
from support import REPOSITORY, TOKEN, only_result, stdout_of, wait_for
from support.firecrackers import another_firecracker
from support.hooks import serving, write_config
from support.restart import Site

RELEASE = os.environ.get("FIRECELL_TEST_RELEASE")
__test__ = bool(RELEASE)
# In the emulated host, the release must first make a warm snapshot of its own.
pytestmark = [pytest.mark.timeout(600), pytest.mark.lengthy]

SOURCES = {"firecell_gateway": "gateway", "firecell": "interpreter", "firecell_guest": "kernel-image"}
CONFIG = """
[[upstreams]]
name = "service"
url = "{service}"
methods = ["POST"]
paths = ["/**"]
credential_file = "credential"
"""
SET_UP = """
import os, time, urllib.request
stage, rows = "first", [1, 2]
open("note.txt", "w").write("first")
"""
WAITING = """
while not os.path.exists("go"):
    time.sleep(0.1)
print("ended")
stage = "after the wait"
"""
SERVING = """
import http.server
with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
    print(server.server_port, flush=True)
    server.handle_request()
del server
"""


def digest_of_code(package):
    files = sorted(Path(package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def assert_guest(box, tree):
    """Assert that a sandbox has the guest code of that source tree."""
    code = f"import firecell_guest, hashlib\nfrom pathlib import Path\n{inspect.getsource(digest_of_code)}"
    found = stdout_of(box, f"{code}print(digest_of_code(*firecell_guest.__path__))")
    assert found == digest_of_code(f"{tree}/kernel-image/firecell_guest"), f"the guest is not that of {tree}"


def environment_of_release():
    """Put the release before the installed firecell, whose dependencies it borrows."""
    folders = [f"{RELEASE}/{folder}" for folder in SOURCES.values()]
    environment = {"PYTHONPATH": ":".join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))}
    code = f"import importlib.util\nfor name in {list(SOURCES)}: print(importlib.util.find_spec(name).origin)"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
    assert found.split() == [f"{RELEASE}/{folder}/{name}/__init__.py" for name, folder in SOURCES.items()]
    # A sandbox cannot write bytecode.
    compileall.compile_dir(f"{RELEASE}/kernel-image", quiet=2)
    return environment


def prepare(site):
    """Make a sandbox through the release's gateway, with a checkpoint, a second context and a command."""
    box = site.create(env={"GIVEN": "at the start"}, network={"upstreams": ["service"]})
    site.run(box, SET_UP)
    context = site.ask("POST", f"sandboxes/{box}/contexts", cwd="report")["id"]
    site.run(box, "stage = 'second context'", context=context)
    checkpoint = site.ask("POST", f"sandboxes/{box}/checkpoints", name="first")["id"]
    site.run(box, "stage = 'last'; open('note.txt', 'w').write('last')")
    command = site.ask("POST", f"sandboxes/{box}/commands", command="echo before; cat", stdin=True, background=True)
    return types.SimpleNamespace(id=box, context=context, checkpoint=checkpoint, command=command["id"])


@pytest.fixture(scope="module")
def upgrade(backend, tmp_path_factory):
    """Yield this code's gateway in a data directory that the release has left, and the ids of what is there."""
    folder = tmp_path_factory.mktemp("upgrade")
    (folder / "credential").write_text("not-a-secret")
    with serving(lambda _, body: (200, body.upper())) as service, Site(folder, backend) as site:
        config = f"--config={write_config(folder, CONFIG.format(service=service))}"
        site.start(config, env=environment_of_release(), on_stop="leave")
        paused = prepare(site)
        site.ask("POST", f"sandboxes/{paused.id}/pause")
        running = prepare(site)
        running.cell = site.begin(running.id, WAITING, timeout=3000)
        running.next_cell = site.submit(running.id, "print(stage)")
        site.stop(signal.SIGTERM)

        site.start(config, env=another_firecracker(folder / "firecracker") if backend == "firecracker" else None)
        assert site.states() == {paused.id: "paused", running.id: "running"}
        yield types.SimpleNamespace(site=site, paused=paused, running=running, config=config)


def connect(site, sandbox_id):
    return Sandbox.connect(sandbox_id, url=site.gateway.url, token=TOKEN)


def assert_state(box, stage, note):
    code = "print(stage, rows, open('note.txt').read(), os.environ['GIVEN'])"
    assert stdout_of(box, code) == f"{stage} [1, 2] {note} at the start"


def finish_command(box, command_id):
    command = box.commands.get(command_id)
    command.write("after\n")
    command.close_stdin()
    assert command.wait().stdout == "before\nafter\n"


def use_cells(site, box):
    table = only_result(box, "import pandas as pd; frame = pd.DataFrame({'n': range(500)}); frame").table
    page = site.ask("GET", f"sandboxes/{box.id}/tables/{table.handle}?offset=498")
    assert page["rows"] == [[498], [499]]
    assert only_result(box, "frame[:2].plot.bar();").chart.axes[0].series[0].y == [0, 1]
    assert "frame" in [one["name"] for one in site.ask("GET", f"sandboxes/{box.id}/variables")["variables"]]
    run = box.run("!echo made > made.txt\n1 / 0")
    assert (run.error.name, [file.path for file in run.files]) == ("ZeroDivisionError", ["made.txt"])
    assert run.processes
    assert box.run("print(os.environ['ONCE'])", env={"ONCE": "once"}).stdout == "once\n"
    assert box.run("time.sleep(600)", timeout=1).status == "timeout"
    cell = site.begin(box.id, "time.sleep(600)")
    box.interrupt()
    assert site.outcome(box.id, cell)["status"] == "interrupted"
    assert site.ask("GET", f"sandboxes/{box.id}/usage")


def use_files(site, box):
    content = bytes(range(256)) * 8192
    box.files.write("in/first.bin", content)
    site.ask("POST", f"sandboxes/{box.id}/move", source="in/first.bin", destination="in/second.bin")
    assert box.files.read("in/second.bin") == content
    assert [(entry.path, entry.size) for entry in box.files.list("in")] == [("in/second.bin", len(content))]
    archive = site.http.get(f"/v1/sandboxes/{box.id}/archives/in").content
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        assert opened.extractfile("second.bin").read() == content
    site.http.put(f"/v1/sandboxes/{box.id}/archives/out", content=archive).raise_for_status()
    assert site.ask("GET", f"sandboxes/{box.id}/entries/out/second.bin")["size"] == len(content)
    site.ask("DELETE", f"sandboxes/{box.id}/files/in?recursive=true")
    with pytest.raises(FileNotFoundError):
        box.files.read("in/second.bin")


def use_commands(box):
    result = box.commands.run("echo $GIVEN; cat >&2; exit 3", input="typed")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "at the start\n", "typed")
    assert box.commands.run("stty size", terminal=(30, 90)).stdout == "30 90\r\n"
    sleeper = box.commands.start("sleep 600")
    sleeper.kill()
    assert sleeper.wait().status == "killed"


def use_contexts(box, stored):
    code = "import os; print(globals().get('stage'), os.getcwd())"
    assert box.run(code, context=stored).stdout == "second context /home/user/report\n"
    box.contexts.restart(stored)
    assert box.run(code, context=stored).stdout == "None /home/user/report\n"
    box.contexts.remove(stored)
    new = box.contexts.create(cwd="new")
    assert box.run(code, context=new).stdout == "None /home/user/new\n"
    box.contexts.remove(new)


def use_network(site, box):
    code = "print(urllib.request.urlopen(os.environ['FIRECELL_UPSTREAM_SERVICE'], b'asked').read())"
    assert stdout_of(box, code) == "b'ASKED'"
    box.set_network([])
    refused = box.run("urllib.request.urlopen('http://refused.invalid')")
    assert ("403" in refused.error.message, len(refused.network)) == (True, 1)
    cell = site.submit(box.id, SERVING)
    port = wait_for(lambda: site.http.get(f"/v1/sandboxes/{box.id}/executions/{cell}/output").text)
    assert site.http.get(f"/v1/sandboxes/{box.id}/ports/{int(port)}/note.txt").text == "last"


def use_everything(site, box, stored):
    use_cells(site, box)
    use_files(site, box)
    use_commands(box)
    use_contexts(box, stored.context)
    use_network(site, box)


def guest_after_snapshot(backend):
    """A carried snapshot starts a new machine, and an exact one goes on with its own code."""
    return REPOSITORY if backend == "process" else RELEASE


@pytest.mark.on_firecracker
def test_a_paused_sandbox_resumes_and_does_all_that_a_new_one_does(upgrade, backend):
    box = connect(upgrade.site, upgrade.paused.id)
    box.resume()
    assert_guest(box, guest_after_snapshot(backend))
    assert_state(box, "last", "last")
    if backend != "process":
        finish_command(box, upgrade.paused.command)
    use_everything(upgrade.site, box, upgrade.paused)

    with box.fork()[0] as fork:
        assert_guest(fork, guest_after_snapshot(backend))
        assert_state(fork, "last", "last")
    box.rollback("first")
    assert_state(box, "first", "first")
    assert box.run("print(stage)", context=upgrade.paused.context).stdout == "second context\n"


@pytest.mark.on_firecracker
def test_a_running_sandbox_is_taken_over_with_its_cells_and_its_command(upgrade):
    site, running = upgrade.site, upgrade.running
    box = connect(site, running.id)
    box.files.write("go", "")
    assert site.outcome(box.id, running.cell)["stdout"] == "begun\nended\n"
    assert site.outcome(box.id, running.next_cell)["stdout"] == "after the wait\n"
    assert_guest(box, RELEASE)
    assert_state(box, "after the wait", "last")
    finish_command(box, running.command)


def test_a_jupyter_client_attaches_to_a_sandbox_that_was_taken_over(upgrade):
    # The emulated host lacks what this imports.
    from support.jupyter import Client, text_of

    box = connect(upgrade.site, upgrade.running.id)
    box.files.write("go", "")
    with Client(upgrade.site.gateway, box.info().kernel_id) as notebook:
        assert text_of(notebook.run("print(rows)")) == "[1, 2]\n"


@pytest.mark.on_firecracker
def test_a_sandbox_that_was_taken_over_does_all_that_a_new_one_does(upgrade, backend):
    site, running = upgrade.site, upgrade.running
    box = connect(site, running.id)
    box.files.write("go", "")
    use_everything(site, box, running)

    # The release's shim still holds it, running or frozen, and hands it on again.
    if backend == "process":
        assert box.pause().is_frozen
    site.restart(upgrade.config)
    box = connect(site, running.id)
    assert_guest(box, RELEASE)
    assert box.run("stage = 'undone'; 1 / 0", atomic=True).rolled_back
    assert_guest(box, guest_after_snapshot(backend))
    assert_state(box, "after the wait", "last")
    box.restart()
    assert stdout_of(box, "print('stage' in globals(), open('note.txt').read())") == "False last"


@pytest.mark.on_firecracker
def test_a_checkpoint_starts_a_sandbox_beside_one_with_the_present_guest(upgrade, backend):
    with upgrade.site.gateway.sandbox(checkpoint=upgrade.running.checkpoint) as box:
        assert_guest(box, guest_after_snapshot(backend))
        assert_state(box, "first", "first")
        box.pause()
        assert_state(box, "first", "first")
    with upgrade.site.gateway.sandbox() as box:
        assert_guest(box, REPOSITORY)
