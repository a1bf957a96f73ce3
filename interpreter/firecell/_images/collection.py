"""Garbage collection of builds and their layers.

A build is in use while it has a name, while a template of the process backend has its folder locked, and while a
carried snapshot pins it. An exact snapshot has links to the files that it needs.
"""

import contextlib
import fcntl
import hashlib
import os
from pathlib import Path

from firecell._errors import BackendUnavailable
from firecell._images.store import ImageStore

_PIN = "image"
# It has a link to each folder of snapshots. Several gateways and embedding programs may share the images.
_SNAPSHOT_FOLDERS = ".keepers"


def pin_for_snapshot(images: ImageStore, build: str, snapshot: Path) -> None:
    """Keep a build from being collected for as long as the snapshot exists."""
    (snapshot / _PIN).write_text(build)
    (links := images.folder.resolve() / _SNAPSHOT_FOLDERS).mkdir(exist_ok=True)
    # Relative, so that a data directory can be moved.
    target = os.path.relpath(snapshot.parent.resolve(), links)
    with contextlib.suppress(FileExistsError):
        (links / hashlib.sha256(os.fsencode(target)).hexdigest()[:32]).symlink_to(target)


def sweep(images: ImageStore) -> None:
    """Remove the builds and layers that are not in use. The caller holds the build lock."""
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
            if build.name not in _pinned_builds(images):
                images.discard(build)
    finally:
        os.close(lock)


def _pinned_builds(images: ImageStore) -> set[str]:
    pinned = set()
    for link in list(images.folder.glob(f"{_SNAPSHOT_FOLDERS}/*")):
        if not link.exists():
            link.unlink()
        for pin in link.glob(f"*/{_PIN}"):
            with contextlib.suppress(FileNotFoundError):
                pinned.add(pin.read_text())
    return pinned
