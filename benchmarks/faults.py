"""Run cells in many sandboxes while things are killed, cut and filled, and check every answer and all that is left.

    uv run python benchmarks/faults.py

It exits with 1 if anything went wrong. It works in namespaces and on a small disk of its own, and so can harm
nothing else. docs/performance/speed.md has the method.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import msgspec
from soak.rounds import Soak
from soak.testbed import Testbed, enter_namespaces

_CREATES_IN_A_ROUND = 200
_CREATES_FOR_A_GATEWAY_KILL = 60


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1, help="by default, 1")
    parser.add_argument("--creates", type=int, default=2000, help="at least so many; by default, 2000")
    parser.add_argument("--cells", type=int, default=10_000, help="at least so many; by default, 10000")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the log, and what each round's clients saw")
    arguments = parser.parse_args()
    if arguments.creates < 1 or arguments.cells < 1:
        parser.error("--creates and --cells must be 1 or more")
    if arguments.keep and not arguments.keep.is_dir():
        parser.error(f"there is no folder {arguments.keep}")
    return arguments


def main():
    arguments = parse_arguments()
    enter_namespaces()
    rounds = math.ceil(arguments.creates / _CREATES_IN_A_ROUND)
    creates, cells = math.ceil(arguments.creates / rounds), math.ceil(arguments.cells / rounds)
    with tempfile.TemporaryDirectory(prefix="firecell-soak-") as folder, Testbed(Path(folder)) as testbed:
        if arguments.keep:
            testbed.log.symlink_to(arguments.keep.resolve() / "gateway.log")
            testbed.log.write_text("")
        soak = Soak(testbed, arguments.seed)
        soak.begin()
        for number in range(1, rounds + 1):
            known = len(soak.violations)
            soak.run_round(creates, cells, max(1, creates // _CREATES_FOR_A_GATEWAY_KILL))
            progress = f"round {number} of {rounds}: {soak.counts['creates']:,} creates, {soak.counts['cells']:,} cells"
            print(progress, *soak.violations[known:], sep="\n", file=sys.stderr, flush=True)
            if arguments.keep:
                (arguments.keep / f"round-{number}.msgpack").write_bytes(
                    msgspec.msgpack.encode([soak.sessions, soak.faults])
                )
        soak.end()
    print(f"Seed {arguments.seed}")
    for name, count in sorted(soak.counts.items()):
        print(f"{count:8,}  {name}")
    print(*soak.violations, f"{len(soak.violations):8,}  wrong", sep="\n")
    return 1 if soak.violations else 0


if __name__ == "__main__":
    sys.exit(main())
