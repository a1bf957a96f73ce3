"""Tenants' quotas, and what a new gateway knows of tenants."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import InvalidRequest, QuotaExceeded, RateLimited, Sandbox, SandboxNotFound, Unauthorized
from firecell._config import load_config
from firecell_gateway._web.access import TokenBucket
from support import TOKEN
from support.restart import Site
from support.tenant import assert_hidden, client, handshake, made, new_key, populated

CONFIG = """
[quotas]
sandboxes = 2
memory_mb = 3000
snapshots = 1

[quotas.tenants.hoarder]
snapshots_mb = 2

[quotas.tenants.hasty]
requests_per_second = 0.01
request_burst = 3

[quotas.tenants.paced]
requests_per_second = 1.5
request_burst = 1
"""
SMALL = {"memory_mb": 512}


@pytest.fixture(scope="module")
def site(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quotas")
    (folder / "firecell.toml").write_text(CONFIG)
    with Site(folder, backend) as started:
        started.flag = f"--config={folder / 'firecell.toml'}"
        started.start(started.flag)
        yield started


def test_sandboxes_and_memory_are_bounded_by_every_way_of_starting_one(site):
    token = new_key(site.gateway, "busy")["token"]
    with client(site.gateway, token) as http, ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda _: http.post("/v1/sandboxes", json={"limits": SMALL}), range(6)))
        assert sorted(reply.status_code for reply in replies) == [201] * 2 + [429] * 4
        first, second = (Sandbox.connect(r.json()["id"], site.gateway.url, token) for r in replies if r.is_success)
        saved = first.checkpoint()
        for path, body in [
            ("/api/kernels", {}),
            ("/v1/sandboxes", {"checkpoint": saved.id}),
            (f"/v1/sandboxes/{first.id}/fork", {}),
        ]:
            refused = http.post(path, json=body)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
            assert "quota of 2 for `sandboxes`" in refused.text
    Sandbox(site.gateway.url, new_key(site.gateway, "neighbour")["token"], limits=SMALL).close()
    second.close()
    with pytest.raises(QuotaExceeded, match="`sandboxes`"):
        first.fork(2)
    with pytest.raises(QuotaExceeded, match="3,000 for `memory_mb`, holds 512 and would need 2,500") as refusal:
        Sandbox(site.gateway.url, token, limits={"memory_mb": 2500})
    assert refusal.value.retry_after == 5
    first.fork()[0].close()
    with pytest.raises(QuotaExceeded, match="`snapshots`"):
        first.pause()
    first.checkpoints.delete(saved)
    for _ in range(2):
        assert (first.pause().state, first.resume().state) == ("paused", "running")
    first.close()


def test_a_snapshot_over_the_quota_is_dropped_and_the_sandbox_runs_on(site):
    with Sandbox(site.gateway.url, new_key(site.gateway, "hoarder")["token"], limits=SMALL) as box:
        box.run("import os; noise = os.urandom(3 * 2**20)")
        before = set(site.kept.glob("snapshots/*"))
        with pytest.raises(QuotaExceeded, match="`snapshots_mb`"):
            box.checkpoint()
        assert set(site.kept.glob("snapshots/*")) <= before
        assert box.run("len(noise)").status == "ok"


def test_a_tenants_keys_share_one_rate_and_its_sandbox_tokens_another(site):
    first, second = (new_key(site.gateway, "hasty")["token"] for _ in range(2))
    with client(site.gateway, first) as one, client(site.gateway, second) as other:
        box = made(one.post("/v1/sandboxes", json={"limits": SMALL}))
        path = f"/v1/sandboxes/{box['id']}"
        with client(site.gateway, made(one.post(f"{path}/tokens"))["token"]) as helper:
            assert [helper.get(path).status_code for _ in range(4)] == [200, 200, 200, 429]
        assert other.get(path).status_code == 200
        for refused in (one.get(path), other.get("/api/kernels")):
            assert refused.status_code == 429
            assert 1 < int(refused.headers["Retry-After"]) <= 100
        assert handshake(site.gateway, first, box["kernel_id"])[0] == 429
    with pytest.raises(RateLimited, match="`requests_per_second`"):
        Sandbox.connect(box["id"], site.gateway.url, first)
    assert site.http.delete(path).status_code == 204


def test_the_sdk_waits_out_a_short_refusal_and_sends_its_body_again(site):
    box = Sandbox(site.gateway.url, new_key(site.gateway, "paced")["token"], limits=SMALL)
    box.files.write("first.txt", "first")
    box.files.write("second.txt", "second " * 50_000)
    assert "method=PUT status=429 problem=rate-limited" in site.gateway.log.read_text()
    assert site.http.get(f"/v1/sandboxes/{box.id}/files/second.txt").text == "second " * 50_000
    site.ask("DELETE", f"sandboxes/{box.id}")


def test_a_new_gateway_keeps_keys_owners_and_what_each_holds(site):
    key, revoked, rival = (new_key(site.gateway, tenant) for tenant in ("lasting", "lasting", "rival"))
    with client(site.gateway, key["token"]) as http:
        ended = made(http.post("/v1/sandboxes", json={"limits": SMALL}))["id"]
        http.delete(f"/v1/sandboxes/{ended}")
        names = populated(http)
    tokens = [
        Sandbox.connect(names["id"], site.gateway.url, maker).tokens.create().token
        for maker in (key["token"], revoked["token"], TOKEN)
    ]
    site.ask("DELETE", f"keys/{revoked['id']}")
    site.stop()
    site.start(site.flag, token="a-new-token")
    url = site.gateway.url

    for hidden in (names, {**names, "id": ended}):
        assert_hidden(site.gateway, rival["token"], hidden)
    with pytest.raises(SandboxNotFound, match="was destroyed"):
        Sandbox.connect(ended, url, key["token"])
    assert Sandbox.connect(names["id"], url, tokens[0]).run("1").status == "ok"
    for token in (revoked["token"], *tokens[1:], TOKEN):
        with pytest.raises(Unauthorized):
            Sandbox.connect(names["id"], url, token)
    box = Sandbox.connect(names["id"], url, key["token"])
    with pytest.raises(QuotaExceeded, match="`memory_mb`, holds 2,048"):
        box.fork()
    with pytest.raises(QuotaExceeded, match="`snapshots`, holds 1"):
        box.checkpoint()


def test_the_operators_tenant_has_only_the_quota_that_names_it(tmp_path):
    (file := tmp_path / "firecell.toml").write_text(f"{CONFIG}\n[quotas.tenants.default]\nsnapshots = 0")
    quotas = load_config(file).quotas
    assert (quotas.of("default").sandboxes, quotas.of("default").snapshots) == (None, 0)
    assert (quotas.of("hasty").sandboxes, quotas.of("hasty").request_burst) == (2, 3)


@pytest.mark.parametrize(
    ("text", "key"),
    [("[quotas]\nsandboxes = -1", "quotas.sandboxes"), ("[quotas.tenants.a]\nmemory = 1", "`memory`")],
)
def test_a_mistake_names_its_key(tmp_path, text, key):
    (file := tmp_path / "firecell.toml").write_text(text)
    with pytest.raises(InvalidRequest, match=key):
        load_config(file)


@given(st.floats(0.01, 1000), st.integers(1, 20), st.lists(st.floats(0, 2), max_size=80))
def test_a_bucket_keeps_to_its_rate_and_to_its_word(rate, size, gaps):
    bucket, now, admitted = TokenBucket(rate, size), 100.0, []
    for gap in gaps:
        if wait_s := bucket.take(now := now + gap):
            assert len(admitted) >= size
            now += wait_s + 1e-6
            assert bucket.take(now) == 0
        admitted.append(now)
    for first, start in enumerate(admitted):
        assert len(admitted) - first <= math.floor(size + (now - start) * rate + 1e-6)
