"""Time from asking for a fork to its first result, beside Kernel Gateway starting a kernel and parsing the CSV again.

    uv run --group bench python benchmarks/fork.py

Both servers are started on loopback from this environment, with no pool, and take turns. The parent has parsed the CSV,
which is still among its files, so each fork carries both. Deleting a kernel is not timed. The cost of an atomic cell
is measured in the same parent.
"""

import argparse
import contextlib
import os
import platform
import statistics
import sys
import time

import numpy as np
import pandas as pd
from rows.bench import SETTLE_S, Bench, is_set_up, timed
from rows.servers import TOKEN, Client, expect

from firecell import Sandbox
from firecell._backends.registry import BACKEND_NAMES
from firecell._util.data_dir import data_dir

TARGET_RATIO = 5
LOAD = "import pandas as pd\nsales = pd.read_csv('sales.csv', parse_dates=['day'])"
RESULT = "sales[['units']].sum().to_frame()"
KINDS = ("fork", "Kernel Gateway", "plain cell", "atomic cell", "rolled back")


def write_sales(path, size_mb):
    """Write a CSV whose frame takes `size_mb` in memory, and return the right answer."""

    def sales(rows):
        draw = np.random.default_rng(1)
        columns = {
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(0, 730, rows), "D"),
            "region": draw.choice(["North", "South", "East", "West"], rows),
            "product": np.char.add("item-", draw.integers(1000, 9999, rows).astype(str)),
            "units": draw.integers(1, 100, rows),
            "price": draw.uniform(1, 500, rows).round(2),
            "discount": draw.uniform(0, 0.3, rows).round(3),
        }
        return pd.DataFrame(columns)

    frame = sales(int(size_mb * 10**6 / (sales(10_000).memory_usage(deep=True).sum() / 10_000)))
    frame.to_csv(path, index=False)
    return int(frame["units"].sum())


def trial(firecell, peer, parent, answer):
    def fork_and_ask():
        with Client(firecell) as client:
            (child,) = client.fetch("POST", f"/v1/sandboxes/{parent.id}/fork", {})
            path = f"/v1/sandboxes/{child['id']}"
            return path, firecell.run(client, path, RESULT)["results"][0]["mime"]

    times = {}
    for server, kind, work in (
        (firecell, "fork", fork_and_ask),
        (peer, "Kernel Gateway", lambda: peer.first_result(f"{LOAD}\n{RESULT}")),
    ):
        times[kind], (path, bundle) = timed(work)
        expect(f"<td>{answer}</td>" in bundle["text/html"], bundle)
        server.fetch("DELETE", path)
        time.sleep(SETTLE_S)
    times["plain cell"], _ = timed(parent.run, "x = 1")
    times["atomic cell"], kept = timed(lambda: parent.run("x = 1", atomic=True))
    times["rolled back"], undone = timed(lambda: parent.run("x = 1 / 0", atomic=True))
    expect((kept.status, undone.rolled_back) == ("ok", True), kept.error or undone.error)
    time.sleep(SETTLE_S)
    return times


def measure(backend, sizes_mb, trials):
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, [backend], data_dir())
        firecell = bench.gateway(backend)
        for size_mb in sizes_mb:
            answer = write_sales(csv := bench.folder / "sales.csv", size_mb)
            with Sandbox(f"http://127.0.0.1:{firecell.port}", TOKEN) as parent:
                parent.files.upload(csv)
                parent.run(LOAD)
                # The first trial only fills caches.
                _, *times = [trial(firecell, bench.kernel_gateway, parent, answer) for _ in range(1 + trials)]
            yield size_mb, csv.stat().st_size, {kind: statistics.median(one[kind] for one in times) for kind in KINDS}


def report(backends, sizes_mb, trials):
    ratios = []
    for backend in backends:
        for size_mb, csv_bytes, medians in measure(backend, sizes_mb, trials):
            ratios.append(medians["Kernel Gateway"] / medians["fork"])
            print(f"\n{backend}, a frame of {size_mb} MB from a CSV of {csv_bytes / 10**6:.0f} MB")
            for kind, median in medians.items():
                print(f"  {kind:15} median {median:7.0f} ms")
            print(f"  a fork is {ratios[-1]:.1f} times sooner; the target is {TARGET_RATIO}", flush=True)
    return 0 if min(ratios, default=0) >= TARGET_RATIO else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--backend", action="append", choices=BACKEND_NAMES, help="by default, each that is set up")
    parser.add_argument("--size-mb", action="append", type=int, help="by default, 10 and 100")
    options = parser.parse_args()
    backends = options.backend or list(filter(is_set_up, BACKEND_NAMES))
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{options.trials} trials, {machine}")
    return report(backends, options.size_mb or [10, 100], options.trials)


if __name__ == "__main__":
    sys.exit(main())
