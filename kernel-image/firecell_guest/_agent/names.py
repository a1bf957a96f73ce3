"""File names are bytes. In JSON they travel as Latin-1, which has a character for each byte."""

import os
import re
import secrets

# However they are escaped, this many fit in a frame.
MAX_PATH_BYTES_IN_A_REPLY = 10**6

_PARTIAL_PREFIX = ".firecell-partial-"
_PARTIAL = re.compile(re.escape(_PARTIAL_PREFIX) + "[0-9a-f]{16}")


def to_wire(path: str) -> str:
    return os.fsencode(path).decode("latin-1")


def from_wire(path: str) -> str:
    return os.fsdecode(path.encode("latin-1"))


def partial_name() -> str:
    """A name for a file that is still arriving. It is never listed or reported."""
    return _PARTIAL_PREFIX + secrets.token_hex(8)


def is_partial(name: str) -> bool:
    return _PARTIAL.fullmatch(name) is not None
