"""What a snapshot's folder says of itself, and the check that it still holds what was written."""

import errno
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from firecell._errors import SnapshotUnusable

FORMAT = 1
MACHINE_FOLDER = "machine"

MANIFEST = "manifest.json"
# It holds a backend's links to large files that never change and are not this snapshot's alone.
SHARED = Path(MACHINE_FOLDER, "shared")
_BLOCK_BYTES = 2**16
_ZEROS = bytes(_BLOCK_BYTES)


class _Versioned(Struct):
    format: int


class FileFacts(Struct):
    """The checksum is SHA-256 of each 64 KiB block that is not all zeros, after its offset in 8 big-endian bytes."""

    size: int
    checksum: str


class ContextFacts(Struct, kw_only=True):
    """Of a further context. `has_state` says that its kernel has run a cell."""

    id: str
    language: str
    cwd: str
    is_up: bool = False
    has_state: bool = False
    deaths: int = 0
    deaths_told: int = 0


class Manifest(Struct, kw_only=True):
    """Of the kind `files`, it has a carried snapshot's archives and no variables."""

    format: int = FORMAT
    kind: Literal["exact", "carried", "files"]
    backend: str
    python: str = ""
    files: dict[str, FileFacts] = {}
    contexts: list[ContextFacts] = []


def seal(folder: Path, manifest: Manifest) -> None:
    """Add the checksums, and put all of the folder on the disk."""
    files = own_files(folder)
    manifest.files = {str(file.relative_to(folder)): FileFacts(file.stat().st_size, checksum(file)) for file in files}
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    for path in (*files, folder / MANIFEST, *filter(Path.is_dir, folder.rglob("*")), folder):
        sync(path)


def read_checked(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_bytes()
        if (found := msgspec.json.decode(text, type=_Versioned).format) != FORMAT:
            raise SnapshotUnusable(f"the snapshot has format {found}, and this firecell reads format {FORMAT}")
        manifest = msgspec.json.decode(text, type=Manifest)
        if not manifest.files:
            raise SnapshotUnusable("the snapshot is damaged: its manifest lists no file")
        for name, written in manifest.files.items():
            if (size := (folder / name).stat().st_size) != written.size:
                raise SnapshotUnusable(f"the snapshot is damaged: {name} has {size:,} bytes, not {written.size:,}")
            if checksum(folder / name) != written.checksum:
                raise SnapshotUnusable(f"the snapshot is damaged: {name} does not match its checksum")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SnapshotUnusable(f"the snapshot is damaged: its manifest cannot be read: {error}") from None
    except OSError as error:
        name = Path(error.filename or "a file").name
        raise SnapshotUnusable(f"the snapshot is damaged: {name}: {error.strerror}") from None
    return manifest


def own_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_relative_to(folder / SHARED))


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
    """A machine's memory file is mostly holes, which a copy of the folder may fill in."""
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
