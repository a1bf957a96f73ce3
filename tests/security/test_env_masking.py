"""The values of `env` stay out of the log and of what guests report, and erase nothing that the host saw."""

import datetime
import json
import logging
import shlex
from urllib.parse import quote_plus

import pytest
from e2b_code_interpreter import Sandbox as E2bSandbox
from hypothesis import given
from hypothesis import strategies as st

from firecell._cli.logs import Formatter
from firecell._config.log import LogSection
from firecell._models.audit import AuditEntry
from firecell._models.executions import FileChange, Process
from firecell._oversight.env_masking import EnvMasker, masker_of
from firecell_guest._kernel.process_reports import shortened
from support import Gateway, stdout_of
from support.e2b import pointed_at
from support.jupyter import Client
from support.network import Web, serving
from support.oversight import executions, write_config
from support.package import add_wheel
from support.restart import Site

SECRET, OTHER = "sk-live-4f9a7c21e8b3", "pw-0d6e5b1972aa"
MASK = "[masked:KEY]"
PASS_ON = "import os, subprocess; key = os.environ.get('KEY') or key; subprocess.run(['true', key])"


def masked(env, **fields):
    (masker := EnvMasker()).keep(env)
    now = datetime.datetime.now(datetime.UTC)
    return masker.entry(AuditEntry(at=now, sandbox_id="sb", tenant="t", **{"event": "execution", **fields}))


def masked_command(value, words):
    return masked({"KEY": value}, processes=[Process(command=shortened(words))]).processes[0].command


def trail_of(gateway, sandbox_id):
    return gateway.http.get(f"/v1/sandboxes/{sandbox_id}/audit").text


@given(st.text("XYZ '\"\\/\né", max_size=30), st.integers(1950, 2000), st.integers(0, 63))
def test_no_quoting_splitting_or_cut_leaves_the_start_of_a_value(middle, padding, words_before):
    value = f"QRSTUVW{middle}Z"
    quoted = [shlex.quote(value), json.dumps(value), repr(value), quote_plus(value)]
    for words in (*([one] for one in quoted), value.split(), [*value]):
        for before in ([], ["a" * padding], ["a"] * words_before):
            command = masked_command(value, [*before, *words])
            assert command[: len(before)] == shortened([*before, *words])[: len(before)]
            assert "QRST" not in "".join(command)
        assert not {*"XYZ"} & {*"".join(masked_command(value, words)).replace(MASK, "")}


def test_the_rest_of_a_command_is_kept():
    assert masked_command("open sesame", ["a", "-p=open", "sesame,b", "", "open"]) == ["a", f"-p={MASK},b", "", "open"]
    assert masked_command("short", ["echo", "short"]) == ["echo", "short"]
    assert masked_command("postgres://me:hunter2%21x@db/a", ["psql", "hunter2!x", "db"]) == ["psql", MASK, "db"]
    assert masked_command(SECRET, ["git", "https://me:pw@a.test/x"]) == ["git", "https://me:[masked]@a.test/x"]


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ("Bearer qqqInnerTok12345", "qqqInnerTok12345"),
        ("Basic YWxhZGRpbjpvcGVu==", "YWxhZGRpbjpvcGVu=="),
        (json.dumps({"client_secret": "zzzInnerSecret99", "id": 1}), "zzzInnerSecret99"),
        (json.dumps({"a": [{"b": "é, 1 & 2; 3"}]}), "é, 1 & 2; 3"),
        (json.dumps({"key": "-----\nAAAABBBBCCCC/DDDD\n-----"}), "AAAABBBBCCCC/DDDD"),
        (json.dumps({"padding": "x" * 5000, "key": SECRET}), SECRET),
        ("{'password': 'correcthorse'}", "correcthorse"),
        ("Server=db;Password=p@ss:w0rd,!;Port=1", "p@ss:w0rd,!"),
        (f"{OTHER}:{SECRET}", OTHER),
        (f"{OTHER},{SECRET}", SECRET),
        (f"https://a.test/x?key={SECRET}&b=1", SECRET),
        (f"https://{SECRET}@a.test/x", SECRET),
        (f"https://a.test/hooks/{SECRET}", SECRET),
    ],
)
def test_a_field_of_a_value_is_masked_on_its_own(value, part):
    assert masked_command(value, ["curl", part]) == ["curl", MASK]


def test_the_names_of_fields_and_the_folders_of_a_search_path_are_kept():
    assert masked_command(json.dumps({"client_secret": SECRET}), ["jq", "client_secret"]) == ["jq", "client_secret"]
    assert masked_command("/usr/local/bin:/usr/bin", ["/usr/bin/env"]) == ["/usr/bin/env"]


def test_what_the_host_names_is_kept():
    env = {"KEY": "OutOfMemory", "MORE": "its agent failed"}
    assert masked(env, status="died", error="OutOfMemory").error == "OutOfMemory"
    assert masked(env, status="error", error="OutOfMemory").error == MASK
    ended = masked(env, event="ended", details={"reason": "its agent failed: OutOfMemory"})
    assert ended.details == {"reason": f"its agent failed: {MASK}"}


def test_a_report_that_is_too_costly_to_search_is_masked_whole():
    env = {f"V{size}": "a" * size for size in range(8, 264)}
    files = [FileChange(path="a" * 4000, change="created", size=0)] * 1000
    assert {one.path for one in masked(env, files=files).files} == {"[masked]"}


def test_a_record_of_the_log_is_masked_for_its_own_sandbox_and_keeps_its_fields():
    (held := masker_of("sb1")).keep({"KEY": SECRET, "A": "sandbox ended", "B": "tenant-one", "C": "Traceback"})
    formatter = Formatter(LogSection(format="json", level="debug"), str)

    def written(sandbox):
        try:
            raise KeyError(SECRET)
        except KeyError as error:
            fields = {"sandbox": sandbox, "tenant": "tenant-one", "detail": f"it said {SECRET}"}
            record = {"name": "firecell", "msg": "sandbox ended", "fields": fields, "exc_info": (None, error, None)}
        return json.loads(formatter.format(logging.makeLogRecord(record | {"levelname": "INFO"})))

    own = written("sb1")
    assert (own["message"], own["tenant"], own["detail"]) == ("sandbox ended", "tenant-one", f"it said {MASK}")
    assert own["traceback"].startswith("Traceback")
    assert own["traceback"].endswith(f"KeyError: '{MASK}'\n")
    assert (written("sb2")["detail"], bool(held)) == (f"it said {SECRET}", True)


def test_what_the_guest_reports_is_masked_and_what_the_host_saw_is_not(new_box, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, "[audit]\npath = 'trail/db'")))
    env = {"KEY": SECRET, "CODE": "subprocess.run", "HOST": "evil.invalid", "N" * 200: "12345678"}
    with new_box(env=env) as box, new_box() as stranger:
        run = box.run(f"{PASS_ON}; open(key + '.txt', 'w').close(); raise type('E' * 190 + key, (Exception,), {{}})")
        assert run.files[0].path == f"{SECRET}.txt"
        box.run("import urllib.request; urllib.request.urlopen('http://evil.invalid')")
        box.run("subprocess.run(['true', '12345678' * 240])")
        box.commands.run("touch left-$LATER", env={"LATER": OTHER})
        box.files.write("evil.invalid", "")
        stranger.run("!true subprocess.run")
        first, second, long, command = executions(box)
        assert ("subprocess.run" in first.code, first.error) == (True, "E" * 190 + MASK)
        assert (first.processes[0].command, first.files[0].path) == (["true", MASK], f"{MASK}.txt")
        assert (second.network[0].host, box.audit()[-1].details["path"]) == ("evil.invalid", "evil.invalid")
        assert long.processes[0].command[1].startswith("[masked:NNN")
        assert command.files[0].path == "left-[masked:LATER]"
        assert any("subprocess.run" in word for one in executions(stranger)[0].processes for word in one.command)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "trail").iterdir())
    assert (MASK.encode() in stored, SECRET[:10].encode() in stored, OTHER.encode() in stored) == (True, False, False)


def test_copies_and_later_cells_are_masked_too(new_box):
    with new_box(env={"KEY": SECRET}) as box, new_box() as plain:
        plain.run(PASS_ON, env={"KEY": OTHER})
        with box.fork()[0] as fork, new_box(checkpoint=box.checkpoint().id) as copy, plain.fork()[0] as plains:
            for one in (fork, copy, plain, plains):
                stdout_of(one, PASS_ON)
                assert executions(one)[-1].processes[0].command == ["true", MASK]


def test_e2bs_and_jupyters_variables_are_masked(gateway):
    with pointed_at(gateway), E2bSandbox.create(envs={"KEY": SECRET}) as box:
        box.run_code(PASS_ON)
        box.run_code(PASS_ON, envs={"KEY": OTHER})
    trails = [trail_of(gateway, box.sandbox_id)]
    kernel = gateway.http.post("/api/kernels", json={"env": {"KEY": SECRET}}).json()["id"]
    (sandbox,) = (one["id"] for one in gateway.http.get("/v1/sandboxes").json() if one["kernel_id"] == kernel)
    with Client(gateway, kernel) as client:
        client.run(PASS_ON)
    trails.append(trail_of(gateway, sandbox))
    gateway.http.delete(f"/api/kernels/{kernel}")
    assert [(one.count(MASK), SECRET in one, OTHER in one) for one in trails] == [(2, False, False), (1, False, False)]


def test_the_next_gateway_masks_too(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        site.start()
        box = site.create(env={"KEY": SECRET})
        waiting = {"command": "until [ -e go ]; do sleep 0.05; done; touch $LATER", "env": {"LATER": OTHER}}
        command = site.ask("POST", f"sandboxes/{box}/commands", **waiting, background=True)["id"]
        site.restart()
        site.run(box, PASS_ON)
        site.write(box, "go")
        site.http.get(f"/v1/sandboxes/{box}/commands/{command}/events")
        trail = trail_of(site.gateway, box)
        assert (MASK in trail, "[masked:LATER]" in trail, SECRET in trail, OTHER in trail) == (True, True, False, False)
        site.ask("DELETE", f"sandboxes/{box}")


@pytest.mark.process_only
def test_a_password_in_a_url_reaches_the_index_and_nothing_that_is_kept(backend, tmp_path):
    (index := tmp_path / "index").mkdir()
    for name in ("first", "second"):
        add_wheel(index, name, "1.0", {f"{name}.py": ""})
    with (
        serving(Web, directory=index) as server,
        Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--allow-private={server.place}") as gateway,
        gateway.sandbox(network={"allow": [server.place]}) as box,
    ):
        assert box.install("first", index_url=f"http://me:p'w!@{server.place}/").installed == {"first": "1.0"}
        wheel = f"second @ http://{SECRET}@{server.place}/second/second-1.0-py3-none-any.whl"
        assert box.install(wheel).installed == {"second": "1.0"}
        assert {key for *_, key in server.seen} == {"Basic bWU6cCd3IQ==", "Basic c2stbGl2ZS00ZjlhN2MyMWU4YjM6"}
        kept = trail_of(gateway, box.id) + gateway.http.get(f"/v1/sandboxes/{box.id}/notebook").text
        assert ("w!" in kept, SECRET in kept, "http://me:" in kept) == (False, False, True)
