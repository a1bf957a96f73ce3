"""Time from asking for a fork to its first result, beside Kernel Gateway starting a kernel and parsing the CSV again.

    uv run --group bench python benchmarks/fork.py

Both servers are started on loopback from this environment, with no pool, and take turns. The parent has parsed the CSV,
which is still among its files, so each fork carries both. Deleting a kernel is not timed. The cost of an atomic cell
is measured in the same parent.
"""

import argparse
import asyncio
import contextlib
import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from first_table import SETTLE_S, TOKEN, Firecell, KernelGateway

from firecell import AsyncSandbox, BackendUnavailable, Sandbox
from firecell._backends import BACKEND_NAMES
from firecell._data_dir import data_dir

TARGET_RATIO = 5
LOAD = "import pandas as pd\nsales = pd.read_csv('sales.csv', parse_dates=['day'])"
RESULT = "sales[['units']].sum().to_frame()"
KINDS = ("fork", "Kernel Gateway", "plain cell", "atomic cell", "rolled back")


def write_sales(path, size_mb):
    """A CSV whose frame takes `size_mb` in memory. Returns the right answer."""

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


def is_set_up(backend):
    with contextlib.suppress(BackendUnavailable), Sandbox(backend=backend):
        return True
    return False


async def timed(samples, work):
    started = time.perf_counter()
    outcome = await work
    samples.append((time.perf_counter() - started) * 1000)
    return outcome


async def trial(firecell, peer, parent, answer, times):
    async def fork_and_ask():
        (child,) = await firecell.fetch("POST", f"/v1/sandboxes/{parent.id}/fork", {})
        return await firecell.table_of(f"/v1/sandboxes/{child['id']}", RESULT)

    for server, kind, work in (
        (firecell, "fork", fork_and_ask),
        (peer, "Kernel Gateway", lambda: peer.first_table(f"{LOAD}\n{RESULT}")),
    ):
        path, html = await timed(times[kind], work())
        if f"<td>{answer}</td>" not in html:
            sys.exit(f"{server.name} gave a wrong table: {html}")
        await server.fetch("DELETE", path)
        await asyncio.sleep(SETTLE_S)
    await timed(times["plain cell"], parent.run("x = 1"))
    kept = await timed(times["atomic cell"], parent.run("x = 1", atomic=True))
    undone = await timed(times["rolled back"], parent.run("x = 1 / 0", atomic=True))
    if (kept.status, undone.rolled_back) != ("ok", True):
        sys.exit(f"an atomic cell went wrong: {kept.error or undone.error}")
    await asyncio.sleep(SETTLE_S)


async def measure(backend, sizes_mb, trials):
    # The images are in the usual data directory.
    options = [] if backend == "process" else [f"--data-dir={data_dir()}"]
    firecell, peer = Firecell(backend, *options), KernelGateway()
    with tempfile.TemporaryDirectory() as folder:
        async with firecell.running(folder), peer.running(folder):
            for size_mb in sizes_mb:
                answer = write_sales(csv := Path(folder, "sales.csv"), size_mb)
                async with AsyncSandbox(f"http://127.0.0.1:{firecell.port}", TOKEN) as parent:
                    await parent.files.upload(csv)
                    await parent.run(LOAD)
                    times = {kind: [] for kind in KINDS}
                    for _ in range(1 + trials):
                        await trial(firecell, peer, parent, answer, times)
                # The first trial only fills caches.
                yield size_mb, csv.stat().st_size, {kind: statistics.median(ms[1:]) for kind, ms in times.items()}


async def report(backends, sizes_mb, trials):
    ratios = []
    for backend in backends:
        async for size_mb, csv_bytes, medians in measure(backend, sizes_mb, trials):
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
    return asyncio.run(report(backends, options.size_mb or [10, 100], options.trials))


if __name__ == "__main__":
    sys.exit(main())
