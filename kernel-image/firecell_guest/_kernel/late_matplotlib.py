"""Keeping the warm matplotlib out of `sys.modules` until it is imported, when it reads its settings.

So the backend, matplotlibrc, styles and fonts are those of that moment, as in a kernel that has imported nothing.
"""

import copy
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
from matplotlib import font_manager, style

from firecell_guest._packages.imports import INSTALLED
from firecell_guest._results.charts.watching import ignoring_errors

# In the template the home is read-only. A sandbox does without the variable, so that ~/.config/matplotlib counts.
_TEMPLATE_CONFIG_FOLDER = "/var/cache/matplotlib"

_PACKAGES = ("matplotlib.", "mpl_toolkits.", "pandas.plotting._matplotlib.")
_INLINE = ("matplotlib_inline", "matplotlib_inline.backend_inline")
_NEED_A_SCREEN = ("tk", "qt", "gtk", "wx", "macosx")


class _Finder(Loader):
    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules or (spec := copy.copy(self._modules[name].__spec__)) is None:
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Put the hidden modules back. An import returns what is then in `sys.modules`, not the module it made."""
        sys.modules.update(self._modules)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            _read_settings()

    def __getattr__(self, name: str) -> Any:
        """Answer as matplotlib's own loader does, for callers such as `pkgutil.get_data`."""
        return getattr(matplotlib.__loader__, name)


def defer_matplotlib(shell: Any) -> dict[str, ModuleType]:
    """Undo the choice of a backend that the warm-up made, and hide the modules, which it returns."""
    if inline := sys.modules.get(_INLINE[1]):
        shell.events.unregister("post_execute", inline.flush_figures)
        plt.uninstall_repl_displayhook()
        plt._backend_mod = None
        dict.update(matplotlib.rcParams, dict.items(matplotlib.rcParamsOrig))
        _unset_backend(matplotlib.rcParamsDefault)
        # Importing it is what turns it on.
        for name in _INLINE:
            del sys.modules[name]
    if os.environ.get("MPLCONFIGDIR") == _TEMPLATE_CONFIG_FOLDER:
        del os.environ["MPLCONFIGDIR"]
    sys.modules["pandas.plotting._core"]._backends.clear()
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(_PACKAGES)}
    INSTALLED.hidden.add("matplotlib")
    sys.meta_path.insert(0, _Finder(hidden))
    return hidden


def _unset_backend(settings: Any) -> None:
    """Put back matplotlibrc's. An ordinary look-up would load one."""
    dict.update(settings, backend=dict.get(matplotlib.rcParamsOrig, "backend"))


def _read_settings() -> None:
    for name in ("get_configdir", "get_cachedir"):
        # Without their memory of the template's folders.
        vars(matplotlib)[name] = vars(matplotlib)[name].__wrapped__
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "matplotlib")
    folder = Path(os.environ.get("MPLCONFIGDIR") or usual)
    named = os.environ.get("MATPLOTLIBRC", "")
    # matplotlib's own search would leave an empty folder in the home.
    files = ("matplotlibrc", named, os.path.join(named, "matplotlibrc"), os.path.join(folder, "matplotlibrc"))
    if file := next(filter(os.path.isfile, files), None):
        settings = matplotlib.rc_params_from_file(file, use_default_template=False)
        for target in (matplotlib.rcParams, matplotlib.rcParamsOrig):
            dict.update(target, dict.items(settings))
    if backend := os.environ.get("MPLBACKEND"):
        falls_back = matplotlib.rcParams["backend_fallback"] and not os.environ.get("DISPLAY")
        matplotlib.rcParams["backend"] = "agg" if falls_back and backend.lower().startswith(_NEED_A_SCREEN) else backend
    else:
        _unset_backend(matplotlib.rcParams)
    # Before 3.11 the list was in a submodule.
    vars(sys.modules[style.reload_library.__module__])["USER_LIBRARY_PATHS"][:] = [str(folder / "stylelib")]
    if (folder / "stylelib").is_dir():
        style.reload_library()
    for fonts in filter(os.path.isdir, font_manager.X11FontDirectories[-2:]):
        for font in font_manager.findSystemFonts([fonts]):
            with ignoring_errors():
                font_manager.fontManager.addfont(font)
