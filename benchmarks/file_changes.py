"""What a cell that writes one file costs, against the number of files that it leaves alone.

    uv run python benchmarks/file_changes.py

Each size of home has an embedded sandbox of its own, and they take turns, so that a busy machine slows all alike.
For comparison, a cell in each then times one scan of its home.
"""

import argparse
import contextlib
import os
import platform
import statistics
import sys
import time

from firecell import Sandbox

SIZES = (0, 200, 1_000, 10_000, 100_000)
MOST_GROWTH = 1.5
FILL = """
import os
for n in range({}):
    os.makedirs(f'data/{{n // 100}}', exist_ok=True)
    open(f'data/{{n // 100}}/{{n}}', 'w').close()
"""
SCAN = """
import time
started = time.perf_counter()
for folder, _, names in os.walk('.'):
    for name in names: os.lstat(f'{folder}/{name}')
print((time.perf_counter() - started) * 1000)
"""


def trial_ms(box):
    started = time.perf_counter()
    run = box.run("with open('log.txt', 'a') as log: log.write('x')")
    elapsed_ms = (time.perf_counter() - started) * 1000
    assert [change.path for change in run.files] == ["log.txt"], run
    return elapsed_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    with contextlib.ExitStack() as stack:
        boxes = [stack.enter_context(Sandbox(backend="auto")) for _ in SIZES]
        for size, box in zip(SIZES, boxes, strict=True):
            assert box.run(FILL.format(size)).status == "ok"
        rounds = [[trial_ms(box) for box in boxes] for _ in range(trials)]
        scans = [float(box.run(SCAN).stdout) for box in boxes]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"{trials} trials, {os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for size, median, scan in zip(SIZES, medians, scans, strict=True):
        print(f"{size:9,} files   cell, median {median:6.1f} ms   one scan {scan:7.1f} ms")
    growth = medians[-1] / medians[SIZES.index(1_000)]
    print(f"100 times the files cost {growth:.2f} times as much; the most allowed is {MOST_GROWTH}")
    return 0 if growth <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
