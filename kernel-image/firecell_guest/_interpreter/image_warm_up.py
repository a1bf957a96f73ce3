"""The `warm_up` code of an image's recipes. It runs once in the template, as a first cell would."""

import contextlib
import gc
import json
import linecache
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from firecell_guest._interpreter.startup import START
from firecell_guest._system import linux
from firecell_guest._wire.layout import HOME

_WARM_UPS = Path("/opt/firecell/warm-ups.json")
_SHOWN_CHARACTERS = 1500

# The variables that the code left, which every new kernel starts with.
WARM_UP_VARIABLES: set[str] = set()


class WarmUpFailed(SystemExit):
    """The failure of a recipe's code. It is an exit, so that the guest's last output is this text and no more."""


def run_warm_ups(namespace: dict[str, Any]) -> None:
    # A guest's interpreter starts before it has the image's variables.
    entries = os.environ.get("PYTHONPATH", "").split(":")
    sys.path[1:1] = [one for one in entries if one and one not in sys.path and not one.startswith("/opt/firecell")]
    if not _WARM_UPS.exists():
        return
    gc.enable()
    before = set(namespace)
    # A kernel that starts afresh is in a sandbox already, where it can mount nothing.
    with tempfile.TemporaryDirectory() if START.is_cold else _scratch_home() as folder, contextlib.chdir(folder):
        for name, code in json.loads(_WARM_UPS.read_text()):
            _run(name, code, namespace)
    WARM_UP_VARIABLES.update(set(namespace) - before)


@contextlib.contextmanager
def _scratch_home() -> Iterator[str]:
    for scratch in (HOME, "/tmp"):
        linux.mount("tmpfs", scratch, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV)
    yield HOME
    for scratch in (HOME, "/tmp"):
        linux.detach(scratch)


def _run(name: str, code: str, namespace: dict[str, Any]) -> None:
    file, threads = f"<warm_up of {name}>", set(threading.enumerate())
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    try:
        exec(compile(code, file, "exec"), namespace)
    except BaseException as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        shown = "".join(traceback.format_exception(type(error), error, own_frames))
        raise WarmUpFailed(f"the warm_up of {name} failed:\n{shown[-_SHOWN_CHARACTERS:].rstrip()}") from None
    if left := [thread.name for thread in threading.enumerate() if thread not in threads]:
        print(f"the warm_up of {name} left threads running, which no kernel would have: {left}", file=sys.stderr)
        sys.stderr.flush()
        # An ordinary exit would wait for them.
        os._exit(1)
