"""A temporary folder that is removed when this process ends, however that happens."""

import contextlib
import fcntl
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from firecell._util.threads import run_in_thread

_PREFIX = "firecell-scratch-"
# This shell's input ends with the last process that holds the pipe. A service manager signals every process at once.
_CLEAN_UP = 'trap "" HUP INT TERM; read -r line; exec rm -rf -- "$1"'


class ScratchFolder:
    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        _sweep(parent)
        self.path = parent.resolve() / f"{_PREFIX}{secrets.token_hex(6)}"
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAN_UP, "firecell-janitor", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        try:
            self.path.mkdir(mode=0o700)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError:
            self._cleaner.communicate()
            raise
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        # A line and not a hang-up, because a fork of this process may hold the pipe too.
        self._cleaner.communicate(b"\n")
        os.close(self._lock)


async def remove(folder: Path) -> None:
    await run_in_thread(lambda: shutil.rmtree(folder, ignore_errors=True))


def _sweep(parent: Path) -> None:
    """Remove the folders that a power cut has left. An empty one may be new, and not locked yet."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            if os.fstat(descriptor).st_uid == os.geteuid() and os.listdir(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
