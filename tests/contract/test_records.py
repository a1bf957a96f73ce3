"""Executions that outlast their request: fetching, following, retrying, and the notebook."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import random
import types

import nbformat
import pytest

from firecell import AsyncSandbox, EndEvent, ExecutionNotFound, IdempotencyKeyReused, InvalidRequest, TextEvent
from firecell._execution import history, record
from firecell._execution.spool import Spool, SpoolDisk
from support import Gateway, firecell, stdout_of, wait_for

NDJSON = {"Accept": "application/x-ndjson"}
COUNTS_TO_30 = """
import os, time
for n in range(1, 31):
    print(n, flush=True)
    while n in (10, 20) and not os.path.exists(f'past-{n}'): time.sleep(0.01)
"""
ONE_TO_30 = "".join(f"{n}\n" for n in range(1, 31))
COUNTS_RUNS = "import time; runs = globals().get('runs', 0) + 1; time.sleep(0.2); print(runs)"


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, TextEvent))


def nameless_files(pid, folder):
    links = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return [link for link in links if link.startswith(str(folder)) and link.endswith("(deleted)")]


def test_a_client_that_drops_and_returns_gets_each_line_once(gateway):
    with gateway.sandbox() as box:
        route = f"/v1/sandboxes/{box.id}/executions"
        seen = []
        with gateway.http.stream("POST", route, json={"code": COUNTS_TO_30}, headers=NDJSON) as response:
            one = f"{route}/{response.headers['Execution-Id']}"
            for line in response.iter_lines():
                seen.append(json.loads(line))
                if seen[-1]["text"].endswith("10\n"):
                    break
        box.files.write("past-10", "")
        wait_for(lambda: gateway.http.get(f"{one}/output").text.endswith("20\n"))
        unfinished = gateway.http.get(one)
        assert (unfinished.status_code, unfinished.json()["status"]) == (202, "running")
        with gateway.http.stream("GET", f"{one}/events", params={"skip": len(seen)}) as response:
            box.files.write("past-20", "")
            *rest, end = map(json.loads, response.iter_lines())
        assert "".join(event["text"] for event in seen + rest) == ONE_TO_30
        assert gateway.http.get(one).json() == end["execution"]


def test_cells_are_listed_followed_and_fetched(any_box):
    first, second = any_box.submit(COUNTS_TO_30), any_box.submit("'é' * 2  # " + "é" * 500)
    following = any_box.executions.follow(first.id)
    events = [next(following)]
    assert [(one.id, one.status) for one in any_box.executions.list()] == [
        (first.id, "running"),
        (second.id, "waiting"),
    ]
    assert any_box.executions.output(second.id) == ""
    for name in ("past-10", "past-20"):
        any_box.files.write(name, "")
    assert any_box.executions.get(second.id).results[0].text == "'éé'"
    events += following
    assert (text_of(events), events[-1]) == (ONE_TO_30, EndEvent(execution=any_box.executions.get(first.id)))
    assert list(any_box.executions.follow(first.id)) == events
    assert list(any_box.executions.follow(first.id, skip=10**6)) == events[-1:]
    last = any_box.executions.list()[-1]
    assert (last.status, last.execution_count, last.preview) == ("ok", 2, ("'é' * 2  # " + "é" * 500)[:200])
    for wrong in ("absent", "", "../notebook"):
        with pytest.raises(ExecutionNotFound):
            any_box.executions.get(wrong)


def test_the_async_sandbox_has_the_records_too(where):
    async def scenario():
        async with AsyncSandbox(**where) as box:
            sent = await box.submit("print(1)", idempotency_key="k")
            events = [event async for event in box.executions.follow(sent.id)]
            assert (
                events[-1].execution
                == await box.executions.get(sent.id)
                == await box.run("print(1)", idempotency_key="k")
            )
            assert (await box.executions.output(sent.id), len(await box.executions.list())) == ("1\n", 1)
            assert json.loads(await box.notebook())["cells"][0]["source"] == "print(1)"

    asyncio.run(scenario())


def test_a_follower_hears_that_the_sandbox_ended(any_box):
    following = any_box.executions.follow(any_box.submit(COUNTS_TO_30).id)
    next(following)
    any_box.close()
    assert list(following)[-1].execution.error.name == "SandboxEnded"


def test_a_retry_does_not_run_the_cell_twice(any_box):
    def attempt(number):
        if number % 2:
            return any_box.run(COUNTS_RUNS, idempotency_key="job 7")
        events = list(any_box.stream(COUNTS_RUNS, idempotency_key="job 7"))
        assert text_of(events) == "1\n"
        return events[-1].execution

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        runs = [*pool.map(attempt, range(6)), attempt(0), attempt(1)]
    assert runs == [runs[0]] * 8
    for other in ({"code": "runs = 99"}, {"code": COUNTS_RUNS, "timeout": 5}):
        with pytest.raises(IdempotencyKeyReused, match="job 7"):
            any_box.run(**other, idempotency_key="job 7")
    assert any_box.run(COUNTS_RUNS, idempotency_key="job 8").stdout == "2\n"
    assert [one.idempotency_key for one in any_box.executions.list()] == ["job 7", "job 8"]


def test_a_key_that_a_header_would_change_is_refused(any_box):
    for key in ("", " a", "a ", "a\r\nAccept: x", "a\n", "é", "k" * 256, 7):
        with pytest.raises(InvalidRequest, match="Idempotency-Key"):
            any_box.run("1", idempotency_key=key)
    assert any_box.executions.list() == []


def test_a_retry_over_http_may_lay_its_body_out_differently(gateway):
    with gateway.sandbox() as box:
        route, headers = f"/v1/sandboxes/{box.id}/executions", {"Idempotency-Key": "k"}
        first = gateway.http.post(
            route, json={"code": "1", "timeout": 5}, headers={**headers, "Prefer": "respond-async"}
        )
        again = gateway.http.post(route, content='{ "timeout": 5.0, "code": "1" }', headers=headers)
        assert (first.status_code, gateway.http.get(first.headers["Location"]).json()) == (202, again.json())
        assert gateway.http.post(route, json={"code": "2"}, headers=headers).status_code == 422


def test_a_fetched_outcome_counts_as_news_of_a_lost_kernel(box):
    assert box.executions.get(box.submit("import os; os._exit(1)").id).state_lost
    assert not box.run("1").state_lost


def test_cut_output_is_fetched_in_full(any_box):
    code = "import sys; print('gone', flush=True); display(1); from IPython.display import clear_output; clear_output()"
    run = any_box.run(
        code + "\nfor n in range(300): print(n, 'é' * 9999); display(n)\nprint('warned', file=sys.stderr)"
    )
    assert run.truncated
    assert any_box.executions.output(run.id) == "".join(f"{n} {'é' * 9999}\n" for n in range(300))
    assert any_box.executions.output(run.id, "stderr") == "warned\n"
    shown = [event.result.text for event in any_box.executions.follow(run.id) if hasattr(event, "result")]
    assert shown == ["1", *map(str, range(300))]


def test_output_past_the_limit_is_declared_and_still_reaches_its_first_reader(box, monkeypatch):
    monkeypatch.setattr(record, "MAX_EVENT_BYTES", 5000)
    events = list(box.stream("for n in range(100): print('x' * 999, flush=True)"))
    kept, notice = box.executions.output(events[-1].execution.id).split("\n[firecell")
    assert (len(text_of(events)), 0 < len(kept) < 5000, "cut here" in notice) == (100_000, True, True)
    *_, notice, end = box.executions.follow(events[-1].execution.id)
    assert ("cut here" in notice.text, end) == (True, events[-1])


def test_old_output_is_dropped_but_its_code_and_its_key_are_kept(new_box, monkeypatch):
    monkeypatch.setattr(history, "MAX_OUTPUT_BYTES", 80_000)
    with new_box() as box:
        first = box.run("runs = 1", idempotency_key="k")
        last = [box.run("runs += 1; print('x' * 10_000)") for _ in range(6)][-1]
        for ask in (box.executions.get, box.executions.output, lambda _: box.run("runs = 1", idempotency_key="k")):
            with pytest.raises(ExecutionNotFound, match="ran, with status ok"):
                ask(first.id)
        assert (box.executions.get(last.id), stdout_of(box, "print(runs)")) == (last, "7")
        assert json.loads(box.notebook())["cells"][0]["source"] == "runs = 1"


def test_the_sandbox_with_most_records_loses_its_oldest(new_box, monkeypatch):
    monkeypatch.setattr(history, "MAX_RECORDS", 4)
    with new_box() as busy, new_box() as quiet:
        for number in range(6):
            busy.run(str(number))
        assert [one.preview for one in busy.executions.list()] == ["2", "3", "4", "5"]
        monkeypatch.setattr(history, "MAX_RECORDS_IN_ALL", 0)
        quiet.run("1")
        assert (len(busy.executions.list()), len(quiet.executions.list())) == (3, 1)
        assert "3 in all" in json.loads(busy.notebook())["cells"][0]["source"]


def test_a_host_whose_disk_is_full_still_answers(box, monkeypatch):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("firecell._execution.spool.os", types.SimpleNamespace(**{**vars(os), "pwrite": no_room}))
    run = box.run("print(1)")
    monkeypatch.undo()
    assert (run.stdout, "cut here" in box.executions.output(run.id)) == ("1\n", True)
    assert box.executions.get(box.run("print(2)").id).stdout == "2\n"
    nbformat.validate(json.loads(box.notebook()))


@pytest.mark.parametrize("seed", range(5))
def test_spools_keep_their_bounds_and_never_give_wrong_bytes(tmp_path, seed):
    luck, disk = random.Random(seed), SpoolDisk(tmp_path, limit=6000)
    spools, written = [Spool(disk, 4000) for _ in range(4)], []
    for _ in range(200):
        segment = (spool := luck.choice(spools)).begin_run()
        pieces = [luck.randbytes(luck.randint(1, 300)) for _ in range(luck.randint(0, 3))]
        run = [(spool.append(data, segment), data) for data in pieces]
        assert all(extent.read() == data for extent, data in run)
        written += run
        spool.close() if luck.random() < 0.02 else spool.end_run(segment)
        del segment
        kept = [len(data) for extent, data in written if extent.read() == data]
        assert len(kept) == sum(extent.read() is not None for extent, _ in written)
        assert (sum(kept) == disk.used <= 6000, spool.size <= 4000) == (True, True)
    for spool in spools:
        spool.close()
    assert (disk.used, nameless_files(os.getpid(), tmp_path)) == (0, [])


@pytest.mark.process_only
def test_records_cost_no_memory_and_go_with_their_sandbox(tmp_path, backend):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0") as gateway:
        output = gateway.data_dir / "kept/output"
        with contextlib.ExitStack() as stack:
            boxes = [stack.enter_context(gateway.sandbox()) for _ in range(4)]
            boxes[0].run("print('x' * 3_000_000)")
            before = gateway.resident_bytes()
            runs = [(box, box.run("print('x' * 3_000_000)").id) for box in boxes for _ in range(6)]
            assert {len(box.executions.output(run_id)) for box, run_id in runs} == {3_000_001}
            assert gateway.resident_bytes() - before < 15_000_000
            assert sum(path.stat().st_size for path in output.iterdir()) > 25 * 3_000_000
        wait_for(lambda: not any(output.iterdir()) and not nameless_files(gateway.process.pid, gateway.data_dir))


def test_the_notebook_is_valid_and_runs_again(gateway, tmp_path):
    cells = [
        "import pandas as pd; stale = 1; open('kept', 'w').write('from before')",
        "import os; os._exit(1)",
        "import pandas as pd; frame = pd.DataFrame({'a': [1, 2]}); display(frame); frame.plot();",
        "partly = 5; print('é'); 1 / 0",
        "import time; time.sleep(1000)  # ```",
        "display({'application/x-odd': {'a': 1}, 'application/json': [1], 'text/plain': 'odd'}, raw=True)",
        "exit(); partly = 0",
        "print(partly, len(frame), open('kept').read(), 'stale' in globals())",
    ]
    with gateway.sandbox() as box:
        runs = [box.run(code, timeout=0.2 if "sleep" in code else None) for code in cells]
        box.submit("time.sleep(1000)")
        notebook = nbformat.reads(text := box.notebook(), nbformat.NO_CONVERT)
    nbformat.validate(json.loads(text))
    assert [cell.cell_type[0] for cell in notebook.cells] == list("cmcccmcccc")
    assert ["image/png" in output.data for output in notebook.cells[3].outputs] == [False, True]
    assert [output.get("text") or output.ename for output in notebook.cells[4].outputs] == ["é\n", "ZeroDivisionError"]
    (tmp_path / "again.ipynb").write_text(text)
    done = firecell("run", "again.ipynb", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["stdout"] == runs[-1].stdout == "5 2 from before False\n"


def test_a_new_sandbox_has_an_empty_notebook(box):
    nbformat.validate(notebook := json.loads(box.notebook()))
    assert notebook["cells"] == []
