"""Whichever of firecell's own processes is killed, no cgroup, socket or folder is left."""

import os
import subprocess
import sys

import psutil
import pytest

from support import Gateway, cgroups_of, is_running, stdout_of, wait_for

# A process with much memory is slow to die.
HOLD = "held = b'x' * 500_000_000"


def helpers_of(owner, depth):
    """The shim, the supervisor, and so on down."""
    chain = [owner]
    while len(chain) <= depth:
        chain.append(min(chain[-1].children(), key=lambda one: (one.create_time(), one.pid)))
    return chain[1:]


def groups_of(processes):
    return {one for group in cgroups_of(processes) for one in (group, *group.parents) if "firecell-" in str(one)}


def kill_together(processes):
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in reversed(processes):
            action(process)


@pytest.mark.parametrize("places", [[0], [1], [2], [0, 1]], ids=["shim", "supervisor", "init", "both"])
def test_a_gateway_leaves_nothing_of_a_killed_helper(backend, tmp_path, places):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0", "--on-stop=destroy") as gateway:
        stdout_of(gateway.sandbox(), HOLD)
        helpers, processes = helpers_of(psutil.Process(gateway.process.pid), 3), gateway.descendants()
        left = [*groups_of(processes), *(gateway.data_dir / "run").iterdir()]
        kill_together([helpers[place] for place in places])
        wait_for(lambda: not any(map(is_running, processes)))
        if len(places) == 1:
            wait_for(lambda: not any(path.exists() for path in left))
        with gateway.sandbox() as box:
            assert stdout_of(box, "print(1)") == "1"
    assert [path for path in left if path.exists()] == []


@pytest.mark.process_only
def test_what_a_program_leaves_when_all_are_killed_goes_with_the_next(backend, tmp_path):
    command = [sys.executable, "-c", "import firecell; box = firecell.Sandbox(backend='process'); print(); input()"]
    options = {"env": {**os.environ, "TMPDIR": str(tmp_path), "PYTHONUNBUFFERED": "1"}, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as program:
        program.stdout.readline()
        processes = (owner := psutil.Process(program.pid)).children(recursive=True)
        left = [*groups_of(processes), *tmp_path.glob("firecell-*")]
        kill_together([owner, *helpers_of(owner, 2)])
    wait_for(lambda: not any(map(is_running, processes)))
    assert any(path.exists() for path in left)
    subprocess.run(command, input=b"\n", check=True, **options)
    assert [path for path in left if path.exists()] == []
