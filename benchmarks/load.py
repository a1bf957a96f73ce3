"""Hold 300 sandboxes in one gateway, and measure what they cost each other.

    uv run python benchmarks/load.py

It exits with 1 if a target is missed. Run it on an idle machine with 10 GiB free.
docs/performance/speed.md has the method.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from rows.bench import timed
from rows.servers import Client, Firecell, expect

FLOODS = {
    "prints lines": "for n in range(10**9): print(n)",
    "flushes each line": "for n in range(10**9): print(n, flush=True)",
    "prints megabytes": "while True: print('x' * 2**20)",
    "redraws a progress bar": r"for n in range(10**9): print(f'\r\x1b[K{n}', end='')",
    "displays values": "for n in range(10**9): display(n)",
}
STATE = "import os; state = os.urandom(200 * 2**20)"

_MOST_GROWTH, _MOST_SLOWING = 1.25, 3
_MOST_IDLE_PERCENT = 2
_TURNS = 5


class Comparison(NamedTuple):
    """A figure under load beside its base. `ratio` must be no more than `most`."""

    title: str
    base: str
    loaded: str
    ratio: float
    most: float

    @classmethod
    def of(cls, title, base, loaded, unit, most):
        return cls(title, f"{base:,.1f} {unit}", f"{loaded:,.1f} {unit}", loaded / base, most)

    def __str__(self):
        verdict = f"{self.most:g}, {'met' if self.ratio <= self.most else '**missed**'}"
        return f"| {self.title} | {self.base} | {self.loaded} | {self.ratio:.2f} | {verdict} |"


class LoadedGateway:
    """A gateway's sandboxes, each of which has run a cell."""

    def __init__(self, stack, folder):
        self.server = stack.enter_context(Firecell("process", tempfile.mkdtemp(dir=folder)).running(folder))
        self.process = psutil.Process(self.server.process.pid)
        self.paths = []
        # What the first few load and fill is no sandbox's share.
        for _ in range(10):
            self.server.fetch("DELETE", self._add(None))
        self._bytes_when_empty = self._own_bytes()

    def grow_to(self, count):
        """Add sandboxes, and return the gateway's KiB for each sandbox."""
        with ThreadPoolExecutor(2) as threads:
            self.paths += threads.map(self._add, range(count - len(self.paths)))
        return (self._own_bytes() - self._bytes_when_empty) / 1024 / count

    def round_trips(self, paths, count):
        with Client(self.server) as client:
            return [
                timed(self._add_one_and_one, client, one)[0] for one in itertools.islice(itertools.cycle(paths), count)
            ]

    def idle_percent(self, seconds):
        """Measure the share of one core that the idle gateway and its descendants use."""
        time.sleep(1)
        processes = [self.process, *self.process.children(recursive=True)]
        clocks = [path for one in processes for path in Path(f"/proc/{one.pid}/task").glob("*/schedstat")]

        def used_s():
            return sum(int(path.read_text().split()[0]) for path in clocks) / 1e9

        before = used_s()
        time.sleep(seconds)
        return 100 * (used_s() - before) / seconds

    @contextlib.contextmanager
    def flooding(self, path, code):
        """Run a cell that floods its output, with a client that reads all of it."""
        with Client(self.server) as client, ThreadPoolExecutor(1) as thread:
            body = json.dumps({"code": code}).encode()
            events = client.send("POST", f"{path}/executions", body, {"Accept": "application/x-ndjson"})
            events.readline()
            ending = thread.submit(_last_bytes, events)
            try:
                yield
            finally:
                self.server.fetch("POST", f"{path}/interrupt")
            expect(b"KeyboardInterrupt" in ending.result(), "the flood ended before it was interrupted")

    @contextlib.contextmanager
    def saving(self, path):
        is_over = threading.Event()

        def save_again_and_again():
            while not is_over.is_set():
                checkpoint = self.server.fetch("POST", f"{path}/checkpoints", {})
                self.server.fetch("DELETE", f"/v1/checkpoints/{checkpoint['id']}")

        with Client(self.server) as client, ThreadPoolExecutor(1) as thread:
            self.server.run(client, path, STATE)
            work = thread.submit(save_again_and_again)
            try:
                yield
            finally:
                is_over.set()
            work.result()

    def _add(self, _):
        with Client(self.server) as client:
            self._add_one_and_one(client, path := self.server.create(client))
        return path

    def _add_one_and_one(self, client, path):
        (result,) = self.server.run(client, path, "1+1")["results"]
        expect(result["mime"]["text/plain"] == "2", result)

    def _own_bytes(self):
        memory = self.process.memory_info()
        return memory.rss - memory.shared


def _last_bytes(response):
    tail = b""
    while chunk := response.read1(2**20):
        tail = (tail + chunk)[-(2**14) :]
    return tail


def growth(few, many, counts, cells):
    """Compare a small gateway with a large one. They alternate, and as many sandboxes run cells in each."""
    few.grow_to(counts[0])
    memory = [many.grow_to(count) for count in counts]
    times = [[], []]
    for turn in range(1 + _TURNS):
        for loaded, taken in zip((few, many), times, strict=True):
            samples = loaded.round_trips(loaded.paths[:: len(loaded.paths) // counts[0]][: counts[0]], cells // _TURNS)
            taken += samples if turn else []
    among = f"among {counts[0]} and {counts[1]}"
    yield Comparison.of(f"Median round trip, {among}", *map(statistics.median, times), "ms", _MOST_GROWTH)
    yield Comparison.of(f"Gateway's memory for each sandbox, {among}", *memory, "KiB", _MOST_GROWTH)


def neighbours(loaded, cells):
    victim, *others = loaded.paths

    def p95():
        return statistics.quantiles(loaded.round_trips([victim], cells), n=20)[-1]

    loads = {title: loaded.flooding(others.pop(), code) for title, code in FLOODS.items()}
    loads["saves checkpoints of 200 MiB"] = loaded.saving(others.pop())
    p95()
    for title, load in loads.items():
        quiet = p95()
        with load:
            loud = p95()
        yield Comparison.of(f"p95 round trip, before and while another {title}", quiet, loud, "ms", _MOST_SLOWING)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sandboxes", type=int, default=300, help="compared with a tenth as many; by default, 300")
    parser.add_argument("--cells", type=int, default=400, help="for each figure; by default, 400")
    parser.add_argument("--idle", type=float, default=15, metavar="SECONDS", help="by default, 15")
    arguments = parser.parse_args()
    if not (10 <= arguments.sandboxes <= 1000 and arguments.cells >= 20 and arguments.idle > 0):
        parser.error("it takes 10 to 1000 sandboxes, 20 cells or more, and some time")
    return arguments


def main():
    arguments = parse_arguments()
    lines = []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="firecell-load-", dir="/var/tmp"))
        few, many = LoadedGateway(stack, folder), LoadedGateway(stack, folder)
        soft = ", ".join(many.server.fetch("GET", "/v1/backend")["soft_limits"]) or "none"
        print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}, soft limits: {soft}\n")
        print("| Measure | Base | Under load | Ratio | At most |\n|---|---|---|---|---|", flush=True)
        counts = arguments.sandboxes // 10, arguments.sandboxes
        for line in itertools.chain(growth(few, many, counts, arguments.cells), neighbours(many, arguments.cells)):
            lines.append(line)
            print(line, flush=True)
        idle = many.idle_percent(arguments.idle)
    is_idle = idle <= _MOST_IDLE_PERCENT
    print(f"\nIdle, the gateway and its {counts[1]} sandboxes use {idle:.2f}% of one core", end="")
    print(f" (at most {_MOST_IDLE_PERCENT}%, {'met' if is_idle else '**missed**'}).")
    return 0 if is_idle and all(line.ratio <= line.most for line in lines) else 1


if __name__ == "__main__":
    sys.exit(main())
