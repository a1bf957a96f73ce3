"""A corpus runs in a sandbox and in a stock ipykernel or `python`, and both must agree.

docs/sandboxes/results.md lists the differences that are meant.
"""

import json
import shutil
import subprocess
import sys

import pytest

from firecell import Sandbox
from support import TOKEN, Gateway, firecell
from support.stock_kernel import (
    CORPUS,
    cells_of,
    differences,
    files_in,
    plain_environment,
    run_plainly,
    sandbox_outcome,
)

START_UP = """\
import locale, os, sys, time, numpy, pandas, pyarrow, matplotlib.pyplot
print(sys.flags.optimize, sys.warnoptions, hash("a") if "PYTHONHASHSEED" in os.environ else "", time.tzname)
print(locale.setlocale(locale.LC_CTYPE), pyarrow.cpu_count(), pandas.get_option("future.infer_string"))
print(matplotlib.get_backend(), matplotlib.rcParams["lines.linewidth"], globals().get("from_start_up"))
print(get_ipython().ast_node_interactivity, os.environ.get("REGION"))
import mine
mine.__file__
"""


@pytest.fixture
def home(tmp_path_factory):
    """Each has the same parent, so matplotlib lists its fonts once."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def gateway_on_process(tmp_path_factory):
    """It spares each `firecell run` the warming of a template."""
    with Gateway(tmp_path_factory.mktemp("gateway"), "--backend=process") as gateway:
        yield {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}


def assert_same_answers(cells, home, env=None, files=None):
    with Sandbox(backend="process", env=env) as box:
        for name, text in (files or {}).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
            box.files.write(name, text)
        ours = [sandbox_outcome(box.run(code)) for code in cells]
        box.restart()
        box.files.download("", copy := home.with_name(f"{home.name}-copy"))
    plain = run_plainly(cells, home, env)
    found = {code: differences(*pair) for code, *pair in zip(cells, plain, ours, strict=True)}
    assert {code: parts for code, parts in found.items() if parts} == {}
    assert files_in(copy) == files_in(home)
    return plain


@pytest.mark.parametrize("path", sorted(CORPUS.glob("cells/*.ipy")), ids=lambda path: path.stem)
def test_cells_answer_as_in_a_stock_kernel(path, home):
    plain = assert_same_answers(cells_of(path), home)
    # Two kernels that fail alike at an import would agree too.
    assert not [outcome for outcome in plain if outcome["error"] and outcome["error"][0] == "ModuleNotFoundError"]


@pytest.mark.parametrize(
    ("env", "files"),
    [
        ({"MPLBACKEND": "svg", "MATPLOTLIBRC": "/home/user/rc", "TZ": "Asia/Tokyo"}, {"rc": "lines.linewidth: 5"}),
        ({"MPLBACKEND": "TkAgg"}, {".config/matplotlib/matplotlibrc": "lines.linewidth: 6"}),
        ({"PYTHONPATH": "/home/user/lib", "PYTHONHASHSEED": "7", "PYTHONOPTIMIZE": "1"}, {"lib/mine.py": ""}),
        ({"OMP_NUM_THREADS": "1", "LC_ALL": "C"}, {"matplotlibrc": "lines.linewidth: 7"}),
        ({"PANDAS_FUTURE_INFER_STRING": "0"}, {}),
        (
            {"REGION": "North"},
            {
                ".ipython/profile_default/startup/first.py": "import os; from_start_up = os.environ['REGION']",
                ".ipython/profile_default/ipython_config.py": "c.InteractiveShell.ast_node_interactivity = 'all'",
            },
        ),
    ],
    ids=["matplotlib", "no screen", "python", "native", "pandas", "ipython"],
)
def test_variables_and_files_that_are_read_at_start_up_take_effect(env, files, home):
    (outcome,) = assert_same_answers([START_UP], home, env, files)
    assert outcome["stdout"].count("\n") == 4


@pytest.mark.on_newest_python
@pytest.mark.parametrize("path", sorted(CORPUS.glob("scripts/*.py")), ids=lambda path: path.stem)
def test_a_script_leaves_what_python_leaves(path, home, gateway_on_process, tmp_path):
    shutil.copy(path, home)
    plain = subprocess.run(
        [sys.executable, path.name], cwd=home, env=plain_environment(home), input="", capture_output=True, text=True
    )
    (home / path.name).unlink()

    ours = firecell("run", path, "--json", cwd=tmp_path, env=gateway_on_process)
    run = json.loads(ours.stdout)
    traceback = f"{run['error']['traceback']}\n" if run["error"] and not run["exited"] else ""
    assert ours.returncode == min(plain.returncode, 1), ours.stderr
    assert run["stdout"] == plain.stdout.replace(str(home), "/home/user")
    assert run["stderr"] + traceback == plain.stderr.replace(str(home), "/home/user")
    saved = tmp_path / "firecell-out/files"
    assert files_in(saved) == files_in(home)
    assert {one.name for one in saved.glob("*/")} == {one.name for one in home.glob("[!._]*/")}
