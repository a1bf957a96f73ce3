"""Checkpoints, atomic cells, forks and pauses, as every backend must keep them."""

import asyncio
import io
import json
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell import (
    AsyncSandbox,
    CheckpointNotFound,
    EndEvent,
    FirecellError,
    InvalidRequest,
    Sandbox,
    SandboxNotFound,
    TableNotFound,
)
from support import file_exists, stdout_of, wait_for, wait_for_change
from support.jupyter import Client, text_of

DRAW = "import random, uuid, numpy as np; print(random.random(), np.random.rand(), uuid.uuid4())"


def set_state(box, value):
    stdout_of(box, f"x = {value!r}; open('x.txt', 'w').write(x)")


def state_of(box):
    return stdout_of(box, "print(x)"), box.files.read("x.txt").decode()


def test_a_checkpoint_is_returned_to_started_from_exported_and_deleted(where, tmp_path):
    with Sandbox(**where, env={"REGION": "North"}, limits={"memory_mb": 2048}, ttl=600) as box:
        set_state(box, "a")
        first, before = box.checkpoint("loaded"), box.info()
        set_state(box, "b")
        second = box.checkpoint()
        box.files.write("later.txt", "later")
        assert box.checkpoints.list() == [first, second]
        assert (first.name, first.sandbox_id, first.lost_variables) == ("loaded", box.id, [])
        box.rollback("loaded")
        run = box.run("print(x)")
        assert (run.stdout, run.execution_count, run.files, run.state_lost) == ("a\n", 2, [], False)
        assert (box.info(), file_exists(box, "later.txt")) == (before, False)
        box.rollback(second)
        assert state_of(box) == ("b", "b")
    with Sandbox(**where, checkpoint=first, env={"YEAR": "2024"}) as copy:
        assert state_of(copy) == ("a", "a")
        copy.restart()
        assert stdout_of(copy, "import os; print(os.environ['REGION'], os.environ['YEAR'])") == "North 2024"
        with pytest.raises(CheckpointNotFound, match=first.id):
            copy.rollback(first)
        assert first in copy.checkpoints.list(of_all=True)
    box.checkpoints.export("loaded", tmp_path / "home.tar")
    with tarfile.open(tmp_path / "home.tar") as archive:
        assert archive.extractfile("x.txt").read() == b"a"
    box.checkpoints.delete("loaded")
    box.checkpoints.delete(second.id)
    assert box.checkpoints.list() == []
    with pytest.raises(CheckpointNotFound):
        Sandbox(**where, checkpoint=first)


def test_an_atomic_cell_that_fails_in_any_way_leaves_nothing(box):
    set_state(box, "kept")
    damage = "import os; x = 'lost'; y = 1; os.remove('x.txt'); open('new', 'w').close(); print('seen', flush=True)\n"
    endings = {
        "1 / 0": "error",
        "while True: pass": "timeout",
        "import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass": "timeout",
        "import time; time.sleep(0.3); os._exit(3)": "died",
    }
    for ending, status in endings.items():
        run = box.run(damage + ending, atomic=True, timeout=1.5 if status == "timeout" else None)
        assert (run.status, run.rolled_back, run.stdout) == (status, True, "seen\n")
        assert (run.files, run.state_lost, "are lost" in run.error.message) == ([], False, False)
        after = box.run("print(x, 'y' in globals())")
        assert (after.stdout, after.state_lost, after.files) == ("kept False\n", False, [])
        assert [entry.path for entry in box.files.list()] == ["x.txt"]
    assert "rolled back" in run.to_text()


def test_an_atomic_cell_that_runs_out_of_memory_is_rolled_back(new_box):
    with new_box(limits={"memory_mb": 256}) as box:
        set_state(box, "kept")
        run = box.run("x = bytearray(b'x') * 2**30", atomic=True)
        assert (run.error.name, run.rolled_back, state_of(box)) == ("OutOfMemory", True, ("kept", "kept"))


def test_an_atomic_cell_that_succeeds_stays_and_those_behind_a_failure_see_the_old_state(any_box):
    run = any_box.run("x = 1; open('made', 'w').close()", atomic=True)
    assert (run.status, run.rolled_back, [change.path for change in run.files]) == ("ok", False, ["made"])
    failing = any_box.submit("import pandas as pd; x = 2; display(pd.DataFrame({'a': [1]})); 1 / 0", atomic=True)
    assert stdout_of(any_box, "print(x)") == "1"
    *_, end = any_box.executions.follow(failing.id)
    assert isinstance(end, EndEvent)
    table = end.execution.results[0].table
    assert (end.execution.rolled_back, table.rows, table.handle) == (True, [[1]], None)


def test_an_upload_during_an_atomic_cell_is_not_undone_with_it(box):
    cell = box.submit("open('begun', 'w').close()\nimport time; time.sleep(60)", atomic=True)
    wait_for(lambda: file_exists(box, "begun"))
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(box.files.write, "sent.txt", "sent")
        time.sleep(0.2)
        box.interrupt()
        upload.result()
    run = box.executions.get(cell.id)
    assert (run.status, run.rolled_back) == ("interrupted", True)
    assert [entry.path for entry in box.files.list()] == ["sent.txt"]


def test_a_restart_during_an_atomic_cell_undoes_its_files_and_still_restarts(box):
    set_state(box, "kept")
    cell = box.submit("open('begun', 'w').close()\nimport time; time.sleep(60)", atomic=True)
    wait_for(lambda: file_exists(box, "begun"))
    box.restart()
    assert box.executions.get(cell.id).rolled_back
    assert (box.variables(), [entry.path for entry in box.files.list()]) == ([], ["x.txt"])


def test_children_are_independent_and_the_parent_runs_on(where):
    with Sandbox(**where, metadata={"team": "a"}, ttl=600) as parent:
        set_state(parent, "parent")
        stdout_of(parent, DRAW)
        with (children := parent.fork(2))[0] as first, children[1] as second:
            assert first.run("x").files == []
            set_state(first, "first")
            family = [parent, first, second]
            assert [state_of(one)[1] for one in family] == ["parent", "first", "parent"]
            assert [state_of(one)[0] for one in family] == ["parent", "first", "parent"]
            assert len({number for one in family for number in stdout_of(one, DRAW).split()}) == 9
            assert len({one.info().kernel_id for one in family}) == 3
            assert stdout_of(second, "import socket; print(socket.gethostname())") == second.id
            assert (second.info().metadata, second.info().expires_at is None) == ({"team": "a"}, False)
            parent.close()
            assert state_of(second) == ("parent", "parent")


def test_a_seeded_generator_goes_on_alike_in_every_child(box):
    stdout_of(box, "import random, numpy as np; np.random.seed(7); own = np.random.default_rng(); random.seed(1)")
    stdout_of(box, "random.seed(); from random import random as draw")
    with box.fork()[0] as child:
        code = "print(np.random.rand(), own.random(), draw())"
        (*same, mine), (*also, theirs) = stdout_of(box, code).split(), stdout_of(child, code).split()
    assert (same == also, mine == theirs) == (True, False)


def test_rollback_and_resume_keep_the_generators(box):
    box.checkpoint("start")
    drawn = stdout_of(box, DRAW).split()
    box.rollback("start")
    box.pause()
    again = stdout_of(box, DRAW).split()
    assert (again[:2] == drawn[:2], again[2] == drawn[2]) == (True, False)
    box.checkpoints.delete("start")


def test_a_paused_sandbox_is_woken_by_what_needs_it_and_by_nothing_else(any_box, tmp_path):
    set_state(any_box, "a")
    kernel_id = any_box.info().kernel_id
    with pytest.raises(InvalidRequest, match="not paused"):
        any_box.export(tmp_path / "home.tar")
    assert any_box.pause().state == any_box.pause().state == "paused"
    any_box.notebook(), any_box.executions.list(), any_box.interrupt(), any_box.export(tmp_path / "home.tar")
    assert any_box.info().state == "paused"
    with tarfile.open(tmp_path / "home.tar") as archive:
        assert archive.extractfile("x.txt").read() == b"a"
    for wake in (any_box.resume, any_box.variables, any_box.files.list):
        any_box.pause()
        wake()
        assert (any_box.info().state, any_box.info().kernel_id) == ("running", kernel_id)
    run = any_box.run("print(x)")
    assert (run.stdout, run.state_lost, run.files, run.execution_count) == ("a\n", False, [], 2)


def test_the_ttl_stands_still_in_a_pause(box):
    box.pause()
    box.set_ttl(0.5)
    time.sleep(0.7)
    assert box.info().expires_at is None
    assert box.resume().expires_at is not None

    def has_ended():
        try:
            box.info()
        except SandboxNotFound as error:
            return "ttl" in str(error)

    wait_for(has_ended)


def test_an_idle_sandbox_pauses_though_it_is_watched_and_a_busy_one_does_not(new_box):
    with new_box(pause_after=0.3) as box:
        for value in "ab":
            cell = box.submit(f"import time; x = {value!r}; time.sleep(0.6)")
            wait_for(lambda: box.info().state == "running")
            assert box.executions.get(cell.id).status == "ok"
            wait_for(lambda: box.info().state == "paused")
        assert stdout_of(box, "print(x)") == "b"


def test_a_jupyter_client_carries_on(gateway):
    with gateway.sandbox() as box, Client(gateway, box.info().kernel_id) as client:
        running = client.start("import time; time.sleep(0.5); x = 1; open('theirs', 'w').close()")
        checkpoint = box.checkpoint()
        assert client.until("execute_reply", running)["content"]["status"] == "ok"
        box.pause()
        assert text_of(client.run("x += 1; print(x)")) == "2\n"
        box.rollback(checkpoint)
        assert text_of(client.run("print(x)")) == "1\n"
        assert box.run("x").files == []
        states = {one["content"].get("execution_state") for one in client.seen}
        assert states.isdisjoint({"restarting", "dead"})
        box.checkpoints.delete(checkpoint)


def test_the_notebook_runs_only_the_cells_that_count(box):
    box.run("a = 1")
    first = box.checkpoint()
    box.run("b = 1")
    second = box.checkpoint()
    box.run("import os; os._exit(1)")
    box.rollback(first)
    run = box.run("c = 1")
    box.rollback(second)
    box.run("d = 1 / 0", atomic=True)
    box.run("e = 1")
    cells = json.loads(box.notebook())["cells"]
    assert [cell["source"] for cell in cells if cell["cell_type"] == "code"] == ["a = 1", "b = 1", "e = 1"]
    assert (len(cells), run.state_lost) == (6, False)


def test_a_death_before_a_pause_is_still_told(box):
    code = """
import os, threading, time
def die_when_told():
    while not os.path.exists('x'): time.sleep(0.01)
    os._exit(1)
threading.Thread(target=die_when_told).start()
"""
    stdout_of(box, code)
    box.files.write("x", "")
    time.sleep(2)
    box.pause()
    assert box.run("1").state_lost
    assert box.files.read("x") == b""


def test_table_handles_survive_as_the_abilities_say(box):
    table = box.run("import pandas as pd; pd.DataFrame({'a': [1, 2]})").results[0].table
    assert box.run("1", atomic=True).status == "ok"
    assert box.tables.page(table).rows == [[1], [2]]
    box.pause()
    assert box.tables.page(table).rows == [[1], [2]]
    with box.fork()[0] as child:
        if "table_handles" in box.info().abilities.keeps:
            assert child.tables.page(table).rows == [[1], [2]]
        else:
            with pytest.raises(TableNotFound, match="display it again"):
                child.tables.page(table)


def test_memory_and_files_are_of_one_instant(box):
    writer = """
import os, subprocess, sys, threading, time
os.mkdir('between')
for number in range(300): open(f'between/{number}', 'w').close()
def count(first, last):
    for number in range(1, 10**9):
        for name in (first, last):
            with open(name + '.new', 'w') as file: file.write(str(number))
            os.replace(name + '.new', name)
        globals()['counted'] = number
import inspect
_ = subprocess.Popen([sys.executable, '-c', f"import os\\n{inspect.getsource(count)}count('a', 'z')"]).pid
threading.Thread(target=count, args=('a2', 'z2'), daemon=True).start()
while not (os.path.exists('z') and os.path.exists('z2')): time.sleep(0.01)
"""
    stdout_of(box, writer)
    look = "print(counted, *(open(name).read() for name in ('a2', 'z2', 'a', 'z')))"
    with box.fork(accept_loss=True)[0] as child:
        if "threads" in box.info().abilities.keeps:
            wait_for_change(child, "z")
        else:
            counted, a2, z2, a, z = map(int, stdout_of(child, look).split())
            assert (a - z in (0, 1), a2 - z2 in (0, 1), z2 - counted in (0, 1)) == (True, True, True)
    for name in ("z", "z2"):
        wait_for_change(box, name)


def test_operations_at_once_and_a_transfer_under_way_all_come_through(box):
    class Slow(io.RawIOBase):
        pieces = 5

        def read(self, _):
            begun.set()
            time.sleep(0.1)
            self.pieces -= 1
            return b"piece" if self.pieces >= 0 else b""

    begun = threading.Event()
    set_state(box, "a")
    with ThreadPoolExecutor(8) as pool:
        upload = pool.submit(box.files.write, "slow", Slow())
        begun.wait()
        calls = [box.pause, box.resume, box.checkpoint, box.fork, box.pause, box.files.list, lambda: state_of(box)]
        *_, checkpoint, (child,), _, _, state = [done.result() for done in [upload, *map(pool.submit, calls)]]
    with child:
        assert state == state_of(child) == state_of(box) == ("a", "a")
    assert box.files.read("slow") == b"piece" * 5
    box.checkpoints.delete(checkpoint)


@pytest.mark.parametrize("operation", ["pause", "fork", "resume", "rollback"])
def test_destroy_in_the_middle_of_an_operation_ends_both(gateway, operation):
    box = gateway.sandbox()
    set_state(box, "a")
    checkpoint = box.checkpoint() if operation == "rollback" else None
    if operation == "resume":
        box.pause()
    with ThreadPoolExecutor() as pool:
        work = pool.submit(getattr(box, operation), *filter(None, [checkpoint]))
        time.sleep(0.03)
        box.close()
        assert isinstance(work.exception(), FirecellError | None)
    for child in work.result() if operation == "fork" and not work.exception() else ():
        child.close()
    if checkpoint:
        box.checkpoints.delete(checkpoint)
    assert box.id not in [one["id"] for one in gateway.http.get("/v1/sandboxes").json()]
    assert list(gateway.data_dir.rglob("*.partial")) == []


def test_the_async_interface_does_the_same(where, tmp_path):
    async def scenario():
        async with AsyncSandbox(**where) as box:
            await box.run("x = 1")
            checkpoint = await box.checkpoint("one")
            assert (await box.run("x = 2; 1 / 0", atomic=True)).rolled_back
            await box.run("x = 3")
            await box.pause()
            await box.export(tmp_path / "paused.tar")
            await box.rollback("one")
            assert (await box.resume()).state == "running"
            async with (await box.fork())[0] as child:
                assert (await child.run("print(x)")).stdout == "1\n"
            assert await box.checkpoints.list() == [checkpoint]
            await box.checkpoints.export(checkpoint, tmp_path / "one.tar")
            await box.checkpoints.delete(checkpoint)

    asyncio.run(scenario())
    assert all(map(tarfile.is_tarfile, [tmp_path / "paused.tar", tmp_path / "one.tar"]))


def test_the_routes_need_no_body_and_name_what_is_wrong(gateway, backend):
    http = gateway.http
    described = http.get("/v1/backend").json()
    assert (described["name"], described["abilities"]["keeps"][:2]) == (backend, ["files", "variables"])
    with gateway.sandbox() as box:
        path = f"/v1/sandboxes/{box.id}"
        forked, taken = http.post(f"{path}/fork"), http.post(f"{path}/checkpoints")
        assert (forked.status_code, len(forked.json()), taken.status_code) == (201, 1, 201)
        http.delete(f"/v1/sandboxes/{forked.json()[0]['id']}")
        assert [http.get(taken.headers["Location"]).json()] == http.get(f"{path}/checkpoints").json()
        assert [http.post(f"{path}/{verb}").json()["state"] for verb in ("pause", "resume")] == ["paused", "running"]
        for route, body, status, named in [
            (f"{path}/fork", {"count": 0}, 400, "count"),
            (f"{path}/fork", {"count": 65}, 400, "count"),
            (f"{path}/rollback", {}, 400, "checkpoint"),
            (f"{path}/rollback", {"checkpoint": "../x"}, 404, "../x"),
            (f"{path}/checkpoints", {"name": ""}, 400, "name"),
            (f"{path}/executions", {"code": "1", "accept_loss": True}, 400, "atomic"),
            ("/v1/sandboxes", {"checkpoint": taken.json()["id"], "limits": {"cpus": 1}}, 400, "limits"),
            ("/v1/sandboxes", {"pause_after": 0}, 400, "pause_after"),
        ]:
            refusal = http.post(route, json=body)
            assert (refusal.status_code, named in refusal.json()["detail"]) == (status, True)
        assert [http.delete(taken.headers["Location"]).status_code for _ in range(2)] == [204, 404]
