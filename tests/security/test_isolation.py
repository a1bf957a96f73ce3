"""What code in a sandbox can see and do. Every target is a canary that the test made."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import pytest

from support import REPOSITORY, Gateway, other_pids, stdout_of

pytestmark = pytest.mark.as_ordinary_user


def test_code_runs_as_user_at_home(box):
    code = "import getpass, os, socket; print(os.getuid(), getpass.getuser(), os.getcwd(), socket.gethostname())"
    assert stdout_of(box, code) == f"1000 user /home/user {box.id}"


@pytest.mark.process_only
def test_the_hosts_files_are_not_there(gateway, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("secret")
    paths = [
        canary,
        gateway.data_dir,
        gateway.log,
        REPOSITORY / "pyproject.toml",
        Path("/etc/shadow"),
        Path("/sys/class"),
    ]
    with gateway.sandbox() as box:
        assert stdout_of(box, f"import os; print([p for p in {list(map(str, paths))} if os.path.exists(p)])") == "[]"


def test_of_the_hosts_home_only_the_way_to_python_is_seen(box):
    code = f"import json, os; print(json.dumps(os.listdir(h) if os.access(h := '{Path.home()}', os.R_OK) else []))"
    needed = [Path(path).resolve() for path in (sys.prefix, sys.base_prefix)] + [Path(sys.prefix)]
    for name in json.loads(stdout_of(box, code)):
        assert any(path.is_relative_to(Path.home() / name) for path in needed)


@pytest.mark.parametrize("parent", ["/tmp", "/var/tmp"])
def test_python_may_be_installed_in_a_folder_that_a_sandbox_has_its_own_of(parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        Path(folder).chmod(0o755)
        venv.create(folder, symlinks=True)
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        (packages / "only_here.py").write_text("print('found')")
        command = [f"{folder}/bin/python", "-m", "firecell", "run", "--backend=process", "-c", "import only_here"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (done.stdout, done.returncode) == ("found\n", 0), done.stderr
    assert not Path("/tmp", Path(folder).name).exists()


@pytest.mark.process_only
def test_only_the_sandboxs_own_folders_are_writable(box):
    code = """
mounts = {line.split()[4]: line.split()[5] for line in open('/proc/self/mountinfo')}
print(sorted(place for place, options in mounts.items() if options.startswith('rw') and not place.startswith('/proc')))
"""
    assert (
        stdout_of(box, code)
        == "['/dev/pts', '/dev/shm', '/home/user', '/mnt/data', '/tmp', '/var/cache', '/workspace']"
    )
    assert box.run("import pandas; open(pandas.__file__, 'a')").error.name in ("OSError", "PermissionError")


def test_the_gateways_environment_does_not_reach_the_sandbox(gateway):
    with gateway.sandbox(env={"GREETING": 'it\'s $(id) "é"\n'}) as box:
        seen = stdout_of(box, "import os; print(dict(os.environ), open('/proc/self/environ').read())")
        assert "canary-value" not in seen
        assert "test-token" not in seen
        for _ in range(2):
            assert box.run("import os; _ = os.system('printenv GREETING')").stdout == 'it\'s $(id) "é"\n\n'
            box.restart()


def test_no_other_process_is_seen_and_the_agent_cannot_be_touched(box, backend):
    assert stdout_of(box, f"import os, psutil, resource, signal; print({other_pids(backend)})") == "[]"
    box.run("for number in signal.valid_signals(): os.kill(1, number)")
    assert box.run("resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))").status == "error"
    box.files.write("still", "served")
    assert stdout_of(box, "print(open('still').read())") == "served"


def test_orphans_are_reaped(box, backend):
    code = "import os, psutil, time; os.system('(sleep 0.1 &); (true &)'); time.sleep(1)"
    assert stdout_of(box, f"{code}; print({other_pids(backend)})") == "[]"


def test_the_kernel_holds_no_descriptor_of_the_host_or_the_agent(box):
    code = """
import json, os, psutil
links = [os.readlink(f'/proc/self/fd/{n}') for n in os.listdir('/proc/self/fd') if os.path.exists(f'/proc/self/fd/{n}')]
print(json.dumps([[link for link in links if link.startswith('/') or 'pidfd' in link],
                  [c.laddr for c in psutil.Process().net_connections('unix') if c.laddr.startswith('/')]]))
"""
    assert json.loads(stdout_of(box, code)) == [["/dev/null"], []]


def test_the_hosts_network_is_out_of_reach(box):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(name := f"\0firecell-canary-{os.getpid()}")
        abstract.listen()
        assert stdout_of(box, "import socket; print([name for _, name in socket.if_nameindex()])") == "['lo']"
        assert box.run(f"socket.create_connection({server.getsockname()})").error.name == "ConnectionRefusedError"
        assert box.run(f"socket.socket(socket.AF_UNIX).connect({name!r})").error.name == "ConnectionRefusedError"


@pytest.mark.process_only
def test_there_are_no_privileges_and_no_way_to_gain_them(box):
    status = dict(line.split(":\t") for line in stdout_of(box, "print(open('/proc/self/status').read())").split("\n"))
    assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "CapAmb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    run = box.run("import os; [bool(os.system(command)) for command in ('unshare --user true', 'sudo true')]")
    assert run.results[0].text == "[True, True]"
    assert "Operation not permitted" in run.stderr
    assert "has no root" in run.stderr
    # Any user may open this one outside a sandbox.
    assert "not implemented" in box.run("import socket; socket.socket(socket.AF_NETLINK, 3, 15)").error.message


@pytest.mark.process_only
def test_a_sandbox_is_never_root_on_the_host(backend, tmp_path):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0") as gateway:
        before = set(gateway.descendants())
        with gateway.sandbox():
            inside = set(gateway.descendants()) - before
            assert len(inside) == 2
            assert all(0 not in (*process.uids(), *process.gids()) for process in inside)


def test_sandboxes_share_no_files_or_variables(new_box):
    with new_box() as first, new_box() as second:
        paths = ["mine", "/tmp/mine", "/dev/shm/mine", "/var/cache/mine", "/workspace/mine", "/mnt/data/mine"]
        first.run(f"x = 1\nfor path in {paths}: open(path, 'w').close()")
        code = f"import os; print('x' in globals(), [os.path.exists(path) for path in {paths}])"
        assert stdout_of(first, code) == "True [True, True, True, True, True, True]"
        assert stdout_of(second, code) == "False [False, False, False, False, False, False]"


@pytest.mark.parametrize(
    "expression",
    [
        "random.random()",
        "np.random.rand()",
        "np.random.default_rng().random()",
        "uuid.uuid4()",
        "list(pd.DataFrame(index=range(999)).sample(9).index)",
        "ssl.RAND_bytes(16)",
        "tempfile.mktemp()",
        "get_ipython().kernel.session.key",
        "get_ipython().kernel.session.session",
    ],
)
def test_each_kernel_has_randomness_and_keys_of_its_own(new_box, expression):
    code = f"import random, ssl, tempfile, uuid, numpy as np, pandas as pd; print({expression})"
    with new_box() as first, new_box() as second, new_box() as third:
        seen = [stdout_of(box, code) for box in (first, second, third)]
        first.restart()
        assert len({*seen, stdout_of(first, code)}) == 4


def test_a_users_own_seed_still_reproduces(box):
    code = "import random, numpy as np; random.seed(0); np.random.seed(0); print(random.random(), np.random.rand())"
    assert stdout_of(box, code) == "0.8444218515250481 0.5488135039273248"


def test_the_clock_is_the_hosts(box):
    before = time.time()
    inside = float(stdout_of(box, "import time; print(time.time())"))
    assert before - 1 < inside < time.time() + 1
