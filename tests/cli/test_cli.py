import json
import re
import subprocess
import sys

import pytest

from firecell import InvalidRequest
from firecell._sdk.uploads import plan_uploads
from firecell._sources.programs import read_program
from firecell_guest._wire.messages import parse_script_cell
from support import FIRECELL, REPOSITORY, TOKEN, firecell


def notebook(*sources, **top):
    cells = [{"cell_type": "code", "source": source, "metadata": {}, "outputs": []} for source in sources]
    return json.dumps(
        {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells, **top}, indent=1, ensure_ascii=False
    )


@pytest.fixture
def run(gateway, tmp_path):
    """`firecell run` on the shared gateway, which spares each test a template's start."""
    return lambda *arguments: firecell(
        "run", *arguments, cwd=tmp_path, env={"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}
    )


@pytest.mark.on_gvisor
def test_the_tour_shows_its_results_and_saves_its_files(backend, tmp_path):
    done = firecell("run", REPOSITORY / "notebooks/tour.ipynb", "--backend", backend, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Gentoo +124 +217\.2 +5076", done.stdout)
    assert "bar male: Adelie = 4043, Chinstrap = 3939, Gentoo = 5485" in done.stdout
    assert "line Gentoo: (2009-11-09, 2), (2009-11-10, 4)" in done.stdout
    assert [path.read_bytes()[:4] for path in (tmp_path / "firecell-out/pictures").iterdir()] == [b"\x89PNG"] * 3
    assert "Gentoo,124,217.2,5076.0" in (tmp_path / "firecell-out/files/summary.csv").read_text()


def test_json_prints_one_execution_and_nothing_else(run, tmp_path):
    done = run("-c", "print('é'); 1 + 1", "--json")
    execution = json.loads(done.stdout)
    assert (done.returncode, execution["stdout"], execution["results"][0]["text"]) == (0, "é\n", "2")
    assert list(tmp_path.iterdir()) == []


def test_a_script_gets_its_uploads_and_gives_its_files(run, tmp_path):
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs/a.txt").write_text("A")
    (tmp_path / "b.txt").write_text("B")
    (tmp_path / "job.py").write_text(
        "open('inputs/c.txt', 'w').write(open('inputs/a.txt').read() + open('b.txt').read())"
    )
    assert run("job.py", "--upload", "inputs", "--upload", "b.txt", "--out", "out").returncode == 0
    assert {path.name: path.read_text() for path in (tmp_path / "out").rglob("*.txt")} == {"c.txt": "AB"}


def test_a_failing_cell_stops_the_run_but_its_files_are_saved(run, tmp_path):
    (tmp_path / "n.ipynb").write_text(notebook("open('early', 'w').close()", "1 / 0", "print('too late')"))
    done = run("n.ipynb")
    assert (done.returncode, "too late" in done.stdout) == (1, False)
    assert "ZeroDivisionError" in done.stderr
    assert "1 more did not run" in done.stderr
    assert (tmp_path / "firecell-out/files/early").exists()


def test_a_stopped_run_saves_its_files_and_destroys_its_sandbox(gateway, tmp_path):
    (tmp_path / "n.ipynb").write_text(
        notebook("open('early', 'w').close()", "print('go', flush=True)\nwhile True: pass")
    )
    before = gateway.http.get("/v1/sandboxes").json()
    environment = {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}
    with subprocess.Popen(
        [*FIRECELL, "run", "n.ipynb"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
    ) as command:
        assert b"go\n" in iter(command.stdout.readline, b"")
        command.terminate()
        assert command.wait() == 130
    assert (tmp_path / "firecell-out/files/early").exists()
    assert gateway.http.get("/v1/sandboxes").json() == before


@pytest.mark.parametrize(("code", "status"), [("import sys; sys.exit(0)", 0), ("exit(1)", 1)])
def test_the_exit_code_tells_the_truth(run, code, status):
    assert run("-c", code).returncode == status


def saved_texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_file_past_the_end_of_a_cells_list_is_saved(run, tmp_path):
    # The second cell spares a thousand downloads.
    make = "for name in [*range(1000), 'last']: open(str(name), 'w').write('x')"
    (tmp_path / "n.ipynb").write_text(notebook(make, "!rm [0-9]*"))
    assert run("n.ipynb").returncode == 0
    assert saved_texts(tmp_path / "firecell-out") == {"files/last": "x"}


@pytest.mark.on_gvisor
def test_each_change_is_saved_or_named(run, tmp_path):
    (tmp_path / "input.txt").write_text("in")
    code = """
import atexit, os
f = open('open.txt', 'w'); f.write('flushed')
atexit.register(lambda: open('late.txt', 'w').write('at exit'))
!mkdir .cache; echo a > .cache/a; echo b > /mnt/data/b; echo c > /tmp/c; ln -s open.txt link; mkfifo pipe; rm input.txt
"""
    done = run("-c", code, "--upload", "input.txt")
    assert done.returncode == 0, done.stderr
    saved = {name.rpartition("/")[2]: text for name, text in saved_texts(tmp_path / "firecell-out").items()}
    assert saved == {"open.txt": "flushed", "late.txt": "at exit", "a": "a\n", "b": "b\n"}
    named = re.findall(r"^(?:not saved|deleted).*: (.*)$", done.stderr, re.MULTILINE)
    assert sorted(named) == ["/tmp/c", "input.txt", "link", "pipe"]


def test_no_run_destroys_an_earlier_result(run, tmp_path):
    def outcome(code):
        return run("-c", code).returncode, saved_texts(tmp_path / "firecell-out")

    good = "open('out', 'w').write('good')"
    assert outcome(good) == outcome(good) == (0, {"files/out": "good"})
    failing = "open('out', 'w'); 1 / 0"
    assert outcome(failing) == outcome(failing) == (1, {"files/out": "good", "failed/out": ""})
    assert outcome("!mkdir out; printf new > out/inside") == (
        0,
        {"files/out/inside": "new", "failed/out": "", "earlier/1/files/out": "good"},
    )


def test_no_picture_of_an_earlier_run_passes_for_this_ones(run, tmp_path):
    show = "from IPython.display import HTML\nfor text in {}: display(HTML(text))"
    run("-c", show.format(["same", "first", "third"]))
    run("-c", show.format(["same", "second"]))
    assert saved_texts(tmp_path / "firecell-out") == {
        "pictures/cell-1-1.html": "same",
        "pictures/cell-1-2.html": "second",
        "earlier/1/pictures/cell-1-2.html": "first",
        "earlier/1/pictures/cell-1-3.html": "third",
    }


def test_a_cell_that_is_tagged_to_be_skipped_does_not_run(run, tmp_path):
    document = json.loads(notebook("1 / 0", "print('ran')"))
    document["cells"][0]["metadata"]["tags"] = ["skip-execution"]
    (tmp_path / "n.ipynb").write_text(json.dumps(document))
    done = run("n.ipynb")
    assert (done.returncode, "ran" in done.stdout, "skipped cell 1" in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("source", "kinds", "stdout"),
    [
        (
            "import pandas as pd\nprint('a')\ndisplay(pd.Series([1]))\npd.DataFrame([1]).describe()",
            ["table"] * 2,
            "a\n",
        ),
        ("import matplotlib.pyplot as plt\nplt.plot([1]); plt.show()\nplt.figure(); plt.plot([2])", ["chart"] * 2, ""),
        ("import matplotlib.pyplot as plt\nplt.plot([1]); plt.savefig('a.pdf')", ["chart"], ""),
        ("import plotly.express as px\npx.bar(y=[1]).show()", ["chart"], ""),
        ("import asyncio\nprint(await asyncio.sleep(0, 'woke'))\n1 + 1", ["text"], "woke\n"),
        ("x = 3\n!printf {x}", [], "3"),
        ("get_ipython().system('printf exported')", [], "exported"),
    ],
    ids=["tables", "figures", "saved", "plotly", "await", "magics", "nbconvert"],
)
def test_a_script_still_gives_what_a_cell_would(run, tmp_path, source, kinds, stdout):
    (tmp_path / "job.py").write_text(source)
    execution = json.loads(run("job.py", "--json").stdout)
    assert (execution["error"], execution["stderr"], execution["stdout"]) == (None, "", stdout)
    assert [result["kind"] for result in execution["results"]] == kinds


@pytest.mark.parametrize(
    ("source", "status", "name", "line"),
    [
        ("\n\ndef f():\n    1 / 0\nf()", "error", "ZeroDivisionError", 4),
        ("x = 1\n>>> x", "error", "SyntaxError", 2),
        ("import ipywidgets, sys\nipywidgets.Text()\nsys.exit(4)", "error", "SystemExit", None),
        ("import time\ntime.sleep(60)", "timeout", "Timeout", 2),
        ("import ctypes\nctypes.string_at(0)", "died", "KernelDied", None),
    ],
)
def test_a_script_that_fails_says_how_and_where(run, tmp_path, source, status, name, line):
    (tmp_path / "job.py").write_text(source)
    done = run("job.py", "--json", "--timeout", 2 if status == "timeout" else 60)
    execution = json.loads(done.stdout)
    error = execution["error"]
    assert execution["stderr"] == ""
    assert (done.returncode, execution["status"], error["name"], error["line"]) == (1, status, name, line)


def test_a_module_beside_a_script_comes_before_one_that_the_kernel_has_imported(run, tmp_path):
    (tmp_path / "secrets.py").write_text("KEY = 'mine'")
    (tmp_path / "job.py").write_text("import secrets\nprint(secrets.KEY)")
    assert run("job.py", "--upload", "secrets.py").stdout == "mine\n"


def test_a_sandbox_cannot_drive_the_terminal(run):
    code = r"""
import pandas as pd
evil = '\x1b]0;title\x07\x9b2J[bold]x[/oops]'
print(evil); display(pd.DataFrame({evil: [evil]})); open(evil.replace('/', ''), 'w').close(); raise ValueError(evil)
"""
    done = run("-c", code)
    assert done.stdout.count("[bold]x[/oops]") == 3
    assert not set(done.stdout + done.stderr) & set("\x1b\x07\x9b")


def test_a_wide_table_says_what_is_left_out(run):
    done = run("-c", "import pandas as pd; pd.DataFrame({f'column_{n}': range(50) for n in range(60)})")
    assert re.search(r"50 rows x 60 columns; the first 20 x \d+ are shown", done.stdout)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.ipynb"], "No such file"),
        (["-c", "1", "--upload", "absent.csv"], "absent.csv"),
        (["-c", "1", "--timeout", "-1"], "timeout"),
        (["-c", "1", "--backend", "none"], "no backend named"),
        ([], "required"),
    ],
)
def test_bad_input_is_named_with_exit_code_2(run, arguments, words):
    done = run(*arguments)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False)


FORMAT_3 = {
    "nbformat": 3,
    "nbformat_minor": 0,
    "metadata": {},
    "worksheets": [
        {"cells": [{"cell_type": "code", "input": ["x = 'é'\n", "x"], "language": "python", "outputs": []}]}
    ],
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.ipynb", notebook(["x = 'é'\n", "x"], " ").encode("utf-8-sig")),
        ("N.IPYNB", notebook("x = 'é'\nx").replace("\n", "\r\n").encode()),
        ("n.ipynb", notebook("x = 'é'\nx", metadata={"kernelspec": {"name": "only-on-my-laptop"}}).encode()),
        ("n.ipynb", json.dumps(FORMAT_3).encode()),
        ("s.py", "x = 'é'\r\nx".encode("utf-8-sig")),
    ],
    ids=["bom", "crlf", "unknown-kernel", "format-3", "script"],
)
def test_files_as_people_save_them_give_the_same_cells(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (cell,) = read_program(tmp_path / name, None).cells
    assert (parse_script_cell(cell.code) or [cell.code])[-1] == "x = 'é'\nx"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("n.ipynb", b"", "not a valid notebook"),
        ("n.ipynb", b"[1]", "not a valid notebook"),
        ("n.ipynb", b"[" * 100_000, "not a valid notebook"),
        ("n.ipynb", notebook("1").encode("utf-16"), "UTF-8"),
        ("n.ipynb", notebook("1", metadata={"kernelspec": {"language": "Julia"}}).encode(), "language is Julia"),
        ("n.ipynb", notebook("1").replace('"code"', '"cod"').encode(), "unknown type"),
        ("data.csv", b"a,b", "--upload"),
    ],
    ids=["empty", "list", "deep", "utf-16", "language", "cell-type", "data"],
)
def test_a_file_that_cannot_run_says_why(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=words):
        read_program(tmp_path / name, None)


def test_a_strangers_data_folder_cannot_link_to_the_users_files(tmp_path):
    (tmp_path / "secret").write_text("canary")
    (tmp_path / "n.data").mkdir()
    (tmp_path / "n.data/innocent.csv").symlink_to(tmp_path / "secret")
    with pytest.raises(InvalidRequest, match="links"):
        plan_uploads([], tmp_path / "n.ipynb")


def test_doctor_reports_each_backend(tmp_path):
    done = firecell("doctor", "--json", cwd=tmp_path, env={"FIRECELL_DATA_DIR": str(tmp_path)})
    report = json.loads(done.stdout)
    assert (done.returncode, report["auto"]) == (0, "process")
    assert {entry["backend"]: entry["ready"] for entry in report["backends"]} == {
        "process": True,
        "gvisor": False,
        "firecracker": False,
    }


def test_charts_are_summarised_and_saved_in_the_form_that_they_have(run, tmp_path):
    done = run(
        "-c",
        "import altair as alt, matplotlib.pyplot as plt, pandas as pd, plotly.express as px\n"
        "px.pie(names=['a', 'b'], values=[1, 3]).show()\n"
        "alt.Chart(pd.DataFrame({'k': ['a'], 'n': [2]})).mark_bar().encode(x='k', y='n').show()\n"
        "plt.hist([1, 1, 3], bins=2); plt.savefig('spread.pdf'); plt.close()",
    )
    for line in ("pie: a = 1 (25%), b = 3 (75%)", "bar: a = 2", "1 to 2 = 2, 2 to 3 = 1", "Saved as: spread.pdf"):
        assert line in done.stdout
    pictures = tmp_path / "firecell-out/pictures"
    names = sorted(path.name for path in pictures.iterdir())
    assert names == ["cell-1-1.plotly.json", "cell-1-2.html", "cell-1-2.vl.json", "cell-1-3.png"]
    assert json.loads((pictures / names[0]).read_text())["data"][0]["labels"] == ["a", "b"]


def test_declaring_arguments_imports_nothing_more():
    code = """if True:
        import sys, firecell._cli.main as main
        before = set(sys.modules)
        main._parser()
        print(*{name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names})
    """
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.rpartition(".")[0] for name in added} == {"firecell._cli.arguments"}
