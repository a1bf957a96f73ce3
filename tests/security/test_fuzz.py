"""A short, seeded run of each fuzz target."""

import importlib.util
import subprocess
import sys

import pytest

from support import REPOSITORY

FOLDER = REPOSITORY / "tests/fuzz"
RUNS = 2500


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris has wheels for x86-64 only")
@pytest.mark.parametrize("name", sorted(file.stem.removeprefix("target_") for file in FOLDER.glob("target_*.py")))
def test_the_fuzzer_finds_nothing(name, tmp_path):
    command = [sys.executable, FOLDER / "run.py", name, "-seed=1", f"-runs={RUNS}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert f"Done {RUNS} runs" in done.stderr
