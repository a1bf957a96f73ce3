"""`firecell shell`, on pipes and on a real terminal."""

import contextlib
import json
import os
import select
import signal
import subprocess
import termios

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell._cli.keyboard import EscapeFilter
from support import FIRECELL, TOKEN, wait_for


@pytest.fixture(scope="module")
def served(gateway):
    with gateway.sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def shell(gateway, served):
    def start(*arguments, prefix=(), **streams):
        environment = {**os.environ, "FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        return subprocess.Popen([*prefix, *FIRECELL, "shell", served.id, *arguments], env=environment, **streams)

    return start


class Screen:
    def __init__(self, master, slave):
        self.master, self.slave = master, slave
        self.streams = {"stdin": slave, "stdout": slave, "stderr": slave, "prefix": ["setsid", "--ctty", "--wait"]}

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, wanted):
        shown = b""
        while wanted.encode() not in shown:
            assert select.select([self.master], [], [], 60)[0], shown
            shown += os.read(self.master, 1)
        return shown.decode()


@pytest.fixture
def screen():
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (31, 101))
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, master)
        stack.callback(os.close, slave)
        yield Screen(master, slave)


def test_one_command_has_the_pipes_and_gives_its_exit_code(shell):
    words = ["sh", "-c", 'cat; echo "$A $PWD $*" >&2; exit 7', "sh", "-n", "--t", "--", "--json"]
    with shell("--cwd=/tmp", "-e", "A=b=c", *words, stdin=subprocess.PIPE) as client:
        assert client.communicate(b"\xff\x00raw", 60) == (b"\xff\x00raw", b"b=c /tmp -n --t -- --json\n")
        assert client.returncode == 7
    with shell("--timeout=0.1", "--json", "--", "sleep 600 | cat") as client:
        assert (json.loads(client.communicate(timeout=60)[0])["status"], client.returncode) == ("timeout", 124)


def test_ctrl_c_reaches_the_command_and_its_output_cannot_control_the_terminal(shell, screen):
    script = r"trap 'exit 9' INT; printf '\e]0;title\a ready\n'; while :; do sleep 0.05; done"
    with shell(script, **screen.streams) as client:
        assert "\x1b" not in screen.expect("ready")
        screen.type("\x03")
        assert client.wait(60) == 9


def test_a_terminal_is_raw_resized_detached_rejoined_and_restored(shell, screen, gateway):
    modes = termios.tcgetattr(screen.slave)
    with shell(**screen.streams) as client:
        screen.expect("$ ")
        assert not termios.tcgetattr(screen.slave)[3] & termios.ICANON
        screen.type("kept=42; stty size\r")
        screen.expect("31 101")
        termios.tcsetwinsize(screen.slave, (44, 123))
        screen.type("until stty size | grep ^44; do sleep 0.05; done\r")
        screen.expect("123")
        # The escape needs no answer to the keys before it.
        gateway.process.send_signal(signal.SIGSTOP)
        try:
            screen.type("\r")
            wait_for(lambda: not select.select([screen.slave], [], [], 0)[0])
            screen.type("~.")
            screen.expect("--attach ")
        finally:
            gateway.process.send_signal(signal.SIGCONT)
        command_id = screen.expect("\n").strip()
        assert (client.wait(60), termios.tcgetattr(screen.slave)) == (0, modes)
    with shell("--list") as client:
        assert any(command_id in row and "terminal" in row for row in client.stdout.read().decode().splitlines())
    with shell("--attach", command_id, **screen.streams) as client:
        screen.expect("31 101")
        screen.type("exit $kept\r")
        assert (client.wait(60), termios.tcgetattr(screen.slave)) == (42, modes)


def test_a_client_that_is_stopped_hangs_up_on_its_command(shell, served):
    with shell("echo ready; exec sleep 600") as client:
        client.stdout.readline()
        command = served.commands.get(served.commands.list()[-1].id)
        client.send_signal(signal.SIGTERM)
        assert (client.wait(60), command.wait().signal) == (130, "SIGHUP")


@given(st.lists(st.sampled_from([b"~", b".", b"\r", b"a"]), max_size=10))
def test_the_escape_is_found_however_the_keys_arrive(keys):
    typed, at_once, one_by_one = b"".join(keys), EscapeFilter(), EscapeFilter()
    passed = at_once.filter(typed)
    assert b"".join(one_by_one.filter(key) for key in keys if not one_by_one.has_detached) == passed
    assert at_once.has_detached == (b"\r~." in b"\r" + typed)
    if not at_once.has_detached:
        assert b"\r" + passed == (b"\r" + typed + b"$").replace(b"\r~$", b"\r$").replace(b"\r~~", b"\r~")[:-1]
