"""A kernel in a fresh interpreter, for a sandbox that has replaced a package that the warm one has imported."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from firecell_guest._packages.imports import INSTALLED, KERNELS_OWN

# The real start takes no longer than the trial, and the host gives both 30 s.
_TRIAL_S = 12.0
_SHOWN_CHARS = 300
# The image's interpreter, which takes none of the sandbox's packages until it is told to.
_START = f"import sys; sys.path[:] = {[entry for entry in sys.path if entry]!a}; import {__name__} as m; m.main()"
_COMMAND = [sys.executable, "-E", "-s", "-c", _START]


@dataclass
class Start:
    is_cold: bool = False
    failure: str | None = None


START = Start()


def start_if_needed(address: str, key: bytes, bound_descriptor: int) -> None:
    """It returns if the warm interpreter will do, or if the new packages cannot make a kernel."""
    INSTALLED.attach()
    if INSTALLED.replaced().keys() <= KERNELS_OWN:
        return
    try:
        # A file, since a package may leave a child that holds a pipe open.
        with tempfile.TemporaryFile() as errors:
            trial = subprocess.run(_COMMAND, stdin=subprocess.DEVNULL, stderr=errors, timeout=_TRIAL_S, check=False)
            if trial.returncode == 0:
                os.set_inheritable(bound_descriptor, True)
                os.execv(_COMMAND[0], [*_COMMAND, address, key.decode(), str(bound_descriptor)])
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - _SHOWN_CHARS))
            last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            START.failure = last_words or f"it ended with status {trial.returncode}"
    except subprocess.TimeoutExpired:
        START.failure = f"it took over {_TRIAL_S:g} s"
    except OSError as error:
        START.failure = str(error)


def main() -> None:
    """Without arguments, it is the trial."""
    START.is_cold, arguments = True, sys.argv[1:]
    INSTALLED.attach()
    from firecell_guest import _loading

    _loading.begin()
    from firecell_guest._kernel.app import run_kernel
    from firecell_guest._kernel.warm import warm_up

    warm_up()
    if arguments:
        address, key, bound_descriptor = arguments
        os.set_inheritable(int(bound_descriptor), False)
        run_kernel(address, key.encode(), on_bound=lambda: os.close(int(bound_descriptor)))
    os._exit(0)
