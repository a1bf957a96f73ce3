"""Spare the start of a warm interpreter the work that nobody needs. Call `begin` before any large import."""

import contextlib
import gc
import importlib

from firecell_guest._interpreter import startup


def begin() -> None:
    startup.start_recording()
    # Imports make little garbage, and looking for it takes a tenth of their time. `warm_up` resumes it.
    gc.disable()
    # Another release of matplotlib just takes longer.
    with contextlib.suppress(ModuleNotFoundError, KeyError):
        _list_fonts_by_their_headers()


def _list_fonts_by_their_headers() -> None:
    """matplotlib needs no more of its 60 PostScript fonts to list them, but would parse each to its end."""
    parsers = vars(importlib.import_module("matplotlib._afm"))
    skipped = {name: parsers[name] for name in ("_parse_char_metrics", "_parse_optional")}
    parsers.update(dict.fromkeys(skipped, lambda _: ({}, {})))
    try:
        importlib.import_module("matplotlib.font_manager")
    finally:
        parsers.update(skipped)
