"""Judge the chart that was read from a Plotly figure by what plotly.js computes and draws for it in Chromium.

This shares no code with the reader. The page is offline and has no WebGL, so for 3D scenes and maps the reference is
the data as plotly.js has parsed it, with the legend and the titles.
"""

import contextlib
import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

import msgspec
from playwright.sync_api import Error, sync_playwright
from plotly.io.json import to_json_plotly
from plotly_judge import NO_WORDS, PlotJudge, columns_of, has_points, is_made_of, squeezed, strings_in

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-3d-apis"]
# What these name excuses the absence of nothing else.
APART = {"controls", "other frames", "hidden series", "map outlines"}


class CannotJudge(Exception):
    """plotly.js could not draw the figure here."""


class PlotlyJs(contextlib.AbstractContextManager):
    """One page of Chromium, which draws any number of figures."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            playwright = stack.enter_context(sync_playwright())
            browser = stack.enter_context(playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS))
            self._page = browser.new_page(offline=True)
            self._page.add_script_tag(path=files("plotly") / "package_data/plotly.min.js")
            for name in ("plotly_marks.js", "plotly_picture.js"):
                self._page.add_script_tag(path=Path(__file__).with_name(name))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def faults(self, spec, chart):
        """Say what is false in a chart, and what it leaves out without naming anything as unread."""
        return compare(self.picture(spec), chart)

    def picture(self, spec):
        try:
            picture = json.loads(self._page.evaluate("text => describe(JSON.parse(text))", to_json_plotly(spec)))
        except Error as error:
            raise CannotJudge(error.message) from error
        if "failure" in picture:
            raise CannotJudge(picture["failure"])
        return picture


def compare(picture, chart):
    chart = msgspec.to_builtins(chart)
    false, missing, free = [], [], dict(picture["subplots"])
    for number, plot in enumerate(chart["axes"]):
        verdicts = {}
        for name, subplot in free.items():
            verdicts[name] = PlotJudge(picture, subplot, plot)
            if not (verdicts[name].false or verdicts[name].missing):
                break
        if not verdicts:
            false += [f"plot {number} is not drawn"] * bool(plot["series"])
            continue
        name = min(verdicts, key=lambda name: (len(verdicts[name].false), len(verdicts[name].missing)))
        del free[name]
        false += [f"plot {number}: {fault}" for fault in verdicts[name].false]
        missing += [f"plot {number}: {fault}" for fault in verdicts[name].missing]
    missing += [f"subplot {name}" for name, subplot in free.items() if any(map(has_points, subplot["marks"]))]
    missing += [f"a {kind} trace" for kind in picture["unknown"]]

    drawn = {squeezed(text) for text in picture["texts"]}
    titles = [chart["title"]] if chart["title"] and squeezed(chart["title"]) != squeezed(picture["title"]) else []
    said = [*titles, *(note["text"] for note in chart["annotations"])]
    false += [f"the text {text!r} is not drawn" for text in said if squeezed(text) not in drawn]
    words = set(map(squeezed, strings_in(chart)))
    everything = "\0".join(words)
    absent = (text for text in sorted(drawn - words) if not NO_WORDS.fullmatch(text) and text not in everything)
    missing += [f"the text {text!r}" for text in absent if not is_made_of(text, words)]
    series = [one for plot in chart["axes"] for one in plot["series"]]
    if picture["hasColorBar"] and not any(
        one.keys() & {"colors", "values"} or "u" in columns_of(one) for one in series
    ):
        missing.append("the colour bar")
    shapes = sum(len(plot["shapes"]) + len(plot["guides"]) for plot in chart["axes"])
    missing += ["a shape"] * (shapes < sum(not _is_frame(shape) for shape in picture["shapes"]))

    unread = {*chart["unread"], *(name for plot in chart["axes"] for name in plot["unread"])}
    missing = [] if unread - APART else missing + ([] if unread else picture["extras"])
    return false + [f"left out: {fault}" for fault in missing]


def _is_frame(shape):
    is_around = all(not re.fullmatch(r"[xy]\d*", str(shape[name]["ref"])) for name in "xy")
    return is_around and shape["type"] == "rect" and all(sorted(shape[name]["values"]) == [0, 1] for name in "xy")
