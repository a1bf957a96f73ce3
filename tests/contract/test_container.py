"""A sandbox looks like an ordinary container to the tools in it."""

import ipaddress
import json
import math
import os

import pytest

from firecell_guest._system import cpu_topology
from support import stdout_of, wait_for

NAMES = """
import json, socket
name = socket.gethostname()
told = !hostname -f; cat /etc/hostname; hostname -i
with socket.create_server((name, 0)) as server:
    socket.create_connection((name, server.getsockname()[1])).close()
print(json.dumps([name, socket.getfqdn(), socket.getfqdn("localhost"), *told, socket.gethostbyname(name)]))
"""
COUNTS = """
import json, os, psutil
told = !nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo; lscpu -p | grep -vc '#'
# This is how joblib counts physical cores.
cores = !lscpu --parse=core | grep -v '#'
counts = [os.cpu_count(), len(os.sched_getaffinity(0)), psutil.cpu_count(), *map(int, told)]
print(json.dumps([counts, psutil.cpu_count(logical=False), len(set(cores))]))
"""
EVERYDAY = """
import getpass, locale, mimetypes, multiprocessing, os, platform, pty, pwd, shutil, socket, subprocess, zoneinfo
assert (getpass.getuser(), pwd.getpwuid(0).pw_name) == ("user", "root")
assert platform.freedesktop_os_release()["ID"]
assert " /workspace " in open("/etc/mtab").read()
assert locale.setlocale(locale.LC_ALL, "") and locale.getpreferredencoding() == "UTF-8"
assert zoneinfo.ZoneInfo("Europe/Paris") and os.path.realpath("/etc/localtime").endswith("UTC")
assert mimetypes.guess_type("a.csv")[0] == "text/csv"
assert socket.getservbyname("https") == 443
assert shutil.disk_usage("/mnt/data").total == 64 * 2**20
assert multiprocessing.Semaphore(1).acquire()
assert os.isatty(pty.openpty()[1])
assert subprocess.run("df -h", shell=True, capture_output=True).stderr == b""
"""


def test_its_own_name_leads_to_itself_also_in_a_copy(box):
    with box.fork()[0] as copy:
        for one in (box, copy):
            name, full, local, *told, address = json.loads(stdout_of(one, NAMES))
            assert ([name, full, *told], local) == ([one.id] * 4 + [address], "localhost")
            assert ipaddress.ip_address(address).is_loopback


@pytest.mark.parametrize("cpus", [None, 0.9])
def test_every_count_of_cores_agrees_with_the_limit(new_box, backend, cpus):
    with new_box(limits={"cpus": cpus}) as box:
        counts, *physical = json.loads(stdout_of(box, COUNTS))
        in_a_command = int(box.commands.run("nproc").stdout)
    if cpus:
        assert [*counts, *physical, in_a_command] == [math.ceil(cpus)] * 10
    else:
        assert counts[0] == len(os.sched_getaffinity(0)) or backend == "firecracker"
        assert counts[1:3] + counts[4:] == [counts[0]] * 5
        assert 1 <= physical[0] == physical[1] <= counts[0]


def test_cores_are_described_as_linux_does(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_topology, "CPU_FOLDER", str(tmp_path / "absent"))
    cpu_topology.write_cpu_folder(str(tmp_path), [40, 0, 1, 2, 5])
    assert (tmp_path / "online").read_text() == "0-2,5,40\n"
    assert (tmp_path / "cpu5/topology/package_cpus").read_text() == "00000100,00000027\n"


@pytest.mark.on_firecracker
def test_everyday_tools_find_what_they_expect(new_box, backend):
    with new_box(limits={"disk_mb": 64}) as box:
        stdout_of(box, EVERYDAY)
        result = box.commands.run("echo out > /dev/stdout; echo error > /dev/stderr; cat /dev/stdin", input="in")
        assert (result.stdout, result.stderr) == ("out\nin", "error\n")
        # gVisor has no controlling terminal behind /dev/tty.
        if backend != "gvisor":
            assert box.commands.run("echo there > /dev/tty", terminal=(24, 80)).stdout == "there\r\n"


LATE = "sleep 0.7; echo late; exit 7"
LEAVERS = [
    "setsid sh -c '{}'",
    "timeout 100 sh -c '{}'",
    "set -m; sh -c '{}' & wait $!",
    """python -c 'import os, sys; os.setsid(); os.execlp("sh", "sh", "-c", sys.argv[1])' '{}'""",
]


@pytest.mark.parametrize("terminal", [None, (24, 80)])
def test_a_command_that_leaves_its_session_or_group_is_still_waited_for(box, terminal):
    started = [box.commands.start(leaver.format(LATE), terminal=terminal) for leaver in LEAVERS]
    results = [command.wait() for command in started]
    assert [(one.exit_code, one.stdout.split()[0]) for one in results] == [(7, "late")] * len(LEAVERS)


def sleepers(box):
    return int(box.commands.run("pgrep -cx sleep").stdout)


@pytest.mark.parametrize("terminal", [None, (24, 80)])
def test_a_kill_ends_all_that_a_command_started_and_nothing_else(box, terminal):
    box.commands.run("setsid -f sleep 100")
    scripts = [*(leaver.format("sleep 100") for leaver in LEAVERS), "(nohup setsid sleep 100 &); sleep 100"]
    started = [box.commands.start(script, terminal=terminal) for script in scripts]
    wait_for(lambda: sleepers(box) == len(scripts) + 2)
    for command in started:
        command.kill()
    assert {command.wait().signal for command in started} == {"SIGKILL"}
    wait_for(lambda: sleepers(box) == 1)


def test_a_timeout_and_a_signal_reach_a_command_in_a_session_of_its_own(box):
    assert box.commands.run("setsid sh -c 'sleep 100; true'", timeout=1).status == "timeout"
    wait_for(lambda: sleepers(box) == 0)
    command = box.commands.start("setsid sleep 100")
    wait_for(lambda: sleepers(box) == 1)
    command.send_signal("SIGTERM")
    assert command.wait().signal == "SIGTERM"


def test_a_command_outlives_the_leader_of_its_session(box):
    result = box.commands.run("sleep 0.2; kill -9 $PPID; sleep 0.2; echo $$; exit 3")
    assert (result.exit_code, int(result.stdout)) == (3, box.commands.list()[0].pid)


def test_a_reader_that_comes_late_still_gets_the_start_of_the_output(box):
    command = box.commands.start("seq 1000000")
    wait_for(lambda: not command.info().is_running)
    result = command.wait()
    assert (result.stdout[:4], result.stdout[-8:], result.truncated) == ("1\n2\n", "1000000\n", True)
