"""How this interpreter started, and the variables and files that it read then, which a fork of it would miss."""

import contextlib
import gc
import glob
import importlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from firecell_guest._wire.layout import HOME
from firecell_guest._wire.messages import NO_STARTUP_CODE

# With the sandbox's files, so that a kernel that is started from a snapshot has them before the host has sent any.
_SAVED = Path("/var/cache/.startup-variables")
# C code reads these, so its look-ups cannot be recorded.
_NATIVE_PREFIXES = (
    *("PYTHON", "LD_", "LC_", "MALLOC_", "GLIBC_", "OPENSSL_", "FREETYPE_"),
    *("OMP_", "GOMP_", "KMP_", "OPENBLAS_", "GOTO_", "MKL_", "BLIS_", "NPY_", "ARROW_", "JE_ARROW_", "MIMALLOC_"),
)
_NATIVE_NAMES = {"LANG", "LANGUAGE", "LOCPATH"}
_READ_AT_EACH_USE = {"PATH", "TMPDIR", "TZ", "PYTHONUNBUFFERED", "PYTHONBREAKPOINT"}
_READ_BY_MATPLOTLIB = {"MPLBACKEND", "MATPLOTLIBRC", "MPLCONFIGDIR"}
_IPYTHON_FILES = ("ipython*_config.*", "startup/*py")
_MATPLOTLIB_FILES = ("matplotlibrc", f"{HOME}/.config/matplotlib/*")

_looked_up: set[str] = set()
_libraries: set[str] = set()
_at_start: dict[str, str] = {}
# The agent keeps the sandbox's variables here, for the kernels that it forks.
_given: dict[str, str] = {}


class _RecordingEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        _looked_up.add(name)
        return super().__getitem__(name)  # type: ignore[no-any-return]


def prepare_imports() -> None:
    """Start recording variables, and turn off work that nobody needs. Call it before any large import."""
    start_recording()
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


def start_recording() -> None:
    """Note each variable that Python code looks up, until `stop_recording`."""
    os.environ.__class__ = _RecordingEnviron


def stop_recording() -> None:
    os.environ.__class__ = os._Environ
    _at_start.update(os.environ)
    _libraries.update({name for name in sys.modules if "." not in name} - sys.stdlib_module_names)


def missed_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables that this interpreter has read already, with another value."""
    return {
        name: value for name, value in variables.items() if _is_read_at_start(name) and _at_start.get(name) != value
    }


def remember_variables(variables: Mapping[str, str]) -> None:
    """Keep the sandbox's variables for its next kernels."""
    _given.update(variables)
    if missed_variables(variables) or NO_STARTUP_CODE in variables:
        with contextlib.suppress(OSError):
            given = given_variables()
            saved = json.dumps(missed_variables(given) | dict.fromkeys(given.keys() & {NO_STARTUP_CODE}, "1"))
            _SAVED.unlink(missing_ok=True)
            _SAVED.write_text(saved)


def given_variables() -> dict[str, str]:
    """Return the sandbox's variables, as far as they are known yet."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if _SAVED.is_file():
            return {**json.loads(_SAVED.read_bytes()), **_given}
    return dict(_given)


def configuration_files(folder: str) -> list[str]:
    """List the user's files that a kernel in this working folder would read as it starts."""
    profiles = filter(os.path.isdir, (f"{one}/profile_default" for one in ipython_folders()))
    patterns = [f"{glob.escape(profile)}/{name}" for profile in profiles for name in _IPYTHON_FILES]
    if _has_matplotlib():
        patterns += [os.path.join(glob.escape(folder), name) for name in _MATPLOTLIB_FILES]
    return sorted(file for pattern in patterns for file in glob.glob(pattern))


def ipython_folders() -> list[str]:
    """Return IPython's usual folder, and the one that keeps its own files out of the home."""
    return [f"{HOME}/.ipython", _at_start.get("IPYTHONDIR", "")]


def _is_read_at_start(name: str) -> bool:
    if name in _READ_BY_MATPLOTLIB:
        return _has_matplotlib()
    # By custom, a library's variables begin with its name.
    is_library_variable = "_" in name and name.partition("_")[0].lower() in _libraries
    is_native = name in _NATIVE_NAMES or name.startswith(_NATIVE_PREFIXES)
    return name not in _READ_AT_EACH_USE and (is_library_variable or is_native or name in _looked_up)


def _has_matplotlib() -> bool:
    """Tell whether an image's warm-up left it imported. Otherwise it reads its settings when a cell imports it."""
    return "matplotlib" in sys.modules


@dataclass
class KernelStart:
    """How the kernel in this process was started. A cold one has a fresh interpreter, and is no fork."""

    is_cold: bool = False
    failure: str | None = None
    # The variables of the sandbox's that the interpreter was started with.
    variable_names: tuple[str, ...] = ()
    # It holds nothing yet, so the agent starts another before the next cell if the packages have changed.
    is_replaceable: bool = False


START = KernelStart()
