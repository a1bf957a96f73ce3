"""Run someone's plotting script as a notebook would, in this process, and collect the figures that it shows."""

import base64
import contextlib
import io
import json
import os
import signal
import sys
import tempfile
import warnings
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
import msgspec
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from matplotlib_inline.backend_inline import configure_inline_support
from plotly.utils import PlotlyJSONEncoder
from traitlets.config import Config

from firecell import Result
from firecell._kernels.results import to_result
from firecell_guest._results.charts import saved, watch_plotting
from firecell_guest._results.formatter import ResultFormatter

INLINE = "module://matplotlib_inline.backend_inline"
CELL_SECONDS = 120
PICTURES = ("image/", "application/vnd.plotly", "application/vnd.vegalite")


@dataclass
class Shown:
    """A figure as the host gives it. `figure` is matplotlib's, if matplotlib drew it."""

    result: Result
    figure: Any


def start_shell():
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    # IPython puts its own in that place.
    sys.modules["__main__"] = main
    shell.display_formatter = ResultFormatter(parent=shell)
    watch_plotting()
    plt.switch_backend(INLINE)
    configure_inline_support(shell, INLINE)
    plt.ion()
    return shell


def run_script(path, on_shown):
    """Call `on_shown` for each figure, and return the number of cells that failed. It changes this process for good."""
    shell, read, last = InteractiveShell.instance(), saved.figure_to_json, []

    def remember(figure):
        last[:] = [figure]
        return read(figure)

    def publish(data, metadata=None, *_, **__):
        result = to_result({name: msgspec.Raw(json.dumps(value, default=_plain)) for name, value in data.items()})
        # An empty figure has a chart, but no picture.
        if any(name.startswith(PICTURES) for name in result.mime):
            signal.alarm(CELL_SECONDS)
            on_shown(Shown(result, last.pop() if last and result.chart and result.png else None))

    saved.figure_to_json, shell.display_pub.publish = remember, publish
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    shell.ast_node_interactivity, shell.user_ns["__file__"], sys.argv = "last_expr", str(path), [""]
    type(shell.displayhook).__call__ = lambda _, value=None: value is None or display(value)
    failed = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        os.chdir(folder)
        for cell in path.read_text().split("\n# %%\n"):
            signal.alarm(CELL_SECONDS)
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                failed += not shell.run_cell(cell).success
        signal.alarm(0)
    return failed


def _plain(value):
    return base64.b64encode(value).decode() if isinstance(value, bytes) else PlotlyJSONEncoder().default(value)
