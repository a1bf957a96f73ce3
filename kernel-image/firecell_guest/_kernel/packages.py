"""`%pip`, and a warning when an install or a setting has come too late for this kernel."""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from firecell_guest._interpreter import startup
from firecell_guest._interpreter.startup import START
from firecell_guest._packages.environment import PYTHON
from firecell_guest._packages.imports import INSTALLED, KERNEL_PACKAGES
from firecell_guest._wire.messages import WARNING_START

_warned: set[object] = set()
_missed_variables: list[str] = []


def set_up_packages(shell: Any) -> None:
    """Give a new kernel the sandbox's `python`, its packages, `%pip` and the warnings."""

    def pip(line: str) -> None:
        """Run pip. What it installs is this sandbox's alone, and can be imported at once."""
        shell.system(f"{PYTHON} -P -m pip {line}")

    sys.executable = PYTHON
    INSTALLED.attach()
    shell.register_magic_function(pip)
    shell.events.register("post_run_cell", _warn_of_replaced)
    shell.events.register("post_run_cell", _warn_of_settings)


def note_variables(variables: Mapping[str, str]) -> None:
    """Have the next cell name those that come too late to take effect."""
    _missed_variables.extend(
        name for name in startup.missed_variables(variables) if os.environ.get(name) != variables[name]
    )


def _warn_of_settings(result: object) -> None:
    if START.failure and START.failure not in _warned:
        _warned.add(START.failure)
        cause = f"one with the sandbox's variables and configuration files did not start: {START.failure}"
        print(f"{WARNING_START}this kernel has the image's settings, because {cause}", file=sys.stderr)
    elif _missed_variables:
        names = ", ".join(_missed_variables)
        remedy = "Restart the kernel to use the new value in cells; programs that they start have it now."
        print(f"{WARNING_START}this kernel read {names} when it started. {remedy}", file=sys.stderr)
    _missed_variables.clear()


def _warn_of_replaced(result: object) -> None:
    for name, stamp in sorted(INSTALLED.replaced().items()):
        if (name, stamp) not in _warned and (name in KERNEL_PACKAGES or START.failure or not START.is_replaceable):
            _warned.add((name, stamp))
            print(f"{WARNING_START}{_warning(name)}", file=sys.stderr)


def _warning(name: str) -> str:
    version = getattr(importlib.import_module(name), "__dict__", {}).get("__version__")
    loaded = f"{name} {version}" if isinstance(version, str) else f"another version of {name}"
    if name in KERNEL_PACKAGES:
        remedy = "The kernel is made of it, so only programs that it starts get the installed one."
    elif START.failure:
        _warned.add(START.failure)
        remedy = f"A kernel with the installed packages did not start: {START.failure}"
    else:
        remedy = "Restart the kernel to use the installed one in cells; programs that they start have it now."
    return f"this kernel has already imported {loaded}, and keeps it. {remedy}"
