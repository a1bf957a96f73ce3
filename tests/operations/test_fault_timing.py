"""Faults at the worst moment, which the soak meets only by luck."""

import asyncio
import contextlib
import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest

from firecell._backends.registry import open_backend
from firecell._manager.manager import Manager
from firecell._models.checkpoints import ForkRequest
from firecell._models.sandboxes import SandboxRequest
from firecell._sdk import embedded
from firecell._sdk.loop import background_loop
from firecell_gateway._e2b.sandboxes import IdempotentCreates
from support import cgroups_of, is_running, stopped, wait_for
from support.restart import Site

pytestmark = pytest.mark.process_only


@pytest.fixture
def site(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        yield site


def agent_of(site, box, mark):
    site.run(box, f"import subprocess; subprocess.Popen(['sleep', '{mark}'])")
    (shown,) = [one for one in site.running() if one.cmdline() == ["sleep", str(mark)]]
    return shown.parent().parent()


def test_a_gateways_end_at_the_worst_moment_costs_no_env_and_runs_nothing_twice(site):
    site.start()
    reviving, forgotten, last = site.create(env={"NAME": "kept"}), site.create(), site.create()
    site.run(forgotten, "runs = []", key="stored")
    for key in ("first", "second"):
        site.run(forgotten, "runs.append(1)", key=key)
    agent = agent_of(site, reviving, 1001)
    assert site.run(reviving, "import os; os._exit(1)")["status"] == "died"
    with stopped(agent):
        cell = site.submit(reviving, "import os; print(os.environ['NAME'])")
        # By then the agent has been asked for a new kernel.
        site.run(last, "1")
        site.stop()
    wait_for(agent.children)
    # As if the disk had been full.
    with contextlib.closing(sqlite3.connect(site.kept / "store.sqlite3")) as store, store:
        store.execute("DELETE FROM executions WHERE sandbox_id = ? AND number > 0", [forgotten])
    site.start()

    assert site.outcome(reviving, cell)["stdout"] == "kept\n"
    retries = [site.run(forgotten, "runs.append(1)", key=key) for key in ("first", "second", "new")]
    assert [run["error"] and run["error"]["name"] for run in retries] == ["GatewayRestarted", "GatewayRestarted", None]
    assert site.value(forgotten, "runs") == "[1, 1, 1]"

    # With its last machine, the earlier gateway's warden ends, and removes the cgroups that this one is reading.
    for box in (forgotten, last):
        site.ask("DELETE", f"sandboxes/{box}")
    cell = site.begin(reviving, "import time; time.sleep(1000)")
    groups, custodian = cgroups_of([agent]), agent.parents()[2]
    with site.http.stream("GET", f"/v1/sandboxes/{reviving}/executions/{cell}/events") as events:
        with stopped(psutil.Process(site.gateway.process.pid)):
            agent.send_signal(signal.SIGKILL)
            wait_for(lambda: not (is_running(custodian) or any(path.exists() for path in groups)))
        *_, end = map(json.loads, events.iter_lines())
    assert (end["execution"]["status"], end["execution"]["error"]["name"]) == ("died", "SandboxEnded")
    assert site.states() == {}


def test_no_client_is_told_an_outcome_that_the_store_is_still_waiting_to_write(site):
    site.start()
    box = site.create()
    cell = site.begin(box, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    path = f"/v1/sandboxes/{box}/executions"
    connection = sqlite3.connect(site.kept / "store.sqlite3", isolation_level=None)
    with ThreadPoolExecutor() as threads, contextlib.closing(connection) as store:
        store.execute("BEGIN IMMEDIATE")
        # If the cell ends first, this reply waits for the store too.
        threads.submit(site.write, box, "go")
        wait_for(lambda: site.http.get(path).json()[0]["status"] == "ok")
        for way in ("?wait=true", "/events"):
            with pytest.raises(httpx.ReadTimeout):
                site.http.get(f"{path}/{cell}{way}", timeout=0.2)
        # Nor between a try that has failed and the next.
        wait_for(lambda: "a crash would lose" in site.gateway.log.read_text())
        with pytest.raises(httpx.ReadTimeout):
            site.http.get(f"{path}/{cell}", timeout=0.2)
        assert site.http.get("/healthz").json()["status"] == "store-behind"
    assert site.outcome(box, cell)["status"] == "ok"


def with_manager(backend, scenario):
    async def run():
        manager = Manager(await open_backend(backend, None))
        try:
            return await scenario(manager)
        finally:
            await manager.close()

    return asyncio.run(run())


def test_a_manager_closes_all_of_its_services_though_one_fails_to(backend):
    async def scenario():
        manager = Manager(await open_backend(backend, None))
        sandbox = await manager.create(SandboxRequest())
        with mock.patch.object(manager.images, "close", side_effect=KeyError), pytest.raises(KeyError):
            await manager.close()
        return sandbox.end_reason, manager.all()

    assert asyncio.run(scenario()) == ("firecell was shut down", [])


def test_a_sandbox_whose_client_left_while_it_started_is_never_listed(backend):
    async def scenario(manager):
        listed = set()
        creating = asyncio.create_task(manager.create(SandboxRequest()))
        await asyncio.sleep(0)
        (starting,) = manager._starting
        creating.cancel()
        starting.add_done_callback(lambda _: listed.update(manager.all()))
        await asyncio.wait([starting])
        return listed, sum(template.machines for template in manager.backend._templates)

    assert with_manager(backend, scenario) == (set(), 0)


async def leave_at_hand_over(manager, delay, creating):
    """Cancel it so many turns of the loop after the hand-over begins. How many sandboxes were listed, and are left."""
    hand_over, listed, loop = manager._assign, [], asyncio.get_running_loop()
    earlier = set(manager.all())

    def leave(turns):
        return loop.call_soon(leave, turns - 1) if turns else task.cancel()

    async def hand_over_and_leave(*arguments, **options):
        leave(delay)
        listed.extend(sandboxes := await hand_over(*arguments, **options))
        return sandboxes

    with mock.patch.object(manager, "_assign", hand_over_and_leave):
        await asyncio.wait([task := asyncio.create_task(creating)])
        await manager._tasks.join()
    assert task.cancelled()
    return len(listed), len(set(manager.all()) - earlier)


def test_a_client_that_leaves_at_the_last_moment_ends_no_sandbox_that_was_listed(backend):
    async def scenario(manager):
        return [await leave_at_hand_over(manager, delay, manager.create(SandboxRequest())) for delay in range(3)]

    assert with_manager(backend, scenario) == [(0, 0), (1, 1), (1, 1)]


def test_a_program_that_gives_up_at_the_last_moment_is_left_no_sandbox_that_it_cannot_reach(backend):
    async def scenario():
        parent = await embedded.create(backend, SandboxRequest())
        ways = (lambda: embedded.create(backend, SandboxRequest()), lambda: parent.fork(ForkRequest()))
        return [await leave_at_hand_over(parent._manager, delay, way()) for way in ways for delay in (1, 2)]

    assert background_loop().wait(scenario()) == [(1, 0)] * 4


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_a_creation_that_is_repeated_with_its_key_makes_one_sandbox_whenever_the_first_was_left(backend, delay):
    async def scenario(manager):
        def create():
            return repeats.once("tenant", "key", {}, lambda keep: manager.create(SandboxRequest(), if_unclaimed=keep))

        repeats = IdempotentCreates()
        await leave_at_hand_over(manager, delay, create())
        return [await create()] == manager.all()

    assert with_manager(backend, scenario)


def test_the_pool_is_filled_after_an_unexpected_error(backend, monkeypatch, caplog):
    async def scenario():
        manager = Manager(await open_backend(backend, None), pool_size=1)
        try:
            with mock.patch.object(manager.launcher, "start", side_effect=KeyError("a bug")):
                await asyncio.sleep(0)
            async with asyncio.timeout(60):
                while not manager.pool:
                    await asyncio.sleep(0.01)
        finally:
            await manager.close()

    monkeypatch.setattr("firecell._manager.pool._RETRY_S", 0.01)
    asyncio.run(scenario())
    assert "KeyError: 'a bug'" in caplog.text
