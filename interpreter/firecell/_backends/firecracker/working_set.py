"""The pages of a warm snapshot that a first table and chart touch. They are read ahead of the guest's faults."""

import contextlib
import os
import re
import secrets
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

FILE_NAME = "working-set.json"
PAGE_BYTES = 4096

# Linux cuts a longer request down to the disk's read-ahead window, which has this size by default.
_PAGES_IN_A_READ = 32
# In the last byte of an entry of /proc/PID/pagemap: the page is present, and is the file's or a private copy.
_PRESENT = re.compile(rb"[\x80-\xff]")
_COPIED = re.compile(rb"[\x80-\x9f\xc0-\xdf]")
_ENTRY_BYTES = 8


class Touched(NamedTuple):
    """Page numbers in the memory file. Linux maps a few cached neighbours with each page that is read."""

    mapped: set[int]
    written: set[int]


class _Stored(msgspec.Struct):
    format: Literal[1]
    # The number of the first page of each read.
    reads: list[Annotated[int, Meta(ge=0, lt=2**40)]]


def touched_by(pid: int, memory: Path) -> Touched:
    """Return the pages of its memory file that a Firecracker process has used."""
    touched, inode = Touched(set(), set()), str(memory.stat().st_ino)
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for span, _, offset, _, file, *name in map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines()):
            if file == inode and name[0].endswith(f"/{memory.name}"):
                start, end = (int(address, 16) // PAGE_BYTES for address in span.split("-"))
                entries = os.pread(pagemap.fileno(), (end - start) * _ENTRY_BYTES, start * _ENTRY_BYTES)
                flags, first = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES], int(offset, 16) // PAGE_BYTES
                touched.mapped.update(first + found.start() for found in _PRESENT.finditer(flags))
                touched.written.update(first + found.start() for found in _COPIED.finditer(flags))
    return touched


def record(pid: int, memory: Path) -> None:
    reads = sorted({page - page % _PAGES_IN_A_READ for page in touched_by(pid, memory).mapped})
    partial = memory.with_name(f".{secrets.token_hex(8)}")
    try:
        partial.write_bytes(msgspec.json.encode(_Stored(1, reads)))
        partial.replace(memory.with_name(FILE_NAME))
    finally:
        partial.unlink(missing_ok=True)


def recorded(memory: Path) -> list[range] | None:
    """Return the recorded ranges of pages, or None if there is no record that can be read."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(memory.with_name(FILE_NAME).read_bytes(), type=_Stored)
        return [range(first, first + _PAGES_IN_A_READ) for first in stored.reads]
    return None


def prefetch(memory: Path) -> None:
    """Read the working set into the page cache. Otherwise each fault would wait for the disk in turn."""
    with contextlib.suppress(OSError), memory.open("rb", buffering=0) as file:
        for pages in recorded(memory) or ():
            os.posix_fadvise(file.fileno(), pages.start * PAGE_BYTES, len(pages) * PAGE_BYTES, os.POSIX_FADV_WILLNEED)
