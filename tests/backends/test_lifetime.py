"""Nothing is left of a sandbox that ends, nor of an embedded one whose owner does."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support import FIRECELL, Gateway, cgroups_of, file_exists, is_running, stdout_of, wait_for

DAEMON = "import subprocess; subprocess.Popen(['sleep', '1000'], start_new_session=True)"
OWNER = f"""
import os, sys, firecell
box = firecell.Sandbox(backend=sys.argv[1])
box.run({DAEMON!r})
print('ready', flush=True)
exec(sys.stdin.readline())
"""


def assert_nothing_left(processes, cgroups, folder):
    wait_for(lambda: not any(map(is_running, processes)))
    assert [path for path in folder.rglob("*") if path.name != "run"] == []
    assert [path for path in cgroups if path.parent.exists()] == []
    assert str(folder) not in Path("/proc/self/mountinfo").read_text()


@pytest.mark.process_only
@pytest.mark.parametrize("ending", ["pass", "1 / 0", "os._exit(0)", "os.kill(os.getpid(), 9)", "os.killpg(0, 9)"])
def test_any_end_of_an_embedding_program_leaves_nothing(backend, tmp_path, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", OWNER, backend]
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as owner:
        assert owner.stdout.readline() == "ready\n"
        processes = psutil.Process(owner.pid).children(recursive=True)
        cgroups = cgroups_of(processes)
        assert "sleep" in [process.name() for process in processes]
        assert any(path.is_socket() for path in tmp_path.rglob("*"))
        _, complaints = owner.communicate(ending + "\n")
    assert complaints == "" or complaints.endswith("ZeroDivisionError: division by zero\n")
    assert_nothing_left(processes, cgroups, tmp_path)


@pytest.mark.process_only
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_gateway_leaves_nothing(backend, tmp_path, stop):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=2") as gateway, ThreadPoolExecutor() as threads:
        box = gateway.sandbox()
        running = threads.submit(box.run, f"{DAEMON}; open('started', 'w').close()\nwhile True: pass")
        wait_for(lambda: file_exists(box, "started") and gateway.http.get("/healthz").json()["pool"] == 2)
        processes = gateway.descendants()
        cgroups = cgroups_of(processes)
        gateway.process.send_signal(stop)
        gateway.process.wait(30)
        assert (gateway.process.returncode, any(map(is_running, processes))) == (0, False)
        assert "shut down" in running.result().error.message
        assert_nothing_left(processes, cgroups, gateway.data_dir / "run")
        assert list(gateway.data_dir.glob("kept/*/*")) == []


@pytest.mark.as_ordinary_user
def test_a_destroyed_sandbox_gives_back_all_that_it_held(backend, tmp_path):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0") as gateway:

        def holdings():
            descriptors = psutil.Process(gateway.process.pid).num_fds()
            # Each microVM leaves a new spare Firecracker behind it.
            processes = Counter("spare" if one.name() == "firecracker" else one for one in gateway.descendants())
            files = Counter(re.sub(r"/spare-\w+", "/spare", str(path)) for path in gateway.data_dir.rglob("*"))
            return descriptors, processes, files

        gateway.sandbox().close()
        if backend == "firecracker":
            wait_for(lambda: cgroups_of(gateway.descendants()))
        before = holdings()
        for _ in range(5):
            with gateway.sandbox() as box:
                box.run(DAEMON)
                box.files.write("file", "x")
                cgroups = cgroups_of(gateway.descendants())
            assert sum(path.exists() for path in cgroups) <= (backend == "firecracker")
        wait_for(lambda: holdings() == before)


@pytest.mark.as_ordinary_user
def test_sandboxes_outlive_the_template_and_new_ones_still_start(tmp_path):
    with Gateway(tmp_path, "--backend=process", "--pool=0") as gateway:
        (template,) = (process for process in gateway.descendants() if "_jail.template" in " ".join(process.cmdline()))
        with gateway.sandbox() as old:
            old.run("x = 1")
            template.kill()
            with gateway.sandbox() as new:
                assert [stdout_of(old, "print(x)"), stdout_of(new, "print(2)")] == ["1", "2"]


def test_a_dead_agent_ends_its_sandbox_with_the_cause(tmp_path):
    with Gateway(tmp_path, "--backend=process", "--pool=0") as gateway, ThreadPoolExecutor() as threads:
        before = set(gateway.descendants())
        box = gateway.sandbox()
        (agent,) = (process for process in set(gateway.descendants()) - before if process.parent() in before)
        running = threads.submit(box.run, "open('started', 'w').close()\nwhile True: pass")
        wait_for(lambda: file_exists(box, "started"))
        agent.kill()
        assert (running.result().status, running.result().error.name) == ("died", "SandboxEnded")
        assert gateway.http.get("/v1/sandboxes").json() == []


def test_a_warden_that_cannot_start_leaves_nothing(tmp_path):
    program = "import firecell, sys; sys.executable = '/nonexistent/python'; firecell.Sandbox(backend='process')"
    before = set(Path("/sys/fs/cgroup").glob("*/firecell-*"))
    done = subprocess.run([sys.executable, "-c", program], env={"TMPDIR": str(tmp_path)}, capture_output=True)
    assert b"cannot start the template process" in done.stderr
    assert (list(tmp_path.iterdir()), set(Path("/sys/fs/cgroup").glob("*/firecell-*")) - before) == ([], set())


FORBID_BY_SYSCTL = """
from firecell_guest._jail.namespaces import enter_user_namespace
enter_user_namespace(1000, 0)
with open('/proc/sys/user/max_user_namespaces', 'w') as setting: setting.write('0')
"""
FORBID_BY_SECCOMP = """
from firecell_guest._system import linux
from firecell_guest._jail import seccomp
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
seccomp.install(seccomp.compile_filter())
"""


@pytest.mark.parametrize("forbid", [FORBID_BY_SYSCTL, FORBID_BY_SECCOMP], ids=["sysctl", "seccomp"])
@pytest.mark.parametrize(("arguments", "code"), [(["run", "-c", "print('it ran')"], 3), (["doctor"], 1)])
def test_without_namespaces_nothing_runs_and_the_remedy_is_given(tmp_path, forbid, arguments, code):
    launcher = f"import os, sys\n{forbid}\nos.execv(sys.argv[1], sys.argv[1:])"
    environment = {**os.environ, "TMPDIR": str(tmp_path), "FIRECELL_BACKEND": "process"}
    command = [sys.executable, "-c", launcher, *FIRECELL, *arguments]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert (done.returncode, "it ran" in said, list(tmp_path.iterdir())) == (code, False, [])
    assert "apparmor_restrict_unprivileged_userns" in said
    assert "seccomp=unconfined" in said
