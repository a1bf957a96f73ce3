"""The CPU time that reading charts adds to everyday plots and to large ones.

    uv run python benchmarks/charts/overhead.py

Two processes take turns to run each plot, draw it and encode its message. One also watches the plotting calls, reads
the chart and decodes it as the host does. Each plot counts with its least time. A sandbox's own cost is in neither.
The exit status is 1 if reading adds over 10% to the plots of any one library, or to a large plot.
"""

import argparse
import multiprocessing
import platform
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import msgspec
from cases import LIBRARIES, SETUP
from IPython.core.pylabtools import print_figure

from firecell import Chart
from firecell._kernels.results import MimeBundle
from firecell_guest._kernel.session import pack
from firecell_guest._results.charts import read_figure, watch_plotting
from firecell_guest._wire import CHART_MIME

MOST_OVERHEAD = 0.10
LARGE = {
    "line, 10,000 points": "plt.plot(draws.cumsum())",
    "line, 1,000,000 points": "plt.plot(np.tile(draws, 100).cumsum())",
    "scatter, 10,000 points": "plt.scatter(draws, draws[::-1])",
    "heatmap, 500 x 500": "plt.imshow(np.outer(draws[:500], draws[:500]))",
    "Plotly, 10,000 points": "px.line(y=draws.cumsum())",
    "Plotly, 1,000,000 points": "px.line(y=np.tile(draws, 100).cumsum())",
    "Altair, 5,000 points": "alt.Chart(pd.DataFrame({'v': draws[:5000]})).mark_point().encode(x='v', y='v')",
    "Altair, a transform": "alt.Chart(people).transform_density('pay').mark_area().encode(x='value:Q', y='density:Q')",
}

namespace = {}


def start(reads):
    warnings.simplefilter("ignore")
    if reads:
        watch_plotting()
    exec(
        f"{SETUP}\nimport plotly.io\nplotly.io.renderers.default = 'plotly_mimetype'",
        namespace,
    )


def cpu_seconds():
    """Return the CPU time of this process and its ended children, of which Vega's is one."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_ms(code, is_matplotlib, reads):
    started = cpu_seconds()
    if is_matplotlib:
        exec(code, namespace)
        figure = namespace["plt"].gcf()
        bundle = {
            "image/png": print_figure(figure, base64=True),
            **({CHART_MIME: read_figure(figure)} if reads else {}),
        }
        namespace["plt"].close("all")
    else:
        shown = eval(code, namespace)._repr_mimebundle_()
        bundle = shown[0] if isinstance(shown, tuple) else shown
    for name, value in msgspec.json.decode(pack({"data": bundle}), type=dict[str, MimeBundle])["data"].items():
        msgspec.json.decode(value, type=Chart if name == CHART_MIME else object)
    return (cpu_seconds() - started) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=5)
    trials = parser.parse_args().trials
    context = multiprocessing.get_context("spawn")
    workers = {reads: ProcessPoolExecutor(1, context, start, (reads,)) for reads in (False, True)}
    groups = {**LIBRARIES, **{name: [code] for name, code in LARGE.items()}}
    print(f"{platform.machine()}, Python {platform.python_version()}; mean CPU ms for a plot, without and with reading")
    worst = 0
    for name, codes in groups.items():
        totals = dict.fromkeys(workers, 0)
        is_matplotlib = not name.startswith(("Plotly", "Altair"))
        for code in codes:
            times = {reads: [] for reads in workers}
            for _ in range(trials):
                for reads, worker in workers.items():
                    times[reads].append(worker.submit(cpu_ms, code, is_matplotlib, reads).result())
            totals = {reads: totals[reads] + min(times[reads]) / len(codes) for reads in workers}
        overhead = totals[True] / totals[False] - 1
        worst = max(worst, overhead)
        is_missed = overhead > MOST_OVERHEAD
        print(f"{name:24} {totals[False]:7.1f} {totals[True]:7.1f} {overhead:+7.1%}{'  over' * is_missed}", flush=True)
    sys.exit(worst > MOST_OVERHEAD)


if __name__ == "__main__":
    main()
