"""The warm-up, which pays once in the template for the imports and caches of a first table, chart and traceback."""

import gc
import importlib

from IPython.core.pylabtools import select_figure_formats
from PIL import ImageShow

from firecell_guest._carry.extras import start_watching
from firecell_guest._interpreter import startup
from firecell_guest._interpreter.image_warm_up import run_warm_ups
from firecell_guest._interpreter.randomness import renew_randomness, watch_seeding
from firecell_guest._interpreter.startup import START
from firecell_guest._kernel.app import prepare
from firecell_guest._kernel.cache_warming import warm_caches
from firecell_guest._kernel.late_matplotlib import defer_matplotlib
from firecell_guest._kernel.unpatched import shield_own_code
from firecell_guest._results.charts import report_saved_figures, watch_plotting
from firecell_guest._results.fonts import add_fallback_fonts
from firecell_guest._results.formatter import set_pandas_defaults

# ipykernel and IPython import these on first use.
_LATE_IMPORTS = ("faulthandler", "ipykernel.eventloops", "IPython.core.logger", "tornado.platform.asyncio")


def warm_up(may_be_carried: bool = False) -> None:
    """Warm up. A kernel that `may_be_carried` also notes how its libraries are, for snapshots that serialize it."""
    # So that the last collection passes over the libraries.
    gc.freeze()
    shell = prepare().shell
    assert shell is not None
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    watch_seeding()
    renew_randomness()
    watch_plotting()
    shell.events.register("post_run_cell", report_saved_figures)
    add_fallback_fonts()
    set_pandas_defaults(in_jupyter=True)
    # Pillow would prefer a desktop's viewer, if the image happens to have one.
    ImageShow.register(ImageShow.IPythonViewer(), order=0)
    # IPython would wait for pyplot's first figure, and give only the text of one that was made without it.
    select_figure_formats(shell, {"png"})
    # A cold kernel is never forked, so it would gain nothing.
    if not START.is_cold:
        warm_caches(shell)
    hidden_modules = defer_matplotlib(shell)
    run_warm_ups(shell.user_ns)
    startup.stop_recording()
    if may_be_carried:
        shield_own_code()
        start_watching(hidden_modules)
    # A collection in a fork would write to, and so copy, every page that holds a warm object.
    gc.collect()
    gc.freeze()
    gc.enable()
