"""Where in a cgroup v2 tree firecell may make groups. It never escapes a limit that was put on it."""

import contextlib
import errno
import os
from pathlib import Path

# For the processes of a delegated group, since a group that holds any can limit no children.
OWN_LEAF = "firecell.own"

# systemd's marks on a unit with `Delegate=yes`.
_DELEGATION_MARKS = ("user.delegate", "trusted.delegate")
_LIMIT_FILES = ("memory.max", "memory.high", "cpu.max")
# Each round moves those that were forked during the last.
_MOVING_ROUNDS = 5


def prepare_place(top: Path, own: Path) -> Path:
    """Return `own` or a group above it, whose children now get the memory controller. Raises OSError."""
    if not own.resolve(strict=True).is_relative_to(top.resolve()):
        raise OSError(errno.ENOENT, "this process's cgroup is outside the mounted tree")
    place = own
    while not (_is_delegated(top, place) or _has_limit(place)):
        place = place.parent
    if not _is_writable(place):
        raise OSError(errno.EACCES, f"{place} is not delegated")
    for _ in range(_MOVING_ROUNDS):
        try:
            enable_controllers(place)
        except OSError as error:
            if error.errno != errno.EBUSY or not _is_delegated(top, place):
                raise
            _move_to_leaf(place)
        else:
            return place
    raise OSError(errno.EBUSY, f"{place} cannot be emptied")


def enable_controllers(group: Path) -> None:
    """Memory, and cpu if it is to be had: systemd before 252 gives users only the first."""
    available = (group / "cgroup.controllers").read_text().split()
    if "memory" not in available:
        raise OSError(errno.ENOENT, f"{group} lacks the memory controller")
    (group / "cgroup.subtree_control").write_text("+memory +cpu" if "cpu" in available else "+memory")


def _is_delegated(top: Path, group: Path) -> bool:
    if group == top or not _is_writable(group.parent):
        return True
    for mark in _DELEGATION_MARKS:
        with contextlib.suppress(OSError):
            if os.getxattr(group, mark) == b"1":
                return True
    return False


def _is_writable(group: Path) -> bool:
    """To move a process between two groups takes the right to the `cgroup.procs` of one that holds both."""
    return all(os.access(group / name, os.W_OK) for name in ("", "cgroup.procs", "cgroup.subtree_control"))


def _has_limit(group: Path) -> bool:
    return any((file := group / name).exists() and not file.read_text().startswith("max") for name in _LIMIT_FILES)


def _move_to_leaf(group: Path) -> None:
    (leaf := group / OWN_LEAF).mkdir(exist_ok=True)
    for pid in (group / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (leaf / "cgroup.procs").write_text(pid)
