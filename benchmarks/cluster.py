"""What a cluster adds to a cell's round trip, and what its parts cost.

    tests/only_loopback uv run --no-sync python benchmarks/cluster.py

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
from support import TOKEN, Gateway
from support.cluster import BACKEND, WHY_NO_CLUSTER, Cluster, Ray, shared_cluster

MOST_ADDED = 0.30
WARM_UP = 30
IDLE_S = 10
# So that the nodes take all of the sandboxes that are counted.
SMALL = {"limits": {"memory_mb": 256}}
# Each transaction that writes takes one id.
DATABASE_COUNTS = """
    SELECT pg_current_xact_id()::text::bigint, pg_current_wal_insert_lsn() - '0/0', pg_database_size(current_database())
"""


class Client:
    def __init__(self, gateway):
        self.connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=120)

    def ask(self, method, path, body=None):
        self.connection.request(method, path, body and json.dumps(body).encode(), {"Authorization": f"Bearer {TOKEN}"})
        response = self.connection.getresponse()
        answer = response.read()
        assert response.status < 300, answer
        return answer and json.loads(answer)

    def create(self, **options):
        return f"/v1/sandboxes/{self.ask('POST', '/v1/sandboxes', options)['id']}"

    def cell_ms(self, sandbox):
        started = time.perf_counter()
        execution = self.ask("POST", f"{sandbox}/executions", {"code": "1 + 1"})
        elapsed_ms = (time.perf_counter() - started) * 1000
        assert execution["results"][0]["text"] == "2", execution
        return elapsed_ms


def measure_hop(title, alone, gateway, trials):
    """Return the share that the cluster adds to the median."""
    clients = [Client(alone), Client(gateway)]
    boxes = [client.create() for client in clients]
    rounds = [
        [client.cell_ms(box) for client, box in zip(clients, boxes, strict=True)] for _ in range(WARM_UP + trials)
    ]
    direct, hopped = map(statistics.median, zip(*rounds[WARM_UP:], strict=True))
    print(f"{title}: one machine {direct:.2f} ms, cluster {hopped:.2f} ms, {hopped / direct - 1:+.0%}", flush=True)
    return hopped / direct - 1


class Meter:
    """CPU time, memory and counts, which a busy machine changes little."""

    def __init__(self, cluster, gateway):
        self.cluster = cluster
        self.nodes = cluster.ray.head, cluster.ray.second
        self.idle = {}
        everything = psutil.Process().children(recursive=True)
        programs = {"PostgreSQL": "postgres", "Ray's head": "gcs_server", "raylets": "raylet"}
        self.parts = {
            "gateway": [psutil.Process(gateway.process.pid)],
            "workers": [node.worker() for node in self.nodes],
            **{part: [one for one in everything if one.name() == name] for part, name in programs.items()},
        }

    def flows(self):
        ((commits, log_bytes, stored_bytes),) = self.cluster.sql(DATABASE_COUNTS)
        cpu = {f"ms of CPU, {part}": 1000 * sum(map(cpu_s_of, group)) for part, group in self.parts.items()}
        return {**cpu, "commits": commits, "bytes of WAL": float(log_bytes), "bytes stored": stored_bytes}

    def memory(self):
        groups = {**self.parts, "sandboxes": [one for node in self.nodes for one in node.guests()]}
        return {
            f"KiB, {part}": sum(map(pss_of, group)) / 1024 for part, group in groups.items() if part != "PostgreSQL"
        }

    @contextlib.contextmanager
    def counting(self, title, count):
        """Print what each of `count` takes, less what an idle cluster takes in that time."""
        before, started = self.memory() | self.flows(), time.monotonic()
        yield
        seconds, after = time.monotonic() - started, self.flows() | self.memory()
        costs = {name: (now - before[name] - self.idle.get(name, 0) * seconds) / count for name, now in after.items()}
        self.idle = self.idle or {name: cost for name, cost in costs.items() if name.startswith(("ms", "commits"))}
        print(title, *(f"  {cost:12,.2f} {name}" for name, cost in costs.items()), sep="\n", flush=True)


def cpu_s_of(process):
    return sum(process.cpu_times()[:2]) if process.is_running() else 0


def pss_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss
    return 0


def measure_costs(cluster, gateway, cells, sandboxes):
    meter, client = Meter(cluster, gateway), Client(gateway)
    box = client.create()
    client.cell_ms(box)
    with meter.counting("An idle second", IDLE_S):
        time.sleep(IDLE_S)
    with meter.counting("A cell", cells):
        for _ in range(cells):
            client.cell_ms(box)
    with meter.counting("A sandbox that is made and ended", sandboxes):
        for _ in range(sandboxes):
            client.ask("DELETE", client.create(**SMALL))
    with meter.counting("A sandbox that is made, runs a cell and stays", sandboxes):
        for _ in range(sandboxes):
            client.cell_ms(client.create(**SMALL))
    with meter.counting("An idle second of one such sandbox", sandboxes * IDLE_S):
        time.sleep(IDLE_S)
    ((connections,),) = cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'firecell'")
    print(f"{connections} connections to the database")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--costs", type=int, metavar="N", help="also count what cells and N sandboxes cost each part")
    arguments = parser.parse_args()
    if WHY_NO_CLUSTER:
        sys.exit(WHY_NO_CLUSTER)
    print(f"Medians of {arguments.trials}, on {os.cpu_count()} cores, {platform.machine()}, the {BACKEND} backend")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top, Ray() as ray:
        for folder in (folders := [Path(top, name) for name in ("one", "flag", "shared")]):
            folder.mkdir()
        with Gateway(folders[0], f"--backend={BACKEND}", "--pool=1") as alone:
            with contextlib.closing(Cluster(ray, folders[1])) as cluster:
                hop = measure_hop("The hop alone", alone, cluster.gateway(), arguments.trials)
            with shared_cluster(ray, folders[2]) as cluster:
                measure_hop("With PostgreSQL in place of SQLite", alone, gateway := cluster.gateway(), arguments.trials)
                if arguments.costs:
                    measure_costs(cluster, gateway, arguments.trials, arguments.costs)
    print(f"The hop adds {hop:.0%}, and the most allowed is {MOST_ADDED:.0%}")
    return 0 if hop <= MOST_ADDED else 1


if __name__ == "__main__":
    sys.exit(main())
