"""File paths: how they travel in JSON, the names of partial uploads, and paths that are too long for Linux."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator

# However they are escaped, this many fit in a frame.
MAX_PATH_BYTES_IN_A_REPLY = 10**6

# Linux takes a path of at most 4,096 bytes, and a tree can be deeper than that.
_MAX_BYTES = 4000
_PARTIAL_PREFIX = ".firecell-partial-"
_PARTIAL = re.compile(re.escape(_PARTIAL_PREFIX) + "[0-9a-f]{16}")


def to_wire(path: str) -> str:
    """Encode a path for JSON. Names are bytes, so they travel as Latin-1, which has a character for each byte."""
    return os.fsencode(path).decode("latin-1")


def from_wire(path: str) -> str:
    return os.fsdecode(path.encode("latin-1"))


def partial_name() -> str:
    """Make a name for a file that is still arriving. It is never listed or reported."""
    return _PARTIAL_PREFIX + secrets.token_hex(8)


def is_partial(name: str) -> bool:
    return _PARTIAL.fullmatch(name) is not None


def short_path(path: str) -> contextlib.AbstractContextManager[str]:
    """Give a path to the same place that is short enough for Linux. It is valid until the block ends."""
    # No character has more than four bytes.
    return contextlib.nullcontext(path) if len(path) <= _MAX_BYTES // 4 else _shortened(path)


@contextlib.contextmanager
def _shortened(path: str) -> Iterator[str]:
    rest, start, folder = os.fsencode(path), 0, None
    try:
        while len(rest) - start > _MAX_BYTES:
            end = rest.rindex(b"/", start, start + _MAX_BYTES)
            outer, folder = folder, os.open(rest[start:end], os.O_PATH | os.O_DIRECTORY, dir_fd=folder)
            start = end + 1
            if outer is not None:
                os.close(outer)
        yield path if folder is None else f"/proc/self/fd/{folder}/{os.fsdecode(rest[start:])}"
    finally:
        if folder is not None:
            os.close(folder)
