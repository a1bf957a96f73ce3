"""A kernel in a fresh interpreter, for a sandbox that has replaced a package that the warm one has imported."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from firecell_guest._packages.imports import INSTALLED, KERNELS_OWN
from firecell_guest._wire.packages import PREFIX

# The real start takes no longer than the trial, and the host gives both 150 s.
_TRIAL_S = 60.0
_SHOWN_CHARS = 300
# It names the packages with which the last start succeeded, and spares the next its trial.
_PROOF = Path(PREFIX, ".kernel-started")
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
        START.failure = None if _has_proof() else _try()
        if START.failure is None:
            _PROOF.unlink(missing_ok=True)
            os.set_inheritable(bound_descriptor, True)
            os.execv(_COMMAND[0], [*_COMMAND, address, key.decode(), str(bound_descriptor)])
    except subprocess.TimeoutExpired:
        START.failure = f"it took over {_TRIAL_S:g} s"
    except OSError as error:
        START.failure = str(error)


def _has_proof() -> bool:
    with contextlib.suppress(OSError):
        return _PROOF.read_bytes() == INSTALLED.fingerprint().encode()
    return False


def _try() -> str | None:
    """Why it failed, if it did."""
    # A file, since a package may leave a child that holds a pipe open.
    with tempfile.TemporaryFile() as errors:
        status = subprocess.run(_COMMAND, stderr=errors, timeout=_TRIAL_S, check=False).returncode
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - _SHOWN_CHARS))
        last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    return (last_words or f"it ended with status {status}") if status else None


def main() -> None:
    """Without arguments, it is the trial."""
    START.is_cold, arguments = True, sys.argv[1:]
    INSTALLED.attach()
    from firecell_guest import _loading

    _loading.begin()
    from firecell_guest._kernel.app import run_kernel
    from firecell_guest._kernel.warm import warm_up

    warm_up()
    with contextlib.suppress(OSError):
        _PROOF.write_bytes(INSTALLED.fingerprint().encode())
    if arguments:
        address, key, bound_descriptor = arguments
        os.set_inheritable(int(bound_descriptor), False)
        run_kernel(address, key.encode(), on_bound=lambda: os.close(int(bound_descriptor)))
    os._exit(0)
