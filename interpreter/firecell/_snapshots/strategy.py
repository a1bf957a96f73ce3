"""The interface of a way to save an instance and to restore it."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol

from firecell._errors import DiskFull, SandboxFailed
from firecell._kernels.context import ContextSet
from firecell._kernels.instance import Instance
from firecell._models.machines import MachineSpec
from firecell._snapshots.manifest import Manifest
from firecell._snapshots.snapshot import Snapshot


class Purpose(Enum):
    """What a snapshot is for, which decides where it is kept and how well it is checked."""

    KEEP = "a checkpoint or a pause: sealed, and given a trial load"
    UNDO = "an atomic cell: given a trial load"
    FORK = "a fork, whose children are the trial"


class SaveRequest(NamedTuple):
    """`accept_loss` is for the copies that are made from it. With `skips_unreadable`, such files are left out.

    `check_room` raises unless the host has room for so many more bytes.
    """

    instance: Instance
    contexts: ContextSet
    folder: Path
    purpose: Purpose
    check_room: Callable[[int], None]
    accept_loss: bool = False
    skips_unreadable: bool = False


class RestoreRequest(NamedTuple):
    """A copy gets a new identity and new seeds. `blank` is an instance that was started ahead of need.

    A copy is refused for a loss that shows only as it loads, unless `accept_loss` is set.
    """

    spec: MachineSpec
    hostname: str
    is_copy: bool
    blank: Instance | None = None
    accept_loss: bool = False


class Strategy(Protocol):
    """If it `keeps_processes`, a save breaks every stream to the agent. If not, a restore needs a blank instance."""

    kind: str
    keeps_processes: bool

    async def save(self, request: SaveRequest) -> Snapshot:
        """Write an idle instance into an empty folder. The instance runs on, whatever happens."""

    async def restore(self, snapshot: Snapshot, manifest: Manifest, request: RestoreRequest) -> Instance:
        """Start a new instance from a snapshot of this kind."""


@contextlib.contextmanager
def translating_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFull("the host's disk has no room for the snapshot; the sandbox is as it was") from None
        raise SandboxFailed(f"the host cannot use a snapshot's folder: {error.strerror or error}") from None
