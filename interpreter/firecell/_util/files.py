"""Checksums and syncing of files that may be sparse."""

import errno
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_BLOCK_BYTES = 2**16

_ZEROS = bytes(_BLOCK_BYTES)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for offset, block in blocks_with_data(file.fileno()):
            digest.update(offset.to_bytes(8))
            digest.update(block)
    return digest.hexdigest()


def blocks_with_data(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """Yield each block that is not all zeros, with its offset. A copy of a sparse file may have filled in its holes."""
    offset = 0
    while True:
        try:
            offset = os.lseek(descriptor, offset, os.SEEK_DATA) // _BLOCK_BYTES * _BLOCK_BYTES
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if not _ZEROS.startswith(block := os.pread(descriptor, _BLOCK_BYTES, offset)):
            yield offset, block
        offset += _BLOCK_BYTES
