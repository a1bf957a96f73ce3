"""Commands, terminals and watches, embedded and on a gateway."""

import asyncio
import hashlib
import json
import shlex
import signal
import socket

import pytest
from websockets.exceptions import ConnectionClosed

from firecell import (
    AsyncSandbox,
    CapacityExceeded,
    CommandNotFound,
    DroppedEvent,
    FileNotFound,
    InvalidRequest,
    OutputEvent,
    Sandbox,
    StartEvent,
)
from support import TOKEN, file_exists, stdout_of, wait_for
from support.command import data_of, read_until, result_of
from support.tenant import command_socket, made

TELLS_OF_A_RESIZE = (
    "from signal import *; import os; signal(SIGINT, SIG_DFL); pthread_sigmask(SIG_BLOCK, [SIGWINCH]); "
    "signal(SIGWINCH, print); print(6 * 7); sigwait([SIGWINCH]); print(*os.get_terminal_size()); pause()"
)


@pytest.fixture(scope="module")
def served(gateway):
    with gateway.sandbox(env={"REGION": "north"}) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def embedded(backend):
    with Sandbox(backend=backend, env={"REGION": "north"}) as sandbox:
        yield sandbox


@pytest.fixture(params=["embedded", "served"])
def shared(request, backend):
    return request.getfixturevalue(request.param)


def is_alive(box, pid):
    return box.commands.run(f"kill -0 {pid}").exit_code == 0


@pytest.mark.on_firecracker
def test_the_route_answers_with_the_exit_code_and_both_streams(gateway, served):
    asked = {"command": "echo out; echo err >&2; exit 3", "timeout": 30}
    answer = made(gateway.http.post(f"/v1/sandboxes/{served.id}/commands", json=asked))
    assert (answer["exit_code"], answer["stdout"], answer["stderr"]) == (3, "out\n", "err\n")


def test_a_command_has_its_folder_variables_and_input(shared):
    script = 'echo "$PWD $REGION $X $http_proxy ${CANARY_SECRET-unset}"; cat'
    result = shared.commands.run(script, cwd="/tmp", env={"X": "é"}, input="typed")
    proxy = stdout_of(shared, "import os; print(os.environ['http_proxy'])")
    assert (result.status, result.stdout) == ("exited", f"/tmp north é {proxy} unset\ntyped")
    assert shared.commands.run(["printf", "%s|", "a b", "$HOME;"]).stdout == "a b|$HOME;|"
    assert shared.commands.run("cat; pwd").stdout == "/home/user\n"


def test_a_command_is_confined_as_a_cell_is(embedded):
    probe = "id; ulimit -Hn -Hu; nice; grep -E '^(Cap(Eff|Prm)|NoNewPrivs|Seccomp:)' /proc/self/status; unshare -U true"
    result = embedded.commands.run(f"exec 2>&1; {probe}")
    code = f"import subprocess; print(subprocess.run(['bash', '-c', {probe!r}], stdout=-1, stderr=-2).stdout.decode())"
    assert result.stdout.strip() == stdout_of(embedded, code)
    assert "uid=1000" in result.stdout
    assert "Operation not permitted" in result.stdout
    assert embedded.commands.run(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]
    assert embedded.commands.run("yes | head -1; exit ${PIPESTATUS[0]}").exit_code == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        (["no-such-program"], {}, "'no-such-program' cannot be run: No such file"),
        ("true", {"cwd": "absent"}, "`cwd` '/home/user/absent' cannot be entered"),
        ("id", {"user": "root"}, "no root"),
        ("a\0b", {}, r"\$.command"),
        ([], {}, r"\$.command"),
        ("é" * 100_000, {}, "over 120,000 bytes"),
        ("true", {"timeout": 0}, "timeout"),
        ("true", {"background": True}, "`start` does not"),
        ("true", {"terminal": (0, 80)}, "rows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_command_that_cannot_start_is_refused_with_the_cause(served, command, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        served.commands.run(command, **options)


def test_a_timeout_kills_the_whole_session(shared):
    events = shared.commands.stream("set -m; sleep 600 & echo $!; trap '' TERM; wait", timeout=1)
    result = result_of(events)
    assert (result.status, result.exit_code, result.signal) == ("timeout", 137, "SIGKILL")
    assert "limit of 1 s" in result.message
    wait_for(lambda: not result.stdout or not is_alive(shared, int(result.stdout)))


def test_a_timeout_holds_for_a_command_that_has_hardly_started(shared):
    assert {shared.commands.run("sleep 600", timeout=1e-6).status for _ in range(5)} == {"timeout"}


def test_a_command_ends_though_its_child_keeps_the_pipes_and_writes_on(embedded):
    script = "(until [ -e go ]; do sleep 0.02; done; head -c 1000000 /dev/zero && touch wrote) & echo left"
    assert embedded.commands.run(script).stdout == "left\n"
    embedded.files.write("go", "")
    wait_for(lambda: file_exists(embedded, "wrote"))


def test_stdin_carries_any_bytes_and_can_be_closed(shared):
    data = bytes(range(256)) * 5000
    command = shared.commands.start("cat", stdin=True)
    command.write(data)
    command.close_stdin()
    assert data_of(command.follow()) == data
    with pytest.raises(InvalidRequest, match="has ended"):
        command.write("more")
    closed = shared.commands.start("sleep 600")
    with pytest.raises(InvalidRequest, match="stdin is closed"):
        closed.write("x")
    closed.kill()


def test_a_background_command_is_listed_signalled_and_reattached(shared):
    script = "trap 'echo bye; exit 7' TERM; echo $$ ready; while :; do sleep 0.05; done 2>/dev/null"
    command = shared.commands.start(script, tag="server", env={"A": "1"})
    events = command.follow()
    assert isinstance(next(events), StartEvent)
    first = next(events)
    assert first.text == f"{command.pid} ready\n"
    events.close()
    (listed,) = [one for one in shared.commands.list() if one.id == command.id]
    assert (listed.command, listed.tag, listed.env, listed.is_running) == (script, "server", {"A": "1"}, True)
    again = shared.commands.get(listed)
    assert again.send_signal(signal.SIGTERM) is True
    result = result_of(again.follow(after=first.offset))
    assert (result.exit_code, result.stdout) == (7, "bye\n")
    assert (again.info().is_running, again.kill(), again.wait().stdout) == (False, False, f"{first.text}bye\n")
    with pytest.raises(CommandNotFound):
        shared.commands.get("cm" + "0" * 20)


def test_a_live_reader_gets_all_of_a_large_output(shared):
    count = 1_500_000
    events = list(shared.commands.stream(f"seq {count}"))
    expected = "".join(f"{number}\n" for number in range(1, count + 1)).encode()
    assert hashlib.sha256(data_of(events)).digest() == hashlib.sha256(expected).digest()
    result = events[-1].result
    assert result.truncated
    assert f"[firecell: {len(expected) - 1_000_000:,} characters cut]" in result.stdout
    assert result.stdout.endswith(f"\n{count}\n")


def test_a_reader_that_has_stopped_holds_nothing_up_and_is_told_what_it_missed(gateway, served):
    size = 20_000_000
    command = served.commands.start(f"read; head -c {size} /dev/zero | tr '\\0' x", stdin=True)
    request = f"GET /v1/sandboxes/{served.id}/commands/{command.id}/events HTTP/1.1\r\nHost: x\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port)) as dead:
        dead.sendall(f"{request}Authorization: Bearer {TOKEN}\r\n\r\n".encode())
        assert dead.recv(12) == b"HTTP/1.1 200"
        next(slow := command.follow())
        command.write("\n")
        wait_for(lambda: not command.info().is_running, 90)
        events = list(slow)
    dropped = sum(event.size for event in events if isinstance(event, DroppedEvent))
    assert 0 < dropped == size - len(data_of(events))
    assert (events[-1].result.exit_code, events[-1].result.truncated) == (0, True)


def test_commands_run_beside_a_cell_and_are_not_taken_for_its_doing(embedded):
    embedded.run("None")
    sleeper = embedded.commands.start("sleep 600; true")
    made_file = embedded.commands.run("echo 1 > by-command.txt")
    assert [(one.path, one.change) for one in made_file.files] == [("by-command.txt", "created")]
    cell = embedded.submit("import os, time\nwhile not os.path.exists('/tmp/release'): time.sleep(0.01)")
    assert embedded.commands.run("echo beside").stdout == "beside\n"
    embedded.commands.run("touch /tmp/release")
    run = embedded.executions.get(cell.id)
    assert (run.status, run.files, run.processes) == ("ok", [], [])
    sleeper.kill()


def test_commands_keep_to_the_sandboxs_limits(new_box):
    with new_box(limits={"output_mb": 1, "processes": 6, "disk_mb": 2, "memory_mb": 256}) as box:
        events = list(box.commands.stream(["head", "-c", "3000000", "/dev/zero"]))
        assert len(data_of(events)) == 2**20
        assert [event.size for event in events if isinstance(event, DroppedEvent)] == [3_000_000 - 2**20]
        assert "No space left" in box.commands.run("head -c 3000000 /dev/zero > big").stderr
        hog = box.commands.run(["python", "-I", "-S", "-c", "import time; x = b'x' * 400 * 2**20; time.sleep(60)"])
        assert (hog.status, hog.signal) == ("killed", "SIGKILL")
        with pytest.raises(CapacityExceeded):  # noqa: PT012
            for _ in range(7):
                box.commands.start(["sleep", "600"])
        assert stdout_of(box, "print('answers')") == "answers"


def test_a_terminal_has_a_size_signals_and_an_exit_code(shared):
    shell = shared.commands.start(["bash", "--norc"], terminal=(30, 100), env={"PS1": "> "}, timeout=60)
    events = shell.follow()
    shell.write("stty size; echo $TERM\n")
    assert "30 100" in read_until(events, "xterm-256color")
    shell.write(f"python -I -S -c {shlex.quote(TELLS_OF_A_RESIZE)}\n")
    read_until(events, "42\r\n")
    shell.resize(50, 132)
    read_until(events, "132 50")
    shell.write("\x03")
    read_until(events, "> ")
    shell.write("exit 5\n")
    assert result_of(events).exit_code == 5


def test_only_a_terminal_is_resized_and_closing_its_stdin_types_an_end(embedded):
    plain = embedded.commands.start("sleep 600")
    with pytest.raises(InvalidRequest, match="no terminal"):
        plain.resize(10, 10)
    plain.kill()
    counting = embedded.commands.start("wc -c", terminal=(24, 80), input="abc")
    counting.close_stdin()
    assert counting.wait().stdout == "abc3\r\n"


@pytest.mark.on_firecracker
def test_the_websocket_carries_a_terminal(gateway, served):
    shell = served.commands.start("read word; stty size; printf '%s\\377' $word; exit 4", terminal=(24, 80))
    with command_socket(gateway, TOKEN, {"id": served.id, "command": shell.id}) as client:
        assert json.loads(client.recv(30))["command"]["pid"] == shell.pid
        client.send('{"type": "resize", "rows": 0}')
        assert json.loads(client.recv(30))["problem"]["code"] == "invalid-request"
        client.send('{"type": "resize", "rows": 40, "columns": 90}')
        client.send(b"hi\n")
        *output, last = client
    assert b"".join(output) == b"hi\r\n40 90\r\nhi\xff"
    assert (json.loads(last)["result"]["exit_code"], client.close_code) == (4, 1000)


def test_revoking_a_token_closes_its_websocket_and_leaves_the_command(gateway, served):
    token, command = served.tokens.create(), served.commands.start("cat", stdin=True)
    with command_socket(gateway, token.token, {"id": served.id, "command": command.id}) as client:
        client.recv(30)
        served.tokens.revoke(token.id)
        with pytest.raises(ConnectionClosed, match="1008"):
            client.recv(30)
    assert command.kill() is True


def test_input_that_waits_for_room_goes_with_its_websocket(gateway, served):
    script = "head -c 1; until [ -e /tmp/read-on ]; do sleep 0.02; done; tr -d y | wc -c"
    command = served.commands.start(script, stdin=True)
    with command_socket(gateway, TOKEN, {"id": served.id, "command": command.id}) as client:
        client.send(b"x" * 2**20)
        assert (client.recv(30), client.recv(30))[1] == b"x"
        client.socket.shutdown(socket.SHUT_RDWR)
    served.commands.run("touch /tmp/read-on")
    command.write(b"y" * 2**19)
    command.close_stdin()
    assert int(command.wait().stdout[1:]) < 2**20 - 1


def changes_until(watch, last_path):
    seen = []
    while (event := watch.get(30)).path != last_path:
        seen.append((event.type, event.path))
    return list(dict.fromkeys(seen))


def test_a_watch_tells_of_each_kind_of_change(shared):
    shared.commands.run("mkdir -p flat/below")
    with shared.files.watch("flat") as watch:
        with pytest.raises(TimeoutError):
            watch.get(0.01)
        shared.files.write("flat/up", "1")
        shared.commands.run("echo 1 > a; chmod 600 a; mv a b; rm b; touch below/unseen last", cwd="flat")
        assert changes_until(watch, "last") == [
            *[("create", "up"), ("write", "up"), ("create", "a"), ("write", "a"), ("chmod", "a")],
            *[("rename", "a"), ("create", "b"), ("remove", "b")],
        ]
        shared.commands.run("rm -r flat")
        *_, end = watch
    assert (end.type, end.path) == ("remove", "")
    with pytest.raises(FileNotFound, match="flat"), shared.files.watch("flat"):
        pass


def test_a_recursive_watch_follows_new_and_moved_folders_and_no_link(embedded):
    embedded.commands.run("mkdir -p /tmp/tree/old /tmp/outside; ln -s /tmp/outside /tmp/tree/link")
    with embedded.files.watch("/tmp/tree", recursive=True) as watch:
        embedded.commands.run("touch link/x old/x; mkdir -p a/b; touch a/b/deep", cwd="/tmp/tree")
        seen = changes_until(watch, "a/b/deep")
        assert [path for kind, path in seen if kind == "create"] == ["old/x", "a", "a/b"]
        embedded.commands.run("mv a c; mv old /tmp/outside", cwd="/tmp/tree")
        assert ("create", "c/b/deep") in changes_until(watch, "old")
        embedded.commands.run("rm /tmp/outside/old/x c/b/deep; mkdir last", cwd="/tmp/tree")
        assert changes_until(watch, "last") == [("remove", "c/b/deep")]


def test_a_watch_that_is_not_read_says_that_it_lost_events(embedded):
    embedded.commands.run("mkdir /tmp/flood")
    with embedded.files.watch("/tmp/flood") as watch:
        # Long names reach the bound on a batch's bytes after about 4,000 events.
        stdout_of(embedded, "import os\nfor n in range(4000): os.mkdir(p := f'/tmp/flood/{n:0250}'); os.rmdir(p)")
        embedded.commands.run("rmdir /tmp/flood")
        kinds = [event.type for event in watch]
    assert "overflow" in kinds
    assert len(kinds) < 8000


def test_asyncio_has_the_same(gateway, served):
    async def use():
        box = await AsyncSandbox.connect(served.id, gateway.url, TOKEN)
        async with box.files.watch() as watch:
            command = await box.commands.start("cat > async.txt; stty size", terminal=(5, 6))
            assert (await anext(watch)).path == "async.txt"
        await (await box.commands.get(command.id)).resize(7, 8)
        await command.write("x\n")
        await command.close_stdin()
        texts = [event.text async for event in command.follow() if isinstance(event, OutputEvent)]
        assert "".join(texts) == (await command.wait()).stdout == "x\r\n7 8\r\n"
        assert (await command.kill(), await command.info() in await box.commands.list()) == (False, True)
        assert [event async for event in box.commands.stream("exit 2")][-1].result.exit_code == 2
        return (await box.commands.run("cat async.txt")).stdout

    assert asyncio.run(use()) == "x\n"
