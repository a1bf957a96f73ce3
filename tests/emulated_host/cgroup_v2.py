"""The process backend on a real cgroup v2 tree, which it changes. It is for the emulated host, which has one:

python tests/emulated_host/run.py 'python -m pytest -v --no-skips tests/emulated_host/cgroup_v2.py'
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPOSITORY

TOP = Path("/sys/fs/cgroup")
NOBODY = 65534
OWNER = """
import json, psutil
from support import greedy_cells as greedy
from firecell import Sandbox
with Sandbox(backend="process", limits={"memory_mb": 128, "cpus": 0.5}) as box:
    paths = {open(f"/proc/{one.pid}/cgroup").read().split("::")[1].strip() for one in psutil.Process().children(True)}
    (group,) = (path for path in paths if box.id in path)
    # No process owns a memfd's pages, so only a cgroup stops this.
    box.run("import ctypes, os; f = ctypes.CDLL(None).memfd_create(b'm', 0)")
    hog = box.run("for _ in range(300): os.write(f, bytes(2**20))")
    spike = box.run("some = b'x' * 50_000_000; del some").usage.peak_memory_bytes
    calm = box.run("1").usage.peak_memory_bytes
    spinner = box.run(greedy.SPINNER, timeout=2).usage
    share = spinner.cpu_ms / spinner.wall_ms
    print(json.dumps([group, box.info().soft_limits, hog.error.name, spike - calm > 30_000_000, 0 < share < 0.6]))
"""

pytestmark = pytest.mark.skipif(
    not Path("/opt/firecell/command").exists(), reason="it changes the cgroup tree, so it is for the emulated host"
)


def check_owner(under, command=()):
    path = os.pathsep.join([str(REPOSITORY / "tests"), os.environ["PYTHONPATH"]])
    said = subprocess.check_output([*command, sys.executable, "-c", OWNER], env={**os.environ, "PYTHONPATH": path})
    group, *outcome = json.loads(said)
    assert outcome == [[], "OutOfMemory", True, True]
    parent = (TOP / group.lstrip("/")).parent
    assert (parent.parent, parent.exists()) == (under, False)


@pytest.mark.timeout(600)
def test_root_has_hard_limits():
    check_owner(TOP)


@pytest.mark.timeout(600)
def test_a_user_with_a_delegated_group_has_hard_limits():
    (TOP / "cgroup.subtree_control").write_text("+memory +cpu")
    (unit := TOP / "delegated.service").mkdir()
    for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
        os.chown(unit / name, NOBODY, NOBODY)
    enter = f'echo $$ > {unit}/cgroup.procs && exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"'
    check_owner(unit, ["sh", "-c", enter, "sh"])
