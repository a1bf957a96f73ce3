"""A snapshot's manifest, and the check that its folder still holds what was written."""

import functools
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from firecell._errors import SnapshotUnusable
from firecell._models.stored import StoredContext
from firecell._util.files import checksum, sync
from firecell._util.formats import LaterFormat, decode_versioned
from firecell._util.threads import run_in_daemon_thread

FORMAT = 1
MACHINE_FOLDER = "machine"
_LARGE_BYTES = 2**22
_HASHING_THREADS = 4

MANIFEST = "manifest.json"
# It holds a backend's links to large files that never change and are not this snapshot's alone.
SHARED = Path(MACHINE_FOLDER, "shared")


class FileChecksum(Struct):
    """A file's size and checksum. That is SHA-256 of each 64 KiB block that is not all zeros.

    Each block is preceded by its offset, in 8 big-endian bytes.
    """

    size: int
    checksum: str


class Manifest(Struct, kw_only=True):
    """The description of a snapshot. One of the kind `files` has a carried snapshot's archives and no variables."""

    format: int = FORMAT
    kind: Literal["exact", "carried", "files"]
    backend: str
    python: str = ""
    files: dict[str, FileChecksum] = {}
    contexts: list[StoredContext] = []


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest with checksums, and sync the whole folder."""
    files = own_files(folder)
    # The disk writes the files while they are hashed, and large ones are hashed side by side.
    syncing = run_in_daemon_thread(lambda: [*map(sync, files)])
    large = [file for file in files if file.stat().st_size > _LARGE_BYTES][:_HASHING_THREADS]
    hashing = {file: run_in_daemon_thread(functools.partial(checksum, file)) for file in large}
    sums = {file: hashing[file].result() if file in hashing else checksum(file) for file in files}
    manifest.files = {str(file.relative_to(folder)): FileChecksum(file.stat().st_size, sums[file]) for file in files}
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    syncing.result()
    for path in (folder / MANIFEST, *filter(Path.is_dir, folder.rglob("*")), folder):
        sync(path)


def read_checked(folder: Path) -> Manifest:
    """Read the manifest, and check every file against it. Raises SnapshotUnusable."""
    try:
        text = (folder / MANIFEST).read_bytes()
        manifest = decode_versioned(text, Manifest, FORMAT)
        if not manifest.files:
            raise SnapshotUnusable("the snapshot is damaged: its manifest lists no file")
        for name, written in manifest.files.items():
            if (size := (folder / name).stat().st_size) != written.size:
                raise SnapshotUnusable(f"the snapshot is damaged: {name} has {size:,} bytes, not {written.size:,}")
            if checksum(folder / name) != written.checksum:
                raise SnapshotUnusable(f"the snapshot is damaged: {name} does not match its checksum")
    except LaterFormat as later:
        raise SnapshotUnusable(
            f"the snapshot has format {later.version}, and this firecell reads format {FORMAT}"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SnapshotUnusable(f"the snapshot is damaged: its manifest cannot be read: {error}") from None
    except OSError as error:
        name = Path(error.filename or "a file").name
        raise SnapshotUnusable(f"the snapshot is damaged: {name}: {error.strerror}") from None
    return manifest


def own_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_relative_to(folder / SHARED))
