"""`firecell ls` and `rm`, `--json` on commands that came without it, and a run whose gateway goes silent."""

import json
import signal
import subprocess
import sys

import pytest

from firecell import Keys, Sandbox
from support import TOKEN, firecell, wait_for

pytestmark = pytest.mark.process_only

HASTY = """if True:
    import sys
    from firecell._cli import liveness, main
    liveness.QUIET_S, liveness.ANSWER_S = 0.05, float(sys.argv.pop(1))
    sys.exit(main.main())
"""


@pytest.fixture
def command(gateway, tmp_path):
    def run(*arguments, token=TOKEN):
        return firecell(*arguments, cwd=tmp_path, env={"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": token})

    return run


def test_a_tenant_lists_and_removes_only_its_own(gateway, command):
    key = Keys(gateway.url, TOKEN).create("lister").token
    with gateway.sandbox() as others, Sandbox(gateway.url, key, metadata={"job": "a\n\x1b[2Jb"}) as own:
        heading, row = command("ls", token=key).stdout.splitlines()
        assert heading.split()[:3] == ["ID", "STATE", "TENANT"]
        assert (row.split()[:3], row.split()[-1]) == ([own.id, "running", "lister"], r"job=a\n\x1b[2Jb")
        assert [one["id"] for one in json.loads(command("ls", "--json").stdout)][-2:] == [others.id, own.id]

        done = command("rm", others.id, own.id, own.id, "--json", token=key)
        assert (done.returncode, json.loads(done.stdout)) == (1, {"removed": [own.id], "not_found": [others.id]})
        assert command("ls", "-q", token=key).stdout == ""
        done = command("rm", others.id)
        assert (done.returncode, done.stdout) == (0, f"Removed {others.id}\n")


def test_ls_says_why_it_cannot_list(command, tmp_path):
    alone, refused = firecell("ls", cwd=tmp_path), command("ls", token="wrong")
    assert (alone.returncode, "FIRECELL_URL" in alone.stderr) == (2, True)
    assert (refused.returncode, "did not accept the token" in refused.stderr) == (3, True)


def test_eval_and_kernel_print_only_json(command, tmp_path):
    (tmp_path / "bad.py").write_text("1 / 0")
    done = command("eval", "bad.py", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout) == json.loads((tmp_path / "firecell-eval/results.jsonl").read_text())
    installed = json.loads(command("kernel", "install", "--prefix=.", "--json").stdout)
    assert json.loads(command("kernel", "rm", "--prefix=.", "--json").stdout) == {"removed": installed["installed"]}


def hasty_run(gateway, tmp_path, answer_s, *arguments):
    command = [sys.executable, "-c", HASTY, str(answer_s), "run", *arguments]
    environment = {"FIRECELL_URL": gateway.url, "FIRECELL_TOKEN": TOKEN}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)


def test_a_silent_cell_is_waited_for(gateway, tmp_path):
    with hasty_run(gateway, tmp_path, 60, "-c", "import time; time.sleep(1); 6 * 7") as running:
        assert running.communicate() == ("42\n", "")


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_run_gives_up_on_a_frozen_gateway(gateway, tmp_path, form):
    def sandboxes():
        return {f"/v1/sandboxes/{one['id']}" for one in gateway.http.get("/v1/sandboxes").json()}

    def busy_sandbox():
        return next((path for path in sandboxes() - others if gateway.http.get(f"{path}/executions").json()), None)

    others = sandboxes()
    with hasty_run(gateway, tmp_path, 1, "-c", "import time; time.sleep(200)", *form) as running:
        path = wait_for(busy_sandbox)
        gateway.process.send_signal(signal.SIGSTOP)
        try:
            _, said = running.communicate(timeout=60)
        finally:
            gateway.process.send_signal(signal.SIGCONT)
            gateway.http.delete(path)
    assert (running.returncode, "the gateway stopped answering" in said) == (3, True)
    assert path.rpartition("/")[2] in said
