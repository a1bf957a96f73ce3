"""A pause on the process backend: the sandbox is frozen, and its memory is released only when that loses nothing."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from firecell._sandbox import frozen_machine
from support import is_running, stdout_of, wait_for
from support.command import read_until
from support.restart import Site

pytestmark = pytest.mark.process_only

AT_WORK = """
import os, signal, subprocess, threading, psutil
numbers, go = (n for n in range(9)), threading.Event()
(worker := threading.Thread(target=go.wait, name="worker")).start()
busy = subprocess.Popen(["sh", "-c", "while :; do sleep 0.01; done", "busy-marker"])
held = subprocess.Popen(["sleep", "2002"])
held.send_signal(signal.SIGSTOP); os.waitpid(held.pid, os.WUNTRACED)
plain = 7
"""
STILL_AT_WORK = (
    "next(numbers), worker.is_alive(), *(psutil.Process(one.pid).status() == 'stopped' for one in (busy, held))"
)
SELF_WAKING = """
import ctypes, signal, struct
libc, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
assert libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer)) == 0
print("armed", flush=True)
while True: libc.timer_settime(timer, 0, struct.pack("4l", 0, 0, 0, 10**8), None)
"""


@pytest.fixture
def site(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        yield site


def start(site, settings):
    (config := site.folder / "firecell.toml").write_text(settings)
    site.start(f"--config={config}")


def paused(site, code, **request):
    box = site.create(limits={"memory_mb": 256}, **request)
    assert site.run(box, code)["status"] == "ok"
    site.ask("POST", f"sandboxes/{box}/pause")
    return box


def frozen(site):
    return [one["id"] for one in site.ask("GET", "sandboxes") if one["is_frozen"]]


def marked(processes, marker):
    """Return the first process whose arguments end with the marker."""
    for process in sorted(processes, key=lambda one: one.pid):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[-1:] == [marker]:
                return process
    raise LookupError(marker)


def release_reasons(site, box):
    entries = site.ask("GET", f"sandboxes/{box}/audit")["entries"]
    return [one["details"]["reason"] for one in entries if one["event"] == "release"]


def test_a_resume_is_exact_across_gateways_and_names_its_losses_once_the_machine_is_gone(site):
    start(site, "[capacity]\nfrozen_for = 0.01")
    box = site.create()
    other = site.ask("POST", f"sandboxes/{box}/contexts", language="python")["id"]
    site.run(box, "letters = iter(c for c in 'abc')", context=other)
    site.run(box, AT_WORK)
    busy = marked(site.running(), "busy-marker")
    agent = busy.parent().parent()

    for expected, between in enumerate([lambda: None, site.restart]):
        info = site.ask("POST", f"sandboxes/{box}/pause")
        assert (info["is_frozen"], info["frozen_until"], "numbers" in info["lost_variables"]) == (True, None, True)
        between()
        assert site.states() == {box: "paused"}
        assert {one.status() for one in (agent, *agent.children(recursive=True))} <= {"stopped", "zombie"}
        run = site.run(box, f"print({STILL_AT_WORK})")
        assert (run["stdout"], run["state_lost"], run["losses"]) == (f"{expected} True False True\n", False, [])
        run = site.run(box, "print(next(letters))", context=other)
        assert (run["stdout"], run["state_lost"]) == ("abc"[expected] + "\n", False)
        info = site.ask("GET", f"sandboxes/{box}")
        assert (info["is_frozen"], info["lost_variables"], info["losses"]) == (False, [], [])

    # As a gateway leaves it that is killed between a freeze and its record.
    site.stop()
    for process in (agent, busy):
        process.suspend()
    site.start()
    assert site.value(box, "next(numbers), psutil.Process(busy.pid).status() == 'stopped'") == "2 False"

    site.ask("POST", f"sandboxes/{box}/pause")
    site.stop(signal.SIGKILL)
    agent.kill()
    wait_for(lambda: not site.running())
    site.start()
    assert (site.states(), frozen(site)) == ({box: "paused"}, [])
    run = site.run(box, "print(plain, 'numbers' in dir())")
    assert (run["stdout"], run["state_lost"]) == ("7 False\n", True)
    assert all(word in " ".join(run["losses"]) for word in ("`numbers`", "`worker`", "sleep 2002")), run["losses"]


def test_memory_goes_to_whoever_needs_it_oldest_first_but_never_at_a_loss(site):
    start(site, "[capacity]\nmemory_mb = 768\nwait = 0")
    lossy = paused(site, "numbers = (n for n in range(9))")
    older, newer = paused(site, "x = 1"), paused(site, "x = 2")
    assert 'firecell_frozen_sandboxes{releasable="true",tenant="default"} 2.0' in site.http.get("/metrics").text
    # Releasing both would not be enough, so neither goes.
    site.ask("POST", "sandboxes", 429, limits={"memory_mb": 768})
    assert frozen(site) == [lossy, older, newer]
    site.create(limits={"memory_mb": 256})
    assert frozen(site) == [lossy, newer]
    run = site.run(older, "print(x)")
    assert (run["stdout"], run["state_lost"], frozen(site)) == ("1\n", False, [lossy])
    site.ask("POST", f"sandboxes/{newer}/resume", 429)
    site.ask("POST", f"sandboxes/{lossy}/pause", accept_loss=True)
    assert (site.value(newer, "x"), frozen(site)) == ("2", [])
    wait_for(lambda: release_reasons(site, lossy) == ["capacity"])


def test_a_machine_is_frozen_only_for_its_time_with_or_without_a_gateway(site):
    start(site, "[capacity]\nfrozen_for = 0.2\n[limits.max]\nlifetime = 6")
    whole = paused(site, "x = 1")
    lossy = paused(site, "import subprocess; subprocess.Popen(['sleep', '2003']); open('mine', 'w').write('kept')")
    wait_for(lambda: release_reasons(site, whole) == ["time"])
    assert (frozen(site), marked(site.running(), "2003").status()) == ([lossy], "stopped")
    site.stop()
    wait_for(lambda: not site.running())
    start(site, "[limits.max]\nlifetime = 6")
    assert "lifetime" in site.ask("POST", f"sandboxes/{lossy}/resume", 400)["detail"]
    assert b"kept" in site.http.get(f"/v1/sandboxes/{lossy}/export").content
    assert site.value(whole, "x") == "1"


@pytest.mark.as_ordinary_user
def test_a_shell_notices_nothing_and_a_frozen_kernel_that_is_killed_comes_back_from_the_copy(box):
    shell = box.commands.start(["bash", "--norc"], terminal=(24, 80), input="sed s/in/out/\nin-first\n")
    read_until(shell.follow(), "out-first")
    box.run("import subprocess; x = 7; subprocess.Popen(['sleep', '2004']).pid")
    for _ in range(3):
        box.pause()
        box.resume()
    shell.write("in-second\n")
    assert "Stopped" not in read_until(shell.follow(), "out-second")

    box.pause()
    kernel = marked(psutil.Process().children(recursive=True), "2004").parent()
    kernel.kill()
    wait_for(lambda: not is_running(kernel))
    run = box.run("print(x)")
    assert (run.stdout, run.state_lost) == ("7\n", True)


@pytest.mark.as_ordinary_user
def test_a_process_that_wakes_itself_costs_its_sandbox_the_machine(box, monkeypatch):
    monkeypatch.setattr(frozen_machine, "_CHECK_EVERY_S", (0.05, 0.1))
    monkeypatch.setattr("firecell._backends.freezer._LONGEST_S", 0.2)
    box.run("import subprocess, sys; x = 7")
    with ThreadPoolExecutor() as threads:
        # A sample takes 0.1 s, so the freeze comes in the middle of it.
        sampling = threads.submit(box.usage)
        box.pause()
        sampling.result(10)
    time.sleep(0.5)
    assert box.info().is_frozen
    arguments = f"[sys.executable, '-c', {SELF_WAKING!r}, 'waker']"
    assert stdout_of(box, f"print(subprocess.Popen({arguments}, stdout=-1).stdout.readline().decode())") == "armed"
    waker = marked(psutil.Process().children(recursive=True), "waker")
    box.pause()
    wait_for(lambda: not is_running(waker))
    run = box.run("print(x)")
    assert (run.stdout, run.state_lost) == ("7\n", True)
