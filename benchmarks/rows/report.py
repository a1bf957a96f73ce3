"""The outcomes as a Markdown table and as a plot."""

import statistics

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from rows.bench import PEER

JUDGED = "process"


def is_met(row, outcome):
    return not outcome.faults and (JUDGED not in outcome.samples or outcome.ratio(JUDGED) >= row.target)


def heading(backends):
    names = ["Measure", "Peer", "Peer's median (p95)"]
    for backend in backends:
        names += [f"`{backend}`", "Ratio", *(["Target"] if backend == JUDGED else [])]
    return f"{line(names)}\n|{'---|' * len(names)}"


def table_line(row, outcome, backends):
    cells = [row.title, row.peer, _spread(outcome.samples[PEER], row.unit)]
    for backend in backends:
        is_measured = backend in outcome.samples
        cells += [_spread(outcome.samples[backend], row.unit), number(outcome.ratio(backend))] if is_measured else "--"
        if backend == JUDGED:
            cells.append(f"{row.target:.2g}, {'met' if is_met(row, outcome) else '**missed**'}")
    return line(cells)


def plot(outcomes, backends, path):
    figure = Figure(figsize=(11, 1.3 + len(outcomes) * (0.2 + 0.22 * len(backends))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(backends)
    for index, backend in enumerate(backends):
        measured = [(place, one) for place, one in enumerate(outcomes.values()) if backend in one.samples]
        places = [place - 0.4 + height * (index + 0.5) for place, _ in measured]
        ratios = [outcome.ratio(backend) for _, outcome in measured]
        bars = axes.barh(places, np.subtract(ratios, 1), height, left=1, label=backend)
        axes.bar_label(bars, map(number, ratios), padding=3, fontsize=9)
    if JUDGED in backends:
        places = np.arange(len(outcomes)) - 0.4 + height * backends.index(JUDGED)
        targets = [row.target for row in outcomes]
        axes.vlines(targets, places - 0.1, places + height, color="black", linewidth=2, label=f"target for {JUDGED}")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(outcomes)), [f"{row.title}\nbeside {row.peer}".replace("`", "") for row in outcomes])
    axes.set(xscale="log", xlabel="The peer's median divided by firecell's: further right is better")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=len(backends) + 1)
    figure.savefig(path)


def _spread(samples, unit):
    return f"{number(statistics.median(samples))} {unit} ({number(np.percentile(samples, 95))})"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def line(cells):
    return f"| {' | '.join(cells)} |"
