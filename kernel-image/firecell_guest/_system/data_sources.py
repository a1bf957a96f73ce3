"""The folder in which a sandbox finds its data sources."""

import os
from collections.abc import Iterable, Mapping

from firecell_guest._system import linux
from firecell_guest._system.guest_setup import STAGING, bind_into

DATA = "/data"
# Where runsc mounts the sources. Its root is read-only, so this must be a folder of the image.
RUNSC_MOUNT_POINT = "/mnt"

_MOUNT_FLAGS = linux.MS_NOSUID | linux.MS_NODEV


def assemble(target: str, folders: Mapping[str, str]) -> None:
    """Cover `target` with a read-only bind of each folder, by its name. Call it in a private mount namespace."""
    linux.mount("tmpfs", target, "tmpfs", _MOUNT_FLAGS, "mode=755,size=64k")
    for name, folder in folders.items():
        bind_into(folder, f"{target}/{name}")
        linux.make_read_only(f"{target}/{name}")


def attach(tree: int, binds: Iterable[str]) -> None:
    """Mount what `assemble` made, in a sandbox of the process backend."""
    linux.attach_tree(tree, STAGING)
    os.close(tree)
    # The Python environment may be installed under the very folder that is about to be covered.
    for path in binds:
        if path.startswith(f"{DATA}/"):
            bind_into(path, STAGING + path.removeprefix(DATA))
    linux.make_read_only(STAGING)
    linux.mount(STAGING, DATA, None, linux.MS_MOVE)
