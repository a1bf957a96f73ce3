"""Time atomic cells, resumes and forks against their baselines, with growing data and with many files.

    uv run --group bench python benchmarks/fork.py

Each case is measured through the embedded SDK and over HTTP on loopback, with no pool. A sandbox parses a CSV and
deletes it. Cells run back to back, so work that one leaves for later is paid by the next of its kind. Kernel Gateway
starts a kernel and parses the same CSV. It exits with 1 if the `process` backend misses a target.
"""

import argparse
import contextlib
import functools
import os
import platform
import statistics
import sys
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from rows import report
from rows.bench import SETTLE_S, Bench, compile_sources, timed
from rows.servers import TOKEN, expect

from firecell import Sandbox
from firecell._backends.registry import BACKEND_NAMES
from firecell._util.data_dir import data_dir

# Parsing takes several times the frame's size.
LIMITS = {"memory_mb": 4096, "disk_mb": 2048}
CELLS_IN_A_ROW = 10
LOAD = "import pandas as pd\nsales = pd.read_csv('sales.csv', parse_dates={})"
FILL = """
import os
os.remove('sales.csv')
for n in range({}):
    os.makedirs(f'data/{{n // 100}}', exist_ok=True)
    with open(f'data/{{n // 100}}/{{n}}.txt', 'w') as file: file.write('x' * 1000)
"""
# The fork's reads a whole column. The others' is cheap, so that the plain cell beside them hides nothing.
TOTAL = "int(sales['units'].sum())"
COUNT = "len(sales)"


class Case(NamedTuple):
    size_mb: int = 0
    has_strings: bool = False
    files: int = 0

    def __str__(self):
        if self.files:
            return f"{self.files:,} files"
        return f"{self.size_mb} MB" + (f", {'mixed' if self.has_strings else 'numbers'}" if self.size_mb else "")


class Measure(NamedTuple):
    """A time, and the most that it may be as a multiple of its baseline. Below 1, it is shown as how much sooner."""

    name: str
    baseline: str | None = None
    most: float | None = None


PLAIN, FAILING, PEER = "A plain cell", "A plain cell that fails", "Kernel Gateway parses the CSV"
KEPT, UNDONE, RESUME = "An atomic cell that succeeds", "One that is rolled back", "Resume to a first result"
FORK, CHECKPOINT, ROLLBACK, PAUSE = "Fork to a first result", "A checkpoint", "Rollback to a first result", "A pause"
MEASURES = [
    Measure(PLAIN),
    Measure(KEPT, PLAIN, 3),
    Measure(FAILING),
    Measure(UNDONE, FAILING, 5),
    Measure(RESUME, PLAIN, 3),
    Measure(PEER),
    Measure(FORK, PEER, 1 / 10),
    Measure(CHECKPOINT),
    Measure(ROLLBACK),
    Measure(PAUSE),
]


def make_sales(rows, has_strings):
    draw = np.random.default_rng(1)
    columns = {"units": draw.integers(1, 100, rows), "price": draw.uniform(1, 500, rows).round(2)}
    if not has_strings:
        return pa.table(columns | {f"x{n}": draw.uniform(0, 1, rows).round(3) for n in range(6)})
    columns["day"] = np.datetime64("2024-01-01") + draw.integers(0, 730, rows)
    columns["region"] = pa.array(["North", "South", "East", "West"]).take(draw.integers(0, 4, rows))
    columns["product"] = pa.array([f"item-{n}" for n in range(1000, 10_000)]).take(draw.integers(0, 9000, rows))
    return pa.table(columns)


def write_sales(path, case):
    """Write a CSV whose frame takes the case's size in memory, and return the right answer of each question."""
    sample = make_sales(10_000, case.has_strings).to_pandas(date_as_object=False)
    rows = max(10, int(case.size_mb * 10**6 / sample.memory_usage(deep=True).sum() * len(sample)))
    pyarrow.csv.write_csv(sales := make_sales(rows, case.has_strings), path)
    return {COUNT: str(rows), TOTAL: str(sales["units"].to_numpy().sum())}


def trial(box, answers):
    """Yield the name and the milliseconds of each measure, and check every answer."""

    def ask(box, code=COUNT, atomic=False):
        run = box.run(code, atomic=atomic)
        expect(([one.text for one in run.results], run.losses) == ([answers[code]], []), run)
        return box

    def fail(atomic):
        run = box.run("x = 1 / 0", atomic=atomic)
        expect((run.error.name, run.rolled_back, run.losses) == ("ZeroDivisionError", atomic, []), run)

    cells = {PLAIN: (ask, box), KEPT: (ask, box, COUNT, True), FAILING: (fail, False), UNDONE: (fail, True)}
    for name, work in cells.items():
        yield from ((name, timed(*work)[0]) for _ in range(CELLS_IN_A_ROW))
        time.sleep(SETTLE_S / 5)
    yield PAUSE, timed(box.pause)[0]
    yield RESUME, timed(lambda: (box.resume(), ask(box)))[0]
    elapsed_ms, checkpoint = timed(box.checkpoint)
    yield CHECKPOINT, elapsed_ms
    box.run("del sales")
    yield ROLLBACK, timed(lambda: (box.rollback(checkpoint), ask(box)))[0]
    box.checkpoints.delete(checkpoint)
    time.sleep(SETTLE_S)
    elapsed_ms, child = timed(lambda: ask(box.fork()[0], TOTAL))
    yield FORK, elapsed_ms
    child.close()


def measure(bench, clients, case, trials):
    """Return each client's median of each measure."""
    answers = write_sales(csv := bench.folder / "sales.csv", case)
    load, samples = LOAD.format(["day"] if case.has_strings else False), {name: defaultdict(list) for name in clients}
    for _ in range(trials):
        elapsed_ms, (path, bundle) = timed(bench.kernel_gateway.first_result, f"{load}\n{TOTAL}")
        expect(bundle["text/plain"] == answers[TOTAL], bundle)
        bench.kernel_gateway.fetch("DELETE", path)
        for taken in samples.values():
            taken[PEER].append(elapsed_ms)
    for client, new_box in clients.items():
        with new_box(limits=LIMITS) as box:
            box.files.upload(csv)
            expect((run := box.run(load + FILL.format(case.files))).status == "ok", run.error)
            for _ in range(trials):
                for name, elapsed_ms in trial(box, answers):
                    samples[client][name].append(elapsed_ms)
    return {client: {name: statistics.median(one) for name, one in taken.items()} for client, taken in samples.items()}


def print_table(client, medians):
    """Print one client's medians, by case, and return whether each target is met."""
    verdicts = []

    def judged(text, is_met):
        verdicts.append(is_met)
        return text if is_met else f"{text}, **missed**"

    def cell(measure, times):
        text = report.number(times[measure.name])
        if not measure.baseline:
            return text
        ratio = times[measure.name] / times[measure.baseline]
        return judged(f"{text} ({report.number(ratio if measure.most > 1 else 1 / ratio)}x)", ratio <= measure.most)

    def growth(case):
        smaller = [one for one in medians if 0 < one.size_mb < case.size_mb and one.has_strings == case.has_strings]
        if not smaller:
            return ""
        ratio = (medians[case][FORK] / case.size_mb) / (medians[smaller[0]][FORK] / smaller[0].size_mb)
        return judged(f"{report.number(ratio)}x", ratio <= 1)

    print(f"\n{report.line([f'{client}, medians in ms', 'Target', *map(str, medians)])}")
    print(f"|{'---|' * (2 + len(medians))}")
    for one in MEASURES:
        target = "" if not one.most else f"{one.most}x" if one.most > 1 else f"{1 / one.most:.0f}x sooner"
        print(report.line([one.name, target, *(cell(one, times) for times in medians.values())]))
    print(report.line(["A fork's time per MB, over that of the least size", "1x", *map(growth, medians)]))
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--backend", choices=BACKEND_NAMES, default="process")
    parser.add_argument("--size-mb", action="append", type=int, help="by default, 100 and 500")
    parser.add_argument("--quick", action="store_true", help="only see that it runs: one trial, with little data")
    options = parser.parse_args()
    trials, sizes_mb, files = (1, [1, 5], 100) if options.quick else (options.trials, [100, 500], 10_000)
    sized = [Case(size, strings) for strings in (False, True) for size in sorted(options.size_mb or sizes_mb)]
    os.environ.pop("FIRECELL_URL", None)
    compile_sources()
    print(f"{trials} trials, {os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, [options.backend], data_dir())
        clients = {
            "Embedded": functools.partial(Sandbox, backend=options.backend),
            "Over HTTP": functools.partial(Sandbox, f"http://127.0.0.1:{bench.gateway(options.backend).port}", TOKEN),
        }
        # This only fills caches.
        measure(bench, clients, Case(), trials=1)
        medians = {}
        for case in [Case(), *sized, Case(files=files)]:
            print(f"Measuring {case}", file=sys.stderr, flush=True)
            medians[case] = measure(bench, clients, case, trials)
    are_met = [print_table(client, {case: one[client] for case, one in medians.items()}) for client in clients]
    return 0 if all(are_met) or options.backend != report.JUDGED else 1


if __name__ == "__main__":
    sys.exit(main())
