"""Marks of a sandbox's files, and putting the files back as they were."""

import subprocess
import sys
from pathlib import Path

SCENARIOS = Path(__file__).parents[1] / "support/programs/file_history.py"


def test_files_come_back_as_a_full_reading_found_them(tmp_path):
    done = subprocess.run([sys.executable, "-P", SCENARIOS, tmp_path, "0", "10"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr
    assert done.stdout.endswith("random_operations 9\n")
