"""What an image's recipes ask of the template: their warm-up code runs once, as a first cell would."""

import gc
import json
import linecache
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from firecell_guest import _linux
from firecell_guest._account import HOME

_WARM_UPS = Path("/opt/firecell/warm-ups.json")
_SHOWN_CHARACTERS = 1500

# The variables that they left, which every new kernel starts with.
WARM_NAMES: set[str] = set()


class WarmUpFailed(SystemExit):
    """An exit, so that a guest's last words are this text and no more."""


def run_warm_ups(namespace: dict[str, Any]) -> None:
    if not _WARM_UPS.exists():
        return
    # A guest's interpreter starts before it has its variables.
    sys.path[1:1] = [entry for entry in os.environ["PYTHONPATH"].split(":") if entry not in sys.path]
    gc.enable()
    before, folder = set(namespace), os.getcwd()
    for scratch in (HOME, "/tmp"):
        _linux.mount("tmpfs", scratch, "tmpfs", _linux.MS_NOSUID | _linux.MS_NODEV)
    os.chdir(HOME)
    for name, code in json.loads(_WARM_UPS.read_text()):
        _run(name, code, namespace)
    os.chdir(folder)
    for scratch in (HOME, "/tmp"):
        _linux.detach(scratch)
    WARM_NAMES.update(set(namespace) - before)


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
