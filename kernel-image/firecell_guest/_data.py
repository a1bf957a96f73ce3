"""The folder in which a sandbox finds its data sources."""

import os
from collections.abc import Iterable, Mapping

from firecell_guest import _linux
from firecell_guest._fittings import STAGING, bind_into

DATA = "/data"
# Where runsc mounts the sources. Its root is read-only, so this must be a folder of the image.
ARRIVAL = "/mnt"

_INERT = _linux.MS_NOSUID | _linux.MS_NODEV


def assemble(target: str, folders: Mapping[str, str]) -> None:
    """On the host, in a private mount namespace: cover `target` with a read-only bind of each folder, by its name."""
    _linux.mount("tmpfs", target, "tmpfs", _INERT, "mode=755,size=64k")
    for name, folder in folders.items():
        bind_into(folder, f"{target}/{name}")
        _linux.make_read_only(f"{target}/{name}")


def attach(tree: int, binds: Iterable[str]) -> None:
    """In a sandbox of the process backend: mount what `assemble` made."""
    _linux.attach_tree(tree, STAGING)
    os.close(tree)
    # The Python environment may be installed under the very folder that is about to be covered.
    for path in binds:
        if path.startswith(f"{DATA}/"):
            bind_into(path, STAGING + path.removeprefix(DATA))
    _linux.make_read_only(STAGING)
    _linux.mount(STAGING, DATA, None, _linux.MS_MOVE)
