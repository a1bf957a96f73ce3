"""Timeouts, interrupts, crashes and limits."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell import AsyncSandbox, DiskFull, Sandbox, SandboxNotFound
from support import file_exists, other_pids, stdout_of, wait_for

STARTED = "open('started', 'w').close()\n"
DEAF = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"


@pytest.fixture
def in_background():
    """Start a cell, and return its future once it is running."""

    def start(box, code):
        future = threads.submit(box.run, STARTED + code, timeout=60)
        wait_for(lambda: file_exists(box, "started"))
        return future

    with ThreadPoolExecutor() as threads:
        yield start


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "while True: print('x' * 100)",
        r"while True: print('\r\x1b[Kx' * 10_000, end='', flush=True)",
        "import time; time.sleep(100)",
        "import contextlib, time\nwith contextlib.suppress(KeyboardInterrupt): time.sleep(100)\ntime.sleep(100)",
        "import asyncio; await asyncio.sleep(100)",
        "import subprocess; subprocess.run(['sleep', '100'])",
        "import os; os.system('sleep 100')",
    ],
)
def test_a_timeout_keeps_the_variables(box, code):
    box.run("x = 1")
    run = box.run(code, timeout=0.7)
    assert (run.status, run.error.name, run.state_lost) == ("timeout", "Timeout", False)
    assert box.run("x").results[0].text == "1"


def test_a_timeout_shorter_than_a_cell_takes_to_start_keeps_the_variables(box):
    box.run("import time; x = 1")
    for n in range(30):
        run = box.run("time.sleep(100)", timeout=0.0001 + n * 0.0002)
        assert (run.status, run.state_lost) == ("timeout", False)
        assert stdout_of(box, "print(x)") == "1"


@pytest.mark.parametrize(
    "code", [DEAF + "while True: pass", "sum(range(10**15))", "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)"]
)
def test_an_ignored_interrupt_costs_the_kernel_and_says_so(box, code):
    box.run("x = 1; open('kept', 'w').write('file')")
    run = box.run(code, timeout=0.5)
    assert (run.status, run.state_lost) == ("timeout", True)
    assert "variables are lost" in run.error.message
    after = box.run("print(open('kept').read()); x")
    assert (after.stdout, after.error.name, after.state_lost) == ("file\n", "NameError", False)


def test_an_interrupt_stops_the_cell_and_keeps_the_variables(any_box, in_background):
    any_box.interrupt()
    running = in_background(any_box, "x = 1\nwhile True: pass")
    any_box.interrupt()
    assert (running.result().status, running.result().error.name) == ("interrupted", "KeyboardInterrupt")
    assert stdout_of(any_box, "print(x)") == "1"


def test_a_restart_ends_the_cell_its_variables_and_its_processes(any_box, backend, in_background):
    any_box.run("import subprocess; x = subprocess.Popen(['sleep', '100'], start_new_session=True)")
    running = in_background(any_box, DEAF + "while True: pass")
    any_box.restart()
    assert (running.result().status, running.result().state_lost) == ("interrupted", True)
    code = f"import os, psutil; print('x' in globals(), {other_pids(backend)}, os.listdir())"
    assert stdout_of(any_box, code) == "False [] ['started']"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os._exit(1)", "exited with code 1"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
    ],
)
def test_a_crash_is_reported_with_its_cause_and_the_next_cell_runs(any_box, code, cause):
    run = any_box.run(
        f"import time; open('made', 'w').close(); print('last words', flush=True); time.sleep(0.1); {code}"
    )
    assert (run.status, run.state_lost, run.stdout) == ("died", True, "last words\n")
    assert cause in run.error.message
    assert [change.path for change in run.files] == ["made"]
    assert stdout_of(any_box, "print(2)") == "2"


def test_a_death_between_cells_is_reported_by_the_next(box):
    box.run("import subprocess; subprocess.Popen('sleep 0.2; kill -9 $PPID; touch killed', shell=True)")
    time.sleep(1.5)
    run = box.run("1")
    assert (run.status, run.state_lost, run.execution_count) == ("ok", True, 1)


def test_a_loss_that_its_client_never_heard_of_is_told_to_the_next(where):
    async def scenario():
        async with AsyncSandbox(**where) as box:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run("import os, time; time.sleep(1); os._exit(1)"), 0.5)
            await asyncio.sleep(1.5)
            return [(await box.run("1")).state_lost for _ in range(2)]

    assert asyncio.run(scenario()) == [True, False]


def test_a_restart_does_not_wait_for_queued_cells_and_they_learn_of_it(backend):
    async def scenario():
        async with AsyncSandbox(backend=backend) as box:
            await box.run("import time")
            waits_for_go = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
            cells = [asyncio.create_task(box.run(waits_for_go, timeout=20)) for _ in range(2)]
            await asyncio.sleep(0.5)
            await box.restart()
            await box.files.write("go", "")
            return [(run.status, run.state_lost) for run in await asyncio.gather(*cells)]

    assert asyncio.run(scenario()) == [("interrupted", True), ("ok", True)]


def test_the_end_of_a_sandbox_answers_its_queued_cells_too(where):
    async def scenario():
        async with AsyncSandbox(**where, ttl=1) as box:
            return await asyncio.gather(*(box.run("while True: pass") for _ in range(4)))

    assert [(run.status, run.error.name) for run in asyncio.run(scenario())] == [("died", "SandboxEnded")] * 4


def test_a_kernel_that_the_timeouts_interrupt_kills_is_not_said_to_ignore_it(box):
    run = box.run("import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)\nwhile True: pass", timeout=0.5)
    assert (run.status, run.state_lost, "killed by SIGINT" in run.error.message) == ("timeout", True, True)


@pytest.mark.slow_on_gvisor
def test_a_flood_of_text_is_cut_and_costs_no_memory(new_box):
    with new_box(limits={"memory_mb": 200}) as box:
        run = box.run("for _ in range(4000): print('x' * 100_000)")
        assert (run.status, run.truncated, run.stdout[:3]) == ("ok", True, "xxx")


@pytest.mark.as_ordinary_user
def test_forks_that_share_their_memory_are_not_killed_for_it(new_box, backend):
    # gVisor copies 2 MiB for the first byte that a fork writes, so its forks share less.
    count = 4 if backend == "gvisor" else 16
    with new_box(limits={"memory_mb": 512}) as box:
        code = f"import multiprocessing as m, time; m.get_context('fork').Pool({count}).map(time.sleep, [1] * {count})"
        assert box.run(code, timeout=60).status == "ok"


def test_running_out_of_memory_is_named(new_box):
    with new_box(limits={"memory_mb": 256}) as box:
        run = box.run("import time\nhoard = [b'x' * 10_000_000 for _ in range(200)]\ntime.sleep(10)")
        assert (run.status, run.error.name) == ("died", "OutOfMemory")
        assert "256 MiB" in run.error.message
        assert stdout_of(box, "print(len(b'x' * 50_000_000))") == "50000000"
        assert box.run("import os; os.kill(os.getpid(), 9)").error.name == "KernelDied"


@pytest.mark.as_ordinary_user
def test_the_process_limit_holds(new_box):
    code = """
import subprocess
children = []
try:
    while len(children) < 200:
        children.append(subprocess.Popen(['sleep', '100']))
except BlockingIOError:
    print(len(children))
"""
    with new_box(limits={"processes": 20}) as box:
        assert 15 <= int(stdout_of(box, code)) <= 20
        box.restart()
        assert stdout_of(box, "import os; _ = os.system('echo free')") == "free"


@pytest.mark.parametrize("folder", ["/home/user", "/tmp", "/dev/shm"])
def test_the_disk_limit_covers_every_writable_folder(new_box, folder):
    with new_box(limits={"disk_mb": 8}) as box:
        run = box.run(f"with open('{folder}/big', 'wb') as file: file.write(bytes(20_000_000))")
        assert "No space left" in run.error.message
        with pytest.raises(DiskFull, match="8 MiB"):
            box.files.write("more", bytes(100_000))
        box.restart()
        assert stdout_of(box, "print(1)") == "1"


@pytest.mark.process_only
def test_a_full_disk_leaves_memory_for_a_new_kernel(new_box):
    with new_box(limits={"memory_mb": 256, "disk_mb": 4096}) as box:
        assert box.info().limits.disk_mb == 160
        assert box.run("import os; os.system('head -c 1000000000 /dev/zero > big')").status == "ok"
        box.restart()
        assert stdout_of(box, "import os; print(os.path.getsize('big') // 2**20)") in ("159", "160")


def test_the_cpu_limit_holds(new_box):
    with new_box(limits={"cpus": 0.5}) as box:
        usage = box.run("import os; os.system('for n in 1 2 3; do timeout 1.5 yes > /dev/null & done; wait')").usage
        share = 1 if "cpus" in box.info().soft_limits else 0.5
        assert 0 < usage.cpu_ms < 1.2 * share * usage.wall_ms


def test_defaults_limit_memory_processes_and_disk(box):
    limits = box.info().limits
    assert (limits.memory_mb, limits.processes, limits.disk_mb) == (2048, 256, 1024)
    assert stdout_of(box, "import shutil; print(shutil.disk_usage('.').total // 2**20)") == "1024"


def test_a_hog_does_not_freeze_the_api(where, in_background):
    hog = """
import os, subprocess, sys
for _ in range(4 * os.cpu_count()):
    subprocess.Popen(['yes'], stdout=subprocess.DEVNULL)
open('hogging', 'w').close()
while True:
    subprocess.run([sys.executable, '-c', 'x = [b"x" * 5_000_000 for _ in range(200)]'])
"""
    with Sandbox(**where, limits={"memory_mb": 400, "processes": 2048}) as box:
        running = in_background(box, hog)
        wait_for(lambda: file_exists(box, "hogging"))
        for n in range(20):
            box.files.write("note", str(n))
            assert box.files.read("note") == b"%d" % n
            time.sleep(0.05)
        box.interrupt()
        assert running.result().status in ("interrupted", "died")
    with pytest.raises(SandboxNotFound):
        box.info()


def test_destroying_a_sandbox_answers_its_running_cell(any_box, in_background):
    running = in_background(any_box, "while True: pass")
    any_box.close()
    assert (running.result().status, running.result().error.message) == ("died", "The sandbox ended: it was destroyed.")
    with pytest.raises(SandboxNotFound, match="destroyed"):
        any_box.run("1")


def test_a_sandbox_expires_even_in_the_middle_of_a_cell(where):
    with Sandbox(**where, ttl=1) as box:
        assert "ttl expired" in box.run("while True: pass", timeout=60).error.message
        with pytest.raises(SandboxNotFound, match="ttl expired"):
            box.info()


def test_a_new_ttl_replaces_the_old(where):
    with Sandbox(**where, ttl=2) as box:
        box.set_ttl(600)
        assert box.run("import time; time.sleep(2.5)").status == "ok"
        assert (box.info().expires_at - box.info().created_at).total_seconds() >= 600
