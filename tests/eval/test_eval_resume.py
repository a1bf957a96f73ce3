"""Stopping a run, resuming it, and the sandboxes that it leaves."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from firecell import Sandbox
from firecell._eval.sandboxed.environment import digest
from support import FIRECELL, TOKEN, firecell, is_running, stdout_of, wait_for
from support.eval import Evaluation, on, results_in, save, save_tasks

STAMP = "import uuid; print(uuid.uuid4())"


def stamps(run):
    return {name: run.executed(name).cells[-1].outputs[0].text for name in run.results}


def evaluating(gateway):
    return [box for box in gateway.http.get("/v1/sandboxes").json() if "eval" in box["metadata"]]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_without_redoing_finished_work(gateway, tmp_path, stop):
    save(tmp_path / "a.ipynb", STAMP)
    save(tmp_path / "b.ipynb", "import time; time.sleep(600)")
    save(tmp_path / "c.ipynb", STAMP)
    command, out = [*FIRECELL, "eval", ".", "--jobs=1", "--out=out"], tmp_path / "out"
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=on(gateway),
        stdout=subprocess.PIPE,
        text=True,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        (box,) = wait_for(lambda: [box for box in evaluating(gateway) if box["metadata"]["eval"] == "b.ipynb"])
        assert "another firecell eval" in firecell("eval", ".", "--out=out", cwd=tmp_path, env=on(gateway)).stderr
        running.send_signal(stop)
        summary = running.stdout.read()
    (first,) = results_in(out).values()
    if stop == signal.SIGINT:
        assert (running.returncode, evaluating(gateway), "2 not finished" in summary) == (130, [], True)
        assert 'errors="2"' in (out / "junit.xml").read_text()
    else:
        assert box["expires_at"]
        gateway.http.delete(f"/v1/sandboxes/{box['id']}")
    with (out / "results.jsonl").open("a") as file:
        file.write('{"format": 1, "id": "b.ipynb", "status": "pas')
    before = (out / first["executed"]).read_bytes()

    save(tmp_path / "b.ipynb", STAMP)
    run = Evaluation(tmp_path, ".", env=on(gateway))
    assert (run.done.returncode, list(run.results)) == (0, ["a.ipynb", "b.ipynb", "c.ipynb"])
    assert (run.results["a.ipynb"], (out / first["executed"]).read_bytes()) == (first, before)
    assert "1 from an earlier run" in run.done.stdout


def test_only_what_changed_or_was_damaged_runs_again(gateway, tmp_path):
    tasks = {name: ([STAMP], {}) for name in ("same", "code", "parameter", "torn", "format", "lost")}
    tasks["failed"] = ([f"{STAMP}; 1 / 0"], {})
    tasks["data"] = ([STAMP], {"upload": "data"})
    tasks["grader"] = (["1"], {"grading": "check.py"})
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("1")
    (tmp_path / "check.py").write_text(STAMP)
    first = Evaluation(tmp_path, save_tasks(tmp_path, tasks), env=on(gateway))
    before = stamps(first)

    tasks |= {"code": (["1", STAMP], {}), "parameter": ([STAMP], {"parameters": {"n": 1}})}
    (tmp_path / "data/a.csv").write_text("2")
    (tmp_path / "check.py").write_text(f"{STAMP} # stricter")
    (first.folder_of("torn") / "result.json").write_text('{"format": 1, "id": "to')
    (first.folder_of("format") / "result.json").write_text(json.dumps(first.results["format"] | {"format": 2}))
    (first.folder_of("lost") / "lost.ipynb").unlink()
    second = Evaluation(tmp_path, save_tasks(tmp_path, tasks), env=on(gateway))
    assert {name for name, stamp in stamps(second).items() if stamp == before[name]} == {"same", "failed"}
    assert second.done.returncode == 1

    seen = [stamps(Evaluation(tmp_path, "same.ipynb", *more, env=on(gateway))) for more in ([], ["--fresh"], ["-pn=1"])]
    assert len({stamp["same.ipynb"] for stamp in seen}) == 3


def test_a_result_that_passed_is_kept_until_another_has(gateway, tmp_path):
    kept = []
    for ending in ("", "1 / 0", "2 / 0", "pass"):
        save(tmp_path / "n.ipynb", f"open('a.txt', 'w').write({ending!r} or 'good')\n{ending}")
        run = Evaluation(tmp_path, ".", env=on(gateway))
        kept.append([path.read_text() for path in run.out.glob("last-passed/*/files/a.txt")])
        assert (list(run.results), "last-passed/n-" in run.done.stderr) == (["n.ipynb"], "/" in ending)
    assert kept == [[], ["good"], ["good"], []]


def test_a_change_to_a_data_source_makes_a_finished_task_run_again(backend, tmp_path):
    save(tmp_path / "n.ipynb", "assert open('/data/sales/a.csv').read() == '1'")
    (tmp_path / "sales").mkdir()
    (tmp_path / "sales/a.csv").write_text("1")
    (tmp_path / "firecell.toml").write_text('[[data]]\nname = "sales"\npath = "sales"')

    def summary():
        env = {"FIRECELL_BACKEND": backend, "FIRECELL_CONFIG": "firecell.toml"}
        return Evaluation(tmp_path, "n.ipynb", "--data=sales", env=env).done.stdout.partition("(")[0].split("\n")[0]

    assert [summary(), summary()] == ["1 passed", "1 passed; 1 from an earlier run "]
    (tmp_path / "sales/a.csv").write_text("2")
    assert summary() == "1 failed"


def test_a_change_to_a_package_changes_the_digest_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    (tmp_path / "package/__pycache__").mkdir(parents=True)
    digests = [digest(has_image=False)]
    for name in ("__pycache__/a.pyc", "a.py"):
        (tmp_path / "package" / name).touch()
        digests.append(digest(has_image=False))
    assert digests[0] == digests[1] != digests[2]


def test_a_sandbox_that_is_lost_is_an_error_of_its_notebook_alone(gateway, tmp_path):
    save(tmp_path / "a.ipynb", "import time; time.sleep(600)")
    save(tmp_path / "b.ipynb", "1")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(Evaluation, tmp_path, ".", "--jobs=1", env=on(gateway))
        gateway.http.delete(f"/v1/sandboxes/{wait_for(lambda: evaluating(gateway))[0]['id']}")
    assert [running.result().outcome(name)[:2] for name in ("a.ipynb", "b.ipynb")] == [
        ("error", "sandbox"),
        ("passed", None),
    ]


def test_a_failed_sandbox_stays_on_the_gateway(gateway, tmp_path):
    save(tmp_path / "good.ipynb", "1")
    save(tmp_path / "bad.ipynb", "clue = 7", "1 / 0")
    assert Evaluation(tmp_path, ".", env=on(gateway)).results["bad.ipynb"]["kept"] is None
    assert evaluating(gateway) == []
    run = Evaluation(tmp_path, ".", "--keep-failed", env=on(gateway))
    kept = run.results["bad.ipynb"]["kept"]
    assert [(box["id"], box["kernel_id"]) for box in evaluating(gateway)] == [tuple(kept.values())]
    assert f"{kept['sandbox_id']}, kernel_id {kept['kernel_id']}" in run.done.stderr
    assert Evaluation(tmp_path, ".", "--keep-failed", env=on(gateway)).results == run.results
    box = Sandbox.connect(kept["sandbox_id"], gateway.url, TOKEN)
    assert stdout_of(box, "print(clue)") == "7"
    box.close()


@pytest.mark.process_only
@pytest.mark.parametrize("ending", ["enter", "kill"])
def test_without_a_gateway_a_kept_sandbox_lasts_as_long_as_the_command(backend, tmp_path, ending):
    save(tmp_path / "bad.ipynb", "clue = 7", "1 / 0")
    command = [*FIRECELL, "eval", ".", "--keep-failed", f"--backend={backend}"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env={"FIRECELL_DATA_DIR": tmp_path / "data"}, **pipes) as running:
        url, token = re.findall(r"=(\S+)", next(line for line in running.stderr if "FIRECELL_URL" in line))
        kept = results_in(tmp_path / "firecell-eval")["bad.ipynb"]["kept"]
        assert stdout_of(Sandbox.connect(kept["sandbox_id"], url, token), "print(clue)") == "7"
        assert httpx.get(f"{url}/v1/sandboxes", trust_env=False).status_code == 401
        children = psutil.Process(running.pid).children(recursive=True)
        if ending == "kill":
            running.kill()
        else:
            running.communicate("\n")
            assert running.returncode == 1
    wait_for(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("name", ["results.jsonl", "junit.xml", "report.html"])
def test_another_programs_report_is_not_written_over(gateway, tmp_path, name):
    save(tmp_path / "a.ipynb", "1")
    (tmp_path / name).write_text("mine")
    done = firecell("eval", "a.ipynb", "--out", ".", cwd=tmp_path, env=on(gateway))
    assert (done.returncode, (tmp_path / name).read_text()) == (2, "mine")
    assert f"{name} is not from firecell eval" in done.stderr
