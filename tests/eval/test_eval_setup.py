"""A set-up that runs once, and the tasks that start from copies of it."""

import json
import re
import signal
import subprocess

import pytest

from support import FIRECELL, wait_for
from support.eval import Evaluation, cell, held_by, on, printed, save, save_tasks

SETUP = ["import uuid; stamp = uuid.uuid4().hex; rows = [1]; print(stamp)", "open('made.txt', 'w').write('set up')"]
TAMPER = "assert rows == [1] and open('made.txt').read() == 'set up'; rows.append(2); open('made.txt', 'w').write('x')"


@pytest.mark.parametrize("place", ["embedded", "gateway"])
def test_candidates_start_from_copies_of_one_set_up(backend, gateway, tmp_path, place):
    save(tmp_path / "setup.ipynb", *SETUP)
    save(tmp_path / "a.ipynb", cell(TAMPER, id="firecell-1"))
    save(tmp_path / "b.ipynb", TAMPER, "import os; assert sorted(os.listdir('b.data')) == ['own.txt']")
    (tmp_path / "b.data").mkdir()
    (tmp_path / "b.data/own.txt").touch()
    (tmp_path / "check.py").write_text("assert rows == [1, 2]; print(stamp)")
    env, before = on(gateway) if place == "gateway" else {"FIRECELL_BACKEND": backend}, held_by(gateway)
    run = Evaluation(tmp_path, ".", "--setup=setup.ipynb", "--grading=check.py", "--jobs=2", env=env)
    assert (run.done.returncode, list(run.results)) == (0, ["a.ipynb", "b.ipynb"]), run.done.stderr
    assert len({printed(run, name, place) for name in run.results for place in (0, -1)}) == 1
    cells = run.executed("a.ipynb").cells
    assert [one.metadata.firecell.get("setup") for one in cells] == [True, True, None, None]
    assert ([one.execution_count for one in cells[:3]], cells[2].id) == ([1, 2, 3], "firecell-1")
    assert run.results["a.ipynb"]["setup"] == "setup.ipynb"
    assert ">set-up<" in (run.out / "report.html").read_text()
    assert (held_by(gateway) - before, (run.out / ".state").exists()) == (set(), False)


def test_tasks_share_a_set_up_only_if_it_sees_the_same(gateway, tmp_path):
    save(tmp_path / "setup.ipynb", "import os, uuid; seen = os.listdir(); print(uuid.uuid4()); assert 'n' not in dir()")
    (tmp_path / "other.py").write_text("print('other')")
    (tmp_path / "data.csv").touch()
    (tmp_path / "key.txt").touch()
    apart = {"grading_code": "assert 'mine' not in dir() and n == 2 and 'key.txt' not in seen", "grade_apart": True}
    tasks = {
        "one": (["assert n == 1"], {"parameters": {"n": 1}}),
        "two": (["mine = os.listdir(); assert 'key.txt' not in mine"], {"parameters": {"n": 2}, **apart}),
        "upload": (["assert 'data.csv' in seen"], {"upload": "data.csv"}),
        "limits": (["1"], {"limits": {"memory_mb": 1024}}),
        "other": (["assert 'seen' not in dir()"], {"setup": "other.py"}),
    }
    tasks["two"][1]["grading_upload"] = "key.txt"
    run = Evaluation(tmp_path, save_tasks(tmp_path, tasks), "--setup=setup.ipynb", env=on(gateway))
    assert run.done.returncode == 0, run.done.stderr
    stamps = {name: printed(run, name, 0) for name in tasks}
    assert (stamps["one"], len(set(stamps.values()))) == (stamps["two"], 4)


def test_a_bad_set_up_is_an_error_of_its_tasks_alone(backend, gateway, tmp_path):
    save(tmp_path / "raises.setup.ipynb", "print('so far')", "1 / 0", "2")
    save(tmp_path / "lock.setup.ipynb", "latch = (n for n in [1])")
    save(tmp_path / "graded.setup.ipynb", cell("assert True", "grading"))
    save(tmp_path / "server.setup.ipynb", "import subprocess; subprocess.Popen(['sleep', '100']).pid")
    save(tmp_path / "empty.setup.ipynb")
    names = ("raises", "lock", "server", "graded", "empty", "missing")
    tasks = {name: (["1"], {"setup": f"{name}.setup.ipynb"}) for name in names} | {"none": (["1"], {})}
    tasks["grader"] = (["1"], {"setup": "none.ipynb", "grading": "none.ipynb"})
    before = held_by(gateway)
    run = Evaluation(tmp_path, save_tasks(tmp_path, tasks), "--allow-errors", env=on(gateway))
    assert {name: run.outcome(name) for name in tasks} == {
        "raises": ("error", "setup", 2),
        "lock": ("error", "setup", None) if backend == "process" else ("passed", None, None),
        **dict.fromkeys(("graded", "empty", "missing", "grader"), ("error", "input", None)),
        **dict.fromkeys(("none", "server"), ("passed", None, None)),
    }
    assert ("lacks the process `sleep 100`" in str(run.results["server"]["warnings"])) == (backend == "process")
    assert "cell 2: the set-up failed: ZeroDivisionError" in run.done.stderr
    assert backend != "process" or re.search("`latch`.*Use `del`", run.results["lock"]["message"])
    assert printed(run, "raises", 0) == "so far"
    assert run.results["raises"]["cells"] == {"passed": 1, "failed": 1, "not_run": 2}
    assert held_by(gateway) <= before


def test_a_set_up_runs_again_only_for_unfinished_tasks(gateway, tmp_path):
    (tmp_path / "setup.py").write_text("word = 'first'")
    save(tmp_path / "a.ipynb", "print(word)")
    first = Evaluation(tmp_path, "a.ipynb", "--setup=setup.py", env=on(gateway))
    starts = gateway.log.read_text().count(" started")
    assert Evaluation(tmp_path, "a.ipynb", "--setup=setup.py", env=on(gateway)).results == first.results
    # Only the one that says what a sandbox has to work with.
    assert gateway.log.read_text().count(" started") == starts + 1

    (tmp_path / "a.ipynb").write_text(json.dumps(first.executed("a.ipynb")))
    Evaluation(tmp_path, "a.ipynb", "--setup=setup.py", "--compare", env=on(gateway))
    (tmp_path / "setup.py").write_text("word = 'second'")
    assert Evaluation(tmp_path, "a.ipynb", "--setup=setup.py", "--compare", env=on(gateway)).outcome("a.ipynb") == (
        "failed",
        "difference",
        2,
    )


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_runs_checkpoint_is_deleted(gateway, tmp_path, stop):
    (tmp_path / "setup.py").write_text("import time")
    save(tmp_path / "a.ipynb", "time.sleep(600)")
    before = held_by(gateway)

    def candidates():
        return [box for box in gateway.http.get("/v1/sandboxes").json() if box["metadata"].get("eval") == "a.ipynb"]

    command = [*FIRECELL, "eval", "a.ipynb", "--setup=setup.py", "--out=out"]
    with subprocess.Popen(command, cwd=tmp_path, env=on(gateway)) as running:
        (box,) = wait_for(candidates)
        running.send_signal(stop)
    if stop == signal.SIGKILL:
        gateway.http.delete(f"/v1/sandboxes/{box['id']}")
        assert held_by(gateway) - before
        Evaluation(tmp_path, save(tmp_path / "broken.ipynb"), env=on(gateway))
    assert held_by(gateway) <= before
