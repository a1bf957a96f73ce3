"""The operator's defaults, ceilings and capacity hold by every way in."""

import datetime
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell import CapacityExceeded, InvalidRequest, Limits, Sandbox
from firecell._provisioner.sandboxes import check_settings
from firecell._provisioner.settings import KernelspecSettings
from firecell._sdk.loop import background_loop
from support import TOKEN, Gateway, firecell, stdout_of, wait_for
from support.eval import Evaluation, on, save
from support.greedy_cells import SPINNER
from support.jupyter import Client, reply_of, text_of
from support.restart import Site

CONFIG = """
[limits.default]
memory_mb = 256
open_files = 200
timeout = 1.25
ttl = 300

[limits.max]
memory_mb = 512
cpus = 2
disk_mb = 100
processes = 64
open_files = 1000
output_mb = 4
timeout = 2
ttl = 600
lifetime = 600

[capacity]
sandboxes = 4
running = 3
memory_mb = 1024
wait = 0.2
"""
DEFAULTS = Limits(memory_mb=256, cpus=2, disk_mb=100, processes=64, open_files=200, output_mb=4)


def configured(folder, text):
    (file := folder / "firecell.toml").write_text(text)
    return f"--config={file}"


def ttl_of(info):
    return round((info.expires_at - info.created_at).total_seconds(), -2)


@pytest.fixture(scope="module")
def _strict(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    with Gateway(folder, f"--backend={backend}", "--pool=1", configured(folder, CONFIG)) as gateway:
        yield gateway


@pytest.fixture
def strict(_strict):
    yield _strict
    for one in _strict.http.get("/v1/sandboxes").json():
        _strict.http.delete(f"/v1/sandboxes/{one['id']}")


def test_a_pooled_sandbox_has_the_defaults_lowered_to_the_ceilings(strict):
    wait_for(lambda: strict.http.get("/healthz").json()["pool"])
    info = (box := strict.sandbox()).info()
    assert (info.limits, ttl_of(info), info.ceilings["ttl"]) == (DEFAULTS, 300, 600)
    code = "import resource, shutil; print(resource.getrlimit(resource.RLIMIT_NOFILE)[1], shutil.disk_usage('.').total)"
    assert stdout_of(box, code) == f"200 {100 * 2**20}"
    assert box.run("import time; time.sleep(30)").limits_hit == {"timeout": 1.25}


def test_a_request_above_a_ceiling_is_refused_by_name(strict):
    box = strict.sandbox(ttl=600, limits={"memory_mb": 512})
    ceilings = box.info().ceilings
    assert (len(ceilings), ceilings.pop("lifetime")) == (9, 600)
    for name, ceiling in ceilings.items():
        above = ceiling + 1
        ways = {
            "ttl": [strict.sandbox, box.set_ttl, box.fork],
            "timeout": [lambda timeout: box.run("ran = 1", timeout=timeout)],
        }.get(name, [lambda **limits: strict.sandbox(limits=limits)])
        for ask in ways:
            with pytest.raises(InvalidRequest, match=rf"`{name}` is {above:g}.*`limits.max.{name}` is {ceiling:g}$"):
                ask(**{name: above})
    assert (box.executions.list(), ttl_of(box.info())) == ([], 600)
    assert len(strict.http.get("/v1/sandboxes").json()) == 1


def test_a_jupyter_kernel_and_its_cells_are_held_to_the_ceilings(strict):
    kernel = strict.http.post("/api/kernels").json()
    info = strict.http.get(f"/v1/sandboxes/{kernel['sandbox_id']}").json()
    assert (Limits(**info["limits"]), info["expires_at"] is not None) == (DEFAULTS, True)
    with Client(strict, kernel["id"]) as client:
        stopped = client.run(f"kept = 1\n{SPINNER}")
        # On a busy machine the second interrupt can land in the traceback of the first, which costs the reply.
        assert reply_of(stopped)["ename"] in ("KeyboardInterrupt", "NoReply")
        assert "`limits.max.timeout` of 2 s" in text_of(stopped, "stderr")
        assert text_of(client.run("print(kept)")) == "1\n"
        deaf = client.run(f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n{SPINNER}")
        assert (reply_of(deaf)["ename"], text_of(deaf, "stderr").count("limits.max.timeout")) == ("KernelRestarted", 1)
        assert reply_of(client.run("kept"))["ename"] == "NameError"


def test_at_capacity_every_kind_of_start_is_told_when_to_retry(strict):
    (paused := strict.sandbox()).run("kept = 1")
    paused.pause()
    first, *_ = (strict.sandbox() for _ in range(3))
    others = [strict.http.post(path) for path in ("/v1/sandboxes", "/api/kernels")]
    assert [(one.status_code, one.headers["Retry-After"]) for one in others] == [(429, "1")] * 2
    for start, key in [(strict.sandbox, "sandboxes"), (first.fork, "sandboxes"), (paused.resume, "running")]:
        with pytest.raises(CapacityExceeded, match=f"`capacity.{key}`") as refusal:
            start()
        assert refusal.value.retry_after == 1
    assert (paused.run("kept").error.name, paused.info().state) == ("CapacityExceeded", "paused")
    first.pause()
    assert stdout_of(paused, "print(kept)") == "1"


def test_memory_counts_toward_capacity_and_what_can_never_fit_is_not_to_be_retried(strict):
    parent = strict.sandbox(limits={"memory_mb": 512})
    with pytest.raises(InvalidRequest, match=r"1,536 MiB.*`capacity.memory_mb` is 1,024"):
        parent.fork(3)
    with pytest.raises(CapacityExceeded, match=r"`capacity.memory_mb`"):
        parent.fork(2)
    assert len(parent.fork()) == 1


def test_starts_at_the_same_time_do_not_overshoot(strict):
    with ThreadPoolExecutor(8) as threads:
        statuses = threads.map(lambda _: strict.http.post("/v1/sandboxes").status_code, range(8))
    assert sorted(statuses) == [201] * 3 + [429] * 5


def test_the_commands_fit_their_own_times_to_the_ceilings_and_an_evaluation_waits_for_room(strict, tmp_path):
    assert firecell("run", "-c", "print(6 * 7)", cwd=tmp_path, env=on(strict)).stdout == "42\n"
    assert background_loop().wait(check_settings(KernelspecSettings(url=strict.url), TOKEN))
    notebooks = [save(tmp_path / f"{name}.ipynb", "import time; time.sleep(0.5)") for name in "ab"]
    strict.sandbox(), strict.sandbox()
    results = Evaluation(tmp_path, *notebooks, "--jobs=2", env=on(strict)).results
    assert [result["status"] for result in results.values()] == ["passed"] * 2


def test_what_was_saved_under_higher_ceilings_is_refused_and_kept(tmp_path, backend):
    with Site(tmp_path, backend) as site:
        site.start()
        large, fitting = (site.create(limits={"memory_mb": size}) for size in (512, 256))
        site.write(large, "kept", "text")
        checkpoint = site.ask("POST", f"sandboxes/{large}/checkpoints")["id"]
        site.ask("POST", f"sandboxes/{fitting}/pause")
        site.stop()
        site.start(configured(tmp_path, "[limits.max]\nmemory_mb = 300\ncpus = 1.5"))
        refusals = [
            site.ask("POST", f"sandboxes/{large}/fork", 400),
            site.ask("POST", "sandboxes", 400, checkpoint=checkpoint),
        ]
        site.ask("POST", f"sandboxes/{large}/pause")
        refusals.append(site.ask("POST", f"sandboxes/{large}/resume", 400))
        assert ["`limits.max.memory_mb` is 300" in one["detail"] for one in refusals] == [True] * 3
        assert b"text" in site.http.get(f"/v1/sandboxes/{large}/export").content
        assert site.ask("POST", f"sandboxes/{fitting}/resume")["limits"]["cpus"] == 1.5


def test_no_renewal_pause_or_fork_stretches_a_lifetime(strict):
    box = strict.sandbox(ttl=600)
    box.run("import time; time.sleep(1)")
    box.set_ttl(600)
    first = box.info()
    assert first.expires_at - first.created_at == datetime.timedelta(seconds=600)
    (child,) = box.fork()
    assert abs((child.info().expires_at - first.expires_at).total_seconds()) < 0.9
    assert box.pause(keep_memory=False).expires_at is None
    time.sleep(0.2)
    # The time that it had no machine does not count, and the time before does.
    end = box.resume().expires_at
    assert (end - first.expires_at).total_seconds() >= 0.2
    assert (end - datetime.datetime.now(datetime.UTC)).total_seconds() < 599


def test_an_embedded_sandbox_ends_with_its_lifetime_and_says_so(backend, tmp_path, monkeypatch):
    (config := tmp_path / "firecell.toml").write_text("limits.max.lifetime = 1.5")
    monkeypatch.setenv("FIRECELL_CONFIG", str(config))
    with Sandbox(backend=backend) as box:
        ended = box.run(SPINNER)
    assert (ended.status, ended.limits_hit) == ("died", {"lifetime": 1.5})
    with pytest.raises(InvalidRequest, match=r"`ttl` is 2.*`limits.max.lifetime` is 1.5"):
        Sandbox(backend=backend, ttl=2)


def test_a_gateway_does_not_start_without_the_file_that_it_was_given(tmp_path):
    done = firecell("serve", "--port=0", "--data-dir=data", "--config=absent.toml", cwd=tmp_path)
    assert (done.returncode != 0, "absent.toml: No such file" in done.stderr) == (True, True)
    assert "Traceback" not in done.stderr
