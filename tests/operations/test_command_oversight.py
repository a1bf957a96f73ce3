"""Commands under hooks, in the audit trail, and masked."""

import concurrent.futures

import pytest

from firecell import CommandDenied, InvalidRequest, OutputEvent
from support import file_exists, wait_for
from support.command import data_of, read_until, started
from support.hooks import ObedientHook, executions, serving, write_config

SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def hook():
    with serving(obedient := ObedientHook()) as obedient.url:
        yield obedient


@pytest.fixture
def configured(new_box, tmp_path, monkeypatch):
    def make(text, **options):
        monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, text)))
        return new_box(**options)

    return make


def test_hooks_that_were_set_up_for_cells_gate_commands_and_their_output(configured, hook):
    hooks = "".join(f'[[hooks.{stage}]]\nurl = "{hook.url}"\nkinds = ["cell"]\n' for stage in ("before", "after"))
    with configured(hooks) as box, concurrent.futures.ThreadPoolExecutor() as threads:
        with pytest.raises(CommandDenied, match="as told"):
            box.commands.run(["touch", "ran", "before:deny x"], env={"KEY": SECRET}, cwd="/home/user")
        asked = hook.last("before")["submission"]
        assert (asked["kind"], asked["code"]) == ("command", "touch ran 'before:deny x'")
        assert asked["details"] == {"cwd": "/home/user", "timeout": 300, "env": ["KEY"]}
        assert not file_exists(box, "ran")

        withheld = box.commands.start("echo private; exit 9 # after:deny")
        for _ in range(2):
            *others, last = withheld.follow()
            assert (len(others), last.result.status, last.result.stdout) == (1, "withheld", "")
            assert last.result.exit_code is None
        assert hook.last("after")["execution"]["stdout"] == "private\n"

        held = threads.submit(lambda: list(box.commands.stream("echo a; echo b >&2 # before:hold after:hold")))
        for stage in ("before", "after"):
            (approval,) = wait_for(lambda: [one for one in box.approvals.list() if one.stage == stage])  # noqa: B023
            assert not held.done()
            box.approvals.allow(approval.id)
        assert (data_of(held.result()), data_of(held.result(), "stderr")) == (b"a\n", b"b\n")

        for options in ({"stdin": True}, {"input": "ls"}, {"terminal": (24, 80)}):
            with pytest.raises(CommandDenied, match="allow_uninspected"):
                box.commands.start("bash", **options)
        with pytest.raises(CommandDenied, match="stdin"):
            withheld.write("ls\n")
        assert [one.status for one in executions(box)] == ["denied", "withheld", "ok", "denied", "denied", "denied"]

        if "processes" in box.info().abilities.keeps:
            with box.fork()[0] as child:
                assert child.commands.get(withheld.id).wait().status == "withheld"
                assert executions(child)[0].details["output_of"] == withheld.id


def test_the_operator_can_allow_terminals_and_not_stdin_and_cap_timeouts(configured, hook):
    hooks = "".join(f'[[hooks.{stage}]]\nurl = "{hook.url}"\n' for stage in ("before", "after"))
    with configured(f'[limits.max]\ntimeout = 60\n[hooks]\nallow_uninspected = ["terminals"]\n{hooks}') as box:
        with pytest.raises(CommandDenied, match="as told"):
            box.commands.start("bash # before:deny", terminal=(24, 80))
        terminal, events = started(box, "echo ready; cat", terminal=(24, 80))
        terminal.write("typed\n")
        read_until(events, "typed")
        with pytest.raises(CommandDenied, match="stdin"):
            box.commands.start("cat", stdin=True)
        with pytest.raises(InvalidRequest, match=r"limits\.max\.timeout"):
            box.commands.start("true", timeout=61)
        assert next(box.commands.stream("true")).command.timeout == 60


def test_the_trail_has_a_commands_text_outcome_and_effects_and_not_its_data(box):
    script = "cat > kept; setsid sleep 600 & until grep -qa ^sleep /proc/$!/cmdline; do :; done; "
    script += 'python -I -S -c "$FETCH" 2>/dev/null; exit 3'
    fetch = "import urllib.request as r; r.urlopen('http://host.invalid/')"
    result = box.commands.run(script, input=SECRET, env={"FETCH": fetch})
    (sleeper := box.commands.start("sleep 601")).kill()
    sleeper.wait()
    entry, killed = executions(box)
    assert (entry.kind, entry.code, entry.status, entry.caller.protocol) == ("command", script, "error", "embedded")
    assert entry.details == {"timeout": 300, "env": ["FETCH"], "exit_code": 3, "stdin_bytes": len(SECRET)}
    assert [one.path for one in entry.files] == ["kept"]
    assert [one.command for one in entry.processes] == [["sleep", "600"]]
    assert [(one.host, one.outcome) for one in entry.network] == [("host.invalid", "refused")]
    assert result.network == entry.network
    assert (killed.status, killed.details["signal"]) == ("interrupted", "SIGKILL")
    assert [one.details["command"] for one in box.audit() if one.event == "signal"] == [sleeper.id]
    assert SECRET not in repr(box.audit())


def test_a_secret_is_masked_across_writes_and_for_a_reader_that_begins_inside_it(configured):
    with configured(f'[masking]\noutputs = true\nvalues = ["{SECRET}"]') as box:
        command = box.commands.start(
            f"echo ready; printf 'a {SECRET[:5]}'; read; echo '{SECRET[5:]}'$'\\377'", stdin=True
        )
        read_until(events := command.follow(), "ready")
        command.write("\n")
        assert data_of(events) == b"a [masked]\xff\n"
        assert [one.text for one in command.follow(after=10) if isinstance(one, OutputEvent)] == ["a [masked]\ufffd\n"]
        box.commands.run(f": {SECRET}", env={"KEY": SECRET})
        assert SECRET not in repr((box.commands.list(), box.audit()))
        with pytest.raises(CommandDenied, match="masks all output"):
            box.commands.start("bash", terminal=(24, 80))
