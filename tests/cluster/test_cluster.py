"""Two Ray nodes on loopback: with PostgreSQL and SeaweedFS behind two gateways, and with `--cluster` alone."""

import asyncio
import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from firecell import (
    Audit,
    CapacityExceeded,
    CheckpointNotFound,
    InvalidRequest,
    Keys,
    NodeLost,
    NodeNotFound,
    Nodes,
    QuotaExceeded,
    Sandbox,
    SandboxNotFound,
    Unauthorized,
)
from firecell._backends.registry import open_backend
from firecell._cluster.forwarding import ForwardedRequest, ReplyMeta, RequestMeta, current_forwarded
from firecell._config import Config
from firecell._manager.manager import Manager
from firecell._models.sandboxes import SandboxRequest
from firecell._util.tasks import TaskScope
from support import FIRECELL, REPOSITORY, TOKEN, file_exists, firecell, is_running, stdout_of, stopped
from support.cluster import (
    NODE_MEMORY_MB,
    RAY_ENVIRONMENT,
    WHY_NO_CLUSTER,
    Cluster,
    Ray,
    RayNode,
    eventually,
    shared_cluster,
)
from support.eval import on, results_in, save
from support.jupyter import Client, text_of
from support.tenant import command_socket

pytestmark = [pytest.mark.skipif(bool(WHY_NO_CLUSTER), reason=str(WHY_NO_CLUSTER)), pytest.mark.timeout(400)]

UNTIL_TOLD = "import os, time\nopen('begun', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.1)\n"
# With the default overcommit, two of these fill a node.
HALF_A_NODE = {"memory_mb": 2 * NODE_MEMORY_MB}


@pytest.fixture(scope="module")
def ray():
    with Ray() as running:
        yield running


@pytest.fixture
def boxes(cluster):
    """Makes a sandbox, on a given node if need be. The cluster is whole before each test, and empty after it."""
    cluster.wait_until_whole()

    def make(node=None, token=TOKEN, **options):
        with contextlib.ExitStack() as misplaced:
            while True:
                box = Sandbox(cluster.live_gateways()[0].url, token, **options)
                if node is None or box.info().node == node.id:
                    return box
                misplaced.enter_context(box)

    yield make
    for http in [one.http for one in cluster.live_gateways()[:1]]:
        for kind in ("sandboxes", "checkpoints"):
            for one in http.get(f"/v1/{kind}").json():
                http.delete(f"/v1/{kind}/{one['id']}")


def by_way_of(gateway, box, token=TOKEN):
    return Sandbox.connect(box.id, gateway.url, token)


def stored_snapshots(cluster):
    listed = cluster.s3.list_objects_v2(Bucket="lake", Prefix="firecell/snapshots/").get("Contents", [])
    return {item["Key"].split("/")[2] for item in listed}


def ask_ray(ray, code):
    start = f"import json, ray; ray.init({ray.head.address!r}, namespace='firecell'); print(json.dumps({code}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", start], env=os.environ | RAY_ENVIRONMENT))


def pending_bundles(ray):
    groups = "ray.util.placement_group_table().values()"
    return ask_ray(ray, f"[list(one['bundles'].values()) for one in {groups} if one['state'] == 'PENDING']")


def once_there_is_room(work, *arguments, **options):
    """For some seconds, Ray's head can count memory that a node has freed."""
    for _ in range(10):
        with contextlib.suppress(CapacityExceeded):
            return work(*arguments, **options)
    return work(*arguments, **options)


def is_unanswered(box):
    """A request that is sent as the worker dies is cut short."""
    with contextlib.suppress(NodeLost):
        box.info()
    return False


def test_a_creation_that_is_cancelled_while_ray_is_told_of_it_hands_its_sandbox_on(monkeypatch):
    from firecell._cluster import placement
    from firecell._cluster.scheduler import NodeScheduler

    may_answer, unclaimed = threading.Event(), []

    def stalled_head(*_):
        may_answer.wait(60)
        raise ConnectionError

    async def scenario():
        tasks = TaskScope("the test")
        scheduler = NodeScheduler("node", None, placement.Placer(Config(), None, tasks), tasks)
        node = Manager(await open_backend("process", None), scheduler=scheduler)
        current_forwarded.set(ForwardedRequest(RequestMeta(secret="", is_placed=True), ReplyMeta(secret="")))
        try:
            creating = asyncio.create_task(node.create(SandboxRequest(), if_unclaimed=unclaimed.append))
            while not (node.all() or creating.done()):
                await asyncio.sleep(0.05)
            # By then the node's own part of the creation has returned.
            await asyncio.sleep(0.1)
            creating.cancel()
            await asyncio.wait([creating])
            return creating.cancelled(), node.all()
        finally:
            may_answer.set()
            await node.close()

    monkeypatch.setattr(placement, "_new_group", stalled_head)
    was_cancelled, listed = asyncio.run(scenario())
    assert (was_cancelled, len(listed), unclaimed) == (True, 1, listed)


def test_a_query_that_comes_as_a_worker_stops_is_refused_as_a_failure_of_the_database():
    from firecell._cluster.postgres import AsyncPostgres, DatabaseFailed

    async def scenario():
        await (link := AsyncPostgres(Config().cluster)).close()
        for late in (lambda: link.rows("SELECT 1"), lambda: link.transaction(print)):
            with pytest.raises(DatabaseFailed, match="stopping"):
                await late()

    asyncio.run(scenario())


def test_a_cluster_of_the_last_release_is_upgraded_a_node_at_a_time(tmp_path, monkeypatch):
    subprocess.run([REPOSITORY / ".ci/previous-release", "--unpack", release := tmp_path / "release"], check=True)
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, release.iterdir())))
    with Ray() as ray, shared_cluster(ray, tmp_path) as cluster:
        with cluster.gateway() as old:
            cluster.wait_until_whole()
            Nodes(old.url, TOKEN).drain(ray.second.id)
            (box := old.sandbox()).run("word = 'kept'")
        monkeypatch.delenv("PYTHONPATH")
        box = by_way_of(new := cluster.gateway(), box)
        assert (box.info().node, stdout_of(box, "print(word)")) == (ray.head.id, "kept")

        ray.second.kill()
        ray.second = RayNode(ray.folder, gcs_address=ray.head.address)
        cluster.wait_until_whole()
        assert Nodes(new.url, TOKEN).drain(ray.head.id).moved == [box.id]
        # It is running only if the old worker could call the new one.
        assert (box.info().node, box.info().state) == (ray.second.id, "running")
        assert (stdout_of(box, "print(word)"), len(box.executions.list())) == ("kept", 3)
        assert [entry.code for entry in box.audit() if entry.code] == ["word = 'kept'", *["print(word)"] * 2]


class TestWithTheFlagAlone:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, ray, tmp_path_factory):
        with contextlib.closing(Cluster(ray, tmp_path_factory.mktemp("alone"))) as cluster:
            yield cluster

    @pytest.fixture(autouse=True)
    def gateway(self, cluster):
        return next(iter(cluster.live_gateways()), None) or cluster.gateway()

    def test_it_spreads_and_refuses_what_needs_a_database(self, ray, boxes, gateway):
        first, second = boxes(), boxes()
        assert {first.info().node, second.info().node} == {ray.head.id, ray.second.id}
        first.run("word = 'kept'")
        copy = boxes(checkpoint=first.checkpoint().id)
        first.pause()
        assert [stdout_of(box, "print(word)") for box in (first, copy)] == ["kept", "kept"]
        assert by_way_of(gateway, second, second.tokens.create().token).info().id == second.id
        assert "checkpoint" in [entry.event for entry in first.audit()]
        cells, as_text = f"/v1/sandboxes/{second.id}/executions", {"Accept": "text/plain"}
        ran = gateway.http.post(f"{cells}?max_chars=5", json={"code": "10**9"}, headers=as_text)
        fetched = gateway.http.get(f"{cells}/{ran.headers['Execution-Id']}", headers=as_text)
        assert (ran.text, fetched.text) == ("1000…", "1000000000")
        with pytest.raises(InvalidRequest, match=r"key needs `cluster\.database`"):
            Keys(gateway.url, TOKEN).create("acme")
        nodes = Nodes(gateway.url, TOKEN)
        (reason,) = nodes.drain(second.info().node).stayed.values()
        assert "needs `cluster.database`" in reason
        nodes.reopen(second.info().node)

    def test_a_sandbox_that_ends_while_ray_is_reserving_its_memory_gives_it_back(self, ray, boxes):
        parent = boxes(ray.second)
        eventually(lambda: not pending_bundles(ray))
        (raylet,) = (one for one in ray.second.processes() if one.name() == "raylet")
        (head,) = (one for one in ray.head.processes() if one.name() == "gcs_server")
        for _ in range(4):
            # The head hears of the node's consent and of the sandbox's end at the same moment.
            with contextlib.ExitStack() as head_stopped:
                with stopped(raylet):
                    (child,) = parent.fork()
                    time.sleep(0.2)
                    head_stopped.enter_context(stopped(head))
                time.sleep(0.2)
                child.close()
                # Longer than a group without room is given.
                time.sleep(6)
        parent.close()
        eventually(lambda: ask_ray(ray, "ray.available_resources()['memory']") == 2 * NODE_MEMORY_MB * 2**20)

    def test_a_lost_worker_is_named_a_lost_gateway_loses_nothing_and_a_stop_leaves_nothing(
        self, ray, cluster, boxes, gateway
    ):
        spared, lost = boxes(ray.head), boxes(ray.second)
        spared.run("word = 'kept'")
        ray.second.worker().kill()
        with pytest.raises(SandboxNotFound, match="its node was lost"):
            eventually(lambda: is_unanswered(lost))
        gateway.process.kill()
        gateway.process.wait()
        gateway = cluster.gateway(token="", on_stop=None)
        gateway.process.terminate()
        assert (gateway.process.wait(90), "left the workers" in gateway.log.read_text()) == (0, True)
        gateway = cluster.gateway(token="")
        assert f"token: {TOKEN} " in gateway.log.read_text()
        assert stdout_of(by_way_of(gateway, spared), "print(word)") == "kept"
        processes = [one for node in (ray.head, ray.second) for one in (node.worker(), *node.guests())]
        gateway.process.terminate()
        assert gateway.process.wait(90) == 0
        eventually(lambda: not any(map(is_running, processes)))


class TestWithDatabaseAndBucket:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, ray, tmp_path_factory):
        quotas = "[quotas.tenants.small]\nsandboxes = 2\nsnapshots = 1\n"
        with shared_cluster(ray, tmp_path_factory.mktemp("shared"), quotas) as cluster:
            yield cluster

    @pytest.fixture(autouse=True)
    def gateways(self, cluster):
        while len(cluster.live_gateways()) < 2:
            cluster.gateway()
        return cluster.live_gateways()

    def test_sandboxes_spread_and_either_gateway_serves_each(self, ray, boxes, gateways):
        made = [boxes() for _ in range(4)]
        assert {box.info().node for box in made} == {ray.head.id, ray.second.id}
        content = os.urandom(3 * 2**20)
        for number, box in enumerate({box.info().node: box for box in made}.values()):
            box.run(f"number = {number}")
            box.files.write("data.bin", content)
            other = by_way_of(gateways[1], box)
            assert [event.text for event in other.stream("print(number)") if hasattr(event, "text")] == [f"{number}\n"]
            assert other.files.read("data.bin") == content
            assert other.commands.run("wc -c < data.bin").stdout.strip() == str(len(content))
            with Client(gateways[1], box.info().kernel_id) as client:
                assert text_of(client.run("print(number + 10)")) == f"{number + 10}\n"
        shell = other.commands.start("read word; echo $word; stty size", terminal=(24, 80))
        with command_socket(gateways[0], TOKEN, {"id": box.id, "command": shell.id}) as client:
            client.send(b"hi\n")
            assert b"".join(one for one in client if isinstance(one, bytes)) == b"hi\r\nhi\r\n24 80\r\n"
        assert box.run("print('number' in dir())", context=other.contexts.create()).stdout == "False\n"
        http = gateways[1].http
        assert [one["id"] for one in http.get("/v1/sandboxes").json()] == [box.id for box in made]
        assert {one["sandbox_id"] for one in http.get("/api/kernels").json()} == {box.id for box in made}
        assert {box.id for box in made} < set(http.get("/api/kernelspecs").json()["kernelspecs"])
        assert http.post("/api/kernels", json={"name": made[3].id}).json()["sandbox_id"] == made[3].id
        gauge = r'firecell_quota_used{node="(\w+)",quota="sandboxes",tenant="default"} (\d)'
        counted = {node: int(count) for node, count in re.findall(gauge, http.get("/metrics").text)}
        assert counted == Counter(box.info().node for box in made)
        assert "/v1/nodes/{node}/drain" in http.get("/openapi.json").json()["paths"]
        made[0].close()
        with pytest.raises(SandboxNotFound, match="has ended: it was destroyed"):
            by_way_of(gateways[1], made[0])

    def test_a_cell_can_be_interrupted_though_ray_blocks_that_signal(self, boxes):
        box = boxes()
        running = box.submit("word = 'kept'\n" + UNTIL_TOLD)
        eventually(lambda: file_exists(box, "begun"))
        box.interrupt()
        assert stdout_of(box, "print(word)") == "kept"
        assert box.executions.get(running.id).status == "interrupted"

    def test_a_client_that_reads_only_after_it_has_sent_all_hears_its_refusal(self, boxes, gateways):
        address = f"{gateways[0].url}/v1/sandboxes/{boxes().id}/executions"
        request = urllib.request.Request(address, bytes(30_000_000), gateways[0].http.headers)
        with pytest.raises(urllib.error.HTTPError, match="413") as refused:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        refused.value.close()

    def test_a_port_is_reached_by_path_and_by_host_and_learns_no_secret(self, ray, boxes, gateways):
        box = boxes(ray.second)
        serve = """
import http.server, threading
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(421)
        self.send_header("Firecell-Note", '{"secret": "", "is_misdirected": true}')
        self.end_headers()
        self.wfile.write(self.headers.as_bytes())
threading.Thread(target=http.server.HTTPServer(("127.0.0.1", 8000), Echo).serve_forever).start()
"""
        stdout_of(box, serve)
        path = httpx.URL(box.ports.link(8000).direct_url).path
        http = gateways[1].http
        for reply in (http.get(path), http.get("/", headers={"Host": f"8000-{box.id}.localhost"})):
            assert reply.status_code == 421
            assert "user-agent" in reply.text.lower()
            assert "firecell-errand" not in reply.text.lower()

    def test_e2bs_sdk_works_across_nodes(self, ray, boxes, gateways, monkeypatch):
        from e2b_code_interpreter import Sandbox as E2b

        for name, value in {"API_URL": gateways[0].url, "SANDBOX_URL": gateways[1].url, "API_KEY": TOKEN}.items():
            monkeypatch.setenv(f"E2B_{name}", value)
        made = [E2b.create() for _ in range(3)]
        assert {one["node"] for one in gateways[0].http.get("/v1/sandboxes").json()} == {ray.head.id, ray.second.id}
        for number, one in enumerate(made[:2]):
            one.files.write("n.txt", str(number))
            assert one.run_code("int(open('n.txt').read()) + 1").text == str(number + 1)
            assert httpx.get(one.download_url("n.txt"), trust_env=False).text == str(number)
        pages, listed = E2b.list(limit=2), []
        while pages.has_next:
            listed.append([one.sandbox_id for one in pages.next_items()])
        assert listed == [[made[2].sandbox_id, made[1].sandbox_id], [made[0].sandbox_id]]
        by_node = {Sandbox.connect(one.sandbox_id, gateways[0].url, TOKEN).info().node: one for one in made}
        for node, one in by_node.items():
            one.files.write("node.txt", node)
            one.create_snapshot(name="ready")
        # A gateway asks the nodes in turn, so one of these goes first to the node that has the older.
        assert [E2b.create("ready").files.read("node.txt") for _ in range(2)] == [node, node]
        assert (E2b.delete_snapshot("ready"), gateways[1].http.get("/v1/checkpoints").json()) == (True, [])
        headers, body = {"X-API-Key": TOKEN, "Idempotency-Key": "once"}, {"templateID": "base"}
        repeats = [one.http.post("/v2/sandboxes", headers=headers, json=body) for one in (*gateways, *gateways)]
        assert len({one.json()["sandboxID"] for one in repeats}) == 1

    def test_keys_quotas_and_the_trail_are_the_whole_clusters(self, ray, boxes, gateways):
        keys = Keys(gateways[0].url, TOKEN)
        key, stranger = keys.create("small"), keys.create("stranger")
        assert [one.id for one in Keys(gateways[1].url, TOKEN).list("small")] == [key.id]

        def start(gateway):
            with contextlib.suppress(QuotaExceeded):
                return Sandbox(gateway.url, key.token)

        with ThreadPoolExecutor(4) as threads:
            first, second = filter(None, threads.map(start, [*gateways, *gateways]))
        if first.info().node == second.info().node:
            second.close()
            second = start(gateways[1])
        assert first.info().node != second.info().node
        checkpoint = first.checkpoint()
        with pytest.raises(QuotaExceeded, match="quota of 1 for `snapshots`, holds 1"):
            second.checkpoint()
        with pytest.raises(SandboxNotFound, match="there is no sandbox"):
            by_way_of(gateways[1], first, stranger.token)
        with pytest.raises(CheckpointNotFound):
            Sandbox(gateways[1].url, stranger.token, checkpoint=checkpoint.id)
        token = second.tokens.create().token
        assert stdout_of(by_way_of(gateways[0], second, token), "print('mine')") == "mine"
        with pytest.raises(SandboxNotFound, match="there is no sandbox"):
            by_way_of(gateways[0], first, token)
        created = [one.sandbox_id for one in Audit(gateways[1].url, key.token).entries() if one.event == "created"]
        assert {first.id, second.id} <= set(created)

        with Client(gateways[1], second.info().kernel_id, token=key.token) as client:
            keys.revoke(key)
            with pytest.raises(ConnectionClosed, match="revoked"):
                client.until("nothing")
        for box, given in ((first, key.token), (second, key.token), (second, token)):
            with pytest.raises(Unauthorized):
                by_way_of(gateways[1], box, given)

    def test_a_checkpoint_starts_on_any_node_and_leaves_the_bucket_when_deleted(self, ray, cluster, boxes):
        box = boxes(ray.head)
        box.run("import os; noise = os.urandom(20 * 2**20); open('kept.txt', 'w').write('kept')")
        checkpoint = box.checkpoint()
        assert checkpoint.id in stored_snapshots(cluster)
        copy = boxes(ray.second, checkpoint=checkpoint.id)
        assert stdout_of(copy, "print(len(noise), noise[-8:])") == stdout_of(box, "print(len(noise), noise[-8:])")
        assert box.checkpoints.list(of_all=True) == [checkpoint]
        box.checkpoints.delete(checkpoint)
        eventually(lambda: checkpoint.id not in stored_snapshots(cluster))
        with pytest.raises(CheckpointNotFound):
            boxes(checkpoint=checkpoint.id)

    def test_draining_moves_sandboxes_with_all_that_they_have(self, ray, cluster, boxes, gateways, tmp_path):
        box, paused, stuck = (boxes(ray.second) for _ in range(3))
        earlier = box.run("rows = [1]; print('before')", idempotency_key="first")
        box.checkpoint("one row")
        token = box.tokens.create().token
        paused.run("word = 'asleep'")
        paused.pause()
        is_carried = stuck.info().abilities.snapshots == "carried"
        stuck.run("lazy = (n for n in [1])")
        running = box.submit(UNTIL_TOLD + "rows.append(2)")
        eventually(lambda: file_exists(box, "begun"))
        with ThreadPoolExecutor() as threads:
            draining = threads.submit(
                firecell, "node", "drain", ray.second.id, "--json", cwd=tmp_path, env=on(gateways[1])
            )
            eventually(lambda: paused.info().node == ray.head.id)
            assert box.info().node == ray.second.id
            box.files.write("go", b"")
            outcome = json.loads(draining.result().stdout)
        assert set(outcome["moved"]) == {box.id, paused.id} | (set() if is_carried else {stuck.id})
        assert ["`lazy`" in why for why in outcome["stayed"].values()] == [True] * is_carried
        assert draining.result().returncode == is_carried

        assert [(one.info().node, one.info().state) for one in (box, paused)] == [
            (ray.head.id, "running"),
            (ray.head.id, "paused"),
        ]
        assert box.executions.get(running.id).status == "ok"
        assert box.run("rows = [1]; print('before')", idempotency_key="first") == earlier
        assert stdout_of(by_way_of(gateways[1], box, token), "print(rows)") == "[1, 2]"
        box.rollback("one row")
        assert stdout_of(box, "print(rows)") == "[1]"
        assert stdout_of(paused, "print(word)") == "asleep"
        assert [entry.event for entry in box.audit() if entry.event in ("created", "ended")] == ["created"]
        assert [boxes().info().node for _ in range(2)] == [ray.head.id] * 2

        nodes = Nodes(gateways[0].url, TOKEN)
        assert nodes.drain(ray.second.id, accept_loss=True).stayed == {}
        assert stuck.info().node == ray.head.id
        nodes.reopen(ray.second.id)
        assert boxes().info().node == ray.second.id
        with pytest.raises(InvalidRequest, match="1 running sandboxes; drain it first"):
            nodes.restart(ray.second.id)
        with pytest.raises(NodeNotFound):
            nodes.drain("nonesuch")

    def test_a_full_cluster_shows_its_demand_and_a_paused_sandbox_wakes_where_there_is_room(self, ray, boxes):
        sleeper = boxes(limits=HALF_A_NODE)
        home = sleeper.info().node
        sleeper.run("word = 'moved'")
        sleeper.pause()
        filling = [once_there_is_room(boxes, limits=HALF_A_NODE) for _ in range(4)]
        # A worker's own group takes the place of the gateway's a moment after the create.
        eventually(lambda: not pending_bundles(ray))
        for _ in range(2):
            with pytest.raises(CapacityExceeded, match="4,096 MiB of Ray's memory"):
                boxes(limits=HALF_A_NODE)
        assert pending_bundles(ray) == [[{"memory": 4096 * 2**20}]]
        next(box for box in filling if box.info().node != home).close()
        assert once_there_is_room(stdout_of, sleeper, "print(word)") == "moved"
        assert sleeper.info().node != home

    def test_no_sandbox_reaches_ray_the_database_the_bucket_or_a_worker(self, ray, cluster, boxes):
        listening = {
            f"127.0.0.1:{one.laddr.port}"
            for process in (*ray.head.processes(), *ray.second.processes())
            if process not in (*ray.head.guests(), *ray.second.guests())
            for one in process.net_connections()
            if one.status == psutil.CONN_LISTEN
        }
        assert len(listening) > 4
        targets = sorted({*cluster.services, *listening})
        forwards = {f"service{number}": target for number, target in enumerate(cluster.services)}
        box = boxes(network={"allow": ["*:*", *cluster.services], "forwards": forwards})
        knock = f"""
import json, os, socket
def by_proxy(target):
    with socket.create_connection(("127.0.0.1", 3128)) as proxy:
        proxy.sendall(f"CONNECT {{target}} HTTP/1.1\\r\\nHost: {{target}}\\r\\n\\r\\n".encode())
        return proxy.makefile().read()
def directly(target):
    with socket.socket() as one:
        return one.connect_ex(("127.0.0.1", int(target.partition(":")[2])))
for name in {list(forwards)}:
    with socket.create_connection(os.environ["FIRECELL_FORWARD_" + name.upper()].split(":")) as one:
        try:
            one.recv(1)
        except ConnectionError:
            pass
print(json.dumps({{target: [by_proxy(target), directly(target)] for target in {targets}}}))
"""
        run = box.run(knock)
        answers = json.loads(run.stdout)
        assert all(" 403 " in said and error for said, error in answers.values())
        assert all("the cluster's own machines" in answers[target][0] for target in cluster.services)
        assert {contact.outcome for contact in run.network} == {"refused"}

    def test_broken_connections_to_the_database_and_a_workers_restart_lose_nothing(self, ray, cluster, boxes, gateways):
        box = boxes(ray.second)
        box.run("word = 'kept'")
        cutting = "SELECT pg_terminate_backend(pid, 9999) FROM pg_stat_activity WHERE application_name = 'firecell'"
        assert len(cluster.sql(cutting)) >= 6
        box.pause()
        worker = ray.second.worker()
        Nodes(gateways[0].url, TOKEN).restart(ray.second.id)
        eventually(lambda: not is_running(worker))
        assert stdout_of(box, "print(word)") == "kept"
        assert len(box.executions.list()) == 2

    def test_a_worker_answers_only_gateways(self, ray, boxes):
        ports = [one.laddr.port for one in ray.second.worker().net_connections() if one.status == psutil.CONN_LISTEN]
        statuses = []
        for port in ports:
            for meta in ({}, {"Firecell-Errand": '{"secret": "guess"}'}):
                headers = {"Authorization": f"Bearer {TOKEN}", **meta}
                # One of them is Ray's own, which does not speak HTTP/1.
                with contextlib.suppress(httpx.TransportError):
                    reply = httpx.get(f"http://127.0.0.1:{port}/v1/sandboxes", headers=headers, trust_env=False)
                    statuses.append(reply.status_code)
        assert statuses == [403, 403]

    def test_a_frozen_worker_is_fenced_before_its_sandboxes_are_anothers(self, ray, cluster, boxes, gateways):
        running, paused = boxes(ray.second), boxes(ray.second)
        paused.run("word = 'asleep'")
        paused.pause()
        ((fence,),) = cluster.sql("SELECT fence FROM holdings WHERE id = %s", paused.id)
        with ThreadPoolExecutor() as threads, Client(gateways[0], running.info().kernel_id) as client:
            call = threads.submit(running.run, UNTIL_TOLD)
            eventually(lambda: file_exists(running, "begun"))
            worker, guests = ray.second.worker(), ray.second.guests()
            worker.send_signal(signal.SIGSTOP)
            eventually(lambda: cluster.sql("SELECT fence FROM holdings WHERE id = %s", paused.id) != [(fence,)])
            assert not any(map(is_running, [worker, *guests]))
            with pytest.raises(NodeLost):
                call.result()
            with pytest.raises(ConnectionClosed):
                client.until("nothing")
        assert stdout_of(paused, "print(word)") == "asleep"
        with pytest.raises(SandboxNotFound, match="stopped renewing its lease"):
            running.info()
        with pytest.raises(Exception, match=f"the lease with the fencing number {fence} has ended"):
            cluster.sql("SELECT hold_lease(%s)", fence)

    def test_a_node_and_a_gateway_are_killed_during_a_run(self, ray, cluster, boxes, gateways, tmp_path):
        """It comes last, so that neither need be started again."""
        doomed, kept = gateways
        lost, streaming, paused, spared = (boxes(node) for node in (ray.second, ray.second, ray.second, ray.head))
        lost.run("rows = [1]")
        lost.checkpoint()
        lost.run("rows.append(2)")
        last = lost.checkpoint()
        lost.run("rows.append(3)")
        paused.files.write("note.txt", b"")
        paused.run("word = 'asleep'")
        paused.pause()
        lost, streaming, paused = (by_way_of(kept, box) for box in (lost, streaming, paused))
        save(tmp_path / "setup.ipynb", "base = 40")
        for number in range(4):
            save(tmp_path / "books" / f"{number}.ipynb", UNTIL_TOLD, f"print(base + {number})")

        def of_eval():
            found = [one for one in kept.http.get("/v1/sandboxes").json() if "books" in one["metadata"].get("eval", "")]
            return [one for one in found if kept.http.get(f"/v1/sandboxes/{one['id']}/files/begun").is_success]

        def let_eval_go_on():
            for one in of_eval():
                kept.http.put(f"/v1/sandboxes/{one['id']}/files/go", content=b"")
            return evaluation.poll() is not None

        command = [*FIRECELL, "eval", "books", "--setup=setup.ipynb", "--jobs=4", "--out=out"]
        # No node has room for all four.
        command.append(f"--memory-mb={NODE_MEMORY_MB}")
        with (
            subprocess.Popen(command, cwd=tmp_path, env=os.environ | on(kept), stderr=subprocess.PIPE) as evaluation,
            ThreadPoolExecutor() as threads,
        ):
            call = threads.submit(lost.run, UNTIL_TOLD)
            stream = threads.submit(list, streaming.stream(UNTIL_TOLD))
            orphan = threads.submit(spared.run, UNTIL_TOLD + "print('once')", idempotency_key="spared")
            spared = by_way_of(kept, spared)
            eventually(lambda: all(file_exists(box, "begun") for box in (lost, streaming, spared)))
            eventually(lambda: len(of_eval()) == 4)
            cut_short = {one["metadata"]["eval"] for one in of_eval() if one["node"] == ray.second.id}
            assert 0 < len(cut_short) < 4
            doomed.process.kill()
            doomed.process.wait()
            ray.second.kill()

            with pytest.raises(NodeLost, match=f"its node was lost: {ray.second.id}"):
                call.result()
            ending = stream.result()[-1].execution
            assert (ending.status, f"its node was lost: {ray.second.id}" in ending.error.message) == ("died", True)
            assert isinstance(orphan.exception(), ConnectionError)
            spared.files.write("go", b"")
            assert spared.run(UNTIL_TOLD + "print('once')", idempotency_key="spared").stdout == "once\n"
            assert len(spared.executions.list()) == 1

            with pytest.raises(
                SandboxNotFound, match=f"its node was lost.*its last checkpoint, {last.id}. What it did"
            ):
                lost.info()
            with pytest.raises(SandboxNotFound, match="no checkpoint to be restored from"):
                streaming.info()
            assert stdout_of(boxes(checkpoint=last.id), "print(rows)") == "[1, 2]"
            home = tarfile.TarFile(fileobj=io.BytesIO(kept.http.get(f"/v1/sandboxes/{paused.id}/export").content))
            assert "note.txt" in map(os.path.basename, home.getnames())
            assert stdout_of(paused, "print(word)") == "asleep"
            eventually(let_eval_go_on)
            shown = evaluation.stderr.read().decode()

        assert evaluation.returncode == 0, shown
        assert len((tmp_path / "out/results.jsonl").read_text().splitlines()) == shown.count("passed ") == 4
        results = results_in(tmp_path / "out")
        assert {name for name, one in results.items() if "run again" in "".join(one["warnings"])} == cut_short
