"""Starting a kernel in a fresh interpreter, when the sandbox's packages or settings differ from the warm one's."""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from firecell_guest._interpreter import startup
from firecell_guest._interpreter.startup import START
from firecell_guest._packages.imports import INSTALLED, KERNEL_PACKAGES
from firecell_guest._wire.messages import NO_STARTUP_CODE

# The real start takes no longer than the trial, and the host gives both 150 s.
_TRIAL_S = 60.0
_SHOWN_CHARS = 300
# It names the packages and settings with which the last start succeeded, and spares the next its trial.
_LAST_GOOD_START = Path("/var/cache/.kernel-started")
# The image's interpreter, which takes none of the sandbox's packages until it is told to.
_IMAGE_PYTHON, _IMAGE_PATH = sys.executable, [entry for entry in sys.path if entry]
_IMAGE_ENVIRONMENT = dict(os.environ)


def start_if_needed(address: str, key: bytes, bound_descriptor: int) -> None:
    """Replace this process with a new kernel. It returns if the warm one will do, or if no other will start."""
    INSTALLED.attach()
    variables, files = startup.given_variables(), startup.configuration_files(os.getcwd())
    missed = startup.missed_variables(variables)
    if NO_STARTUP_CODE in variables:
        if missed or files:
            START.failure = "the operator's hooks cannot inspect them, and `hooks.allow_uninspected` lacks `startup`"
        variables, missed, files = {}, {}, []
    if not (missed or files or INSTALLED.replaced().keys() - KERNEL_PACKAGES):
        return
    fingerprint = hashlib.sha256(ascii((INSTALLED.fingerprint(), sorted(missed.items()), files)).encode()).hexdigest()
    command, environment = _command(variables, fingerprint), _environment(variables, files)
    try:
        START.failure = None if _has_started_with(fingerprint) else _trial_start(command, environment)
        if START.failure is None:
            _LAST_GOOD_START.unlink(missing_ok=True)
            os.set_inheritable(bound_descriptor, True)
            os.execve(command[0], [*command, address, key.decode(), str(bound_descriptor)], environment)
    except subprocess.TimeoutExpired:
        START.failure = f"it took over {_TRIAL_S:g} s"
    except OSError as error:
        START.failure = str(error)


def _command(variables: dict[str, str], fingerprint: str) -> list[str]:
    first = [os.path.abspath(entry) for entry in variables.get("PYTHONPATH", "").split(":") if entry]
    path = list(dict.fromkeys([*first, *_IMAGE_PATH]))
    arguments = (fingerprint, tuple(variables), None if "PYTHONPATH" in variables else os.environ.get("PYTHONPATH"))
    code = f"import sys; sys.path[:] = {path!a}; import {__name__} as m; m.main{arguments!a}"
    return [_IMAGE_PYTHON, "-s", "-c", code]


def _environment(variables: dict[str, str], files: list[str]) -> dict[str, str]:
    # The image's PYTHONPATH would put the sandbox's packages first. `main` sets it again, for the kernel's programs.
    environment = {**_IMAGE_ENVIRONMENT, **os.environ}
    environment.pop("PYTHONPATH", None)
    usual = startup.ipython_folders()[0]
    if any(file.startswith(usual) for file in files):
        environment["IPYTHONDIR"] = usual
    return environment | variables


def _has_started_with(fingerprint: str) -> bool:
    with contextlib.suppress(OSError):
        return _LAST_GOOD_START.read_bytes() == fingerprint.encode()
    return False


def _trial_start(command: list[str], environment: dict[str, str]) -> str | None:
    """Start an interpreter that exits once it is ready. Return why it failed, if it did."""
    # A file, since a package may leave a child that holds a pipe open.
    with tempfile.TemporaryFile() as errors:
        status = subprocess.run(command, env=environment, stderr=errors, timeout=_TRIAL_S, check=False).returncode
        errors.seek(0)
        # Python's own refusal to start comes before a long dump.
        fatal = next((line for line in errors if line.startswith(b"Fatal Python error")), b"")
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - _SHOWN_CHARS))
        last_line = (fatal[:_SHOWN_CHARS] or errors.read()).decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line or f"it ended with status {status}") if status else None


def main(fingerprint: str, variable_names: tuple[str, ...], python_path: str | None) -> None:
    """Start the kernel, in the fresh interpreter. Without arguments on its command line, it is only the trial."""
    START.is_cold, START.variable_names, arguments = True, variable_names, sys.argv[1:]
    if python_path:
        os.environ["PYTHONPATH"] = python_path
    INSTALLED.attach()
    startup.prepare_imports()
    from firecell_guest._kernel.app import run_kernel
    from firecell_guest._kernel.warm import warm_up

    warm_up(may_be_carried=True)
    with contextlib.suppress(OSError):
        _LAST_GOOD_START.write_bytes(fingerprint.encode())
    if arguments:
        address, key, bound_descriptor = arguments
        os.set_inheritable(int(bound_descriptor), False)
        run_kernel(address, key.encode(), on_bound=lambda: os.close(int(bound_descriptor)))
    os._exit(0)
