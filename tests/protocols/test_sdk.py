import asyncio
import gc
import socket
import subprocess
import sys

import msgspec
import psutil
import pytest

import firecell
from firecell import AsyncSandbox, EndEvent, Limits, ResultEvent, Sandbox, TextEvent
from support import TOKEN, stdout_of, wait_for

pytestmark = pytest.mark.on_newest_python

WAITS_FOR_GO = """
import os, time
print('first\\u2028', flush=True)
while not os.path.exists('go'): time.sleep(0.01)
2
"""


def test_events_come_while_the_cell_runs(any_box):
    events = any_box.stream(WAITS_FOR_GO, timeout=20)
    assert next(events) == TextEvent(stream="stdout", text="first\u2028\n")
    any_box.files.write("go", "")
    result, end = events
    assert (type(result), type(end), end.execution.status) == (ResultEvent, EndEvent, "ok")
    assert end.execution.results == [result.result]


def test_leaving_a_stream_early_harms_nothing(any_box):
    for _ in any_box.stream(WAITS_FOR_GO + "x = 5"):
        break
    any_box.files.write("go", "")
    assert stdout_of(any_box, "print(x)") == "5"


def test_the_async_sandbox_does_all_that_the_other_does(where, tmp_path):
    async def scenario():
        box = await AsyncSandbox(**where, limits=Limits(memory_mb=512))
        await box.files.write("in.txt", "text")
        await box.files.download("in.txt", tmp_path / "local.txt")
        await box.files.upload(tmp_path / "local.txt")
        await box.files.delete("in.txt")
        await box.restart()
        await box.set_ttl(100)
        async for event in box.stream("import os; print(os.listdir(), flush=True)\nwhile True: pass"):
            if isinstance(event, TextEvent):
                await box.interrupt()
        assert (event.execution.status, event.execution.stdout) == ("interrupted", "['local.txt']\n")
        assert (await box.files.read("local.txt"), (await box.info()).limits.memory_mb) == (b"text", 512)
        await box.close()
        with pytest.raises(firecell.SandboxNotFound):
            await box.run("1")

    asyncio.run(scenario())


def test_the_blocking_sandbox_works_inside_a_running_loop(where):
    async def notebook_cell():
        with Sandbox(**where) as box:
            return stdout_of(box, "print(1)")

    assert asyncio.run(notebook_cell()) == "1"


@pytest.mark.parametrize(
    ("options", "field"),
    [({"ttl": 0}, "ttl"), ({"env": {"A": 1}}, "env"), ({"limits": {"memroy_mb": 512}}, "memroy_mb")],
)
def test_bad_arguments_are_named(where, options, field):
    with pytest.raises(firecell.InvalidRequest, match=field):
        Sandbox(**where, **options)


@pytest.mark.process_only
def test_a_backend_asked_for_by_name_is_never_swapped(where, monkeypatch):
    monkeypatch.setattr("firecell._backends.host.why_no_kvm", lambda: "KVM is gone")
    with pytest.raises(firecell.BackendUnavailable, match="firecracker"):
        Sandbox(**{**where, "backend": "firecracker"})


def test_a_token_without_a_url_does_not_run_the_code_here():
    with pytest.raises(firecell.InvalidRequest, match="url"):
        Sandbox(token=TOKEN)


def test_code_must_be_text(box):
    with pytest.raises(firecell.InvalidRequest, match="bytes"):
        box.run(b"print(1)")


def test_replies_of_a_later_gateway_can_be_read():
    series = msgspec.json.decode(b'{"type": "pie", "label": null, "fractions": [1]}', type=firecell.Series)
    limits = msgspec.json.decode(b'{"memory_mb": 128, "gpus": 5}', type=Limits)
    assert (series.type, limits.memory_mb) == ("pie", 128)


def test_connect_attaches_without_taking_ownership(gateway, monkeypatch):
    monkeypatch.setenv("FIRECELL_URL", gateway.url)
    monkeypatch.setenv("FIRECELL_TOKEN", TOKEN)
    with Sandbox() as box:
        with Sandbox.connect(box.id) as other:
            other.run("x = 3")
        assert stdout_of(box, "print(x)") == "3"
    with pytest.raises(firecell.SandboxNotFound):
        Sandbox.connect(box.id)


def test_a_wrong_token_and_an_absent_gateway_are_told_apart(gateway):
    with pytest.raises(firecell.Unauthorized):
        Sandbox(gateway.url, "wrong")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(firecell.GatewayUnreachable):
            Sandbox(f"http://127.0.0.1:{unused.getsockname()[1]}", TOKEN)


def test_a_forgotten_embedded_sandbox_is_destroyed(new_box):
    new_box().close()
    before = set(psutil.Process().children(recursive=True))
    box = new_box()
    (agent, *_) = sorted(set(psutil.Process().children(recursive=True)) - before, key=lambda process: process.pid)
    del box
    gc.collect()
    wait_for(lambda: not agent.is_running())


def test_a_forked_program_opens_sandboxes_of_its_own(backend):
    program = f"""
import os, firecell
box = firecell.Sandbox(backend={backend!r})
if os.fork() == 0:
    print(firecell.Sandbox(backend={backend!r}).run('1').status, flush=True)
    raise SystemExit
os.wait()
print(box.run('1').status)
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], text=True, capture_output=True)
    assert (done.stdout, done.stderr) == ("ok\nok\n", "")


def test_a_fork_waits_for_the_audit_trail_to_leave_sqlite():
    program = """
import asyncio, os, threading, time
from firecell._util.worker_thread import WorkerThread
began, ended = threading.Event(), threading.Event()
writing = WorkerThread('audit').run(lambda: (began.set(), time.sleep(0.2), ended.set()))
threading.Thread(target=asyncio.run, args=[writing]).start()
began.wait()
if os.fork() == 0:
    print(ended.is_set(), asyncio.run(WorkerThread('audit').run(lambda: 'works')), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", program], text=True) == "True works\n"


def test_the_remote_client_loads_nothing_heavy_or_linux_specific(gateway):
    program = f"""
import sys, firecell
with firecell.Sandbox({gateway.url!r}, {TOKEN!r}) as box:
    assert box.run('1').status == 'ok'
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = ("pandas", "numpy", "zmq", "tornado", "IPython", "firecell_", "firecell._sandbox", "firecell._backends")
    assert [name for name in loaded if name.startswith(unwanted)] == []
