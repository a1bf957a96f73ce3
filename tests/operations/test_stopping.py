"""What a gateway keeps by default when it is stopped, hung up on or held up."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import is_running, stopped, wait_for
from support.jupyter import Client, text_of
from support.restart import Site

pytestmark = pytest.mark.process_only


@pytest.fixture
def site(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        yield site


def printed_token(site):
    return re.search(r"token: (\w+)", site.gateway.log.read_text())[1]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_keeps_sandboxes_their_cells_and_the_generated_token(site, how):
    site.start(token="", on_stop=None)
    site.http.headers["Authorization"] = f"Bearer {(token := printed_token(site))}"
    box, log = site.create(), site.gateway.log
    site.run(box, "x = (n for n in [7])")
    cell = site.begin(box, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint(next(x))")
    site.stop(how)
    assert re.search("left 1 sandboxes running.*--on-stop destroy", log.read_text())

    site.start(token="")
    site.http.headers["Authorization"] = f"Bearer {token}"
    site.write(box, "go")
    assert site.outcome(box, cell)["stdout"] == "begun\n7\n"
    site.stop(how)
    assert site.running() == set()

    site.start(token="")
    assert printed_token(site) != token


def test_a_stop_pauses_if_the_host_is_shutting_down(site):
    (systemctl := site.folder / "systemctl").write_text("#!/bin/sh\necho stopping; exit 1\n")
    systemctl.chmod(0o755)
    site.start(on_stop=None, env={"PATH": f"{site.folder}:{os.environ['PATH']}"})
    box = site.create()
    site.run(box, "x = 1; unpicklable = (n for n in [1])")
    site.begin(box, "while True: pass")
    site.stop(signal.SIGTERM)
    assert site.running() == set()
    site.start()
    assert (site.states(), site.value(box, "x")) == ({box: "paused"}, "1")


def test_an_ignored_hangup_stays_ignored(site):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        site.start()
    finally:
        signal.signal(signal.SIGHUP, before)
    box = site.create()
    site.run(box, "x = 1")
    gateway = psutil.Process(site.gateway.process.pid)
    (shim,) = gateway.children()
    (supervisor,) = shim.children()
    (init,) = supervisor.children()
    hit = [gateway, shim, supervisor, init, *init.children()]
    for process in hit:
        process.send_signal(signal.SIGHUP)
    assert [site.value(one, "'x' in dir()") for one in (box, site.create())] == ["True", "False"]
    assert all(map(is_running, hit))


def test_a_stalled_gateway_invents_no_timeout(site):
    (config := site.folder / "firecell.toml").write_text("[limits.max]\ntimeout = 3")
    site.start(f"--config={config}")
    slow = "import time; x = 1; time.sleep(1)"
    plain, atomic = site.create(), site.create()
    further = site.ask("POST", f"sandboxes/{plain}/contexts")["id"]
    kernel_id = site.ask("GET", f"sandboxes/{site.create()}")["kernel_id"]
    with Client(site.gateway, kernel_id) as client, ThreadPoolExecutor() as threads:
        cells = [(atomic, site.begin(atomic, f"{slow}; time.sleep(1)", atomic=True))]
        cells += [(plain, site.begin(plain, slow, **options)) for options in ({"context": further}, {})]
        command = site.gateway.sandbox().commands.start("sleep 1; head -c 5000000 /dev/zero", timeout=3)
        reading = threads.submit(list, command.follow())
        sent = client.start(slow)
        with stopped(psutil.Process(site.gateway.process.pid)):
            time.sleep(3.5)
        assert [site.outcome(*cell)["status"] for cell in cells] == ["ok"] * 3
        assert text_of(client.finish(sent), "stderr") == ""
        reading.result()
        assert command.wait().status == "exited"
    assert site.run(plain, "time.sleep(100)", timeout=0.2)["status"] == "timeout"


def test_a_suspended_program_invents_no_timeout(backend):
    program = """if True:
        from firecell import Sandbox
        with Sandbox(backend="process") as box:
            for event in box.stream("import time; print(flush=True); time.sleep(0.5)", timeout=2):
                print(getattr(event, "execution", None) and event.execution.status, flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as embedder:
        embedder.stdout.readline()
        with stopped(psutil.Process(embedder.pid)):
            time.sleep(2.5)
        assert embedder.stdout.read().split()[-1] == "ok"


def test_unnamed_checkpoints_go_some_time_after_their_sandbox(site):
    (config := site.folder / "firecell.toml").write_text("[snapshots]\ndelete_after = 1.5")
    site.start(f"--config={config}")
    ended, live = site.create(), site.create()
    makers = [(live, None), (ended, "named"), (ended, None)]
    *kept, unused = [site.ask("POST", f"sandboxes/{box}/checkpoints", name=name) for box, name in makers]
    time.sleep(1.5)
    site.ask("DELETE", f"sandboxes/{ended}")
    time.sleep(0.5)
    assert site.ask("GET", "checkpoints") == [*kept, unused]
    wait_for(lambda: site.ask("GET", "checkpoints") == kept)
    wait_for(lambda: not (site.kept / "snapshots" / unused["id"]).exists())


def test_output_that_waits_for_a_gateway_does_not_time_its_cell_out(site):
    site.start()
    box = site.create()
    cell = site.begin(
        box, "import time; time.sleep(0.7)\nfor _ in range(30): print('x' * 10**5, flush=True)", timeout=2
    )
    site.stop()
    time.sleep(2)
    site.start()
    assert site.outcome(box, cell)["status"] == "ok"


def test_a_jupyter_kernels_idle_limit_holds_while_no_gateway_runs(site):
    site.start("--cull-idle=1", on_stop=None)
    kernel = site.http.post("/api/kernels").json()
    with Client(site.gateway, kernel["id"]):
        time.sleep(2)
        site.stop(signal.SIGTERM)
    assert site.running()
    wait_for(lambda: not site.running())
    site.start()
    assert "idle, with no client" in site.ask("GET", f"sandboxes/{kernel['sandbox_id']}", 404)["detail"]
