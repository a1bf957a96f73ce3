"""A pause that cannot keep everything: one that was asked for changes nothing, and one at expiry keeps the files."""

import contextlib
import resource
import signal

import psutil
import pytest

from support import wait_for
from support.restart import Site

WORK = """
import os, subprocess
x = os.urandom(3_000_000)
open("mine", "w").write("home"); open("/tmp/mine", "w").write("tmp")
subprocess.Popen(["sleep", "2001"], start_new_session=True).pid
"""
KEPT = "open('mine').read(), open('/tmp/mine').read(), __import__('os').environ['WORD'], 'x' in dir()"


@pytest.fixture
def site(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        yield site


def working(site, more="", **request):
    box = site.create(env={"WORD": "env"}, **request)
    assert site.run(box, f"{WORK}\n{more}")["status"] == "ok"
    return box


def sleeper(site):
    for process in site.running():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline() == ["sleep", "2001"]:
                return process
    return None


def expire_without_a_gateway(site, box, ttl=1):
    site.ask("PATCH", f"sandboxes/{box}", ttl=ttl)
    # `stop` first lists all processes, which on a busy host takes longer than the ttl.
    site.gateway.process.send_signal(signal.SIGSTOP)
    site.stop()


def release(site, box):
    """Accept the loss that keeps a sandbox frozen, and stop the gateway so that it gives its memory back."""
    assert site.ask("GET", f"sandboxes/{box}")["frozen_until"] is None
    assert site.ask("POST", f"sandboxes/{box}/pause", accept_loss=True)["frozen_until"]
    site.stop(signal.SIGTERM)
    site.start()


def assert_only_files_were_kept(site, box, cause):
    wait_for(lambda: site.states()[box] == "paused")
    info = site.ask("GET", f"sandboxes/{box}")
    assert (info["lost_variables"], cause in info["pause_problem"]) == (["*"], True), info["pause_problem"]
    assert "as it was" not in info["pause_problem"]
    entries = wait_for(
        lambda: [one for one in site.ask("GET", f"sandboxes/{box}/audit")["entries"] if one["event"] == "pause"]
    )
    assert entries[0]["details"]["lost_variables"] == ["*"]
    site.ask("PATCH", f"sandboxes/{box}", ttl=600)
    run = site.run(box, f"print({KEPT})")
    assert (run["stdout"], run["state_lost"]) == ("home tmp env False\n", True)


def test_a_pause_without_memory_that_fails_changes_nothing(site):
    site.start("--snapshot-quota=1")
    box = working(site, "open('big', 'wb').write(x)")
    site.ask("POST", f"sandboxes/{box}/pause", 507, keep_memory=False)
    assert site.value(box, KEPT) == "home tmp env True"
    site.run(box, "os.remove('big')")
    site.ask("POST", f"sandboxes/{box}/pause", keep_memory=False)
    run = site.run(box, f"print({KEPT})")
    assert (run["stdout"], run["state_lost"]) == ("home tmp env False\n", False)


@pytest.mark.process_only
@pytest.mark.parametrize("whose", ["gateway", "tenant"])
def test_files_are_kept_beyond_a_quota_and_then_no_other_may_count_on_that(site, whose):
    (config := site.folder / "firecell.toml").write_text("[quotas.tenants.default]\nsnapshots_mb = 1")
    site.start("--snapshot-quota=1" if whose == "gateway" else f"--config={config}")
    box = working(site, "open('big', 'wb').write(x)", on_expiry="pause")
    site.ask("PATCH", f"sandboxes/{box}", ttl=0.01)
    wait_for(lambda: site.states()[box] == "paused")
    refusal = site.ask("POST", "sandboxes", 507 if whose == "gateway" else 429, on_expiry="pause")
    assert "at its expiry" in refusal["detail"]
    release(site, box)
    assert_only_files_were_kept(site, box, "quota")


@pytest.mark.process_only
def test_a_variable_that_is_left_out_is_news_to_the_next_cell(site):
    site.start()
    deep = "for _ in range(17): os.mkdir('d' * 250); os.chdir('d' * 250)\nos.chdir(os.environ['HOME'])"
    box = working(site, f"numbers = (n for n in [1])\n{deep}", on_expiry="pause")
    site.ask("PATCH", f"sandboxes/{box}", ttl=0.01)
    wait_for(lambda: site.states()[box] == "paused")
    assert site.ask("PATCH", f"sandboxes/{box}", ttl=600)["lost_variables"] == ["numbers"]
    release(site, box)
    run = site.run(box, f"print({KEPT})")
    assert (run["stdout"], run["state_lost"]) == ("home tmp env True\n", True)


@pytest.mark.process_only
def test_without_room_its_code_is_ended_and_its_files_wait(site):
    site.start()
    box = working(site, "open('big', 'wb').write(x)", on_expiry="pause")
    gateway = psutil.Process(site.gateway.process.pid)
    limits = gateway.rlimit(resource.RLIMIT_FSIZE)
    gateway.rlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    site.ask("PATCH", f"sandboxes/{box}", ttl=0.01)
    wait_for(lambda: site.ask("GET", f"sandboxes/{box}")["pause_problem"])
    assert (site.states(), sleeper(site)) == ({box: "running"}, None)
    gateway.rlimit(resource.RLIMIT_FSIZE, limits)
    assert_only_files_were_kept(site, box, "no room")


def test_without_a_gateway_the_shim_saves_the_files(site):
    site.start()
    box = working(site, on_expiry="pause")
    cell = site.begin(box, "while True: pass")
    processes = site.running()
    expire_without_a_gateway(site, box)
    wait_for(lambda: [path for path in site.kept.glob("snapshots/*") if not path.suffix])
    # All below the supervisor, as when the shim has waited long enough.
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.parent() in processes and process.parent().parent() in processes:
                process.kill()
    wait_for(lambda: not site.running())
    site.start()
    assert site.outcome(box, cell)["error"]["name"] == "SandboxExpired"
    assert_only_files_were_kept(site, box, "no gateway")


def test_a_gateway_that_comes_soon_after_the_expiry_keeps_the_memory_too(site):
    site.start()
    box = working(site, on_expiry="pause")
    cell = site.begin(box, "while True: pass")
    expire_without_a_gateway(site, box)
    wait_for(lambda: [path for path in site.kept.glob("snapshots/*") if not path.suffix])
    if site.backend == "process":
        assert sleeper(site).status() == psutil.STATUS_STOPPED
    site.start()
    assert site.outcome(box, cell)["status"] == "interrupted"
    wait_for(lambda: site.states()[box] == "paused")
    site.ask("PATCH", f"sandboxes/{box}", ttl=600)
    assert site.value(box, KEPT) == "home tmp env True"


@pytest.mark.process_only
def test_the_shim_holds_no_machine_past_its_lifetime(site):
    (config := site.folder / "firecell.toml").write_text("[limits.max]\nlifetime = 4")
    site.start(f"--config={config}")
    box = working(site, on_expiry="pause")
    expire_without_a_gateway(site, box, ttl=0.5)
    wait_for(lambda: not site.running())
    site.start()
    assert_only_files_were_kept(site, box, "no gateway")
