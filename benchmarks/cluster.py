"""What a cluster adds to a cell's round trip, and what its parts cost.

    uv run --extra cluster python benchmarks/cluster.py

It starts two Ray nodes, PostgreSQL and SeaweedFS on loopback, as the tests do. One machine's gateway and the cluster's
take turns, so that a busy machine slows both alike.
"""

import argparse
import contextlib
import http.client
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from cluster_support import BACKEND, WHY_NO_CLUSTER, Cluster, Ray, shared_cluster
from support import TOKEN, Gateway

MOST_ADDED = 0.30
WARM_UP = 30
# So that the nodes take all of the sandboxes that are counted.
ROOMY = {"limits": {"memory_mb": 256}}


class Client:
    def __init__(self, gateway):
        self.connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=120)

    def post(self, path, body):
        self.connection.request("POST", path, json.dumps(body).encode(), {"Authorization": f"Bearer {TOKEN}"})
        response = self.connection.getresponse()
        answer = json.load(response)
        assert response.status < 300, answer
        return answer

    def create(self, **options):
        return f"/v1/sandboxes/{self.post('/v1/sandboxes', options)['id']}"

    def cell_ms(self, sandbox):
        started = time.perf_counter()
        execution = self.post(f"{sandbox}/executions", {"code": "1 + 1"})
        elapsed_ms = (time.perf_counter() - started) * 1000
        assert execution["results"][0]["text"] == "2", execution
        return elapsed_ms


def parts_of(cluster, gateway):
    everything = [one for node in (cluster.ray.head, cluster.ray.second) for one in node.processes()]
    servers = [one for one in psutil.Process().children(recursive=True) if one.name() == "postgres"]
    return {
        "gateway": [psutil.Process(gateway.process.pid)],
        "workers": [cluster.ray.head.worker(), cluster.ray.second.worker()],
        "PostgreSQL": servers,
        "Ray's head": [one for one in everything if one.name() == "gcs_server"],
        "raylets": [one for one in everything if one.name() == "raylet"],
    }


def cpu_ms_of(parts):
    return {name: 1000 * sum(sum(one.cpu_times()[:2]) for one in processes) for name, processes in parts.items()}


@contextlib.contextmanager
def costing(title, parts, count, idle_ms_per_s):
    """It prints the CPU of each part, less what that part takes when idle."""
    before, started = cpu_ms_of(parts), time.monotonic()
    yield
    seconds = time.monotonic() - started
    costs = {name: now - before[name] - idle_ms_per_s.get(name, 0) * seconds for name, now in cpu_ms_of(parts).items()}
    print(f"  CPU {title}: " + ", ".join(f"{name} {max(0, ms) / count:.2f} ms" for name, ms in costs.items()))


def measure(title, cluster, alone, trials, sandboxes):
    """The share that the cluster adds to the median."""
    print(title)
    gateway = cluster.gateway()
    clients = [Client(alone), Client(gateway)]
    boxes = [client.create() for client in clients]

    def rounds(count):
        return [[client.cell_ms(box) for client, box in zip(clients, boxes, strict=True)] for _ in range(count)]

    rounds(WARM_UP)
    parts = parts_of(cluster, gateway)
    before, _ = cpu_ms_of(parts), time.sleep(10)
    idle = {name: (now - before[name]) / 10 for name, now in cpu_ms_of(parts).items()}
    print("  CPU in an idle second: " + ", ".join(f"{name} {ms:.1f} ms" for name, ms in idle.items()))
    with costing("for a cell", parts, trials, idle):
        direct, hopped = (statistics.median(times) for times in zip(*rounds(trials), strict=True))
    print(f"  median round trip: one machine {direct:.2f} ms, cluster {hopped:.2f} ms, {hopped / direct - 1:+.0%}")

    def memory_kib():
        guests = [*cluster.ray.head.guests(), *cluster.ray.second.guests()]
        groups = {**parts, "guests": guests}
        return {name: sum(one.memory_full_info().pss for one in group) / 1024 for name, group in groups.items()}

    before = memory_kib()
    with costing("for a create", parts, sandboxes, idle):
        for _ in range(sandboxes):
            clients[1].create(**ROOMY)
    grown = {name: (now - before[name]) / sandboxes for name, now in memory_kib().items()}
    print("  memory for an idle sandbox: " + ", ".join(f"{name} {kib:,.0f} KiB" for name, kib in grown.items()))
    return hopped / direct - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--sandboxes", type=int, default=100)
    arguments = parser.parse_args()
    if WHY_NO_CLUSTER:
        sys.exit(WHY_NO_CLUSTER)
    print(f"{arguments.trials} trials, {os.cpu_count()} cores, {platform.machine()}, the {BACKEND} backend")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top, Ray() as ray:
        for folder in (folders := [Path(top, name) for name in ("one", "flag", "shared")]):
            folder.mkdir()
        with Gateway(folders[0], f"--backend={BACKEND}", "--pool=1") as alone:
            rest = (alone, arguments.trials, arguments.sandboxes)
            with contextlib.closing(Cluster(ray, folders[1])) as cluster:
                hop = measure("The hop alone", cluster, *rest)
            with shared_cluster(ray, folders[2]) as cluster:
                measure("The hop, with PostgreSQL in place of SQLite", cluster, *rest)
    print(f"the hop adds {hop:.0%}; the most allowed is {MOST_ADDED:.0%}")
    return 0 if hop <= MOST_ADDED else 1


if __name__ == "__main__":
    sys.exit(main())
