"""Making matplotlib's warnings name the cell's line.

It names its nearest caller, which would be one of our watchers.
"""

import sys
import warnings
from collections.abc import Callable
from types import FrameType

from matplotlib import _api

from firecell_guest._results.charts.watching import wrap

_SKIPPED_PACKAGES = ("matplotlib", "mpl_toolkits", "firecell_guest")


def install() -> None:
    wrap(_api, "warn_external", _warn)


def _warn(_: Callable[..., None], message: str, category: type[Warning] | None = None) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _SKIPPED_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
