"""A default ttl counts from the tenant's last request, and one that was asked for does not."""

import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from firecell import Sandbox, SandboxNotFound
from support import wait_for
from support.jupyter import Client, reply_of
from support.restart import Site

pytestmark = pytest.mark.process_only
TTL_S = 2


@pytest.fixture
def start(backend, tmp_path):
    def start(more="", ttl=TTL_S):
        (config := tmp_path / "firecell.toml").write_text(f"[limits.default]\nttl = {ttl}\n{more}")
        site.start(f"--config={config}")
        return site

    with Site(tmp_path, backend) as site:
        yield start


def repeat(action, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        action()
        time.sleep(0.1)


def test_only_the_tenants_own_requests_renew_it(start):
    site = start()
    owner = {"Authorization": f"Bearer {site.ask('POST', 'keys', tenant='acme')['token']}"}
    used, watched, lent, asked = (
        site.ask("POST", "sandboxes", headers=owner, ttl=ttl)["id"] for ttl in [None] * 3 + [2]
    )
    holder = {"Authorization": f"Bearer {site.ask('POST', f'sandboxes/{lent}/tokens', headers=owner)['token']}"}
    (child,) = (one["id"] for one in site.ask("POST", f"sandboxes/{used}/fork", headers=owner))

    def use():
        for box, headers in [(used, owner), (child, owner), (asked, owner), (watched, None), (lent, holder)]:
            site.http.post(f"/v1/sandboxes/{box}/executions", json={"code": "1"}, headers=headers)

    repeat(use, 2 * TTL_S)
    assert site.states().keys() == {used, child}
    wait_for(lambda: not site.states())


def test_it_ends_no_cell_or_command_that_is_awaited(start):
    site = start()
    slow = f"import time; time.sleep({TTL_S * 1.5})"

    def cell():
        return site.run(site.create(), slow)["status"]

    def cell_fetched_later():
        submitted = site.submit(box := site.create(), slow)
        time.sleep(TTL_S * 1.75)
        return site.outcome(box, submitted)["status"]

    def cell_of_a_tokens_holder():
        token = site.ask("POST", f"sandboxes/{(box := site.create())}/tokens")["token"]
        headers = {"Authorization": f"Bearer {token}"}
        return site.ask("POST", f"sandboxes/{box}/executions", headers=headers, code=slow)["status"]

    def jupyter_cell():
        with Client(site.gateway, site.ask("POST", "sandboxes")["kernel_id"]) as client:
            return reply_of(client.run(slow))["status"]

    def command():
        return "ok" * (site.gateway.sandbox().commands.run(f"sleep {TTL_S * 1.5}").exit_code == 0)

    with ThreadPoolExecutor(5) as threads:
        ways = (cell, cell_fetched_later, cell_of_a_tokens_holder, jupyter_cell, command)
        assert list(threads.map(lambda way: way(), ways)) == ["ok"] * 5
    wait_for(lambda: not site.states())


def test_the_operators_ceilings_hold_against_use(start):
    site = start(f"[limits.max]\nttl = {TTL_S}\nlifetime = {2 * TTL_S}")
    with ThreadPoolExecutor() as threads:
        endless = threads.submit(site.run, site.create(), "import time; time.sleep(100)")
        used = site.create()
        ended = wait_for(lambda: site.http.get(f"/v1/sandboxes/{used}").json().get("detail"))
    assert ("lifetime" in ended, endless.result()["limits_hit"]) == (True, {"ttl": TTL_S})


def test_the_custodian_knows_of_the_last_request(start):
    site = start()
    box = site.create()
    repeat(lambda: site.run(box, "x = 1"), TTL_S * 1.25)
    site.stop()
    time.sleep(TTL_S / 4)
    assert site.running()
    wait_for(lambda: not site.running())


def test_few_requests_are_stored_and_it_goes_on_after_a_restart(start):
    site = start(ttl=1000)
    path, shown, stored = f"sandboxes/{site.create()}", set(), set()
    with contextlib.closing(sqlite3.connect(site.kept / "store.sqlite3")) as store:
        for _ in range(30):
            shown.add(site.ask("GET", path)["expires_at"])
            stored.update(store.execute("SELECT facts FROM sandboxes"))
    assert len(shown) == 30
    assert len(stored) <= 3
    site.stop()
    start(ttl=1000)
    assert site.ask("GET", path)["expires_at"] >= max(shown)


def test_an_operators_default_counts_from_use_in_an_embedding_program_too(backend, tmp_path, monkeypatch):
    (config := tmp_path / "firecell.toml").write_text("[limits.default]\nttl = 1")
    monkeypatch.setenv("FIRECELL_CONFIG", str(config))
    with Sandbox(backend=backend) as box:
        assert box.run("import time; time.sleep(1.5)").status == "ok"
        time.sleep(1.5)
        with pytest.raises(SandboxNotFound, match="ttl expired"):
            box.info()
