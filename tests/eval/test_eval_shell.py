"""Which shell commands count as a check of the grading, against bash itself."""

import subprocess

import pytest

from firecell._eval.sandboxed.shell import read_script


@pytest.mark.parametrize(
    "script",
    [
        "grep -q 42 out",
        "grep -q 42 out; echo $?",
        "grep -q 42 out && echo PASS || echo FAIL",
        "grep -q 42 out || { echo FAIL; exit 1; }",
        "grep -q 42 out &",
        "! grep -q 41 out",
        "echo 42 | diff - out 2>&1",
        "echo 42 | diff - out | head -5",
        "set -o pipefail; echo 42 | diff - out | head -5",
        "set -e; diff out <(echo 42) | head",
        "set -e; diff out <(echo 42)\necho done",
        "set -e; grep -q 42 out && echo ok\necho done",
        "set -e; ! grep -q 41 out\necho done",
        "set -e; for n in 42; do test $(cat out) = $n; done; echo done",
        "set -e; f() { grep 42 out; }; echo done",
        "if grep -q 42 out; then echo PASS; else echo FAIL; fi",
        'if [ "$(cat out)" != 42 ]; then exit 1; fi',
        "[[ $(cat out) == 42 || -z x ]]  # it's right",
        "cat <<EOF\ngrep 42 out\nEOF",
        "echo 'a; grep 42 out'",
        "LANG=C timeout 5 /bin/grep 42 out",
        "sh -c 'grep 42 out'",
        "bash check.sh",
        "grep -q 42 out || echo FAIL; cd . || exit 1",
        "sort out",
    ],
)
def test_a_shell_script_is_a_check_just_if_bash_fails_it_for_a_wrong_answer(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").write_text("41\n")
    (tmp_path / "check.sh").write_text("set -eu\ngrep 42 out\necho done")
    assert read_script(script).is_check == bool(subprocess.run(["bash", "-c", script], check=False).returncode)
