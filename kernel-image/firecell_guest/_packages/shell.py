"""`%pip`, and a warning when an install has come too late for this kernel."""

import sys
from typing import Any

from firecell_guest._packages.cold import START
from firecell_guest._packages.environment import PYTHON
from firecell_guest._packages.imports import INSTALLED, KERNELS_OWN
from firecell_guest._wire.packages import WARNING_START

_told: set[object] = set()


def equip(shell: Any) -> None:
    def pip(line: str) -> None:
        """Run pip. What it installs is this sandbox's alone, and can be imported at once."""
        shell.system(f"{PYTHON} -P -m pip {line}")

    sys.executable = PYTHON
    INSTALLED.attach()
    shell.register_magic_function(pip)
    shell.events.register("post_run_cell", _warn_of_replaced)


def _warn_of_replaced(result: object) -> None:
    for name, mark in sorted(INSTALLED.replaced().items()):
        if (name, mark) not in _told:
            _told.add((name, mark))
            print(f"{WARNING_START}{_warning(name)}", file=sys.stderr)


def _warning(name: str) -> str:
    version = getattr(sys.modules[name], "__dict__", {}).get("__version__")
    loaded = f"{name} {version}" if isinstance(version, str) else f"another version of {name}"
    if name in KERNELS_OWN:
        remedy = "The kernel is made of it, so only programs that it starts get the installed one."
    elif START.failure:
        remedy = f"A kernel with the installed packages did not start: {START.failure}"
    else:
        remedy = "Restart the kernel to use the installed one in cells; programs that they start have it now."
    return f"this kernel has already imported {loaded}, and keeps it. {remedy}"
