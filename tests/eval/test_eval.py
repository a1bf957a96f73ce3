"""`firecell eval` as a user runs it: results, executed notebooks and files."""

import contextlib
import json
import os
import pty
import subprocess

import pytest

from support import FIRECELL, REPOSITORY, firecell
from support.eval import Evaluation, cell, on, save, save_tasks

ORDERED = r"""
import sys
from IPython.display import Image, clear_output
print('gone'); clear_output()
print('one', flush=True)
handle = display('draft', display_id=True)
print('two', file=sys.stderr, flush=True)
print('0%\r100%', flush=True)
display(Image(b'\x89PNG\r\n\x1a\n', width=7))
handle.update('final')
6 * 7
"""
PARAMETERS = {"n": 5, "text": "'\"\n); exit() # \\ é", "deep": {"a": [None, True, 1.5]}}
KILL_LATER = "import os, threading; threading.Timer(0.1, os._exit, [0]).start()"
TASKS = {
    "ordered": ([ORDERED], {}),
    "raises": (
        [
            "left_open = open('early.txt', 'w'); left_open.write('kept')",
            "1 / 0",
            cell("1", execution_count=9, outputs=[{}]),
        ],
        {},
    ),
    "tagged": ([cell("1 / 0", "raises-exception"), cell("exit()", "skip-execution"), "print('after')"], {}),
    "allowed": (["1 / 0", "print('after')"], {"allow_errors": True}),
    "hangs": (["while True: pass", "1"], {"timeout": 0.5, "allow_errors": True}),
    "slow": (["import time", *["time.sleep(0.5)"] * 20], {"notebook_timeout": 1}),
    "crashes": ([cell("import os; os.abort()", "raises-exception"), "1"], {"allow_errors": True}),
    "exits": (["import sys; sys.exit(0)", "1"], {"allow_errors": True}),
    "exits-last": (["1", "exit()"], {}),
    "restarts": ([KILL_LATER, "import time; time.sleep(60)"], {"allow_errors": True}),
    "greedy": (["x = bytearray(2**30); import time; time.sleep(60)"], {"limits": {"memory_mb": 256}}),
    "idle": ([cell("1", "skip-execution"), " "], {}),
    "parameters": (
        ["import json", cell("n = 1; kept = 2", "parameters"), "print(json.dumps([n, kept, text, deep]))"],
        {"parameters": PARAMETERS},
    ),
    "reinjected": (
        [cell("n = 1", "parameters"), cell("n = 2; old = 1", "injected-parameters"), "assert n == 3; 'old' in dir()"],
        {"parameters": {"n": 3}},
    ),
    "data": (["print(open('shared.txt').read(), open('data.data/own.txt').read())"], {"upload": "shared.txt"}),
    "no-data": (["1"], {"upload": "absent.csv"}),
    "files": (
        [
            "import os; os.mkdir('sub'); os.symlink('/etc/passwd', 'link')\n"
            "for name in ('result.json', 'files.ipynb', 'sub/a.txt', b'caf\\xe9'): open(name, 'w').write('guest')"
        ],
        {},
    ),
    "outside": (
        ["left_open = open('/mnt/data/a.txt', 'w'); left_open.write('kept')"],
        {"grading_code": "assert not left_open.closed"},
    ),
    "deep": ([cell("1", metadata={"x": json.loads("[" * 300 + "]" * 300)})], {}),
    "broken": ([], {}),
    "absent": ([], {}),
}


@pytest.fixture(scope="module", params=["embedded", "remote"])
def batch(request, backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    tasks = save_tasks(folder, TASKS)
    (folder / "broken.ipynb").write_text('{"cells": [')
    (folder / "absent.ipynb").unlink()
    (folder / "shared.txt").write_text("shared")
    (folder / "data.data").mkdir()
    (folder / "data.data/own.txt").write_text("own")
    env = {"FIRECELL_BACKEND": backend} if request.param == "embedded" else on(request.getfixturevalue("gateway"))
    return Evaluation(folder, tasks, "--jobs=3", env=env)


def test_each_notebook_gets_its_own_result_and_cause(batch):
    assert (batch.done.returncode, list(batch.results)) == (1, list(TASKS))
    failures = {name: batch.outcome(name)[:2] for name in TASKS if batch.outcome(name)[0] != "passed"}
    assert failures == {
        "raises": ("failed", "exception"),
        "hangs": ("failed", "timeout"),
        "slow": ("failed", "timeout"),
        "crashes": ("failed", "crash"),
        "exits": ("failed", "exit"),
        "exits-last": ("failed", "exit"),
        "restarts": ("failed", "crash"),
        "greedy": ("failed", "crash"),
        "idle": ("error", "input"),
        "no-data": ("error", "input"),
        "deep": ("error", "input"),
        "broken": ("error", "input"),
        "absent": ("error", "input"),
    }
    for name, words in {
        "raises": "ZeroDivisionError",
        "hangs": "cell ran past its limit of 0.5 s",
        "slow": "notebook ran past its limit of 1 s",
        "crashes": "SIGABRT",
        "greedy": "out of memory",
        "idle": "no cell to run",
        "no-data": "absent.csv",
        "deep": "over 300 levels",
        "broken": "not a valid notebook",
    }.items():
        assert words in batch.results[name]["message"]
        assert words in batch.done.stderr


def test_a_cell_that_did_not_run_has_no_output_and_is_not_counted_as_passed(batch):
    result, cells = batch.results["raises"], batch.executed("raises").cells
    assert (result["failed_cell"], result["failed_cell_id"]) == (2, cells[1].id)
    assert result["cells"] == {"passed": 1, "failed": 1, "not_run": 1}
    assert (cells[2].outputs, cells[2].execution_count, cells[2].metadata.firecell.status) == ([], None, "not_run")
    assert (result["wall_ms"] > 0, result["peak_memory_bytes"] > 2**20) == (True, True)
    assert batch.results["tagged"]["cells"] == {"allowed_error": 1, "skipped": 1, "passed": 1}
    assert batch.executed("allowed").cells[1].outputs[0].text == "after\n"


def test_outputs_keep_their_order_kind_and_metadata(batch):
    outputs = batch.executed("ordered").cells[0].outputs
    assert [(one.get("name", one.output_type), one.get("text") or one.data["text/plain"]) for one in outputs] == [
        ("stdout", "one\n"),
        ("display_data", "'final'"),
        ("stderr", "two\n"),
        ("stdout", "100%\n"),
        ("display_data", "<IPython.core.display.Image object>"),
        ("execute_result", "42"),
    ]
    assert outputs[4].metadata == {"image/png": {"width": 7}}


def test_parameters_follow_their_cell_and_stay_data(batch):
    cells = batch.executed("parameters").cells
    assert cells[2].metadata.tags == ["injected-parameters"]
    assert json.loads(cells[3].outputs[0].text) == [5, 2, PARAMETERS["text"], PARAMETERS["deep"]]
    assert batch.executed("reinjected").cells[2].outputs[0].data["text/plain"] == "False"


def test_data_goes_in_and_only_produced_files_come_out(batch):
    assert batch.executed("data").cells[0].outputs[0].text == "shared own\n"
    assert not (batch.folder_of("data") / "files").exists()
    assert (batch.folder_of("raises") / "files/early.txt").read_text() == "kept"
    assert [path.read_text() for path in batch.folder_of("outside").glob("files/*/mnt/data/a.txt")] == ["kept"]
    files = batch.folder_of("files") / "files"
    names = {path.relative_to(files).as_posix() for path in files.rglob("*")}
    assert names == {"result.json", "files.ipynb", "sub", "sub/a.txt", os.fsdecode(b"caf\xe9")}
    assert batch.executed("files").metadata.firecell == {"format": 1, "status": "passed"}


def test_junit_has_a_case_for_each_notebook(batch):
    suite = batch.junit().find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == [str(len(TASKS)), "8", "5"]
    assert "1 / 0" in suite.find("testcase[@name='raises']/failure").text


def test_notebooks_as_people_save_them_run_and_come_out_valid(gateway, tmp_path):
    code = "print('é')"
    old_cells = [
        {"cell_type": "heading", "level": 1, "source": ["Old"], "metadata": {}},
        {"cell_type": "code", "input": [code], "language": "python", "outputs": [], "collapsed": False},
    ]
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {"name": ""}, "worksheets": [{"cells": old_cells}]}
    (tmp_path / "format-3.ipynb").write_text(json.dumps(old))
    for minor in (0, 4, 9):
        save(tmp_path / f"minor-{minor}.ipynb", code, nbformat_minor=minor)
    save(tmp_path / "ids.ipynb", *(cell(code, id=one) for one in ("same", "same", "firecell-1", "no good", 7)), code)
    windows = save(tmp_path / "sub/WINDOWS.IPYNB", f"x = 1\r\n{code}")
    windows.write_bytes(windows.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    prose = {"cell_type": "markdown", "source": "\ud800", "metadata": {}, "attachments": {"a": {"image/png": "AA=="}}}
    flawed = {"tags": ["a", "a", "b,c", 1], "collapsed": "no", "scrolled": 1, "mine": {"x": 1}}
    metadata = {"kernelspec": {"name": "only-on-my-laptop"}, "language_info": {}, "course": "stats"}
    save(tmp_path / "metadata.ipynb", prose, cell(code, metadata=flawed, stray=1), metadata=metadata)
    save(tmp_path / os.fsdecode(b"caf\xe9.ipynb"), code)
    for hidden in (".ipynb_checkpoints/a.ipynb", "ids.data/a.ipynb", "._ids.ipynb"):
        save(tmp_path / hidden, "1 / 0")
    (tmp_path / "script.py").write_text(code)

    run = Evaluation(tmp_path, ".", "ids.ipynb", "script.py", env=on(gateway))
    assert (run.done.returncode, len(run.results)) == (0, 9)
    assert {run.executed(name).cells[-1].outputs[0].text for name in run.results} == {"é\n"}
    ids = [one.id for one in run.executed("ids.ipynb").cells]
    assert (ids[0], ids[2], len(set(ids))) == ("same", "firecell-1", 6)
    kept = run.executed("metadata.ipynb")
    assert (kept.metadata.course, kept.metadata.kernelspec.name) == ("stats", "only-on-my-laptop")
    assert (kept.cells[0].attachments, kept.cells[1].metadata.mine) == (prose["attachments"], {"x": 1})
    assert kept.cells[0].source == "\ud800"
    # The second run does not take the first one's executed notebooks for inputs.
    assert list(Evaluation(tmp_path, ".", "script.py", env=on(gateway)).results) == list(run.results)


def test_names_cannot_leave_the_output_folder_or_collide(gateway, tmp_path):
    names = ["../../escape", "/abs", "A", "a", "a/b", "a\\b", "..", "x" * 900, "nul\0\x1b[2J\n", None, None]
    save(tmp_path / "work/n.ipynb", "print(n)")
    lines = [json.dumps({"notebook": "n.ipynb", "id": name, "parameters": {"n": n}}) for n, name in enumerate(names)]
    (tmp_path / "work/tasks.jsonl").write_text("\n".join(lines))
    run = Evaluation(tmp_path / "work", "tasks.jsonl", env=on(gateway))
    assert list(run.results) == [*names[:-2], "n.ipynb", "n.ipynb #2"]
    assert [run.executed(name).cells[1].outputs[0].text for name in run.results] == [f"{n}\n" for n in range(11)]
    assert len({path.name.lower() for path in (run.out / "runs").iterdir()}) == len(names)
    assert {path.name for path in tmp_path.glob("*/*")} == {"n.ipynb", "tasks.jsonl", "out"}
    assert (len(run.junit().findall("*/testcase")), "\x1b" in run.done.stderr) == (len(names), False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "no such file"),
        (["empty"], "no notebook"),
        (["n.ipynb", "--jobs=0"], "from 1"),
        (["n.ipynb", "--timeout=nan"], "timeout"),
        (["n.ipynb", "-p", "a b=1"], "'a b'"),
        (["n.ipynb", "-pa=1", "-pa=2"], "given twice"),
        (["n.ipynb", '-pa=[{"b": 1, "b": 2}]'], "'b' is repeated"),
        (["n.ipynb", "--mask=("], "not a regular expression"),
        (["n.ipynb", "--out=n.ipynb"], "not a folder"),
        (["results.jsonl", "--out=."], "would write over it"),
        (["n.ipynb", "--out=later"], "format 1"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(tmp_path, arguments, words):
    save(tmp_path / "n.ipynb", "1")
    (tmp_path / "results.jsonl").write_text('{"notebook": "n.ipynb"}')
    (tmp_path / "empty").mkdir()
    (tmp_path / "later").mkdir()
    (tmp_path / "later/.firecell-eval").write_text("firecell eval, format 2\n")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    done = firecell("eval", *arguments, cwd=tmp_path)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_an_id_that_the_locale_cannot_hold_still_runs(gateway, tmp_path):
    save(tmp_path / "n.ipynb", "print('é')")
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"notebook": "n.ipynb", "id": "Zoë"}))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert Evaluation(tmp_path, "tasks.jsonl", env=on(gateway) | ascii_only).outcome("Zoë")[0] == "passed"


def test_a_flood_of_output_fails_its_notebook(gateway, tmp_path):
    save(tmp_path / "n.ipynb", *["for _ in range(3): display({'application/json': [[]] * 90_000}, raw=True)"] * 9)
    assert Evaluation(tmp_path, ".", env=on(gateway)).outcome("n.ipynb")[:2] == ("failed", "output_limit")


def test_a_refused_token_stops_the_run_and_nothing_looks_passed(gateway, tmp_path):
    save(tmp_path / "n.ipynb", "1")
    done = firecell("eval", ".", cwd=tmp_path, env=on(gateway) | {"FIRECELL_TOKEN": "wrong"})
    assert (done.returncode, "did not accept the token" in done.stderr) == (3, True)
    assert 'errors="1"' in (tmp_path / "firecell-eval/junit.xml").read_text()


def test_the_example_task_list_passes_with_a_progress_bar_on_a_terminal(gateway, tmp_path):
    ours, theirs = pty.openpty()
    command = [*FIRECELL, "eval", REPOSITORY / "examples/eval/tasks.jsonl"]
    environment = on(gateway) | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs) as running:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert (running.returncode, b"3/3" in shown, b"3 passed" in shown) == (0, True, True)
