"""Shortcuts for the imports of a warm interpreter."""

import contextlib
import gc
import importlib

from firecell_guest._interpreter import startup


def begin() -> None:
    """Start recording variables, and turn off work that nobody needs. Call it before any large import."""
    startup.start_recording()
    # Imports make little garbage, and looking for it takes a tenth of their time. `warm_up` resumes it.
    gc.disable()
    # Another release of matplotlib just takes longer.
    with contextlib.suppress(ModuleNotFoundError, KeyError):
        _list_fonts_by_their_headers()


def _list_fonts_by_their_headers() -> None:
    """Have matplotlib list its 60 PostScript fonts by their headers. It would parse each to its end."""
    parsers = vars(importlib.import_module("matplotlib._afm"))
    skipped = {name: parsers[name] for name in ("_parse_char_metrics", "_parse_optional")}
    parsers.update(dict.fromkeys(skipped, lambda _: ({}, {})))
    try:
        importlib.import_module("matplotlib.font_manager")
    finally:
        parsers.update(skipped)
