"""Pay, once in the template, for the imports and caches that a first table and a first chart need."""

import gc
import importlib

import matplotlib.pyplot as plt
import pandas as pd

from firecell_guest._kernel.app import prepare

# ipykernel, IPython and pyzmq import these on first use.
_LATE_IMPORTS = ("ipykernel.debugger", "ipykernel.eventloops", "tornado.platform.asyncio", "zmq.asyncio")


def warm_up() -> None:
    shell = prepare()
    formatter = shell.display_formatter
    assert formatter is not None
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    frame = pd.DataFrame({"name": ["a", "b"], "count": [1, 2], "share": [0.25, 0.75]})
    formatter.format(frame)
    formatter.format(frame.describe())
    axes = frame.plot(x="name", title="warm")
    formatter.format(axes.figure)
    plt.close("all")
    shell.events.trigger("post_execute")
    # A collection in a fork would write to, and so copy, every page that holds a warm object.
    gc.collect()
    gc.freeze()
