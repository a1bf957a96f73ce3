"""The Linux calls that Python's standard library lacks, in all builds or in portable ones such as conda's."""

import ctypes
import os
import struct
from collections.abc import Iterable

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_BIND = 0x1000
MS_MOVE = 0x2000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_STRICTATIME = 0x1000000

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_KEEPCAPS = 8
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

CAP_DAC_READ_SEARCH, CAP_KILL, CAP_SYS_ADMIN = 2, 5, 21

_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_MNT_DETACH = 2
_MCL_CURRENT, _MCL_ONFAULT = 1, 4
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MOUNT_ATTR_RDONLY_NOSUID = 0x3
# The same on every architecture.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_CLOSE_RANGE, _SYS_MOUNT_SETATTR = 424, 434, 436, 442
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT = 428, 429
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 0x1, 0x4
_CAPABILITY_VERSION_3 = 0x20080522
_SPLICE_F_NONBLOCK, _MAP_FIXED, _EPOLL_CTL_ADD = 0x2, 0x10, 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long


def _call(name: str, *arguments: int | str | bytes | None, about: str = "") -> int:
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value) if isinstance(value, str) else value
        for value in arguments
    ]
    result: int = getattr(_libc, name)(*converted)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{about or name}: {os.strerror(code)}")
    return result


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(descriptor: int, kind: int) -> None:
    _call("setns", descriptor, kind)


def prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", option, first, second, 0, 0, about=f"prctl {option}")


def mount(source: str | None, target: str, kind: str | None, flags: int = 0, options: str | None = None) -> None:
    _call("mount", source, target, kind, flags, options, about=f"mount {target}")


def bind(source: str, target: str) -> None:
    mount(source, target, None, MS_BIND | MS_REC)


def detach(target: str) -> None:
    _call("umount2", target, _MNT_DETACH)


def clone_tree(source: str) -> int:
    """Copy a mount and all below it. The copy is in no namespace, so any can attach it."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    return _call("syscall", _SYS_OPEN_TREE, _AT_FDCWD, source, flags, about=f"open_tree {source}")


def attach_tree(tree: int, target: str) -> None:
    arguments = (tree, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)
    _call("syscall", _SYS_MOVE_MOUNT, *arguments, about=f"move_mount {target}")


def make_read_only(target: str) -> None:
    """Make a mount and all mounts below it read-only."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY_NOSUID, 0, 0, 0)
    arguments = (_AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))
    _call("syscall", _SYS_MOUNT_SETATTR, *arguments, about=f"mount_setattr {target}")


def pivot_root(new_root: str) -> None:
    """Make `new_root` the root, and drop the old one from this mount namespace."""
    os.chdir(new_root)
    _call("pivot_root", ".", ".")
    detach(".")
    os.chdir("/")


def set_capabilities(mask: int) -> None:
    """Keep only the capabilities in `mask`, which covers the first 32."""
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), struct.pack("6I", mask, mask, 0, 0, 0, 0))


def use_capabilities(*capabilities: int) -> None:
    """Make just these effective, of the first 32. All that are permitted stay so."""
    header, sets = struct.pack("Ii", _CAPABILITY_VERSION_3, 0), ctypes.create_string_buffer(24)
    _call("capget", header, ctypes.addressof(sets))
    _, permitted, inheritable, _, *others = struct.unpack("6I", sets.raw)
    effective = sum(1 << capability for capability in capabilities)
    _call("capset", header, struct.pack("6I", effective, permitted, inheritable, 0, *others))


def execvp(program: str, argv: list[str]) -> None:
    """Run a program as libc does, which unlike Python hands a script with no `#!` to the shell."""
    words = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv), None)
    _call("execvp", program, ctypes.addressof(words))


def keep_across_exec(capability: int) -> None:
    """Keep only this capability, of the first 32, and pass it on to the next program."""
    mask = 1 << capability
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), struct.pack("6I", mask, mask, mask, 0, 0, 0))
    prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability)


def pidfd_open(pid: int) -> int:
    return _call("syscall", _SYS_PIDFD_OPEN, pid, 0, about="pidfd_open")


def pidfd_send_signal(handle: int, number: int) -> None:
    _call("syscall", _SYS_PIDFD_SEND_SIGNAL, handle, number, 0, 0, about="pidfd_send_signal")


def memfd_create(name: str, flags: int = 0) -> int:
    return _call("memfd_create", name, flags)


def tee(source: int, target: int, length: int) -> int:
    """Copy from one pipe to another without waiting, and leave the first as it is."""
    return _call("tee", source, target, length, _SPLICE_F_NONBLOCK)


def map_at(address: int, length: int, protection: int, flags: int, descriptor: int, offset: int) -> None:
    """Map a file in place of whatever is at `address`."""
    _call("mmap", address, length, protection, flags | _MAP_FIXED, descriptor, offset)


def mprotect(address: int, length: int, protection: int) -> None:
    _call("mprotect", address, length, protection)


def mincore(address: int, pages: int) -> bytes:
    """Return a byte for each page, which is zero unless the page is in memory."""
    vector = ctypes.create_string_buffer(pages)
    _call("mincore", address, pages * os.sysconf("SC_PAGE_SIZE"), ctypes.addressof(vector))
    return vector.raw


def epoll_add(epoll: int, descriptor: int, events: int, data: int) -> None:
    layout = "=IQ" if os.uname().machine == "x86_64" else "@IQ"
    _call("epoll_ctl", epoll, _EPOLL_CTL_ADD, descriptor, struct.pack(layout, events, data))


def eventfd(flags: int) -> int:
    return _call("eventfd", 0, flags)


def timerfd_create(clock: int) -> int:
    return _call("timerfd_create", clock, 0)


def timerfd_settime(descriptor: int, interval: Iterable[int], value: Iterable[int]) -> None:
    """Start a timer. Each time is in seconds and nanoseconds."""
    _call("timerfd_settime", descriptor, 0, struct.pack("4l", *interval, *value), None)


def inotify_init() -> int:
    return _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def inotify_add_watch(descriptor: int, path: str, mask: int) -> int:
    return _call("inotify_add_watch", descriptor, path, mask)


def inotify_rm_watch(descriptor: int, watch: int) -> None:
    _call("inotify_rm_watch", descriptor, watch)


def keep_resident() -> None:
    """Lock the pages that this process has touched, and bring in no others. A fork inherits no lock."""
    _call("mlockall", _MCL_CURRENT | _MCL_ONFAULT)


def flush_c_streams() -> None:
    _libc.fflush(None)


def keep_only_descriptors(kept: Iterable[int]) -> None:
    """Close every descriptor above the standard three, but for those listed."""
    first = 3
    for descriptor in (*sorted(kept), 2**31):
        if first < descriptor:
            _call("syscall", _SYS_CLOSE_RANGE, first, descriptor - 1, 0, about="close_range")
        first = descriptor + 1
