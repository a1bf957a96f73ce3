"""What a kernel holds besides its variables: where it is, what it has imported, its settings and its generators."""

import contextlib
import importlib
import linecache
import os
import pickle
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import matplotlib
import numpy as np
import pandas as pd

from firecell_guest._carry import rebuild
from firecell_guest._carry.extras.modules import make_modules
from firecell_guest._interpreter.randomness import SEEDED
from firecell_guest._interpreter.startup import START

# Only differences from these are stored, since a later release may start its kernels with others.
_FIRST_ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in START.variable_names}
_FIRST_PATH = list(sys.path)


def capture(shell: Any) -> dict[str, Any]:
    """Return that state in built-in types only, so that it loads before anything is imported."""
    os.umask(umask := os.umask(0o022))
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = None
    cell_names = dict(shell.compile._filename_map)
    return {
        "folder": folder,
        "umask": umask,
        "environment": {
            name: os.environ.get(name)
            for name in {*os.environ, *_FIRST_ENVIRONMENT}
            if os.environ.get(name) != _FIRST_ENVIRONMENT.get(name)
        },
        "path": [os.fspath(entry) for entry in sys.path],
        "first_path": _FIRST_PATH,
        "modules": [name for name in list(sys.modules) if type(name) is str],
        "recursion_limit": sys.getrecursionlimit(),
        "execution_count": shell.execution_count,
        "inputs": (list(shell.history_manager.input_hist_parsed), list(shell.history_manager.input_hist_raw)),
        "compiler_flags": shell.compile.flags,
        "cell_names": cell_names,
        "sources": {name: linecache.cache[name] for name in cell_names if name in linecache.cache},
        "settings": {name: _pickled(read) for name, (read, _) in _SETTINGS.items()},
        "hidden": [name for name, value in shell.user_ns_hidden.items() if shell.user_ns.get(name) is value],
        "seeded": sorted(SEEDED),
        "is_cold": START.is_cold,
    }


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Surround a load, outside the block that mutes it."""
    try:
        yield
    finally:
        while rebuild.AFTER_LOADING:
            with contextlib.suppress(Exception):
                rebuild.AFTER_LOADING.pop(0)()


def restore_before_variables(shell: Any, saved: dict[str, Any]) -> None:
    for name, value in saved["environment"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    time.tzset()
    tempfile.tempdir = os.environ.get("TMPDIR", tempfile.tempdir)
    os.umask(saved["umask"])
    with contextlib.suppress(OSError, TypeError):
        os.chdir(saved["folder"])
    known = {*saved["path"], *saved["first_path"]}
    sys.path[:] = [*saved["path"], *(entry for entry in _FIRST_PATH if entry not in known)]
    sys.setrecursionlimit(saved["recursion_limit"])
    importlib.invalidate_caches()
    make_modules(saved.get("own_modules", {}))
    for name in saved["modules"]:
        if name not in sys.modules:
            # If a variable needs it, that variable fails by name.
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    # A figure that was open takes a manager from the backend as it loads.
    with contextlib.suppress(Exception):
        _set_chart_backend(pickle.loads(saved["settings"]["matplotlib_backend"]))
    shell.execution_count = saved["execution_count"]
    _restore_inputs(shell, *saved["inputs"])
    shell.compile.flags |= saved["compiler_flags"]
    shell.compile._filename_map.update(saved["cell_names"])
    linecache.cache.update(saved["sources"])


def restore_after_variables(shell: Any, saved: dict[str, Any]) -> None:
    """Restore settings and generators last, since an import or a variable's loading may change either."""
    while rebuild.AFTER_VARIABLES:
        rebuild.AFTER_VARIABLES.pop(0)()
    for name, (_, write) in _SETTINGS.items():
        with contextlib.suppress(Exception):
            write(pickle.loads(saved["settings"][name]))
    shell.user_ns_hidden.update({name: shell.user_ns[name] for name in saved["hidden"] if name in shell.user_ns})
    SEEDED.clear()
    SEEDED.update(saved["seeded"])


def _restore_inputs(shell: Any, parsed: list[str], raw: list[str]) -> None:
    history = shell.history_manager
    history.input_hist_parsed[:], history.input_hist_raw[:] = parsed, raw
    history._ii, history._i, history._i00 = ["", "", "", *raw][-3:]
    shell.push({f"_i{number}": source for number, source in enumerate(raw) if number}, interactive=False)


def _pickled(read: Callable[[], object]) -> bytes | None:
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(read()))
    return None


def _chart_style() -> dict[str, object]:
    """Return Matplotlib's settings. Until a cell has imported it, they are as in any kernel."""
    style = dict.items(matplotlib.rcParams) if "matplotlib" in sys.modules else ()
    return {name: value for name, value in style if name != "backend"}


def _chart_backend() -> object:
    return dict.get(matplotlib.rcParams, "backend") if "matplotlib" in sys.modules else None


def _set_chart_backend(name: object) -> None:
    if isinstance(name, str) and "inline" not in name:
        matplotlib.use(name)


def _pandas_options() -> dict[str, object]:
    registered = sys.modules["pandas._config.config"]._registered_options
    return {name: value for name, option in registered.items() if (value := pd.get_option(name)) is not option.defval}


def _set_pandas_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        pd.set_option(name, value)


def _set_numpy_random(state: Any) -> None:
    module: Any = np.random
    if type(module.get_bit_generator()).__name__ != state["bit_generator"]:
        module.set_bit_generator(getattr(module, state["bit_generator"])())
    module.set_state(state)


_SETTINGS: dict[str, tuple[Callable[[], object], Callable[[Any], object]]] = {
    "matplotlib_backend": (_chart_backend, _set_chart_backend),
    "matplotlib": (_chart_style, lambda style: dict.update(matplotlib.rcParams, style)),
    "pandas": (_pandas_options, _set_pandas_options),
    "numpy_printing": (np.get_printoptions, lambda options: np.set_printoptions(**options)),
    "numpy_errors": (np.geterr, lambda options: np.seterr(**options)),
    "numpy_random": (lambda: np.random.get_state(legacy=False), _set_numpy_random),
    "random": (random.getstate, random.setstate),
}
