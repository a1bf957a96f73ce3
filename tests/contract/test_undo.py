"""Rollbacks by a frozen fork of the kernel: what they keep, what they name, and what their copies may cost."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from firecell import Sandbox
from support import TOKEN, stdout_of, stopped, wait_for
from support.jupyter import Client, reply_of, text_of
from support.kernel import BASH
from support.restart import Site

pytestmark = pytest.mark.process_only

FAIL = "\n1 / 0"
SLEEPER = "subprocess.Popen(['sleep', '{}'])"
THREAD = "threading.Thread(target=threading.Event().wait, name='{}', daemon=True).start()"


def undo(box, code="", **options):
    run = box.run(code + FAIL, atomic=True, **options)
    assert run.rolled_back, run.error
    return run


def forks(site):
    """List the kernels and their copies, which have a lower priority than the agent."""
    return [one for one in site.running() if one.nice() > psutil.Process().nice()]


def copies(site):
    return sum(one.num_threads() == 1 for one in forks(site))


def test_the_kernel_is_the_same_one_however_a_cell_fails(box):
    stdout_of(
        box,
        """
import asyncio, contextvars, gc, logging, os, random, signal, sys
numbers = (n for n in range(100)); place = id(numbers)
logging.basicConfig(level=logging.INFO, format='%(message)s')
colour = contextvars.ContextVar('colour'); token = colour.set('red')
queue = asyncio.Queue(); task = asyncio.ensure_future(queue.get())
heard = asyncio.Event(); asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
random.seed(7); os.mkdir('here'); os.chdir('here')
""",
    )
    table = box.run("import pandas as pd; pd.DataFrame({'a': [1, 2]})").results[0].table
    descriptors = stdout_of(box, "print(len(os.listdir('/proc/self/fd')))")
    disturb = "next(numbers); random.random(); colour.set('blue'); task.cancel(); os.chdir('..'); os.rmdir('here')\n"
    stubborn = "os.write(1, b'x' * 999); signal.signal(2, signal.SIG_IGN)\nwhile True: pass"
    for ending, status in (("", "error"), ("os.abort()", "died"), ("sys.exit(3)", "error"), (stubborn, "timeout")):
        run = undo(box, disturb + ending, timeout=1 if status == "timeout" else None)
        assert (run.status, run.state_lost, run.losses, run.processes) == (status, False, [], [])
    run = box.run("""
queue.put_nowait('told'); os.kill(os.getpid(), signal.SIGUSR1); await heard.wait(); gc.collect()
print(next(numbers), id(numbers) == place, random.random() == random.Random(7).random(), await task, colour.get())
logging.info('logged'); os.system('echo shell > file; cat file')
print(len(os.listdir('/proc/self/fd')))
""")
    assert (run.stdout.split(), run.stderr) in [
        (["0", "True", "True", "told", "red", *last], "logged\n")
        for last in (["shell", descriptors], [descriptors, "shell"])
    ]
    assert ([file.path for file in run.files], run.execution_count) == (["here/file"], 4)
    stdout_of(box, "colour.reset(token)")
    assert box.tables.page(table).rows == [[1], [2]]


def test_a_copy_is_hidden_from_the_cell(box):
    box.checkpoint()
    run = box.run(
        """
import os, psutil
try:
    while True: os.wait()
except ChildProcessError:
    print(psutil.pids() == [os.getpid()])
""",
        atomic=True,
        timeout=20,
    )
    assert (run.stdout, run.processes) == ("True\n", [])


def test_what_a_rollback_ends_is_named_and_a_success_ends_nothing(box):
    stdout_of(box, "import subprocess, threading")
    run = undo(box, f"{SLEEPER.format(101)}; {THREAD.format('own')}")
    later = " (started after the snapshot)"
    assert (run.losses, run.state_lost) == ([f"the process `sleep 101`{later}", f"the thread `own`{later}"], False)
    assert [process.is_running for process in run.processes] == [False]

    stdout_of(box, f"child = {SLEEPER.format(102)}; {THREAD.format('worker')}")
    box.commands.start("sleep 103")
    saved = box.checkpoint()
    alive = "print(child.poll(), 'worker' in str(threading.enumerate()))"
    assert box.run(alive, atomic=True).stdout == "None True\n"
    named = ["the command `sleep 103`", "the process `sleep 102`", "the thread `worker`"]
    run = undo(box)
    assert (run.losses, run.state_lost, "sleep 102" in run.to_text()) == (named, True, True)
    assert ((run := box.run(alive)).stdout, run.state_lost) == ("-9 False\n", False)
    box.rollback(saved)
    assert ((run := box.run("1")).losses, run.state_lost) == (named, True)


def test_contexts_go_back_with_a_checkpoint_and_an_atomic_cell_leaves_the_others_alone(box):
    kept, removed = box.contexts.create(), box.contexts.create()
    for context in (None, kept, removed):
        box.run("numbers = (n for n in range(9))", context=context)
    box.files.write(".local/share/jupyter/kernels/bash/kernel.json", json.dumps(BASH))
    box.run("x=5", language="bash")
    undo(box, "next(numbers)", context=kept)
    undo(box, "next(numbers)")
    assert box.run("echo $x", language="bash").stdout == "5\n"
    saved, listed = box.checkpoint(), box.contexts.list()
    for _ in range(2):
        box.contexts.remove(removed)
        box.run("1", context=box.contexts.create())
        box.run("import os; os._exit(1)", context=kept)
        box.rollback(saved)
        assert box.contexts.list() == listed
        assert box.run("1").losses == ["all variables of the context `bash`"]
        runs = [box.run("print(next(numbers))", context=context) for context in (None, kept, removed)]
        assert [(run.stdout, run.state_lost) for run in runs] == [("0\n", False)] * 3
        assert ((run := box.run('echo "[$x]"', language="bash")).stdout, run.state_lost) == ("[]\n", True)


def test_a_jupyter_client_keeps_its_widgets_and_subshells(gateway):
    with Sandbox(gateway.url, TOKEN) as box, Client(gateway, box.info().kernel_id) as client:
        opened = client.run("import ipywidgets; slider = ipywidgets.IntSlider(3)")
        comm_id = [one["content"]["comm_id"] for one in opened if one["header"]["msg_type"] == "comm_open"][-1]
        subshell = client.ask("create_subshell", channel="control")["subshell_id"]
        undo(box, "slider.close()")
        client.send("comm_msg", {"comm_id": comm_id, "data": {"method": "update", "state": {"value": 8}}})
        answer = client.run("print(slider.value)")
        assert (reply_of(answer)["status"], text_of(answer)) == ("ok", "8\n")
        assert client.ask("list_subshell", channel="control")["subshell_id"] == [subshell]


@pytest.mark.as_ordinary_user
def test_copies_never_cost_the_kernel_its_memory(new_box):
    with new_box(limits={"memory_mb": 300}) as box:
        stdout_of(box, "import numpy as np, time; small = np.ones(2**22); numbers = (n for n in range(9))")
        run = undo(box, "hog = [np.ones(2**22) for _ in range(99)]; time.sleep(30)")
        assert (run.error.name, run.state_lost) == ("OutOfMemory", False)
        # Over half of the limit. Without cgroups, a sandbox's share of the template takes another 110 MiB or so.
        assert stdout_of(box, "print(next(numbers)); del numbers, small; large = np.ones(19 * 2**20)") == "0"
        saved = box.checkpoint()
        # Each of these would take the memory twice, if a copy stayed.
        rewrite = "large += 1; time.sleep(0.3); print(large.min())"
        assert stdout_of(box, rewrite) == "2.0"
        assert box.run(rewrite, atomic=True).stdout == "3.0\n"
        undo(box, rewrite)
        assert stdout_of(box, "print(large.max())") == "3.0"
        box.rollback(saved)
        assert stdout_of(box, "print(large.max())") == "1.0"


def test_patches_to_the_standard_library_are_kept_and_break_no_snapshot(box):
    patches = """
import builtins, functools, json, os, socket, time
def blocked(*_, **__): raise RuntimeError('blocked')
socket.socket = os.listdir = os.pipe = blocked
json.dumps, time.sleep = functools.partial(json.dumps, indent=2), lambda _: None
"""
    probe = "print(socket.socket is os.listdir is blocked, repr(json.dumps([1])), time.sleep(99))"
    stdout_of(box, patches)
    checkpoint = box.checkpoint()
    stdout_of(box, "numbers = (n for n in range(9))")
    assert (checkpoint.losses, undo(box, "next(numbers); time.sleep = blocked").losses) == ([], [])
    assert stdout_of(box, probe) == "True '[\\n  1\\n]' None"
    box.rollback(checkpoint)
    with box.fork()[0] as child:
        assert stdout_of(child, probe) == stdout_of(box, probe) == "True '[\\n  1\\n]' None"


def test_a_kernel_with_no_descriptor_left_is_rolled_back_and_saved(new_box):
    with new_box(limits={"open_files": 128}) as box:
        box.files.write("data", "abc")
        assert box.run("held = []\nwhile True: held.append(open('data'))").error.name == "OSError"
        for _ in range(2):
            assert undo(box, "held.pop().read(1)").losses == []
        assert box.checkpoint().losses == []
        assert stdout_of(box, "print({one.read() for one in held})") == "{'abc'}"


def test_checkpoints_with_a_whole_stored_copy_make_way_in_the_file_store(new_box):
    with new_box(limits={"disk_mb": 8}) as box:
        rewrite = "import os, pathlib; pathlib.Path('data').write_bytes(os.urandom(7 * 2**20))"
        for number in range(3):
            stdout_of(box, f"{rewrite}; version = {number}")
            box.checkpoint(f"v{number}")
        stdout_of(box, f"{rewrite}; numbers = (n for n in range(9))")
        assert undo(box, "next(numbers)").losses == []
        assert stdout_of(box, "print(next(numbers))") == "0"
        box.rollback("v0")
        assert stdout_of(box, "print(version)") == "0"


def test_copies_are_bounded_and_serve_the_next_gateway(tmp_path, backend):
    with Site(tmp_path, backend) as site:
        site.start()
        box = site.create(limits={"processes": 12})
        site.run(box, "numbers = (n for n in range(9))")
        saved = [site.ask("POST", f"sandboxes/{box}/checkpoints")["id"]]
        for number in range(4):
            site.run(box, f"numbers = iter([{number}])")
            saved.append(site.ask("POST", f"sandboxes/{box}/checkpoints")["id"])
        assert site.run(box, "1", atomic=True)["status"] == "ok"
        wait_for(lambda: copies(site) == 3)
        site.ask("DELETE", f"checkpoints/{saved[-1]}")
        wait_for(lambda: copies(site) == 2)
        site.restart()
        # The oldest has stayed, since its stored copy lacks the generator. The next has only its stored copy.
        for checkpoint in saved[:2]:
            site.ask("POST", f"sandboxes/{box}/rollback", checkpoint=checkpoint)
            assert ((run := site.run(box, "print(next(numbers))"))["stdout"], run["state_lost"]) == ("0\n", False)


def test_the_next_gateway_finishes_a_rollback(tmp_path, backend):
    with Site(tmp_path, backend) as site:
        site.start()
        box = site.create()
        site.run(box, "numbers = (n for n in range(9)); open('file', 'w').write('old' * 10**6)")
        saved = site.ask("POST", f"sandboxes/{box}/checkpoints")["id"]
        site.run(box, "open('file', 'w').write('new'); next(numbers)")
        (kernel,) = (one for one in forks(site) if one.num_threads() > 1)
        named = f'"rolling_back_to":"{saved}"'.encode()
        with ThreadPoolExecutor() as pool, stopped(kernel.parent()):
            pool.submit(site.ask, "POST", f"sandboxes/{box}/rollback", checkpoint=saved)
            wait_for(lambda: any(named in file.read_bytes() for file in site.kept.glob("*-wal")))
            site.stop()
        site.start()
        run = site.run(box, "print(next(numbers), open('file').read(3))")
        assert run["stdout"] == "0 old\n"
