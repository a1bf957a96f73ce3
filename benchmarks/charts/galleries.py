"""How many figures of other people's plotting scripts firecell and e2b-charts each read whole, and how many wrongly.

    uv run --group bench python benchmarks/charts/galleries.py FOLDER [--list] [--only PATTERN]

FOLDER has a folder of scripts for each gallery, in which a line `# %%` separates cells. They run outside any sandbox,
so use only scripts that you trust. The exit status is 1 if firecell is false, or silently incomplete, on any figure.
"""

import argparse
import contextlib
import functools
import importlib
import multiprocessing
import os
import time
from collections import Counter
from pathlib import Path

import msgspec
import rendering
import scripts
from peer import peer_charts

VERDICTS = ("whole", "unread", "silent", "false", "unjudged")
WARM = ("altair", "e2b_charts", "plotly.express", "plotnine", "seaborn.objects")


def verdict(chart, false, left_out=()):
    """Return a verdict and its reasons."""
    unread = sorted({*chart.unread, *(name for axes in chart.axes for name in axes.unread)})
    found = [("false", false), ("silent", left_out), ("unread", unread)]
    return next(((name, list(dict.fromkeys(why))) for name, why in found if why), ("whole", []))


def unjudged(chart, why):
    found = verdict(chart, [])
    return found if found[0] == "unread" else ("unjudged", [why])


def drawn_verdict(picture, charts):
    try:
        verdicts = [verdict(chart, **vars(picture().check(chart))) for chart in charts]
    except Exception as error:
        return unjudged(charts[0], repr(error))
    return min(verdicts, key=lambda found: VERDICTS.index(found[0]))


def judge_drawn(shown):
    """Return both readers' verdicts on a matplotlib figure, or for another what a browser is needed to judge."""
    chart = shown.result.chart
    if chart is None:
        return {"firecell": ("unread", ["no chart"])}
    if mime := {name: one for name, one in shown.result.mime.items() if "vnd." in name}:
        return {"chart": chart, "mime": mime}
    if shown.figure is None:
        return {"firecell": unjudged(chart, "it was saved and not shown")}
    peers, picture = peer_charts(shown.figure), functools.cache(lambda: rendering.Picture(shown.figure))
    return {"firecell": drawn_verdict(picture, [chart]), "e2b-charts": drawn_verdict(picture, peers)}


def judge_specified(chart, mime, browser):
    ((name, spec),) = mime.items()
    faults = browser().faults if "plotly" in name else importlib.import_module("vega").faults
    try:
        return {"firecell": verdict(chart, faults(spec, chart))}
    except Exception as error:
        return {"firecell": unjudged(chart, repr(error))}


def figures_of(path, keep):
    found = []

    def judge(shown):
        found.append(judge_drawn(shown))
        if keep and found[-1].get("firecell", ["whole"])[0] != "whole" and shown.result.png:
            name = keep / f"{path.parent.name}-{path.stem}-{len(found) - 1}"
            Path(f"{name}.png").write_bytes(shown.result.png)
            Path(f"{name}.json").write_bytes(msgspec.json.encode(shown.result.chart))

    scripts.run_script(path, judge)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="say why each figure is not whole")
    parser.add_argument("--only", default="*/*", help="a pattern for GALLERY/SCRIPT")
    parser.add_argument("--keep", type=lambda name: Path(name).resolve(), help="a folder for those figures' pictures")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    paths = sorted(options.folder.resolve().glob(f"{options.only}.py"))
    os.environ["TZ"] = "UTC"
    time.tzset()
    scripts.start_shell()
    for name in WARM:
        importlib.import_module(name)
    # Each script has a fork to itself. All end before a browser starts, whose threads a fork would lack.
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        figures = pool.map(functools.partial(figures_of, keep=options.keep), paths, chunksize=1)
    tallies = {}
    with contextlib.ExitStack() as stack:
        browser = functools.cache(lambda: stack.enter_context(importlib.import_module("plotly_js").PlotlyJs()))
        for path, some in zip(paths, figures, strict=True):
            for number, found in enumerate(some):
                found = judge_specified(**found, browser=browser) if "chart" in found else found
                for reader, (name, _) in found.items():
                    tallies.setdefault((path.parent.name, reader), Counter())[name] += 1
                if options.list and (ours := found["firecell"])[0] != "whole":
                    print(
                        f"{ours[0]:8} {path.parent.name}/{path.stem} {number}: {'; '.join(ours[1])[:300]}", flush=True
                    )
    print(f"{'':20} {'':12}", *(f"{name:>8}" for name in ("figures", *VERDICTS)))
    for (gallery, reader), tally in tallies.items():
        print(f"{gallery:20} {reader:12} {tally.total():8}", *(f"{tally[name]:8}" for name in VERDICTS))
    raise SystemExit(any(one["false"] + one["silent"] for (_, reader), one in tallies.items() if reader == "firecell"))


if __name__ == "__main__":
    main()
