"""Hooks and approval, for the API's cells and for all that a Jupyter client can have evaluated."""

import asyncio
import json
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from firecell import (
    ApprovalNotFound,
    Approvals,
    AsyncApprovals,
    EndEvent,
    Forbidden,
    InvalidRequest,
    Keys,
    Sandbox,
    TextEvent,
)
from firecell._config import load_config
from firecell._config.hooks import Hook
from firecell._hooks.client import HookClient
from firecell._jupyter.review import HeldOutput, HoldBudget
from firecell._messaging.envelopes import host_message
from support import TOKEN, Gateway, file_exists, firecell, is_running, stdout_of, wait_for
from support.hooks import ObedientHook, executions, serving, write_config
from support.jupyter import Client, contents, reply_of, text_of
from support.restart import Site

# A cell's code is no secret from other clients, so it must not hold what it prints.
PRINT_SECRET = "print('classi' + 'fied', flush=True)"


@pytest.fixture(scope="module")
def hooked(backend, tmp_path_factory):
    folder, hook = tmp_path_factory.mktemp("hooked"), ObedientHook()
    with serving(hook) as url:
        tables = f"[[hooks.before]]\nurl = '{url}'\n[[hooks.after]]\nurl = '{url}'\ntoken = 'the-hooks-token'"
        arguments = (f"--backend={backend}", "--pool=0", f"--config={write_config(folder, tables)}")
        with Gateway(folder, *arguments) as gateway:
            key = Keys(gateway.url, TOKEN).create("acme")
            with Sandbox(gateway.url, key.token, metadata={"job": "7"}, env={"REGION": "north"}) as box:
                approvals = Approvals(gateway.url, TOKEN)
                yield SimpleNamespace(gateway=gateway, hook=hook, key=key, box=box, approvals=approvals)


@pytest.fixture
def jupyter(hooked):
    with Client(hooked.gateway, hooked.box.info().kernel_id, v1=True, token=hooked.key.token) as client:
        yield client


def held(hooked):
    (approval,) = wait_for(hooked.approvals.list)
    return approval


def test_hooks_are_told_of_the_cell_its_caller_and_its_outcome(hooked):
    run = hooked.box.run("print(6 * 7)", timeout=20)
    before, after = hooked.hook.last("before"), hooked.hook.last("after")
    assert before["submission"] == {"id": run.id, "kind": "cell", "code": "print(6 * 7)", "details": {"timeout": 20}}
    assert (before["sandbox_id"], before["tenant"], before["metadata"]) == (hooked.box.id, "acme", {"job": "7"})
    assert (before["caller"]["key"], before["execution"]) == (hooked.key.id, None)
    assert before["env"] == ["REGION"]
    assert after["execution"] == json.loads(run.to_json())
    assert (run.stdout, hooked.hook.headers["Authorization"]) == ("42\n", "Bearer the-hooks-token")


def test_a_denied_cell_does_not_run_and_is_on_record(hooked):
    code = "open('denied', 'w') # before:deny"
    run = hooked.box.run(code)
    assert (run.status, run.denied, run.error.name) == ("error", "before", "Denied")
    assert "as told" in run.error.message
    assert not file_exists(hooked.box, "denied")
    entry = executions(hooked.box)[-1]
    assert (entry.code, entry.status, entry.decisions[0].by) == (code, "denied", "hooks.before[0]")
    assert json.loads(hooked.box.notebook())["cells"][-1]["cell_type"] == "markdown"


def test_withheld_output_leaves_by_no_route(hooked, jupyter):
    box, path = hooked.box, f"/v1/sandboxes/{hooked.box.id}"
    jupyter.ask("kernel_info")
    cell = box.submit(f"{PRINT_SECRET}; display('classi' + 'fied'); raise ValueError('classi' + 'fied') # after:hold")
    approval = held(hooked)
    assert hooked.approvals.get(approval).question.execution.stdout == "classified\n"
    assert box.executions.output(cell.id) == ""
    hooked.approvals.deny(approval, "too much")
    run = box.executions.get(cell.id)
    assert (run.denied, run.error.name, run.error.message[-8:]) == ("after", "OutputWithheld", "too much")
    for route in ("notebook", "audit", *(f"executions/{cell.id}{end}" for end in ("", "/events", "/output"))):
        assert "classified" not in hooked.gateway.http.get(f"{path}/{route}").raise_for_status().text
    assert jupyter.ask("history", {"hist_access_type": "range", "output": True, "raw": True})["ename"] == "Refused"
    assert "classified" not in json.dumps(jupyter.seen)
    assert [type(event) for event in box.stream(f"{PRINT_SECRET} # after:deny")] == [EndEvent]


def test_a_stream_releases_only_what_the_hook_saw(hooked):
    code = f"from IPython.display import clear_output\n{PRINT_SECRET}; clear_output(); print('public')"
    *events, end = hooked.box.stream(code)
    assert (events, end.execution.status) == ([TextEvent(stream="stdout", text="public\n")], "ok")


def test_an_atomic_cell_whose_output_is_withheld_is_undone(hooked):
    run = hooked.box.run("open('undone', 'w').close() # after:deny", atomic=True, accept_loss=True)
    assert (run.denied, run.rolled_back, file_exists(hooked.box, "undone")) == ("after", True, False)
    entry = executions(hooked.box)[-1]
    assert (entry.status, entry.details["rolled_back"], entry.files[0].path) == ("withheld", True, "undone")


@pytest.mark.parametrize("name", [".ipython/profile_default/startup/a.py", "sitecustomize.py"])
def test_no_uploaded_file_runs_as_a_kernel_starts(hooked, name):
    with Sandbox(hooked.gateway.url, hooked.key.token, env={"PYTHONPATH": "/home/user"}) as box:
        box.files.write(name, "open('/home/user/ran', 'w')")
        assert "hooks.allow_uninspected" in box.run("1").stderr
        box.run("kept = 1", context=box.contexts.create())
        box.restart()
        box.pause()
        assert (box.run("1").status, file_exists(box, "ran")) == ("ok", False)
        box.pause(keep_memory=False)
        assert (box.run("1").status, file_exists(box, "ran")) == ("ok", False)


def test_only_the_operator_approves_and_later_cells_wait(hooked, tmp_path):
    box, url = hooked.box, hooked.gateway.url
    token = box.tokens.create().token
    cell = Sandbox.connect(box.id, url, token).submit("order = ['held'] # \x1b[2K\u202e before:hold")
    later = box.submit("order + ['later']")
    approval = held(hooked)
    assert [(one.status, one.is_held) for one in box.executions.list()[-2:]] == [("waiting", True), ("waiting", False)]
    assert [entry.status for entry in executions(box)[-2:]] == ["held", "waiting"]
    for other in (token, hooked.key.token):
        with pytest.raises(Forbidden):
            Approvals(url, other).allow(approval)
    operator = {"FIRECELL_URL": url, "FIRECELL_TOKEN": TOKEN}
    shown = firecell("approval", "show", approval.id, cwd=tmp_path, env=operator).stdout
    assert r"| order = ['held'] # \x1b[2K\u202e before:hold" in shown
    assert "env sets: REGION" in shown
    assert firecell("approval", "allow", approval.id, cwd=tmp_path, env=operator).returncode == 0
    assert box.executions.get(later.id).results[0].text == "['held', 'later']"
    entry = next(entry for entry in executions(box) if entry.execution_id == cell.id)
    assert [(one.decision, one.by) for one in entry.decisions[:2]] == [
        ("hold", "hooks.before[0]"),
        ("allow", "operator"),
    ]
    with pytest.raises(ApprovalNotFound):
        asyncio.run(AsyncApprovals(url, TOKEN).deny(approval))


def test_an_interrupt_or_the_sandboxs_end_withdraws_an_approval(hooked):
    with hooked.gateway.sandbox() as box:
        cell = box.submit("open('ran', 'w') # before:hold")
        held(hooked)
        box.interrupt()
        assert (box.executions.get(cell.id).status, file_exists(box, "ran")) == ("interrupted", False)
        box.submit("1 # before:hold")
        held(hooked)
    assert (hooked.approvals.list(), [entry.status for entry in executions(box)]) == ([], ["interrupted", "died"])


@pytest.mark.parametrize("manner", ["plain", "silent", "expression", "subshell"])
def test_no_kind_of_jupyter_cell_gets_past_a_deny(hooked, jupyter, manner):
    def attempt(code):
        content = {"code": "", "user_expressions": {"x": code}} if manner == "expression" else {"code": code}
        content["silent"] = manner == "silent"
        return reply_of(jupyter.finish(jupyter.send("execute_request", content, **header)))

    header = (
        {"subshell_id": jupyter.ask("create_subshell", channel="control")["subshell_id"]}
        if manner == "subshell"
        else {}
    )
    assert attempt(f"open('{manner}', 'w').close() # before:deny")["ename"] == "Denied"
    assert not file_exists(hooked.box, manner)
    assert attempt(f"open('{manner}', 'w').close()")["status"] == "ok"
    denied, allowed = executions(hooked.box)[-2:]
    assert (denied.status, denied.caller.protocol, denied.caller.key) == ("denied", "jupyter", hooked.key.id)
    assert (allowed.status, allowed.files[0].path) == ("ok", manner)
    if header:
        jupyter.ask("delete_subshell", header, channel="control")


def test_a_held_jupyter_cell_keeps_its_place_and_its_denial_stops_those_behind(hooked, jupyter):
    first, second = jupyter.submit("steps = [1] # before:hold"), jupyter.submit("print(steps)")
    jupyter.until("stream", first)
    hooked.approvals.allow(held(hooked))
    assert text_of(jupyter.finish(second)) == "[1]\n"
    assert "approval" in text_of(jupyter.finish(first), "stderr")
    first, second = jupyter.submit("1 # before:hold"), jupyter.submit("steps = None")
    jupyter.ask("kernel_info", channel="control")
    hooked.approvals.deny(held(hooked))
    assert [reply_of(jupyter.finish(one))["status"] for one in (first, second)] == ["error", "aborted"]


def test_a_jupyter_cells_output_waits_for_the_hook(hooked, jupyter):
    content = {"code": f"{PRINT_SECRET} # after:deny", "user_expressions": {"x": "'classi' + 'fied'"}}
    assert reply_of(jupyter.finish(jupyter.send("execute_request", content)))["ename"] == "OutputWithheld"
    seen = hooked.hook.last("after")["execution"]
    assert (seen["stdout"], seen["results"][0]["text"]) == ("classified\n", "'classified'")
    crash = jupyter.run(f"{PRINT_SECRET}; import os, time; time.sleep(0.1); os._exit(1)")
    assert reply_of(crash)["ename"] == "KernelDied"
    assert "classified" not in json.dumps(jupyter.seen)
    allowed = jupyter.run("print('a'); 1 + 1")
    assert (text_of(allowed), contents(allowed, "execute_result")[0]["data"]) == ("a\n", {"text/plain": "2"})


def test_input_is_a_submission_and_a_password_stays_out_of_the_trail(hooked, jupyter):
    def answered(code, value):
        cell = jupyter.submit(code)
        assert "classified" not in jupyter.until("input_request", cell)["content"]["prompt"]
        jupyter.send("input_reply", {"value": value}, "stdin")
        return jupyter.finish(cell)

    assert text_of(answered("print(eval(input('classi' + 'fied')))", "6 * 7")) == "42\n"
    assert reply_of(answered("eval(input())", "1 # before:deny"))["ename"] == "EOFError"
    assert text_of(answered("import getpass; print(len(getpass.getpass()))", "hunter2")) == "7\n"
    inputs = [(entry.code, entry.status) for entry in executions(hooked.box) if entry.kind == "input"]
    assert inputs == [("6 * 7", "ok"), ("1 # before:deny", "denied"), (None, "ok")]


@pytest.mark.parametrize(("name", "kind"), [("complete", "completion"), ("inspect", "inspection")])
def test_completion_and_inspection_pass_the_hooks_and_wait_for_nobody(hooked, jupyter, name, kind):
    assert jupyter.ask(name, {"code": "len", "cursor_pos": 3})["status"] == "ok"
    assert hooked.hook.last("after")["submission"]["kind"] == kind
    for order, error in (("before:deny", "Denied"), ("before:hold", "Denied"), ("after:deny", "OutputWithheld")):
        assert jupyter.ask(name, {"code": f"len # {order}", "cursor_pos": 3})["ename"] == error
    assert [entry.status for entry in executions(hooked.box) if entry.kind == kind] == ["denied", "denied", "withheld"]


@pytest.mark.parametrize("name", ["inspect", "execute"])
def test_a_reply_that_comes_after_idle_does_not_get_past_the_hook(hooked, name):
    keep_back = f"""
session, late = get_ipython().kernel.session, []
def send(stream, kind, *rest, send=session.send, **named):
    if kind == '{name}_reply' and 'tardy' in str(rest):
        late.append(lambda: send(stream, kind, *rest, **named))
        return {{'content': rest[0]}}
    return send(stream, kind, *rest, **named)
session.send, tardy = send, 'classi' + 'fied'
"""
    content = {"code": "tardy # after:deny", "cursor_pos": 5, "user_expressions": {"x": "tardy"}}
    with hooked.gateway.sandbox() as box, Client(hooked.gateway, box.info().kernel_id) as client:
        box.run(keep_back)
        client.until("status", client.send(f"{name}_request", content), execution_state="idle")
        assert box.run("late.pop()(); None").status == "ok"
        client.ask("kernel_info")
        assert "classified" not in json.dumps(client.seen)


def test_the_requests_of_a_sandbox_share_the_room_for_what_waits():
    def said(kind, size):
        return host_message("", "iopub", kind, b"{}", {"text": "x" * size})

    room = HoldBudget(2**20)
    first, second = HeldOutput(room), HeldOutput(room)
    for transcript in (first, second):
        for kind, size in [("stream", 600_000), ("execute_reply", 300_000), ("status", 0)]:
            transcript.hold(said(kind, size))
    assert (first.is_cut, second.is_cut) == (False, True)
    assert [one.type for one in second.held] == ["execute_reply", "status"]
    assert sum(one.size for one in [*first.held, *second.held]) < 2**20
    first.close()
    second.close()
    assert room == HoldBudget(2**20)


def test_an_empty_array_stands_for_no_expressions(jupyter):
    cell = jupyter.send("execute_request", {"code": "1", "silent": False, "user_expressions": []})
    assert reply_of(jupyter.finish(cell))["status"] == "ok"


def test_channels_that_hooks_cannot_inspect_are_refused(hooked, jupyter):
    jupyter.run("import comm; comm.get_comm_manager().register_target('t', lambda *_: open('by-comm', 'w').close())")
    refusal = jupyter.finish(jupyter.send("comm_open", {"comm_id": "c", "target_name": "t", "data": {}}), None)
    assert "hooks.allow_uninspected" in contents(refusal, "error")[0]["evalue"]
    command = {"seq": 1, "type": "request", "command": "evaluate", "arguments": {"expression": "1"}}
    assert '"debugger"' in jupyter.ask("debug", command, "control")["evalue"]
    jupyter.run("1")
    assert not file_exists(hooked.box, "by-comm")


def test_no_request_that_passes_unasked_imports_an_uploaded_module(hooked):
    with hooked.gateway.sandbox() as box, Client(hooked.gateway, box.info().kernel_id) as client:
        path = f"/v1/sandboxes/{box.id}"
        for name in ("psutil", "debugpy", "jedi", "cloudpickle", "numpy", "pandas", "pyarrow", "matplotlib"):
            hooked.gateway.http.put(f"{path}/files/{name}.py", content="open('ran', 'w').close()").raise_for_status()
        box.restart()
        for name, content in [("kernel_info", {}), ("comm_info", {}), ("is_complete", {"code": "%time x"})]:
            assert client.ask(name, content)["status"] != "error"
        client.ask("history", {"hist_access_type": "range", "output": False, "raw": True})
        client.ask("create_subshell", channel="control")
        client.until("status", client.send("usage_request", {}, "control"), execution_state="idle")
        hooked.gateway.http.get(f"{path}/variables").raise_for_status()
        assert not file_exists(box, "ran")


def test_an_evaluation_fails_on_a_denied_cell_even_if_errors_are_allowed(hooked, tmp_path):
    (tmp_path / "answer.py").write_text("1 # before:deny")
    environment = {"FIRECELL_URL": hooked.gateway.url, "FIRECELL_TOKEN": TOKEN}
    assert firecell("eval", "answer.py", "--allow-errors", cwd=tmp_path, env=environment).returncode != 0
    assert "denies it" in (tmp_path / "firecell-eval/results.jsonl").read_text()


def test_an_embedding_program_has_hooks_and_is_their_operator(new_box, tmp_path, monkeypatch):
    (tmp_path / "hook.sh").write_text(
        """grep -q risky && echo '{"decision": "hold"}' || echo '{"decision": "allow"}'"""
    )
    tables = "[hooks]\napproval_timeout_s = 2\n[[hooks.before]]\ncommand = ['sh', 'hook.sh']\ncwd = '.'"
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, tables)))
    with new_box() as box:
        box.submit("risky = 1")
        box.approvals.allow(*wait_for(box.approvals.list))
        assert "nobody approved within 2 s" in box.run("risky = 2").error.message
        assert stdout_of(box, "print(globals()['ris' + 'ky'])") == "1"


def test_a_held_cell_is_asked_about_again_by_the_next_gateway(backend, tmp_path):
    with serving(ObedientHook()) as url, Site(tmp_path, backend) as site:
        tables = f"[hooks]\nallow_uninspected = ['comms']\n[[hooks.before]]\nurl = '{url}'"
        site.start(config := f"--config={write_config(tmp_path, tables)}")
        key = Keys(site.gateway.url, TOKEN).create("acme")
        box = Sandbox(site.gateway.url, key.token)
        cell = box.submit("open('ran', 'w').close() # before:hold")
        wait_for(lambda: [entry for entry in executions(box) if entry.status == "held"])
        site.restart(config)
        box = Sandbox.connect(box.id, site.gateway.url, TOKEN)
        approval = wait_for(box.approvals.list)[0]
        assert not file_exists(box, "ran")
        box.approvals.allow(approval)
        assert box.executions.get(cell.id).files[0].path == "ran"
        assert [(entry.status, entry.caller.key) for entry in executions(box)] == [("ok", key.id)]

        with Client(site.gateway, box.info().kernel_id) as client:
            client.run("import comm; comm.get_comm_manager().register_target('t', lambda *_: open('w', 'w').close())")
            client.send("comm_open", {"comm_id": "c", "target_name": "t", "data": {}})
            wait_for(lambda: file_exists(box, "w"))


def test_the_next_gateway_knows_what_a_cell_did_whose_output_was_held(backend, tmp_path):
    with serving(hook := ObedientHook()) as url, Site(tmp_path, backend) as site:
        tables = f"[[hooks.after]]\nurl = '{url}'"
        site.start(config := f"--config={write_config(tmp_path, tables)}")
        box = site.gateway.sandbox()
        cell = box.submit("!touch made # after:hold")
        (before,) = wait_for(lambda: [entry for entry in executions(box) if entry.status == "held"])
        site.restart(config)
        box = Sandbox.connect(box.id, site.gateway.url, TOKEN)
        box.approvals.allow(*wait_for(box.approvals.list))
        assert hook.last("after")["execution"]["files"][0]["path"] == "made"
        for after in (box.executions.get(cell.id), *executions(box)):
            assert (after.status, after.files, after.processes) == ("ok", before.files, before.processes)


def ask(hook, question=b"{}"):
    async def asking():
        caller = HookClient()
        try:
            return await caller.ask(hook, "hooks.before[0]", question)
        finally:
            await caller.close()

    return asyncio.run(asking())


ALLOW = """echo '{"decision": "allow"}'"""


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("true", "did not answer with JSON"),
        ("echo allow", "did not answer with JSON"),
        ("""echo '{"decision": "yes"}'""", "did not answer with JSON"),
        ("""echo '{"decision": "allow", "unless": 1}'""", "did not answer with JSON"),
        (f"{ALLOW}; {ALLOW}", "did not answer with JSON"),
        (r"printf '\377'", "did not answer with JSON"),
        (f"{ALLOW}; exit 3", "exit code 3"),
        (f"{ALLOW}; kill -9 $$", "exit code -9"),
        ("yes", "over 65,536 bytes"),
    ],
)
def test_a_command_that_fails_or_talks_nonsense_denies(script, cause):
    answer = ask(Hook(command=["sh", "-c", script]))
    assert (answer.decision, cause in answer.reason) == ("deny", True)


def test_a_command_need_not_read_the_question_and_must_exist():
    assert ask(Hook(command=["sh", "-c", ALLOW]), b" " * 2**22).decision == "allow"
    assert "could not be started" in ask(Hook(command=[f"{sys.executable}-missing"])).reason


def test_a_slow_command_denies_and_is_ended_with_its_children(tmp_path):
    hook = Hook(command=["sh", "-c", f"sleep 60 & echo $! > child; {ALLOW}; wait"], cwd=tmp_path, timeout_s=1)
    assert "did not answer within 1 s" in ask(hook).reason
    pid = int((tmp_path / "child").read_text())
    wait_for(lambda: not (psutil.pid_exists(pid) and is_running(psutil.Process(pid))))


def test_a_server_that_fails_redirects_stalls_or_is_gone_denies():
    def answer(_, body):
        time.sleep(2 * (body == b"0"))
        return int(body) or 200, b'{"decision": "allow"}'

    with serving(answer) as url:
        assert [ask(Hook(url=url), code).decision for code in (b"200", b"500", b"307")] == ["allow", "deny", "deny"]
        assert "did not answer within" in ask(Hook(url=url, timeout_s=0.2), b"0").reason
    assert "could not be reached" in ask(Hook(url=url)).reason


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[[hooks.before]]\ntimeout_s = 1", r"either a `command` or a `url`.*hooks.before\[0\]"),
        ("[[hooks.after]]\nurl = 'ftp://x'", r"`url` starts with.*hooks.after\[0\]"),
        ("[[hooks.before]]\ncommand = 'check'", r"hooks.before\[0\].command"),
        ("[[hooks.before]]\ncommand = ['x']\nkinds = ['cells']", r"hooks.before\[0\].kinds\[0\]"),
        ("[hooks]\nallow_uninspected = ['all']", "hooks.allow_uninspected"),
        ("[audit]\nmax_age_days = 0", "audit.max_age_days"),
        ("[masking]\npatterns = ['ok', '(a)\\1']", r"`patterns\[1\]` is not in RE2's syntax.*masking"),
        ("[masking]\npatterns = ['a*']", "matches empty text"),
    ],
)
def test_a_mistake_in_the_settings_names_its_key(tmp_path, text, named):
    with pytest.raises(InvalidRequest, match=named):
        load_config(write_config(tmp_path, text))
