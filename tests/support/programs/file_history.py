"""Scenarios for marks of files, each run as a sandbox's agent would: on a small tmpfs, and with no capability.

The history talks to the host's real file store. The right answers come from reading the whole tree, in a thread that
may read anything and that leaves no trace.
"""

import asyncio
import contextlib
import errno
import mmap
import os
import random
import resource
import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from firecell import DiskFull, RequestTooLarge
from firecell._snapshots.file_store import serve_files
from firecell_guest._agent.files import change_hints
from firecell_guest._agent.files.history import FileHistory
from firecell_guest._jail.namespaces import enter_user_namespace
from firecell_guest._system import linux, procfs
from firecell_guest._system.paths import partial_name, short_path
from firecell_guest._wire import FrameStream, Kind, WireError
from firecell_guest._wire.file_store import encode_ranges, punch_hole

DISK_MB = 16
NAMES = ["a", "b", "c", "d", os.fsdecode(b"\xff\n")]
SIZES = [0, 1, 200, 700, 4096, 9000, 300_000]

reader = ThreadPoolExecutor(1)


class Disk:
    """Two writable folders, their history, and the host's side of it."""

    def __init__(self, place):
        self.tops = [f"{place}/one", f"{place}/two"]
        self.store = Path(f"{place}.files")
        self.history = FileHistory(folders=self.tops)
        self.expected = {}
        self.traffic = 0
        self.frames_until_cut = None
        self.spec = SimpleNamespace(disk_mb=DISK_MB)
        self.machine = self

    def open_file_store(self):
        return os.open(self.store, os.O_RDWR | os.O_CREAT, 0o600)

    def entries(self):
        return reader.submit(read_tree, self.tops).result()

    async def mark(self, name):
        before = self.entries()
        await self.call(self.history.mark, name)
        self.expected[name] = before
        assert self.entries() == before

    async def restore(self, name):
        await self.call(self.history.restore, name)
        found, expected = self.entries(), self.expected[name]
        for path in found.keys() | expected.keys():
            if path in found or not stat.S_ISSOCK(expected[path]["mode"]):
                for key in found.get(path) or expected[path]:
                    assert key == "inode" or found[path][key] == expected[path][key], (path, key)

    async def call(self, method, name):
        self.traffic = 0
        guest, host = [FrameStream(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
        read = host.read

        async def counting_read(*kinds):
            frame = await read(*kinds)
            self.traffic += frame.size * (frame.kind is not Kind.REPLY)
            if self.frames_until_cut is not None and frame.kind is not Kind.REPLY:
                self.frames_until_cut -= 1
                if self.frames_until_cut < 0:
                    raise ConnectionResetError
            return frame

        async def answer():
            try:
                await method(name, guest)
                await guest.write_json(Kind.REPLY, {})
            finally:
                guest.finish()

        host.read, agent = counting_read, asyncio.create_task(answer())
        try:
            await serve_files(self, host)
        finally:
            host.close()
            with contextlib.suppress(ConnectionError):
                await agent


def read_tree(tops):
    found, names, waiting = {}, {}, list(tops)
    while waiting:
        with short_path(path := waiting.pop()) as near:
            status = os.lstat(near)
            entry = found[path] = {"mode": status.st_mode, "mtime": status.st_mtime_ns, "inode": status.st_ino}
            if stat.S_ISLNK(status.st_mode):
                entry["target"] = os.readlink(near)
            else:
                entry["attributes"] = {name: os.getxattr(near, name) for name in os.listxattr(near)}
            if not stat.S_ISSOCK(status.st_mode):
                entry["names"] = names.setdefault(status.st_ino, set())
                entry["names"].add(path)
            if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                with opened(near, os.O_RDONLY | os.O_NOATIME) as file:
                    if stat.S_ISDIR(status.st_mode):
                        waiting += [f"{path}/{name}" for name in os.listdir(file)]
                    else:
                        entry["pages"] = status.st_blocks
                        entry["content"] = os.pread(file, status.st_size, 0)
    return found


@contextlib.contextmanager
def opened(path, flags):
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def scribble(mapping, luck):
    """Change a byte, and no time: a page that is read first is then written with no fault."""
    place = luck.randrange(len(mapping))
    mapping[place] = mapping[place] ^ 1


def meddle(disk, luck, held):
    """Do one random thing, which may well fail. `held` has the open files and mappings."""
    entries = disk.entries()

    def pick(test):
        return luck.choice(sorted(path for path, entry in entries.items() if test(entry["mode"])) or [disk.tops[0]])

    old, file, new = pick(bool), pick(stat.S_ISREG), f"{pick(stat.S_ISDIR)}/{luck.choice(NAMES)}"
    data = luck.randbytes(luck.choice(SIZES))
    with contextlib.suppress(OSError, ValueError):
        match luck.randrange(24):
            case 0 | 1 | 2 | 3:
                with opened(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
                    os.write(descriptor, data)
            case 4 | 5:
                os.mkdir(new)
            case 6:
                with opened(file, os.O_WRONLY) as descriptor:
                    os.pwrite(descriptor, data, luck.choice([0, 5, os.fstat(descriptor).st_size, 600_000]))
            case 7:
                os.truncate(file, luck.choice([*SIZES, 700_001]))
            case 8:
                with opened(file, os.O_WRONLY) as descriptor:
                    punch_hole(descriptor, luck.choice([0, 4096, 5000]), luck.choice([4096, 100_000]))
            case 9:
                status = os.stat(file)
                with opened(file, os.O_WRONLY) as descriptor:
                    os.write(descriptor, data[: status.st_size])
                os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
            case 10 | 11 if old not in disk.tops:
                for path in sorted((one for one in entries if f"{one}/".startswith(f"{old}/")), reverse=True):
                    (os.rmdir if stat.S_ISDIR(entries[path]["mode"]) else os.unlink)(path)
            case 12 | 13 | 14:
                os.rename(old, new)
            case 15:
                os.link(old, new, follow_symlinks=False)
            case 16:
                os.link(file, new)
                with opened(new, os.O_WRONLY) as descriptor:
                    os.write(descriptor, data)
                os.unlink(new)
            case 17:
                luck.choice([lambda: os.symlink(old, new), lambda: os.mkfifo(new), lambda: bind(new)])()
            case 18 if not stat.S_ISLNK(entries[old]["mode"]):
                os.chmod(old, luck.choice([0, 0o400, 0o500, 0o200, 0o4755, 0o755, 0o700, 0o1777]))
            case 19:
                os.utime(old, ns=(0, luck.randrange(-(10**18), 2 * 10**18)), follow_symlinks=False)
            case 20 if luck.random() < 0.7:
                os.setxattr(old, f"user.{luck.choice('xy')}", data[:20], follow_symlinks=False)
            case 20:
                os.removexattr(old, "user.x", follow_symlinks=False)
            case 21:
                held.append(open(file, "r+b", buffering=0))  # noqa: SIM115
            case 22 if os.path.isfile(file):
                with opened(file, os.O_RDWR) as descriptor:
                    held.append(mmap.mmap(descriptor, 0))
            case 23 if held:
                held.pop(luck.randrange(len(held))).close()
    with contextlib.suppress(OSError, ValueError):
        one = luck.choice(held) if held and luck.random() < 0.3 else None
        if isinstance(one, mmap.mmap) and one.size() >= len(one):
            scribble(one, luck)
        elif one and not isinstance(one, mmap.mmap) and luck.random() < 0.5:
            one.write(data[:50])
        elif one and not isinstance(one, mmap.mmap):
            with mmap.mmap(one.fileno(), 0) as mapping:
                scribble(mapping, luck)


def bind(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)


def refusing(code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    return refuse


async def random_operations(disk, patch, seed):
    luck, held = random.Random(seed), []
    # Larger than any that this writes, however many of the marks differ.
    disk.spec.disk_mb *= 4
    match seed % 5:
        case 1:
            patch.setattr(linux, "inotify_init", refusing(errno.EMFILE))
        case 2:
            add, full = linux.inotify_add_watch, refusing(errno.ENOSPC)
            patch.setattr(linux, "inotify_add_watch", lambda *given: (add if luck.random() < 0.6 else full)(*given))
        case 3:
            patch.setattr(change_hints, "_MAX_HINTS", 6)
            patch.setattr(change_hints, "shared_inodes", lambda *_, **__: None)
        case 4:
            # Until the clock ticks, all is read again, which would hide a missed hint.
            patch.setattr(disk, "call", after_a_tick(disk.call))
    for _ in range(50):
        for _ in range(luck.choice([0, 1, 2, 5, 12])):
            meddle(disk, luck, held)
        name, is_cut = luck.choice("pqrs"), luck.random() < 0.2
        is_restore = name in disk.history and luck.random() < 0.6
        while is_restore and held:
            held.pop().close()
        if is_cut:
            disk.frames_until_cut = luck.randrange(2)
            with contextlib.suppress(ConnectionResetError):
                await (disk.restore(name) if is_restore else disk.mark(name))
            disk.frames_until_cut = None
        if not is_cut or luck.random() < 0.7:
            await (disk.restore(name) if is_restore else disk.mark(name))
        if luck.random() < 0.1:
            disk.history.forget(luck.choice("pqrs"))
    for one in held:
        one.close()


def after_a_tick(call):
    async def call_later(*given):
        await asyncio.sleep(0.011)
        await call(*given)

    return call_later


async def inodes_are_kept(disk, patch):
    os.chdir(disk.tops[0])
    os.makedirs("folder/inner")
    for name in ("folder/inner/moved", "written", "swapped", "other"):
        Path(name).write_text(name)
    await disk.mark("m")
    os.rename("folder/inner", "inner")
    os.rename("folder", "inner/folder")
    for old, new in [("swapped", "t"), ("other", "swapped"), ("t", "other")]:
        os.rename(old, new)
    Path("written").write_text("changed")
    await disk.restore("m")
    assert disk.entries() == disk.expected["m"]


async def changes_that_leave_little_trace(disk, patch):
    os.chdir(disk.tops[0])
    os.mkdir("locked")
    Path("locked/first").touch()
    await disk.mark("before")
    names = ["linked", "mapped", "open", "open and nameless"]
    for name in names:
        Path(name).write_bytes(os.urandom(5000))
    Path("setuid").touch(0o4700)
    os.link("locked/first", "second")
    os.chmod("locked", 0)
    os.link("open and nameless", "other name")
    with open("open", "r+b") as file, open("other name", "ab", buffering=0) as nameless:
        os.unlink("other name")
        with open("mapped", "r+b") as closed:
            lasting = mmap.mmap(closed.fileno(), 0)
        await asyncio.sleep(0.011)
        await disk.mark("before")
        os.truncate("setuid", 0)
        os.link("linked", "brief")
        Path("brief").write_text("changed")
        os.unlink("brief")
        scribble(lasting, random)
        with mmap.mmap(file.fileno(), 0) as brief:
            scribble(brief, random)
        nameless.write(b"more")
        Path("second").write_text("changed")
        await disk.mark("after")
        scribble(lasting, random)
        lasting.close()
    for name in ("after", "before", "after"):
        await disk.restore(name)


async def a_thread_that_moves_files(disk, patch):
    os.chdir(disk.tops[0])
    Path("0").write_text("kept")
    moves, lstat = iter(range(6)), os.lstat

    def lstat_and_move(path, **more):
        status = lstat(path, **more)
        if stat.S_ISREG(status.st_mode) and "/one/" in path and (number := next(moves, None)) is not None:
            os.rename(str(number), str(number + 1))
        return status

    with patch.context() as moving:
        moving.setattr(os, "lstat", lstat_and_move)
        await disk.call(disk.history.mark, "m")
    os.unlink("6")
    await disk.call(disk.history.restore, "m")
    assert [path.read_text() for path in Path().iterdir()] == ["kept"]


async def long_paths(disk, patch):
    os.chdir(disk.tops[0])
    for _ in range(40):
        os.mkdir("n" * 250)
        os.chdir("n" * 250)
    Path("deep").write_bytes(b"1" * 1000)
    await disk.mark("m")
    Path("deep").write_bytes(b"2" * 1000)
    await disk.mark("changed")
    os.rename(f"{disk.tops[0]}/{'n' * 250}", f"{disk.tops[0]}/moved")
    os.unlink("deep")
    for name in ("m", "changed"):
        await disk.restore(name)


async def a_full_disk(disk, patch):
    os.chdir(disk.tops[0])
    for name in ("shrunk", "deleted"):
        Path(name).write_bytes(os.urandom(7 * 2**20))
    with open("sparse", "wb") as file:
        file.truncate(2**23)
    await disk.mark("m")
    os.truncate("shrunk", 5)
    os.unlink("deleted")
    with open("sparse", "r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 2**23)
    with pytest.raises(OSError, match="No space"):
        Path(f"{disk.tops[1]}/filler").write_bytes(bytes(DISK_MB * 2**20))
    with pytest.raises(OSError, match="No space"):
        [Path(f"empty{number}").touch() for number in range(1000)]
    await disk.restore("m")


async def what_is_left_alone(disk, patch):
    os.chdir(disk.tops[0])
    os.makedirs("above/environment")
    reader.submit(linux.bind, os.path.dirname(__file__), "above/environment").result()
    await disk.call(disk.history.mark, "m")
    assert disk.traffic == 0
    os.rename("above", "moved")
    Path(partial := partial_name()).write_text("arriving")
    os.makedirs("new")
    Path("new", partial_name()).touch()
    await disk.call(disk.history.restore, "m")
    assert sorted(os.listdir()) == [partial, "above"]
    assert os.path.samefile(f"above/environment/{os.path.basename(__file__)}", __file__)


async def costs_follow_changes(disk, patch):
    os.chdir(disk.tops[0])
    os.mkdir("many")
    for number in range(200):
        Path(f"many/{number}").write_bytes(os.urandom(1000))
    Path("large").write_bytes(os.urandom(2**22))
    with open("large", "r+b", buffering=0) as large:
        await asyncio.sleep(0.011)
        await disk.mark("first")
        looked_at, lstat = [], os.lstat
        with patch.context() as counting:
            counting.setattr(os, "lstat", lambda path, **more: looked_at.append(path) or lstat(path, **more))
            counting.setattr(os, "pread", lambda *given: pytest.fail("a file was read"))
            await disk.call(disk.history.mark, "same")
            assert disk.traffic == 0
            await disk.call(disk.history.restore, "same")
            assert disk.traffic == 0
        assert not any("many" in path for path in looked_at)
        os.pwrite(large.fileno(), b"page", 2**21)
        os.pwrite(large.fileno(), b"line", 2**22)
    os.rename("many", "moved")
    await disk.mark("second")
    assert 2**18 < disk.traffic < 2**18 + 2000
    Path("large").unlink()
    await disk.mark("third")
    assert disk.store.stat().st_blocks * 512 > 2**22
    for name in ("first", "same", "second"):
        disk.history.forget(name)
    await disk.mark("third")
    assert disk.store.stat().st_blocks * 512 < 2**19


async def the_hosts_limits(disk, patch):
    os.chdir(disk.tops[0])
    Path("file").write_bytes(os.urandom(2**20))
    await disk.mark("kept")
    Path("file").write_bytes(os.urandom(15 * 2**20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    with pytest.raises(DiskFull):
        await disk.mark("refused")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("refused" in disk.history, disk.store.stat().st_size) == (False, 2**20)
    await disk.mark("large")
    Path("file").write_bytes(os.urandom(2**22))
    disk.spec.disk_mb = 1
    with pytest.raises(RequestTooLarge):
        await disk.mark("refused")
    for name in ("large", "kept"):
        await disk.restore(name)
    with disk.store.open("r+b") as store:
        store.seek(2**21)
        store.write(b"damage")
    with pytest.raises(OSError, match="damaged"):
        await disk.restore("large")


async def frames_that_make_no_sense(disk, patch):
    for kind, *parts in [
        (Kind.DATA, encode_ranges([(0, 5)])),
        (Kind.DATA, encode_ranges([(0, 5)]), b"four"),
        (Kind.DATA, b"odd", b""),
        (Kind.CALL, encode_ranges([(0, 2**21), (0, 1)])),
        (Kind.EVENT, encode_ranges([(0, 1)] * 5000)),
        (Kind.MESSAGE, b""),
    ]:
        with pytest.raises(WireError):
            await disk.call(lambda frame, stream: stream.write(*frame), (kind, *parts))
    with pytest.raises(RequestTooLarge):
        await disk.call(lambda _, stream: stream.write(Kind.DATA, encode_ranges([(2**64 - 1, 1)]), b"x"), None)
    await disk.call(lambda _, stream: stream.write(Kind.EVENT, encode_ranges([(2**64 - 1, 2**64 - 1)])), None)
    assert disk.store.stat().st_size == 0


def run(scenario, place, *arguments):
    def mount():
        os.mkdir(place)
        options = f"size={DISK_MB}m,nr_inodes=500"
        linux.mount("tmpfs", place, "tmpfs", linux.MS_STRICTATIME, options)
        for top in ("one", "two"):
            os.mkdir(f"{place}/{top}")
            linux.bind(f"{place}/{top}", f"{place}/{top}")

    async def start():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(procfs, "other_pids", lambda: [os.getpid()])
            await scenario(Disk(place), patch, *arguments)

    print(scenario.__name__, *arguments, flush=True)
    reader.submit(mount).result()
    asyncio.run(start())


if __name__ == "__main__":
    folder, first_seed, last_seed = sys.argv[1], *map(int, sys.argv[2:])
    enter_user_namespace(1000, linux.CLONE_NEWNS)
    # Capabilities belong to threads, and the reader's starts with them.
    reader.submit(int).result()
    linux.set_capabilities(0)
    for fixed in (
        inodes_are_kept,
        changes_that_leave_little_trace,
        a_thread_that_moves_files,
        long_paths,
        a_full_disk,
        what_is_left_alone,
        costs_follow_changes,
        the_hosts_limits,
        frames_that_make_no_sense,
    ):
        run(fixed, f"{folder}/{fixed.__name__}")
    for seed in range(first_seed, last_seed):
        run(random_operations, f"{folder}/{seed}", seed)
