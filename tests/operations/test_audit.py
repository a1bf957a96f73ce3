"""The processes that a cell started, and the audit trail: what it keeps, for whom, and for how long."""

import asyncio
import contextlib
import datetime
import json
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import AsyncAudit, Audit, AuditEntry, FirecellError, Forbidden, Keys, Sandbox, SandboxNotFound
from firecell._audit.masking import Masker
from firecell._audit.store import AuditRow, SqliteAuditStore
from firecell._audit.trail import FILE_NAME, AuditTrail
from firecell._config.audit import AuditConfig
from firecell._models.audit import AuditQuery
from support import TOKEN, file_exists, firecell, wait_for
from support.hooks import executions, write_config
from support.jupyter import Client

pytestmark = pytest.mark.on_newest_python

# It is refused by name, so nothing is looked up or dialled.
REFUSED_REQUEST = """
import contextlib, urllib.request
with contextlib.suppress(OSError):
    urllib.request.urlopen('http://refused.invalid/')
"""


def commands(run):
    return [process.command for process in run.processes]


def test_a_cell_says_which_processes_it_started(box):
    run = box.run(
        "import os, subprocess\n"
        "subprocess.run(['true', 'by subprocess'])\n"
        "os.system('true by system')\n"
        "os.waitpid(os.posix_spawnp('true', ['true', 'by spawn'], {}), 0)\n"
        "!true by magic\n"
        "if not (fork := os.fork()): os._exit(0)\n"
        "os.waitpid(fork, 0)\n"
        "lasting = subprocess.Popen(['sleep', '60'])\n"
        "print(lasting.pid)"
    )
    last_words = [command[-1] if command else None for command in commands(run)]
    assert last_words == ["by subprocess", "true by system", "by spawn", "true by magic", None, "60"]
    assert [process.pid for process in run.processes if process.is_running] == [int(run.stdout)]
    assert box.run("1").processes == []

    # As on a busy host, the agent first sees a shell when it has ended. `popen` leaves one unreaped.
    run = box.run("import ctypes, time; os.system('true'); ctypes.CDLL(None).popen(b'true', b'r'); time.sleep(0.1)")
    # If the first shell was seen alive, the second is known to be another.
    assert commands(run)[0] == ["sh", "-c", "true"]
    assert ["sh"] not in commands(run) or run.processes[0].pid

    # Python has no part in starting these two.
    run = box.run("import ctypes; ctypes.CDLL(None).system(b'sleep 0.51; sleep 61 &'); import time; time.sleep(0.3)")
    assert [command for command in commands(run) if command[0] == "sleep"] == [["sleep", "0.51"], ["sleep", "61"]]

    run = box.run("subprocess.run(['true', 'x' * 100_000]); os._exit(1)")
    assert (run.status, commands(run)) == ("died", [["true", "x" * 1996 + "…"]])

    run = box.run("import os\nfor _ in range(203): os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)")
    assert (len(run.processes), run.processes_omitted) == (200, 3)


def test_a_shell_that_is_seen_before_it_has_its_own_command_line_is_listed_once(box):
    # To hand so much on takes a shell long enough to be caught at it.
    box.run("import os; os.environ.update({f'PADDING_{n}': 'x' * 100 for n in range(5000)})")
    for _ in range(3):
        run = box.run("for n in range(50): os.system(f'true {n}')")
        assert [command[-1:] for command in commands(run)] == [[f"true {n}"] for n in range(50)]


def test_the_trail_tells_a_sandboxs_story_after_it_is_gone(where):
    with Sandbox(**where, env={"PASSWORD": "kept-out"}, metadata={"job": "7"}) as box:
        box.files.write("in.txt", "12345")
        code = f"{REFUSED_REQUEST}import os; os.system('cp in.txt out.txt'); print('printed' + '-only'); 1 / 0"
        run = box.run(code)
        box.files.read("out.txt")
        box.set_ttl(500)
        box.files.delete("in.txt")
    created, upload, cell, download, policy, delete, ended = entries = box.audit()
    assert " ".join(entry.event for entry in entries) == "created upload execution download policy delete ended"
    assert (created.details["env"], created.details["metadata"]) == (["PASSWORD"], {"job": "7"})
    assert (upload.details, download.details) == ({"path": "in.txt", "bytes": 5}, {"path": "out.txt", "bytes": 5})
    assert (cell.execution_id, cell.code, cell.status, cell.error) == (run.id, code, "error", "ZeroDivisionError")
    assert (cell.files, cell.processes, cell.network) == (run.files, run.processes, run.network)
    assert (cell.files[0].path, cell.processes[0].command[-1]) == ("out.txt", "cp in.txt out.txt")
    assert (cell.network[0].host, cell.network[0].outcome) == ("refused.invalid", "refused")
    assert (policy.details, delete.details["path"]) == ({"ttl": 500}, "in.txt")
    assert ended.details == {"reason": "it was destroyed"}
    assert {entry.caller.protocol for entry in entries} == {"v1" if "url" in where else "embedded"}
    assert not any(text in repr(entries) for text in ("kept-out", "printed-only"))


@pytest.fixture(scope="module")
def story(gateway):
    """A tenant's sandbox that Jupyter used, that was forked, and that has expired."""
    key = Keys(gateway.url, TOKEN).create("audited")
    box = Sandbox(gateway.url, key.token)
    with Client(gateway, box.info().kernel_id, token=key.token) as client:
        client.run(
            f"{REFUSED_REQUEST}import os; os.system('true \x1b[2J'); open('a\\x9b\\n.txt', 'w').close() # \u202e"
        )
    box.fork()[0].close()
    with pytest.raises(Forbidden):
        Sandbox.connect(box.id, gateway.url, box.tokens.create().token).audit()
    box.set_ttl(0.01)
    wait_for(lambda: box.audit()[-1].event == "ended")
    return key, box


def test_a_jupyter_cell_is_on_record_like_any_other(story):
    key, box = story
    (cell,) = executions(box)
    assert (cell.status, cell.caller.key, cell.caller.protocol) == ("ok", key.id, "jupyter")
    assert (cell.files[0].change, cell.processes[0].command[0]) == ("created", "sh")
    assert cell.network[0].host == "refused.invalid"
    assert (box.audit()[-1].caller, box.audit()[-1].details) == (None, {"reason": "its ttl expired"})


def test_a_tenant_reads_its_own_trail_in_pages_and_no_others(gateway, story):
    key, box = story
    own = list(Audit(gateway.url, key.token).entries())
    assert {entry.tenant for entry in own} == {"audited"}
    assert [entry.details.get("forked_from") for entry in own if entry.event == "created"] == [None, box.id]

    numbers, after = [], 0
    while after is not None:
        page = gateway.http.get(f"/v1/sandboxes/{box.id}/audit", params={"after": after, "limit": 2}).json()
        assert 1 <= len(page["entries"]) <= 2
        numbers, after = numbers + [entry["number"] for entry in page["entries"]], page["next"]
    assert numbers == [entry.number for entry in own if entry.sandbox_id == box.id]
    assert list(Audit(gateway.url, key.token).entries(box.id, after=numbers[-1])) == []

    async def read(*named):
        return [entry async for entry in AsyncAudit(gateway.url, stranger).entries(*named)]

    stranger = Keys(gateway.url, TOKEN).create("unaudited").token
    assert asyncio.run(read()) == []
    with pytest.raises(SandboxNotFound):
        asyncio.run(read(box.id))


def test_the_command_shows_it_without_letting_a_guest_drive_the_terminal(gateway, story, tmp_path):
    key, box = story
    shown = firecell("audit", box.id, f"--data-dir={gateway.data_dir}", cwd=tmp_path).stdout
    assert all(line.isprintable() for line in shown.split("\n"))
    for text in (r"# \u202e", r"true \x1b[2J", "file created: a", "host refused: refused.invalid:80", key.id):
        assert text in shown
    environment = {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": key.token}
    lines = firecell("audit", box.id, "--json", cwd=tmp_path, env=environment).stdout.splitlines()
    assert [json.loads(line)["code"] for line in lines if line.isprintable()] == [one.code for one in box.audit()]
    assert (gateway.data_dir / "audit" / FILE_NAME).stat().st_mode & 0o777 == 0o600


def test_a_required_trail_that_cannot_be_written_stops_cells_and_catches_up(new_box, tmp_path, monkeypatch):
    (tmp_path / "trail").touch()
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, "[audit]\npath = 'trail/db'\nrequired = true")))
    with new_box() as box:
        assert "the audit trail cannot be written" in box.run("open('ran', 'w')").error.message
        assert not file_exists(box, "ran")
        (tmp_path / "trail").unlink()
        box.run("1")
        assert [entry.status for entry in executions(box)] == ["denied", "ok"]


def test_a_trail_of_a_later_version_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(FirecellError, match="a later firecell wrote it, in version 2"):
        asyncio.run(AuditTrail(AuditConfig(), Masker(), tmp_path).open())
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_an_entry_that_cannot_be_encoded_costs_its_batch_no_other(tmp_path, caplog):
    async def scenario():
        trail, now = AuditTrail(AuditConfig(), Masker(), tmp_path), datetime.datetime.now(datetime.UTC)
        for key, details in (("first", {}), ("odd", {"value": object()}), ("last", {})):
            trail.put(key, AuditEntry(at=now, sandbox_id=key, tenant="t", event="policy", details=details))
        is_written = await trail.written()
        page = await trail.page(None, None, AuditQuery())
        await trail.close()
        return is_written, [entry.sandbox_id for entry in page.entries]

    assert asyncio.run(scenario()) == (False, ["first", "last"])
    assert "missing from the audit trail" in caplog.text


def test_old_entries_are_removed_from_the_disk(tmp_path):
    async def codes(days, new=None):
        trail = AuditTrail(AuditConfig(max_age_days=days), Masker(), tmp_path)
        if new:
            now = datetime.datetime.now(datetime.UTC)
            trail.put("key", AuditEntry(at=now, sandbox_id="sb", tenant="t", event="execution", code=new))
        page = await trail.page(None, None, AuditQuery())
        await trail.close()
        return [entry.code for entry in page.entries]

    assert asyncio.run(codes(1, "old-\ud800-code")) == ["old-?-code"] == asyncio.run(codes(1))
    assert asyncio.run(codes(1e-12)) == []
    assert not any(b"old-" in path.read_bytes() for path in tmp_path.iterdir())


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.integers(0, 3000)), max_size=60))
def test_a_flood_stays_within_the_size_and_costs_a_quiet_tenant_nothing(writes):
    with contextlib.closing(SqliteAuditStore(None)) as store:
        store.put([AuditRow("quiet", "sb", "quiet", b"kept")], 3600, 10_000)
        for tenant, key, size in writes:
            store.put([AuditRow(f"{tenant}{key}", "sb", tenant, bytes(size))], 3600, 10_000)
        rows = list(store.select(None, None, 0))
        assert rows[0] == (1, b"kept")
        assert sum(len(entry) for _, entry in rows) <= 10_000
        if writes and all(write[:2] != writes[-1][:2] for write in writes[:-1]):
            assert store.get(f"{writes[-1][0]}{writes[-1][1]}") == bytes(writes[-1][2])
