"""The store's file: its versions, damage to it, and a disk that is full."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import sqlite3
import threading

import httpx
import psutil
import pytest

from firecell import BackendUnavailable, DiskFull, FirecellError
from firecell._backends.supervision.handover import take_over
from firecell._snapshots import pending
from firecell._store.store import open_store
from firecell_guest._wire import handover
from support import firecell, wait_for
from support.releases import RELEASES, unpack
from support.restart import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, "process") as site:
        yield site


def sql(kept, statement):
    with contextlib.closing(sqlite3.connect(kept / "store.sqlite3")) as connection, connection:
        return connection.execute(statement).fetchall()


def contents_of(data_dir):
    async def read():
        async with open_store(data_dir, "http://test") as store:
            return store.contents()

    return asyncio.run(read())


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda kept: sql(kept, "PRAGMA user_version = 99"), "a later firecell wrote it, in version 99"),
        (lambda kept: sql(kept, "PRAGMA user_version = 1"), "an unreleased firecell wrote it, in version 1"),
        (lambda kept: sql(kept, "UPDATE checkpoints SET facts = '{'"), "a row is damaged"),
        (lambda kept: sql(kept, "DROP TABLE checkpoints"), "no such table"),
        (lambda kept: (kept / "store.sqlite3").write_text("x" * 5000), "not a database"),
        (lambda kept: (kept / "store.sqlite3").write_text(""), "missing or empty"),
        (lambda kept: (kept / "store.sqlite3").unlink(), "missing or empty"),
    ],
)
def test_a_store_that_cannot_be_read_is_refused_and_left_as_it_is(tmp_path, damage, reason):
    def files():
        return {path: path.read_bytes() for path in kept.rglob("*") if path.is_file() and path.name != "gateway.lock"}

    unpack(RELEASES[0] / "store.tar.xz", tmp_path)
    # Opening it moves its log into the main file.
    assert contents_of(tmp_path).checkpoints
    damage(kept := tmp_path / "kept")
    before = files()
    with pytest.raises(FirecellError, match=reason):
        contents_of(tmp_path)
    assert files() == before


def test_an_unexpected_error_in_a_write_is_reported_and_the_store_catches_up(tmp_path, caplog):
    def put(database, reason):
        database.change("end", ("INSERT INTO ended_sandboxes (id, reason) VALUES ('sb', ?)", [reason]))

    async def scenario():
        async with asyncio.timeout(20), open_store(tmp_path, "http://test") as store:
            # SQLite's module refuses it with an error that is not one of its own.
            put(database := store.database, "\ud800")
            database.change("other", ("INSERT INTO ended_sandboxes (id, reason) VALUES ('other', 'kept')", []))
            with pytest.raises(DiskFull, match="UnicodeEncodeError"):
                await database.synced()
            assert database.is_behind
            put(database, "mended")
            await database.synced()
            assert not database.is_behind

    asyncio.run(scenario())
    assert sql(tmp_path / "kept", "SELECT id, reason FROM ended_sandboxes") == [("sb", "mended"), ("other", "kept")]
    assert "Traceback" in caplog.text


def test_on_a_full_disk_cells_run_and_the_store_catches_up(site):
    site.start()
    # While it has a reader, SQLite's log can only grow.
    reader = sqlite3.connect(site.kept / "store.sqlite3", isolation_level=None)
    box, paused = site.create(), site.create()
    reader.executescript("BEGIN; SELECT * FROM sandboxes")
    site.ask("POST", f"sandboxes/{paused}/pause")
    while (site.kept / "store.sqlite3-wal").stat().st_size < 500_000:
        site.ask("PATCH", f"sandboxes/{box}", ttl=600)
    process = psutil.Process(site.gateway.process.pid)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    # To the gateway, it is as if the store's log, its largest file, could not grow.
    process.rlimit(resource.RLIMIT_FSIZE, ((site.kept / "store.sqlite3-wal").stat().st_size, limits[1]))
    run = site.run(box, "x = 1; print(x)")
    for route in (f"{box}/pause", f"{box}/checkpoints", f"{paused}/resume"):
        assert "store.sqlite3" in site.ask("POST", f"sandboxes/{route}", 507)["detail"]
    assert "a crash would lose" in site.gateway.log.read_text()
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    reader.close()
    wait_for(lambda: sql(site.kept, "SELECT * FROM executions"))
    site.restart()
    assert (site.states(), site.ask("GET", "checkpoints")) == ({box: "running", paused: "paused"}, [])
    assert (site.outcome(box, run["id"]), site.value(box, "x"), site.value(paused, "2")) == (run, "1", "2")


def test_a_store_that_fell_behind_runs_no_cell_twice_and_keeps_no_orphan(site):
    site.start()
    box, orphan = site.create(), site.create()
    site.run(box, "runs = []")
    site.run(box, "runs.append(1)")
    site.run(box, "runs.append(2)")
    site.stop()
    sql(site.kept, f"DELETE FROM sandboxes WHERE id = '{orphan}'")
    sql(site.kept, "DELETE FROM executions WHERE number = 2")
    waiting = "json_set(facts, '$.status', 'waiting', '$.options', json('{}'))"
    sql(site.kept, f"UPDATE executions SET facts = {waiting} WHERE number = 1")

    for column, other, reason in (("backend", "'other'", "--backend other"), ("agent_version", 99, "version 99")):
        ((value,),) = sql(site.kept, f"SELECT quote({column}) FROM sandboxes")
        sql(site.kept, f"UPDATE sandboxes SET {column} = {other}")
        arguments = ("--port=0", "--backend=process", f"--data-dir={site.kept.parent}")
        refusal = firecell("serve", *arguments, cwd=site.folder)
        assert (refusal.returncode, reason in refusal.stderr, "Traceback" in refusal.stderr) == (3, True, False)
        sql(site.kept, f"UPDATE sandboxes SET {column} = {value}")

    site.start()
    _, doubtful = site.ask("GET", f"sandboxes/{box}/executions")
    assert site.outcome(box, doubtful["id"])["error"]["name"] == "GatewayRestarted"
    assert site.value(box, "runs") == "[1, 2]"
    assert [path.name.partition("-")[0] for path in site.folder.glob("data/run/*/doors/*")] == [box]


def test_a_store_that_lost_its_log_or_its_past_costs_no_snapshot(site):
    store = site.kept / "store.sqlite3"
    (config := site.folder / "firecell.toml").write_text("capacity.frozen_for = 0")
    site.start(f"--config={config}")
    box = site.create()
    site.run(box, "x = 1")
    first = site.ask("POST", f"sandboxes/{box}/checkpoints")
    older = store.read_bytes()
    second = site.ask("POST", f"sandboxes/{box}/checkpoints")
    site.ask("POST", f"sandboxes/{box}/pause")
    wait_for(lambda: not site.ask("GET", f"sandboxes/{box}")["is_frozen"])
    site.stop()
    newer = store.read_bytes()

    def start_with(content):
        for path in site.kept.glob("store.sqlite3-*"):
            path.unlink()
        store.write_bytes(content)
        site.start()
        return site.ask("GET", "checkpoints"), site.states(), len(list(site.kept.glob("unclaimed/*")))

    assert start_with(older) == ([first], {}, 2)
    assert second["id"] in site.gateway.log.read_text()
    site.stop()
    assert start_with(newer) == ([first, second], {box: "paused"}, 0)
    assert site.value(box, "x") == "1"
    site.stop(signal.SIGTERM)
    assert start_with(older) == ([first], {}, 1)
    os.utime(site.kept / "unclaimed" / second["id"], (0, 0))
    site.restart()
    assert list(site.kept.glob("unclaimed/*")) == []


# The gateway kills itself at the step that the file `step` names.
CRASHES = """
import os, pathlib, shutil, signal
from firecell._store.database import SqliteDriver

def crash_at(step):
    if pathlib.Path(__file__).with_name("step").read_text() == step:
        os.kill(os.getpid(), signal.SIGKILL)

def commit(self, statements, must_sync, real=SqliteDriver.commit):
    must_sync and crash_at("before the commit")
    real(self, statements, must_sync)
    must_sync and crash_at("after the commit")

def rmtree(path, real=shutil.rmtree, **options):
    "/kept/snapshots/" in str(path) and not str(path).endswith(".partial") and crash_at("before the removal")
    real(path, **options)

SqliteDriver.commit, shutil.rmtree = commit, rmtree
"""


def test_a_crash_leaves_no_snapshot_that_has_no_row(site):
    def crash(step, method, path):
        (site.folder / "step").write_text(step)
        with contextlib.suppress(httpx.TransportError):
            site.http.request(method, f"/v1/{path}")
        assert site.gateway.process.wait(60) == -signal.SIGKILL
        site.stop()
        left = len(list(site.kept.glob("snapshots/*/manifest.json")))
        start()
        assert list(site.kept.glob("unclaimed/*")) == []
        return left, len(list(site.kept.glob("snapshots/*")))

    def start():
        (site.folder / "step").write_text("")
        site.start(env={"PYTHONPATH": str(site.folder)})

    (site.folder / "sitecustomize.py").write_text(CRASHES)
    start()
    box = site.create()
    assert crash("before the commit", "POST", f"sandboxes/{box}/checkpoints") == (1, 0)
    assert crash("after the commit", "POST", f"sandboxes/{box}/checkpoints") == (1, 1)
    (folder,) = site.kept.glob("snapshots/*")
    # Clients can see it from now on, so an older store would have to set it aside.
    assert not pending.is_marked(folder)
    assert crash("before the removal", "DELETE", f"checkpoints/{folder.name}") == (1, 0)
    site.ask("POST", f"sandboxes/{box}/pause", keep_memory=False)
    site.stop()
    start()
    assert crash("before the removal", "DELETE", f"sandboxes/{box}") == (1, 0)


def test_a_later_shim_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "run/later").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "run/later")
    heard = []

    def greet():
        with listener.accept()[0] as caller:
            handover.send(caller, {"version": handover.VERSION + 1})
            heard.append(handover.receive(caller))

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(handover.SOCKET)
        listener.listen()
        (shim := threading.Thread(target=greet)).start()
        with pytest.raises(BackendUnavailable, match="left running by a later firecell"):
            take_over(tmp_path)
        shim.join()
    assert heard == [({}, [])]


def test_snapshots_leave_half_of_the_room_and_a_full_disk_is_not_healthy(site):
    # The gateway takes the disk's free MiB from a file.
    (free := site.folder / "free").write_text("8")
    (site.folder / "sitecustomize.py").write_text(f"""if True:
        import os
        def statvfs(path, real=os.statvfs):
            free = int(open({str(free)!r}).read())
            return os.statvfs_result((2**20, 2**20, 100, free, free, *real(path)[5:]))
        os.statvfs = statvfs
    """)
    site.start(env={"PYTHONPATH": str(site.folder)})
    box = site.create()
    site.run(box, "import os; x = os.urandom(5 * 2**20)")
    site.ask("POST", f"sandboxes/{box}/checkpoints")
    assert "half of the room" in site.ask("POST", f"sandboxes/{box}/checkpoints", 507)["detail"]
    assert site.http.get("/healthz").json()["status"] == "ok"
    free.write_text("0")
    health = site.http.get("/healthz")
    assert (health.status_code, health.json()["status"]) == (503, "disk-full")
