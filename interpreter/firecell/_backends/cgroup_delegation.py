"""Finding where in a cgroup v2 tree firecell may make groups, without escaping a limit that was put on it."""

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


def prepare_parent(top: Path, own: Path) -> Path:
    """Return `own` or a group above it, with the memory controller enabled for its children. Raises OSError."""
    if not own.resolve(strict=True).is_relative_to(top.resolve()):
        raise OSError(errno.ENOENT, "this process's cgroup is outside the mounted tree")
    parent = own
    while not (_is_delegated(top, parent) or _has_limit(parent)):
        parent = parent.parent
    if not _is_writable(parent):
        raise OSError(errno.EACCES, f"{parent} is not delegated")
    for _ in range(_MOVING_ROUNDS):
        try:
            enable_controllers(parent)
        except OSError as error:
            if error.errno != errno.EBUSY or not _is_delegated(top, parent):
                raise
            _move_to_leaf(parent)
        else:
            return parent
    raise OSError(errno.EBUSY, f"{parent} cannot be emptied")


def enable_controllers(group: Path) -> None:
    """Enable the memory controller, and cpu if it is available: systemd before 252 gives users only the first."""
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
    """Return whether this process may make groups here, and move processes among them."""
    return all(os.access(group / name, os.W_OK) for name in ("", "cgroup.procs", "cgroup.subtree_control"))


def _has_limit(group: Path) -> bool:
    return any((file := group / name).exists() and not file.read_text().startswith("max") for name in _LIMIT_FILES)


def _move_to_leaf(group: Path) -> None:
    (leaf := group / OWN_LEAF).mkdir(exist_ok=True)
    for pid in (group / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (leaf / "cgroup.procs").write_text(pid)
