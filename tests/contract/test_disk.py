"""A real disk: files that take the host's disk and no memory, within `disk_mb` and in every snapshot."""

import signal
from collections import Counter

import pytest

from firecell import DiskFull, Sandbox
from support import TOKEN, stdout_of
from support.hooks import write_config
from support.restart import Site

pytestmark = pytest.mark.not_on_process

MIB = 2**20
LIMITS = {"memory_mb": 128, "disk_mb": 240}
WRITING = """
import os
def write(path, size_mb):
    with open(path, 'wb') as file:
        for number in range(size_mb):
            file.write(bytes([number % 250 + 1]) * 2**20)
        file.flush()
        os.fsync(file.fileno())
"""
# Each of these has a number, which must always be the variable's.
HELD_FILES = """
import mmap, pathlib, tempfile
opened, deleted = open('opened', 'w+b', buffering=0), tempfile.TemporaryFile(buffering=0)
pathlib.Path('mapped').write_bytes(b'0')
with open('mapped', 'r+b') as file:
    mapped = mmap.mmap(file.fileno(), 0)
def set_to(new):
    global number
    number = new
    mapped[:] = digit = b'%d' % new
    for file in (opened, deleted):
        os.pwrite(file.fileno(), digit, 0)
    pathlib.Path('/tmp/closed').write_bytes(digit)
def numbers():
    named = [pathlib.Path(name).read_bytes() for name in ('opened', 'mapped', '/tmp/closed')]
    return {number, *map(int, [*named, mapped[:], os.pread(deleted.fileno(), 1, 0)])}
set_to(1)
"""


def taken_mb(folder):
    """Return what the files under a folder take, without those that have a name elsewhere, as an image's do."""
    found = [file.lstat() for file in folder.rglob("*")]
    names = Counter(one.st_ino for one in found)
    return sum({one.st_ino: one.st_blocks * 512 for one in found if one.st_nlink == names[one.st_ino]}.values()) / MIB


@pytest.mark.on_firecracker
def test_files_may_be_larger_than_memory_up_to_the_limit_and_shared_memory_is_apart(new_box):
    with new_box(limits=LIMITS) as box:
        assert box.info().limits.disk_mb == 240
        run = box.run(f"{WRITING}\nwrite('big', 200)\nkept = bytearray(b'x') * 40 * 2**20")
        assert (run.status, run.limits_hit) == ("ok", {})
        assert 200 <= box.usage()[-1].disk_bytes / MIB < 230

        box.files.write("/dev/shm/folder/note", b"moved")
        box.files.move("/dev/shm/folder", "folder")
        box.files.move("folder/note", "/dev/shm/note")
        assert (box.files.read("/dev/shm/note"), box.files.list("folder")) == (b"moved", [])

        run = box.run("write('/tmp/more', 50)")
        assert ("No space left" in run.error.message, run.limits_hit) == (True, {"disk_mb": 240})
        with pytest.raises(DiskFull, match="240 MiB"):
            box.files.write("upload", bytes(8 * MIB))
        assert stdout_of(box, "write('/dev/shm/free', 2); print(os.statvfs('/dev/shm').f_blocks // 256)") == "64"
        box.restart()
        ends = "with open('big', 'rb') as file: print(file.read(1)[0], file.seek(-1, 2) + 1, file.read()[0])"
        assert stdout_of(box, ends) == f"1 {200 * MIB} 200"
        box.files.delete("/tmp/more")
        box.files.write("upload", bytes(8 * MIB))


@pytest.mark.on_firecracker
def test_the_disk_takes_what_is_written_and_agrees_with_memory_after_any_snapshot_or_a_crash(backend, tmp_path):
    config = f"--config={write_config(tmp_path, 'quotas.tenants.default.disk_mb = 500')}"
    with Site(tmp_path, backend) as site:
        site.start(config)
        box = site.gateway.sandbox(limits=LIMITS)
        stdout_of(box, WRITING + HELD_FILES)
        before_mb = taken_mb(tmp_path / "data/run")
        stdout_of(box, "write('some', 20)")
        assert before_mb < 60
        assert 20 <= taken_mb(tmp_path / "data/run") - before_mb < 30

        checkpoint = box.checkpoint()
        stdout_of(box, "set_to(2)")
        with box.fork()[0] as child:
            assert stdout_of(child, "print(numbers()); set_to(3); print(numbers())") == "{2}\n{3}"
            refusal = site.ask("POST", "sandboxes", status=429, limits=LIMITS)
            assert "quota of 500 for `disk_mb`, holds 480" in refusal["detail"]
        assert stdout_of(box, "print(numbers()); os.remove('some')") == "{2}"
        box.rollback(checkpoint)
        assert stdout_of(box, "print(numbers(), os.path.getsize('some') // 2**20); set_to(4)") == "{1} 20"

        site.stop(signal.SIGKILL)
        site.start(config)
        box = Sandbox.connect(box.id, site.gateway.url, TOKEN)
        assert stdout_of(box, "print(numbers()); set_to(5)") == "{4}"
        box.pause()
        assert stdout_of(box, "print(numbers(), open('some', 'rb').read()[-1])") == "{5} 20"
        assert box.run("os.posix_fallocate(opened.fileno(), 0, 230 * 2**20)").limits_hit == {"disk_mb": 240}


@pytest.mark.with_root
def test_roots_changes_to_the_image_share_the_limit_which_no_remount_lifts(new_box):
    with new_box(root=True, limits={"memory_mb": 256, "disk_mb": 48}) as box:
        script = """
            for place in / /home/user; do
                python -c "import ctypes; ctypes.CDLL(None).mount(None, b'$place', None, 32, b'size=1g')" || exit
            done
            head -c 30M /dev/urandom > /usr/first && sync
            head -c 30M /dev/urandom > /home/user/second; head -c 30M /dev/urandom > /etc/third
            cat /usr/first /home/user/second /etc/third | wc -c
        """
        done = box.commands.run(script, user="root")
        assert "No space left" in done.stderr
        assert 30 * MIB <= int(done.stdout) <= 48 * MIB
