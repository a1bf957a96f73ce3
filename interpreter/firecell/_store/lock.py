"""One gateway to a data directory. Linux lets go of the lock when its holder ends, however it does."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from firecell._errors import FirecellError


class AlreadyLocked(FirecellError):
    pass


@contextlib.contextmanager
def sole_gateway(path: Path, url: str) -> Iterator[None]:
    with open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            other = os.pread(file.fileno(), 500, 0).decode(errors="replace") or "it is just starting"
            raise AlreadyLocked(
                f"another gateway is using {path.parent.parent}: {other}. Stop it, or choose another --data-dir."
            ) from None
        file.truncate(0)
        # A full disk must not keep a gateway from the sandboxes that could be deleted to make room.
        with contextlib.suppress(OSError):
            file.write(f"process {os.getpid()} on {socket.gethostname()}, at {url}".encode())
        yield
