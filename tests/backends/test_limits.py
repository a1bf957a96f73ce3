"""A greedy cell meets its limit, is told which, and costs its neighbour nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell import BackendUnavailable, Sandbox
from support import greedy_cells as greedy
from support import stdout_of
from support.jupyter import Client, contents, text_of

pytestmark = pytest.mark.as_ordinary_user

ALL_LIMITS = {"memory_mb", "cpus", "disk_mb", "processes", "open_files", "output_mb", "timeout", "ttl", "lifetime"}


@pytest.fixture(scope="module")
def neighbour(gateway):
    with gateway.sandbox() as box:
        box.run("answers = 0")
        yield box


@pytest.fixture
def small(gateway):
    with gateway.sandbox(limits=greedy.SMALL) as box:
        yield box


@pytest.fixture
def beside_neighbour(neighbour):
    """Run a cell, while the neighbour is asked again and again, and once more afterwards."""

    def run(box, code, timeout=60):
        with ThreadPoolExecutor() as threads:
            running = threads.submit(box.run, code, timeout=timeout)
            is_last = False
            while not is_last:
                is_last = running.done()
                answer = neighbour.run("import subprocess, time; answers += 1; subprocess.run('true'); time.sleep(0.1)")
                assert (answer.status, answer.state_lost, answer.limits_hit) == ("ok", False, {})
        return running.result()

    return run


@pytest.mark.on_gvisor
@pytest.mark.parametrize(
    ("code", "limit", "status"),
    [
        pytest.param(greedy.FORK_BOMB, "processes", "ok", id="fork bomb"),
        pytest.param(greedy.THREAD_BOMB, "processes", "error", id="thread bomb"),
        pytest.param(greedy.MEMORY_HOG, "memory_mb", "died", id="memory hog"),
        pytest.param(greedy.CHILD_HOG, "memory_mb", "ok", id="memory hog in a child"),
        pytest.param(greedy.DISK_FILLER, "disk_mb", "ok", id="disk filler"),
        pytest.param(greedy.FILE_HOARDER, "open_files", "error", id="file hoarder"),
        pytest.param(greedy.FLOOD, "output_mb", "ok", id="flood"),
    ],
)
def test_a_greedy_cell_is_told_its_limit_while_a_neighbour_answers(small, beside_neighbour, code, limit, status):
    run = beside_neighbour(small, code)
    assert (run.status, run.limits_hit) == (status, {limit: greedy.SMALL[limit]}), run.error
    assert f"Limit reached: {limit} = {greedy.SMALL[limit]} " in run.to_text()
    assert small.executions.get(run.id).limits_hit == run.limits_hit
    small.restart()
    after = small.run("import os; os.system('sleep 0.1; rm -f /tmp/big')")
    assert (after.results[0].text, after.limits_hit) == ("0", {})


def test_a_spinner_is_held_to_its_share_and_stopped_at_its_timeout(gateway, beside_neighbour):
    with gateway.sandbox(limits={"cpus": 0.2}) as box:
        run = beside_neighbour(box, greedy.SPINNER, timeout=1.5)
        assert (run.status, run.limits_hit["timeout"]) == ("timeout", 1.5)
        assert "Limit reached: timeout = 1.5 " in run.to_text()
        if "cpus" in box.info().hard_limits:
            assert run.usage.cpu_ms < 0.3 * run.usage.wall_ms
        # On a busy machine it may not even get its share.
        assert ("cpus" in run.limits_hit) == (run.usage.cpu_ms >= 0.8 * 0.2 * run.usage.wall_ms)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (greedy.TIDY_DISK_FILLER, "disk_mb"),
        (greedy.TIDY_FILE_HOARDER, "open_files"),
        ("import socket; a, b = socket.socketpair(); a.setblocking(False); a.recv(1)", None),
    ],
)
def test_an_error_names_a_limit_that_the_cell_has_left_again_and_no_other(small, code, expected):
    run = small.run(code)
    assert (run.status, list(run.limits_hit)) == ("error", [expected] if expected else [])


def test_the_limit_on_open_files_holds_in_new_kernels_and_forks_and_cannot_be_raised(small, gateway):
    limit = "import resource; print(*resource.getrlimit(resource.RLIMIT_NOFILE))"
    (child,) = small.fork()
    with child:
        small.restart()
        assert [stdout_of(box, limit) for box in (small, child)] == ["128 128"] * 2
        assert child.run("resource.setrlimit(resource.RLIMIT_NOFILE, (129, 129))").error.name == "ValueError"
    with gateway.sandbox() as usual:
        assert stdout_of(usual, limit) == "4096 4096"


def test_output_past_its_limit_reaches_no_reader_and_each_cell_starts_afresh(small, gateway):
    shown = "from IPython.display import HTML\nfor _ in range(50): display(HTML('x' * 100_000))"
    *events, end = small.stream(greedy.FLOOD)
    streamed = "".join(event.text for event in events)
    assert 1_000_000 < len(streamed) < 2**20 + 100
    assert (streamed.endswith("at the limit `output_mb` of 1 MiB]\n"), end.execution.truncated) == (True, True)
    assert len(small.run(shown).results) == 10
    with Client(gateway, small.info().kernel_id, v1=True) as client:
        flood, displays = client.run(greedy.FLOOD), client.run(shown)
        assert (1_000_000 < len(text_of(flood)) <= 2**20, "`output_mb`" in text_of(flood, "stderr")) == (True, True)
        assert len(contents(displays, "display_data")) == 10
        assert text_of(client.run("print('again')")) == "again\n"


def test_an_expiry_in_the_middle_of_a_cell_is_named(small):
    cell = small.stream(f"print('begun', flush=True)\n{greedy.SPINNER}")
    next(cell)
    small.set_ttl(0.1)
    *_, end = cell
    assert (end.execution.status, end.execution.limits_hit) == ("died", {"ttl": 0.1})


def test_a_sandbox_and_its_backend_say_of_each_limit_whether_it_is_hard(neighbour, gateway):
    info, backend = neighbour.info(), gateway.http.get("/v1/backend").json()
    assert sorted([*info.hard_limits, *info.soft_limits]) == sorted(ALL_LIMITS)
    assert (backend["hard_limits"], backend["soft_limits"]) == (info.hard_limits, info.soft_limits)


def test_without_cgroups_a_setting_refuses_to_run_anything(tmp_path, monkeypatch):
    (config := tmp_path / "firecell.toml").write_text("limits.require_hard = true")
    monkeypatch.setenv("FIRECELL_CONFIG", str(config))
    monkeypatch.setenv("FIRECELL_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("firecell._backends.cgroups.make_parent", lambda name: None)
    with pytest.raises(BackendUnavailable, match=r"(?s)`limits.require_hard`.*memory_mb, cpus.*Delegate=yes"):
        Sandbox(backend="process")
    assert list(tmp_path.glob("run/*")) == []
