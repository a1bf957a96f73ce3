"""Write a file that takes its name only once it is complete."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from firecell_guest._agent.names import partial_name


@contextlib.contextmanager
def replacing(path: str, new_mode: int = 0o644) -> Iterator[BinaryIO]:
    """Fails at the start if `path` cannot be replaced. A file that is there keeps its mode."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = new_mode
        os.makedirs(os.path.dirname(path), exist_ok=True)
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    partial = os.path.join(os.path.dirname(path), partial_name())
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)), "wb") as file:
            # The umask would take bits away.
            os.fchmod(file.fileno(), mode & 0o777)
            yield file
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
