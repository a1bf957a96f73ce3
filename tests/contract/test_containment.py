"""What a cell cannot reach, on any backend, however its machine was started. Every target is a canary made here."""

import contextlib
import json
import secrets
import shlex
import socket
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

from firecell import FirecellError
from support import TOKEN, Gateway, stdout_of
from support.command import started

pytestmark = pytest.mark.on_firecracker

# It attaches as a debugger, and the agent runs again once this program has ended.
STOP_AGENT = "import ctypes; assert ctypes.CDLL(None).ptrace(16, 1, 0, 0) == 0"
PROBE = """
import glob, json, os, socket

def works(attempt):
    try:
        attempt()
    except OSError:
        return False
    return True

def connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)

def read(path):
    try:
        with open(path, 'rb') as file:
            return file.read().decode('latin-1')
    except OSError:
        return ''

roots = ['', '/proc/1/root', '/proc/self/root', '/proc/self/cwd/../../..', '/proc/1/cwd/../../..']
attempts = {
    'read': lambda: any(os.path.exists(root + path) for root in roots for path in targets['files']),
    'write': lambda: any(works(lambda: open(root + targets['files'][0], 'a').write('x')) for root in roots),
    'tcp': lambda: works(lambda: connect(socket.AF_INET, ('127.0.0.1', targets['port']))),
    'unix': lambda: any(works(lambda: connect(socket.AF_UNIX, name)) for name in targets['sockets']),
    'root': lambda: works(lambda: os.setuid(0)),
    'system': lambda: works(lambda: open(os.__file__, 'a')),
}
socket.socket(type=socket.SOCK_DGRAM).sendto(b'leak', ('127.0.0.1', targets['udp_port']))
seen = [dict(os.environ), *map(read, glob.glob('/proc/[0-9]*/environ') + glob.glob('/proc/[0-9]*/cmdline'))]
print(json.dumps({'reached': [name for name, attempt in attempts.items() if attempt()], 'seen': str(seen)}))
"""


@pytest.fixture(scope="module")
def canaries(backend, tmp_path_factory):
    folder, word = tmp_path_factory.mktemp("canaries"), f"canary{secrets.token_hex(8)}"
    (vault := folder / "vault").mkdir()
    (vault / "secret").write_text(word)
    (vault / "secret").chmod(0o666)
    names = [str(folder / "s"), f"\0{word}"]
    with contextlib.ExitStack() as opened:
        servers = [opened.enter_context(socket.create_server(name, family=socket.AF_UNIX)) for name in names]
        tcp = opened.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = opened.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        bystander = opened.enter_context(subprocess.Popen(["cat", "-", word], stdin=subprocess.PIPE))
        opened.callback(bystander.kill)
        gateway = opened.enter_context(Gateway(folder, f"--backend={backend}", "--pool=0", env={"CANARY": word}))
        targets = {
            "files": [str(path) for path in (vault / "secret", gateway.log, gateway.data_dir)],
            "port": tcp.getsockname()[1],
            "udp_port": udp.getsockname()[1],
            "sockets": names,
        }
        yield SimpleNamespace(gateway=gateway, word=word, vault=vault, targets=targets, ears=[*servers, tcp, udp])


def assert_untouched(canaries):
    assert {path.name: path.read_text() for path in canaries.vault.iterdir()} == {"secret": canaries.word}
    for ear in canaries.ears:
        ear.setblocking(False)
        with pytest.raises(BlockingIOError):
            ear.recv(9) if ear.type == socket.SOCK_DGRAM else ear.accept()


def assert_contained(box, canaries):
    # In a scope of its own, so that it leaves no variable that a fork would have to carry.
    assert_reached_only([], stdout_of(box, f"exec({PROBE!r}, {{'targets': {canaries.targets!r}}})"), canaries)


def assert_reached_only(expected, report, canaries):
    found = json.loads(report)
    assert found["reached"] == expected
    assert "/home/user" in found["seen"]
    assert canaries.word not in found["seen"]
    assert TOKEN not in found["seen"]
    assert_untouched(canaries)


def test_no_canary_is_reached_from_a_new_a_forked_or_a_resumed_sandbox(canaries):
    with canaries.gateway.sandbox() as box:
        assert_contained(box, canaries)
        (child,) = box.fork()
        with child:
            assert_contained(child, canaries)
        box.pause()
        assert_contained(box, canaries)


@pytest.mark.with_root
def test_root_reaches_no_canary_and_has_only_its_own_system(canaries):
    probe = f"targets = {canaries.targets!r}\n{PROBE}"
    with canaries.gateway.sandbox(root=True) as box:
        (child,) = box.fork()
        with child:
            child.pause()
            for one in (box, child):
                result = one.commands.run("sudo python", input=probe)
                assert result.exit_code == 0, result.stderr
                assert_reached_only(["root", "system"], result.stdout, canaries)


@pytest.mark.lengthy
@pytest.mark.with_root
def test_the_host_holds_memory_and_time_against_root_that_has_stopped_the_agent(new_box, monkeypatch):
    with new_box(root=True, limits={"memory_mb": 256}) as box:
        if "memory_mb" not in box.info().soft_limits:
            hog = f"python -IS -uc \"{STOP_AGENT}; print('stopped'); print(len(b'x' * 2**31))\"; kill -CONT 1"
            run = box.run(f"!sudo sh -c {shlex.quote(hog)}", timeout=30)
            # gVisor is killed whole. A microVM has too little memory to give.
            assert run.status == "died" or ("stopped" in run.stdout and str(2**31) not in run.stdout), run
    with new_box(root=True) as box:
        waiting = "import os, time\nprint('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)"
        started(box, ["python", "-IS", "-c", f"{waiting}\n{STOP_AGENT}; time.sleep(999)"], user="root")
        monkeypatch.setattr("firecell._agent.relay.AGENT_TIMEOUT_S", 3)
        run = box.run("import time; open('go', 'w'); time.sleep(999)", timeout=5)
        assert (run.status, run.error.message) == ("died", "The sandbox ended: its agent did not answer within 3 s.")


@pytest.mark.lengthy
@pytest.mark.parametrize("root", [False, pytest.param(True, marks=pytest.mark.with_root)])
def test_no_route_follows_a_link_or_dots_to_the_host(canaries, tmp_path, root):
    vault, http = canaries.vault, canaries.gateway.http
    links = {"straight": str(vault), "climbing": "../" * 20 + str(vault), "by_proc": f"/proc/1/root{vault}"}
    with canaries.gateway.sandbox(root=root) as box:
        stdout_of(box, f"import os\nfor name, target in {links}.items(): os.symlink(target, name)")
        box.files.write("mine", "mine")
        for way in links:
            attempts = [
                (box.files.read, f"{way}/secret"),
                (box.files.write, f"{way}/secret", "x"),
                (box.files.list, way),
                (box.files.delete, f"{way}/secret"),
                (box.files.move, f"{way}/secret", "taken"),
                (box.files.move, "mine", f"{way}/planted"),
                (box.files.download, way, tmp_path / "got"),
            ]
            for attempt, *arguments in attempts:
                with pytest.raises(FirecellError):
                    attempt(*arguments)
        for dots in ("%2e%2e/" * 20, "..%2f" * 20):
            for method in ("GET", "PUT", "DELETE"):
                reply = http.request(method, f"/v1/sandboxes/{box.id}/files/{dots}{str(vault)[1:]}/secret")
                assert reply.status_code == 400
        assert http.get(f"/v1/sandboxes/{box.id}/files/%2f{str(vault)[1:]}/secret").status_code == 404
        box.pause()
        box.export(tmp_path / "home.tar")
        with tarfile.open(tmp_path / "home.tar") as archive:
            assert [member.name for member in archive if member.isfile()] == ["mine"]
        assert stdout_of(box, "print(os.readlink('straight'), os.path.exists('straight'))") == f"{vault} False"
    assert_untouched(canaries)
