"""How many everyday plots firecell and e2b-charts each read right.

    uv run --group bench python benchmarks/charts/accuracy.py [--list]

firecell reads each plot in a sandbox. e2b-charts reads only matplotlib figures, and gets each one in this process.
"""

import argparse
import sys
import warnings
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from cases import IMPORTS, LIBRARIES
from judge import judge_firecell, judge_peer

from firecell import Sandbox

SETUP = Path(__file__).with_name("data.py").read_text() + IMPORTS
PEER_LIBRARIES = ("matplotlib", "pandas", "seaborn")
VERDICTS = ("right", "unread", "wrong")
LEAST_RIGHT = 0.95


def firecell_verdict(box, code, truths):
    run = box.run(code)
    assert run.status == "ok", run.error
    return judge_firecell(next((result.chart for result in run.results if result.chart), None), truths)


def peer_verdict(namespace, code, truths):
    from e2b_charts import chart_figure_to_dict

    pyplot = namespace["plt"]
    with warnings.catch_warnings(action="ignore"):
        exec(code, namespace)
        pyplot.gcf().canvas.draw()
        try:
            chart = chart_figure_to_dict(pyplot.gcf())
        except Exception:
            # Its server hides a failure, and sends the picture alone.
            chart = {}
    pyplot.close("all")
    return judge_peer(chart, truths)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--list", action="store_true", help="print both verdicts for each plot")
    wants_list = parser.parse_args().list
    namespace = {}
    exec(f"{SETUP}\nplt.switch_backend('agg')", namespace)
    ours, peers = ({library: Counter() for library in LIBRARIES} for _ in range(2))
    with Sandbox(backend="auto") as box:
        box.run(SETUP)
        for library, cases in LIBRARIES.items():
            for code, truths in cases.items():
                our = firecell_verdict(box, code, truths)
                peer = peer_verdict(namespace, code, truths) if library in PEER_LIBRARIES else "-"
                ours[library][our] += 1
                peers[library][peer] += 1
                if wants_list:
                    print(f"{our:7} {peer:7} {code!r}")
    print(", ".join(f"{name} {version(name)}" for name in (*map(str.lower, LIBRARIES), "e2b-charts")))
    print(f"{'right / unread / wrong':24} {'firecell':14} e2b-charts")
    for library in LIBRARIES:
        tallies = [ours[library], *([peers[library]] if library in PEER_LIBRARIES else [])]
        print(f"{library:24}", *(f"{' / '.join(str(tally[name]) for name in VERDICTS):14}" for tally in tallies))
    total = sum(ours.values(), Counter())
    sys.exit(bool(total["wrong"]) or total["right"] < LEAST_RIGHT * total.total())


if __name__ == "__main__":
    main()
