"""A snapshot's manifest, and the check that its folder still holds what was written."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from firecell._errors import SnapshotUnusable
from firecell._models.stored import StoredContext
from firecell._util.files import checksum, sync
from firecell._util.formats import LaterFormat, decode_versioned

FORMAT = 1
MACHINE_FOLDER = "machine"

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
    manifest.files = {
        str(file.relative_to(folder)): FileChecksum(file.stat().st_size, checksum(file)) for file in files
    }
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    for path in (*files, folder / MANIFEST, *filter(Path.is_dir, folder.rglob("*")), folder):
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
