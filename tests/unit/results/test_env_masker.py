"""How the values of `env` are masked in commands, reports and log records."""

import datetime
import json
import logging
import shlex
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell._audit.env_masking import EnvMasker, masker_of
from firecell._cli.logs import LogFormatter
from firecell._config.gateway import LogConfig
from firecell._models.audit import AuditEntry
from firecell._models.executions import FileChange, Process
from firecell_guest._kernel.process_reports import shortened

SECRET, OTHER = "sk-live-4f9a7c21e8b3", "pw-0d6e5b1972aa"
MASK = "[masked:KEY]"


def masked(env, **fields):
    (masker := EnvMasker()).keep(env)
    now = datetime.datetime.now(datetime.UTC)
    return masker.entry(AuditEntry(at=now, sandbox_id="sb", tenant="t", **{"event": "execution", **fields}))


def masked_command(value, words):
    return masked({"KEY": value}, processes=[Process(command=shortened(words))]).processes[0].command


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
    formatter = LogFormatter(LogConfig(format="json", level="debug"), str)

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
