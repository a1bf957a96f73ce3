"""Measure firecell beside its peers, on each backend that is set up, and say which targets it meets.

    uv run --group bench python benchmarks/speed.py

It exits with 1 if the `process` backend misses one. Run it on an idle machine.
docs/performance/speed.md has the method.
"""

import argparse
import contextlib
import os
import platform
import sys
from pathlib import Path

from rows import report, starting, traffic
from rows.bench import Bench, compile_sources, is_set_up

from firecell._backends.registry import BACKEND_NAMES
from firecell._util.data_dir import data_dir

ROWS = {row.name: row for module in (starting, traffic) for row in module.ROWS}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--row", action="append", choices=ROWS, help="by default, all")
    parser.add_argument("--backend", action="append", choices=BACKEND_NAMES, help="by default, each that is set up")
    parser.add_argument("--trials", type=int, choices=range(1, 16), metavar="N", help="at most N turns in each row")
    parser.add_argument("--plot", type=Path, default=Path("speed.png"), help="by default, speed.png")
    arguments = parser.parse_args()
    if not arguments.plot.parent.is_dir():
        parser.error(f"there is no folder {arguments.plot.parent} for the plot")
    return arguments


def main():
    arguments = parse_arguments()
    os.environ.pop("FIRECELL_URL", None)
    compile_sources()
    wanted = [name for name in reversed(BACKEND_NAMES) if name in (arguments.backend or BACKEND_NAMES)]
    backends = list(filter(is_set_up, wanted))
    if not backends or (arguments.backend and backends != wanted):
        sys.exit(f"not set up: {', '.join(name for name in wanted if name not in backends)}; see `firecell doctor`")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Linux {platform.release()}, ", end="")
    print(f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}", flush=True)
    rows = [row for name, row in ROWS.items() if name in (arguments.row or ROWS)]
    outcomes = dict.fromkeys(rows)
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, backends, data_dir(), arguments.trials)
        for row in filter(lambda row: row.prepare, rows):
            row.prepare(bench)
        for row in sorted(rows, key=lambda row: row.prepare is not None):
            outcomes[row] = row.measure(bench)
            print(report.table_line(row, outcomes[row], backends), file=sys.stderr, flush=True)
    print(f"\n{report.heading(backends)}")
    for row, outcome in outcomes.items():
        print(report.table_line(row, outcome, backends))
    print(*dict.fromkeys(f"\n{note}" for one in outcomes.values() for note in one.notes + one.faults))
    report.plot(outcomes, backends, arguments.plot)
    print(f"\nThe plot is in {arguments.plot}.")
    return 0 if all(report.is_met(row, outcome) for row, outcome in outcomes.items()) else 1


if __name__ == "__main__":
    sys.exit(main())
