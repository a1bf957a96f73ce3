"""Read-only mounts of the host's folders, for a sandbox's data sources and for the files of a snapshot."""

import asyncio
import json
import logging
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from firecell._backends.guest import start_program
from firecell._backends.supervision.packets import SetupError, receive_outcome, require_descriptors

_MOUNT_S = 60.0
_NAME = "snapshots"

_log = logging.getLogger("firecell")


class SnapshotMounts:
    """A read-only mount of each folder of snapshots, through which their files are opened for sandboxes.

    A sandbox may have the uid of their owner. Any other descriptor would let it reopen a file to write, or change its
    mode. This one leads to nothing but the file, and its path tells nothing of the host.
    """

    def __init__(self) -> None:
        self._mounts: dict[Path, int] = {}
        self._mounting = asyncio.Lock()

    async def open(self, path: Path, scratch: Path) -> int | None:
        """Open a file of a snapshot, or return None if that cannot be done safely."""
        path = path.absolute()  # noqa: ASYNC240
        try:
            async with self._mounting:
                if (root := next(filter(path.is_relative_to, self._mounts), None)) is None:
                    root = path.parent.parent
                    self._mounts[root] = await make_read_only_mount({_NAME: str(root)}, scratch)
            descriptor = os.open(_NAME / path.relative_to(root), os.O_RDONLY, dir_fd=self._mounts[root])
        except (OSError, SetupError) as error:
            _log.warning("a snapshot is copied into its sandbox, since it cannot be mounted: %s", error)
            return None
        if os.fstatvfs(descriptor).f_flag & os.ST_RDONLY:
            return descriptor
        os.close(descriptor)
        return None

    def close(self) -> None:
        while self._mounts:
            os.close(self._mounts.popitem()[1])


async def make_read_only_mount(folders: Mapping[str, str], scratch: Path) -> int:
    """Return a descriptor of a mount that has each folder by its name. An ordinary user needs a new process for that.

    `scratch` is any folder that holds none of the others. It is not changed.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        ours.send(json.dumps({"scratch": str(scratch), "folders": folders}).encode())
        with theirs:
            maker = start_program("_jail.data_tree", theirs)
        try:
            async with asyncio.timeout(_MOUNT_S):
                handles = await receive_outcome(ours)
        finally:
            maker.kill()
            maker.wait()
    require_descriptors(handles, 1)
    return handles[0]
