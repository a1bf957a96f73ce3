"""Giving a sandbox's disk its size.

The disk is a tmpfs of gVisor's that keeps its files' contents in one sparse file on the host. gVisor holds it to the
size that it was mounted with, and cannot resize it. A warm snapshot for each size would let any client have new ones
made without end. So the template's disk has a size that is easy to find in its saved state, and each sandbox restores
a copy of that state with its own size in that place. The guest checks the result before any user's code runs.
"""

import functools
import os
import re
import shutil
from pathlib import Path

from firecell._errors import BackendUnavailable

_PAGE_BYTES = 4096
_TEMPLATE_PAGES = 0x1_B3A7_5C91_E6D5
TEMPLATE_BYTES = _TEMPLATE_PAGES * _PAGE_BYTES
# The state has each number as a varint, and this one's takes so many bytes.
_SHIFTS = range(0, _TEMPLATE_PAGES.bit_length(), 7)
# Older releases put a chunk's length between any two bytes.
_CHUNK_LENGTH = rb"(?:\0...)?"


def copy_with_size(template_state: Path, copy: Path, disk_mb: int) -> None:
    """Copy the state of a template, in which no user's code has run, and change the size of its disk."""
    shutil.copy(template_state, copy)
    with copy.open("r+b") as state:
        offsets = _find_size(template_state, template_state.stat().st_mtime_ns)
        for offset, byte in zip(offsets, _varint(disk_mb * 2**20 // _PAGE_BYTES), strict=True):
            os.pwrite(state.fileno(), byte, offset)


@functools.lru_cache(32)
def _find_size(state: Path, _modified_ns: int) -> list[int]:
    """Return the offset of each byte of the disk's size."""
    pattern = _CHUNK_LENGTH.join(b"(%b)" % re.escape(byte) for byte in _varint(_TEMPLATE_PAGES))
    matches = list(re.finditer(pattern, state.read_bytes(), re.DOTALL))
    if len(matches) != 1:
        raise BackendUnavailable(
            "this release of gVisor saves its state in a form in which firecell cannot set the size of a disk; "
            "run `firecell image build` with an earlier one"
        )
    return [matches[0].start(group) for group, _ in enumerate(_SHIFTS, 1)]


def _varint(number: int) -> list[bytes]:
    """Encode a number in as many bytes as the template's size has, so that nothing else moves."""
    return [bytes([number >> shift & 0x7F | (0 if shift == _SHIFTS[-1] else 0x80)]) for shift in _SHIFTS]
