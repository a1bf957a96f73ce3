"""What a gateway that is killed or stopped leaves to the next one."""

import contextlib
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from support import firecell, wait_for
from support.jupyter import Client, reply_of, text_of
from support.restart import Site

UNTIL_TOLD = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
# The test finds a process by this name, to see what a sandbox does while it has no gateway.
SHOWS = "import subprocess; shown = subprocess.Popen(['sleep', '{}'], start_new_session=True)\n"
SLOW_TO_SAVE = """
import subprocess
class Slow:
    def __reduce__(self):
        if not vars(self):
            self.waited = subprocess.run(["sleep", "1008"]).returncode
        return int, ()
slow, x = Slow(), 1
"""


@pytest.fixture
def site(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        yield site


def shown(site, number):
    for process in site.running():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline() == ["sleep", str(number)]:
                return process
    return None


@pytest.mark.as_ordinary_user
def test_a_killed_gateway_loses_nothing(site):
    site.start("--pool=1")
    running = site.create(env={"SECRET": "it's"}, metadata={"team": "a"}, ttl=600, limits={"memory_mb": 512})
    first = site.run(running, "x = iter([1, 2]); n = 1; print('x' * 1_200_000); display(n)", key="once")
    site.run(running, "import os; os.environ['SECRET'] += ' changed'")
    site.ask("PATCH", f"sandboxes/{running}", ttl=900)
    paused, deleted = site.create(), site.create()
    site.run(paused, "y = 'at the checkpoint'")
    checkpoint = site.ask("POST", f"sandboxes/{paused}/checkpoints", name="before")
    site.run(paused, "y = 'at the pause'")
    site.ask("POST", f"sandboxes/{paused}/pause")
    site.ask("DELETE", f"sandboxes/{deleted}")
    jupyters = site.http.post("/api/kernels").json()

    def seen():
        cell = f"sandboxes/{running}/executions/{first['id']}"
        paths = ["sandboxes", "checkpoints", cell, f"{cell}/events", f"{cell}/output"]
        paths += [f"sandboxes/{box}/{what}" for box in (running, paused) for what in ("executions", "notebook")]
        return {path: site.http.get(f"/v1/{path}").raise_for_status().text for path in paths}

    before = seen()
    site.stop()
    orphans = [site.kept / "snapshots/cp0.partial", site.kept / "snapshots/cp1", site.kept / "output/stray"]
    for folder in orphans[:2]:
        folder.mkdir()
        (folder / "home.tar").write_text("half")
    orphans[2].write_text("half")
    site.start()

    assert seen() == before
    assert [path for path in orphans if path.exists()] == []
    assert site.run(running, "x = iter([1, 2]); n = 1; print('x' * 1_200_000); display(n)", key="once") == first
    site.ask("POST", f"sandboxes/{running}/executions", 422, {"Idempotency-Key": "once"}, code="n = 2")
    after = site.run(running, "print(next(x), n, os.environ['SECRET'])")
    assert (after["stdout"], after["execution_count"], after["state_lost"]) == ("1 1 it's changed\n", 3, False)
    site.ask("POST", f"sandboxes/{running}/restart")
    assert site.value(running, "__import__('os').environ['SECRET']") == "it's"
    assert site.value(paused, "y") == "at the pause"
    site.ask("POST", f"sandboxes/{paused}/rollback", checkpoint=checkpoint["id"])
    assert site.value(paused, "y") == "at the checkpoint"
    assert "destroyed" in site.ask("GET", f"sandboxes/{deleted}", 404)["detail"]
    site.http.delete(f"/api/kernels/{jupyters['id']}").raise_for_status()
    assert set(site.states()) == {running, paused}


def test_cells_in_flight_get_true_answers(site):
    site.start()
    ongoing, flooding, clients, atomic, told = (site.create() for _ in range(5))
    cell = site.begin(ongoing, f"runs = [1]\n{UNTIL_TOLD}print('after'); open('made', 'w').close(); 1 / 0")
    behind = site.submit(ongoing, "runs.append(2); print(runs)")
    flood = site.begin(flooding, f"for n in range(6000): print(n, 'x' * 999, flush=n % 50 == 0)\n{UNTIL_TOLD}")
    wait_for(lambda: "\n5950 " in site.http.get(f"/v1/sandboxes/{flooding}/executions/{flood}/output").text)
    site.run(atomic, "v = 'old'")
    undone = site.begin(atomic, "v = 'new'; open('made', 'w').close()\nimport time; time.sleep(1000)", atomic=True)
    assert site.run(told, "import os; os._exit(1)")["state_lost"]
    kernel_id = site.ask("GET", f"sandboxes/{clients}")["kernel_id"]
    with Client(site.gateway, kernel_id) as client:
        client.start("z = 1\nimport time; time.sleep(1000)")
        site.stop()
    site.start()
    site.restart()

    assert [one["status"] for one in site.ask("GET", f"sandboxes/{ongoing}/executions")] == ["running", "waiting"]
    for box in (ongoing, flooding):
        site.write(box, "go")
    run = site.outcome(ongoing, cell)
    assert (run["stdout"], run["error"]["name"], run["execution_count"]) == ("begun\nafter\n", "ZeroDivisionError", 1)
    assert ("made" in [file["path"] for file in run["files"]], run["truncated"]) == (True, False)
    assert site.outcome(ongoing, behind)["stdout"] == "[1, 2]\n"

    run = site.outcome(flooding, flood)
    assert (run["status"], run["truncated"]) == ("ok", True)
    assert (run["stdout"][:8], run["stdout"][-1005:-1000]) == ("begun\n0 ", "5999 ")

    site.ask("POST", f"sandboxes/{atomic}/interrupt")
    run = site.outcome(atomic, undone)
    assert (run["status"], run["rolled_back"]) == ("interrupted", True)
    assert site.value(atomic, "v, __import__('os').listdir()") == "old []"

    assert not site.run(told, "1")["state_lost"]

    waiting = site.submit(clients, "print(z)", timeout=30)
    with Client(site.gateway, kernel_id) as client:
        assert site.ask("GET", f"sandboxes/{clients}/executions/{waiting}", 202)["status"] == "waiting"
        site.http.post(f"/api/kernels/{kernel_id}/interrupt").raise_for_status()
        assert site.outcome(clients, waiting)["stdout"] == "1\n"
        answer = client.run("print(z + 1)")
        assert (reply_of(answer)["status"], text_of(answer)) == ("ok", "2\n")


@pytest.mark.process_only
def test_deadlines_hold_and_deaths_are_explained_without_a_gateway(site):
    site.start("--pool=2")
    expiring, overdue, stubborn, finishing, crashing, killed = (site.create() for _ in range(6))
    for number, box in enumerate((expiring, overdue, stubborn, finishing, crashing, killed), 1001):
        site.run(box, f"v = 1\n{SHOWS.format(number)}")
    wait_for(lambda: site.http.get("/healthz").json()["pool"] == 2)
    waits = "while True:\n    try: shown.wait(); break\n    except KeyboardInterrupt: pass\n"
    cells = {
        finishing: site.begin(finishing, f"{waits}print('done')\n{SHOWS.format(1007)}"),
        crashing: site.begin(crashing, f"{waits}import os; os._exit(7)"),
        overdue: site.begin(overdue, "try: shown.wait()\nfinally: shown.kill()", timeout=4),
        stubborn: site.begin(stubborn, waits, timeout=4),
    }
    site.ask("PATCH", f"sandboxes/{expiring}", ttl=4)
    site.stop()
    crashing_kernel = shown(site, 1005).parent()
    shown(site, 1004).kill()
    shown(site, 1005).kill()
    shown(site, 1006).parent().parent().kill()
    wait_for(lambda: shown(site, 1007) and not any(shown(site, number) for number in (1001, 1002, 1003)))
    # Three supervisors' processes, four agents, two kernels and one `sleep`: no template, and no pool.
    wait_for(lambda: crashing_kernel not in site.running() and len(site.running()) == 10)
    wait_for(lambda: len(list(site.folder.glob("data/run/*/doors/*"))) == 4)
    site.start()

    assert "its ttl expired" in site.ask("GET", f"sandboxes/{expiring}", 404)["detail"]
    assert "while no gateway was running" in site.ask("GET", f"sandboxes/{killed}", 404)["detail"]
    runs = {box: site.outcome(box, cell) for box, cell in cells.items()}
    assert [(run["status"], run["state_lost"]) for run in runs.values()] == [
        ("ok", False),
        ("died", True),
        ("timeout", False),
        ("timeout", True),
    ]
    assert (runs[finishing]["stdout"], "code 7" in runs[crashing]["error"]["message"]) == ("begun\ndone\n", True)
    assert [site.value(box, "'v' in globals()") for box in cells] == ["True", "False", "True", "False"]


def test_the_last_sandbox_to_expire_takes_everything_with_it(site):
    site.start("--pool=1")
    site.create(ttl=1)
    site.stop()
    wait_for(lambda: not site.running())


def test_what_a_killed_supervisor_leaves_is_cleaned_up(site):
    site.start()
    box = site.create()
    site.stop()
    processes = site.running()
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(how)
    wait_for(lambda: not site.running())
    (left,) = site.folder.glob("data/run/*")
    site.start()
    assert "while no gateway was running" in site.ask("GET", f"sandboxes/{box}", 404)["detail"]
    assert not left.exists()


@pytest.mark.process_only
def test_a_stop_leaves_pauses_or_destroys_as_it_is_told(site):
    site.start("--on-stop=leave", "--pool=1")
    plain, unpicklable, busy = (site.create() for _ in range(3))
    site.run(plain, "x = 1")
    site.run(unpicklable, "x = (n for n in [2])")
    checkpoint = site.ask("POST", f"sandboxes/{plain}/checkpoints")
    cell = site.begin(busy, f"{UNTIL_TOLD}print('ended')")
    site.stop(signal.SIGTERM)

    site.start("--on-stop=pause")
    assert site.states() == {plain: "running", unpicklable: "running", busy: "running"}
    site.stop(signal.SIGTERM)

    site.start()
    assert site.states() == {plain: "paused", unpicklable: "paused", busy: "running"}
    assert [one["id"] for one in site.ask("GET", "sandboxes") if one["is_frozen"]] == [unpicklable] * (
        site.backend == "process"
    )
    site.write(busy, "go")
    assert (site.outcome(busy, cell)["stdout"], site.value(unpicklable, "next(x)")) == ("begun\nended\n", "2")
    site.stop(signal.SIGTERM)
    assert site.running() == set()

    site.start()
    assert (site.states(), site.ask("GET", "checkpoints")) == ({plain: "paused"}, [checkpoint])
    assert "shut down" in site.ask("GET", f"sandboxes/{busy}", 404)["detail"]
    assert (len(site.ask("GET", f"sandboxes/{plain}/executions")), site.value(plain, "x")) == (1, "1")


@pytest.mark.process_only
def test_a_snapshot_under_way_is_dropped_by_a_kill_and_awaited_by_a_stop(site):
    def begin_checkpoint():
        with contextlib.suppress(httpx.ReadTimeout):
            site.http.post(f"/v1/sandboxes/{box}/checkpoints", timeout=httpx.Timeout(30, read=0.1))
        return wait_for(lambda: shown(site, 1008))

    site.start()
    box = site.create()
    site.run(box, SLOW_TO_SAVE)
    saving = begin_checkpoint()
    site.stop()
    saving.kill()
    site.start("--on-stop=pause")
    assert (site.ask("GET", "checkpoints"), list(site.kept.glob("snapshots/*"))) == ([], [])
    site.run(box, "slow = Slow(); x += 1")

    saving = begin_checkpoint()
    site.gateway.process.terminate()
    wait_for(lambda: "LISTEN" not in {one.status for one in psutil.Process(site.gateway.process.pid).net_connections()})
    saving.kill()
    site.gateway.process.wait(60)
    site.stop(signal.SIGTERM)
    site.start()
    assert (site.states(), len(site.ask("GET", "checkpoints")), site.value(box, "x")) == ({box: "paused"}, 1, "2")


@pytest.mark.process_only
def test_a_gateway_that_cannot_print_keeps_what_it_took_over(site):
    site.start()
    box = site.create()
    site.run(box, "x = 1")
    arguments = ["serve", "--port=0", "--pool=0", "--backend=process", f"--data-dir={site.gateway.data_dir}"]
    site.stop()
    command = [sys.executable, "-m", "firecell", *arguments]
    with open("/dev/full", "w") as full, subprocess.Popen(command, stdout=full, stderr=subprocess.PIPE) as gateway:
        try:
            assert any(b"cannot write to standard output" in line for line in gateway.stderr)
        finally:
            gateway.kill()
    site.start()
    assert site.value(box, "x") == "1"


@pytest.mark.process_only
def test_the_quota_refuses_a_snapshot_and_deletes_none(site):
    site.start("--snapshot-quota=5")
    box = site.create()
    site.run(box, "import os; x = os.urandom(3_000_000)")
    first = site.ask("POST", f"sandboxes/{box}/checkpoints")
    for route in ("checkpoints", "pause"):
        assert "quota is 5 MiB" in site.ask("POST", f"sandboxes/{box}/{route}", 507)["detail"]
    assert (site.states(), site.ask("GET", "checkpoints")) == ({box: "running"}, [first])
    site.ask("DELETE", f"checkpoints/{first['id']}")
    site.ask("POST", f"sandboxes/{box}/pause")
    site.ask("DELETE", f"sandboxes/{box}")
    assert list(site.kept.glob("snapshots/*")) == []


@pytest.mark.process_only
def test_the_quota_collects_only_unused_checkpoints_and_the_longest_unused_first(site):
    (config := site.folder / "firecell.toml").write_text("[snapshots]\nunused_after = 0")
    site.start("--snapshot-quota=13", f"--config={config}")
    ended, live = site.create(), site.create()
    for box in (ended, live):
        site.run(box, "import os; x = os.urandom(3_000_000)")
    makers = [(live, None), (ended, "named"), (ended, None), (ended, None)]
    *kept, stale = [site.ask("POST", f"sandboxes/{box}/checkpoints", name=name) for box, name in makers]
    site.ask("DELETE", f"sandboxes/{ended}")
    site.create(checkpoint=kept[-1]["id"])
    kept.append(site.ask("POST", f"sandboxes/{live}/checkpoints"))
    assert site.ask("GET", "checkpoints") == kept
    site.ask("POST", "sandboxes", 404, checkpoint=stale["id"])
    site.run(live, "x *= 2")
    site.ask("POST", f"sandboxes/{live}/checkpoints", 507)
    assert site.ask("GET", "checkpoints") == kept


def test_a_data_directory_has_one_gateway_and_is_private(site):
    site.start()
    box = site.create(env={"SECRET": "hidden"})
    site.run(box, "x = 1")
    environment = {"FIRECELL_DATA_DIR": str(site.gateway.data_dir), "FIRECELL_BACKEND": site.backend}
    second = firecell("serve", "--port=0", cwd=site.folder, env=environment)
    assert second.returncode == 3
    assert f"process {site.gateway.process.pid} " in second.stderr
    assert site.gateway.url in second.stderr
    assert firecell("run", "-c", "print(6 * 7)", cwd=site.folder, env=environment).stdout.strip() == "42"
    assert site.value(box, "x") == "1"
    assert [path for path in (site.kept, *site.kept.rglob("*")) if path.stat().st_mode & 0o077] == []
