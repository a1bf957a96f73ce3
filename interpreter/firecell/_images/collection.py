"""Which builds are still in use, and the removal of all others with their layers.

A build is in use while it has a name, while a template of the process backend has its folder locked, and while a
carried snapshot names it. An exact snapshot has links to the files that it needs.
"""

import contextlib
import fcntl
import hashlib
import os
from pathlib import Path

from firecell._errors import BackendUnavailable
from firecell._images.store import ImageStore

_NOTE = "image"
# It has a link to each folder of snapshots. Several gateways and embedding programs may share the images.
_KEEPERS = ".keepers"


def pin_for_snapshot(images: ImageStore, build: str, snapshot: Path) -> None:
    (snapshot / _NOTE).write_text(build)
    (keepers := images.folder.resolve() / _KEEPERS).mkdir(exist_ok=True)
    # Relative, so that a data directory can be moved.
    target = os.path.relpath(snapshot.parent.resolve(), keepers)
    with contextlib.suppress(FileExistsError):
        (keepers / hashlib.sha256(os.fsencode(target)).hexdigest()[:32]).symlink_to(target)


def sweep(images: ImageStore) -> None:
    """The caller holds the workshop, so that no build is under way."""
    try:
        named = {image.manifest.build for name in images.names() if (image := images.find(name))}
    except BackendUnavailable:
        # What a damaged or later image needs is not known.
        return
    for folder in list(images.builds_folder.glob("*")):
        if folder.name not in named:
            _remove_if_unused(images, folder)
    needed = {layer for build in images.builds() for layer in (*build.manifest.layers, build.manifest.boot)}
    for layer in set(images.layers.all()) - needed:
        images.discard(images.layers.folder / layer)


def _remove_if_unused(images: ImageStore, build: Path) -> None:
    lock = os.open(build, os.O_RDONLY)
    try:
        with contextlib.suppress(BlockingIOError):
            # First: a sandbox that is being paused has its snapshot before it gives up its machine.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if build.name not in _noted_builds(images):
                images.discard(build)
    finally:
        os.close(lock)


def _noted_builds(images: ImageStore) -> set[str]:
    noted = set()
    for keeper in list(images.folder.glob(f"{_KEEPERS}/*")):
        if not keeper.exists():
            keeper.unlink()
        for note in keeper.glob(f"*/{_NOTE}"):
            with contextlib.suppress(FileNotFoundError):
                noted.add(note.read_text())
    return noted
