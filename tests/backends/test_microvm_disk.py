"""What only a microVM's disk does. tests/contract/test_disk.py has what every disk must."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from firecell import DiskFull, Sandbox
from support import IMAGE_DATA_DIR, WHY_NO_MICROVM, stdout_of

pytestmark = [
    pytest.mark.on_firecracker,
    pytest.mark.lengthy,
    pytest.mark.skipif(bool(WHY_NO_MICROVM), reason=f"microVMs cannot run here: {WHY_NO_MICROVM}"),
]

IS_EMULATED = Path("/opt/firecell/command").exists()
WRITING = """
import os
def write(path, size_mb):
    with open(path, 'wb') as file:
        file.write(b'x' * size_mb * 2**20)
        os.fsync(file.fileno())
"""
# It appends each number to a file that is not in the guest's cache, so memory and the disk must be of one instant.
COUNTING = """
import mmap, threading, time
count, stop = 0, threading.Event()
block, descriptor = mmap.mmap(-1, 4096), os.open('/tmp/count', os.O_CREAT | os.O_RDWR | os.O_DIRECT)
def append():
    global count
    while not stop.wait(0.01):
        block[:8] = b'%8d' % count
        os.write(descriptor, block)
        count += 1
(thread := threading.Thread(target=append)).start()
while count < 3: time.sleep(0.01)
"""
CHECK_COUNT = """
stop.set(); thread.join()
with open('/tmp/count', 'rb') as file:
    print([int(file.read(4096)[:8]) for _ in range(count)] == list(range(count)), file.read())
"""


@pytest.fixture
def box():
    with Sandbox(backend="firecracker", limits={"memory_mb": 128, "disk_mb": 1000}) as sandbox:
        stdout_of(sandbox, WRITING)
        yield sandbox


def disk_of(box):
    (name,) = (file for file in IMAGE_DATA_DIR.glob("run/*/*/*/root/sandbox") if file.read_text() == box.id)
    return name.parent.parent / "origin/disk"


def copy_of(box):
    return disk_of(box).with_name("disk-copy")


def test_freed_blocks_are_reused_and_a_disk_is_copied_only_if_it_has_changed(box, monkeypatch):
    assert (disk_of(box).stat().st_size, disk_of(box).stat().st_blocks * 512 < 2**20) == (1000 * 2**20, True)
    stdout_of(box, "for n in range(4): write(f'/tmp/{n}', 10); os.remove(f'/tmp/{n}')")
    assert 10 <= disk_of(box).stat().st_blocks * 512 / 2**20 < 20

    box.checkpoint()
    with copy_of(box).open("rb") as first:
        box.checkpoint()
        assert os.path.samestat(os.fstat(first.fileno()), copy_of(box).stat())
        stdout_of(box, COUNTING)
        busy = box.checkpoint()
        assert not os.path.samestat(os.fstat(first.fileno()), copy_of(box).stat())
    box.rollback(busy)
    assert stdout_of(box, CHECK_COUNT) == "True b''"

    if subprocess.run(["cp", "--reflink=always", disk_of(box), disk_of(box).with_name("probe")]).returncode:
        monkeypatch.setattr("firecell._backends.firecracker.disk._SPARE_BYTES", shutil.disk_usage(IMAGE_DATA_DIR).total)
        for copying in (box.checkpoint, lambda: box.rollback(busy)):
            with pytest.raises(DiskFull, match="the host's disk has no room"):
                copying()
        assert stdout_of(box, CHECK_COUNT) == "True b''"


@pytest.mark.skipif(not IS_EMULATED, reason="it fills the host's disk, so it is for the emulated host")
def test_a_write_that_a_full_host_loses_ends_the_sandbox_with_the_reason(box):
    with tempfile.TemporaryFile(dir=IMAGE_DATA_DIR) as filler:
        disk = os.statvfs(IMAGE_DATA_DIR)
        os.posix_fallocate(filler.fileno(), 0, disk.f_bavail * disk.f_frsize - 5 * 2**20)
        run = box.run("import time\ntry: write('big', 30)\nfinally: time.sleep(1000)")
    assert (run.status, run.error.name) == ("died", "SandboxEnded")
    assert "the host's disk is full" in run.error.message
