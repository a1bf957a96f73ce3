"""Going on from the cell that failed."""

import json

import pytest

from support.eval import Evaluation, cell, held_by, on, printed, save, save_tasks

LOAD = "import uuid; stamp = uuid.uuid4().hex; rows = [1]; open('early.txt', 'w').write(stamp); print(stamp)"
SPOIL = "rows.clear(); open('early.txt', 'w').write('spoilt'); 1 / 0"
CHECK = "assert rows == [1] and open('early.txt').read() == stamp"


@pytest.mark.parametrize("place", ["local", "gateway"])
def test_an_edited_notebook_goes_on_from_before_the_cell_that_failed(backend, gateway, tmp_path, place):
    env, before = on(gateway) if place == "gateway" else {"FIRECELL_BACKEND": backend}, held_by(gateway)
    save(tmp_path / "a.ipynb", LOAD, SPOIL, "print(stamp)")
    first = Evaluation(tmp_path, ".", "--resume-failed", env=env)
    assert (first.outcome("a.ipynb"), first.results["a.ipynb"]["resumed_after"]) == (("failed", "exception", 2), None)
    stamp = printed(first, "a.ipynb", 0)

    save(tmp_path / "a.ipynb", LOAD, CHECK, "print(stamp)")
    run = Evaluation(tmp_path, ".", "--resume-failed", env=env)
    assert (run.done.returncode, run.results["a.ipynb"]["resumed_after"]) == (0, 1), run.done.stderr
    assert printed(run, "a.ipynb", 0) == printed(run, "a.ipynb", 2) == stamp
    assert (run.folder_of("a.ipynb") / "files/early.txt").read_text() == stamp
    marks = [
        (one.execution_count, one.metadata.firecell.get("from_earlier_run")) for one in run.executed("a.ipynb").cells
    ]
    assert marks == [(1, True), (2, None), (3, None)]
    for text in (run.done.stderr, (run.out / "report.html").read_text(), (run.out / "junit.xml").read_text()):
        assert "resumed after cell 1" in text
    assert (held_by(gateway) - before, (run.out / ".state").exists()) == (set(), False)


def test_only_an_unchanged_beginning_is_resumed(gateway, tmp_path):
    (tmp_path / "data.csv").write_text("1")
    (tmp_path / "setup.py").write_text("1")
    tasks = {name: ([LOAD, SPOIL], {}) for name in ("code", "inserted", "skipped", "parameter", "deleted")}
    tasks["data"] = ([LOAD, SPOIL], {"upload": "data.csv"})
    tasks["setup"] = ([LOAD, SPOIL], {"setup": "setup.py"})
    tasks["unskipped"] = ([cell("1 / 0", "skip-execution"), LOAD, SPOIL], {})
    tasks["crash"] = ([LOAD, "import os; os._exit(1)"], {})
    before = held_by(gateway)
    Evaluation(tmp_path, save_tasks(tmp_path, tasks), "--resume-failed", env=on(gateway))

    (tmp_path / "data.csv").write_text("2")
    (tmp_path / "setup.py").write_text("2")
    tasks = {name: ([LOAD, CHECK], settings) for name, (_, settings) in tasks.items()}
    tasks["code"] = ([f"{LOAD}; 1", CHECK], {})
    tasks["inserted"] = (["1", LOAD, CHECK], {})
    tasks["skipped"] = ([cell(LOAD, "skip-execution"), "assert 'rows' not in dir()"], {})
    tasks["unskipped"] = (["1 / 0", LOAD, CHECK], {})
    tasks["parameter"] = ([LOAD, cell("n = 0", "parameters"), CHECK], {"parameters": {"n": 1}})
    tasks["deleted"] = ([LOAD], {})
    run = Evaluation(tmp_path, save_tasks(tmp_path, tasks), "--resume-failed", env=on(gateway))
    assert {name for name in tasks if run.results[name]["resumed_after"]} == {"deleted", "crash"}
    assert {name for name in tasks if run.results[name]["status"] != "passed"} == {"unskipped"}
    assert held_by(gateway) <= before


def test_resuming_with_grading_a_set_up_and_differences(gateway, tmp_path):
    (tmp_path / "key.txt").touch()
    (tmp_path / "setup.py").write_text("base = 5")
    stored = cell("print(1)", execution_count=1, outputs=[{"output_type": "stream", "name": "stdout", "text": "2\n"}])
    hidden = {"grading_code": "secret = 1; assert len(rows) == 2", "grading_upload": "key.txt"}
    apart = {"setup": "setup.py", "grade_apart": True, "grading_code": "assert base == 5; open('produced/early.txt')"}
    tasks = {
        "hidden": ([LOAD], hidden),
        "apart": ([LOAD, SPOIL], apart),
        "differs": ([cell(LOAD, "skip-compare"), stored, "1"], {"compare": True}),
    }
    before = held_by(gateway)
    Evaluation(tmp_path, save_tasks(tmp_path, tasks), "--resume-failed", env=on(gateway))

    tasks["hidden"][0].append("import os; assert 'secret' not in dir() and 'key.txt' not in os.listdir(); rows += [2]")
    tasks["apart"][0][1] = CHECK
    tasks["differs"][0][2] = "2"
    run = Evaluation(tmp_path, save_tasks(tmp_path, tasks), "--resume-failed", env=on(gateway))
    assert {name: (run.outcome(name)[1], run.results[name]["resumed_after"]) for name in tasks} == {
        "hidden": (None, 1),
        "apart": (None, 2),
        "differs": ("difference", 1),
    }
    Evaluation(tmp_path, "tasks.jsonl", "--fresh", env=on(gateway))
    assert held_by(gateway) <= before


@pytest.mark.process_only
def test_a_state_that_is_missing_gives_way_to_an_earlier_one(gateway, tmp_path):
    def attempt(last):
        save(tmp_path / "a.ipynb", LOAD, "latch = (n for n in [1])", last)
        return Evaluation(tmp_path, ".", "--resume-failed", env=on(gateway)).results["a.ipynb"]

    assert "after cell 2 could not be kept" in (warning := attempt(SPOIL)["warnings"][0])
    assert "latch" in warning
    result = attempt("next(latch); 1 / 0")
    assert (result["resumed_after"], result["message"]) == (1, "ZeroDivisionError: division by zero")
    (point,) = tmp_path.glob("out/.state/*/points/*")
    gateway.http.delete(f"/v1/checkpoints/{json.loads(point.read_text())['checkpoint']['id']}").raise_for_status()
    result = attempt(CHECK)
    assert (result["status"], result["resumed_after"]) == ("passed", None)
    assert "ran from the start" in result["warnings"][0]


@pytest.mark.process_only
def test_a_checkpoint_that_kills_the_kernel_is_not_the_notebooks_failure(gateway, tmp_path):
    fatal = "import os\nclass Fatal:\n    def __reduce__(self): os.kill(os.getppid(), 9)\nfatal = Fatal()"
    save(tmp_path / "a.ipynb", LOAD, fatal, CHECK)
    before = held_by(gateway)
    run = Evaluation(tmp_path, ".", "--resume-failed", env=on(gateway))
    assert run.outcome("a.ipynb") == ("error", "sandbox", 3)
    assert "--resume-failed" in run.results["a.ipynb"]["message"]
    assert held_by(gateway) <= before
    assert Evaluation(tmp_path, ".", env=on(gateway)).outcome("a.ipynb") == ("passed", None, None)
