"""Fallback fonts for widely used scripts, if Noto fonts are installed, whichever font the figure asks for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.font_manager import FontManager, FontProperties, fontManager

from firecell_guest._results.charts.watching import wrap

_SCRIPTS = ("CJK SC", "CJK JP", "Arabic", "Devanagari", "Thai", "Bengali", "Tamil", "Telugu")
_FAMILIES = tuple(f"Noto Sans {script}" for script in _SCRIPTS)


def add_fallback_fonts(families: Sequence[str] = _FAMILIES) -> None:
    """Add these families to every font search. Styles and seaborn's themes would reset `font.family`."""
    installed = set(fontManager.get_font_names())
    paths = [fontManager.findfont(FontProperties(family=[family])) for family in families if family in installed]
    if paths:
        wrap(FontManager, "_find_fonts_by_props", functools.partial(_find_fonts, paths))


def _find_fonts(
    fallbacks: Sequence[str], find: Callable[..., list[str]], /, *arguments: Any, **options: Any
) -> list[str]:
    found = find(*arguments, **options)
    # PDF and PostScript output may ask for their own kind of font instead.
    return found if options.get("fontext") == "afm" else list(dict.fromkeys([*found, *fallbacks]))
