"""A file's details: rights, owner, where a link leads, and a client's metadata."""

import contextlib
import errno
import grp
import os
import pwd
import stat
from collections.abc import Callable, Mapping
from typing import Any

from firecell_guest._system.paths import to_wire

# Code that was written for E2B looks for them under this name.
_METADATA = "user.e2b."
_MAX_METADATA_CHARS = 8192
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def type_of(status: os.stat_result) -> str:
    return _TYPES.get(stat.S_IFMT(status.st_mode), "other")


def details_of(path: str, status: os.stat_result, is_alone: bool) -> dict[str, Any]:
    """Return an entry's details. Finding a real path is slow, so in a listing only links get one."""
    details: dict[str, Any] = {
        "mode": stat.S_IMODE(status.st_mode),
        "owner": _name(pwd.getpwuid, status.st_uid),
        "group": _name(grp.getgrgid, status.st_gid),
        "entry_size": status.st_size,
    }
    with contextlib.suppress(OSError):
        if not stat.S_ISLNK(status.st_mode):
            details["metadata"] = _read_metadata(path)
        # Some links of /proc would tell of the agent's own files.
        elif status.st_dev != os.stat("/proc").st_dev:
            details["link_target"] = to_wire(os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path))))
            details["link_type"] = type_of(os.stat(path))
    if "link_type" in details or (is_alone and not stat.S_ISLNK(status.st_mode)):
        with contextlib.suppress(OSError):
            real = os.stat(path)
            size = real.st_size if stat.S_ISREG(real.st_mode) else 0
            details["resolved"] = {
                "path": to_wire(os.path.realpath(path)),
                "size": size,
                "mode": stat.S_IMODE(real.st_mode),
            }
    return details


def write_metadata(descriptor: int, metadata: Mapping[str, str]) -> None:
    """Set a file's metadata, in place of all that it had."""
    with contextlib.suppress(OSError):
        for attribute in os.listxattr(descriptor):
            if attribute.startswith(_METADATA):
                os.removexattr(descriptor, attribute)
    try:
        for name, value in metadata.items():
            os.setxattr(descriptor, _METADATA + name, value.encode())
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            raise OSError(error.errno, "Metadata needs extended attributes, which tmpfs has from Linux 6.6") from None
        raise


def _read_metadata(path: str) -> dict[str, str]:
    metadata, room = {}, _MAX_METADATA_CHARS
    for attribute in os.listxattr(path, follow_symlinks=False):
        if attribute.startswith(_METADATA):
            name = os.fsencode(attribute.removeprefix(_METADATA)).decode(errors="replace")
            value = os.getxattr(path, attribute, follow_symlinks=False).decode(errors="replace")
            if (cost := len(name) + len(value) + 8) <= room:
                metadata[name], room = value, room - cost
    return metadata


def _name(look_up: Callable[[int], tuple[Any, ...]], number: int) -> str:
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)
