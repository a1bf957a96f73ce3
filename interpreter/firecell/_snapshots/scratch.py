"""A folder that goes when this process does, however that ends."""

import contextlib
import fcntl
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from firecell._util.threads import run_in_thread

_PREFIX = "firecell-scratch-"
# Its input ends with the last process that holds the pipe. A service manager signals every process at once.
_JANITOR = 'trap "" HUP INT TERM; read -r line; exec rm -rf -- "$1"'


class Scratch:
    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        _sweep(parent)
        self.path = parent.resolve() / f"{_PREFIX}{secrets.token_hex(6)}"
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "firecell-janitor", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        try:
            self.path.mkdir(mode=0o700)
            self._claim = os.open(self.path, os.O_RDONLY)
        except OSError:
            self._janitor.communicate()
            raise
        fcntl.flock(self._claim, fcntl.LOCK_EX)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        # A line and not a hang-up, because a fork of this process may hold the pipe too.
        self._janitor.communicate(b"\n")
        os.close(self._claim)


async def remove(folder: Path) -> None:
    await run_in_thread(lambda: shutil.rmtree(folder, ignore_errors=True))


def _sweep(parent: Path) -> None:
    """Remove those whose janitor ended with its owner, as in a power cut. An empty one may not be claimed yet."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            if os.fstat(descriptor).st_uid == os.geteuid() and os.listdir(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
