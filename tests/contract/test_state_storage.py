"""Snapshots on the host's disk: damage, a full disk, a hostile guest, and what is left afterwards."""

import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tarfile

import httpx
import psutil
import pytest

from firecell import DiskFull, SnapshotUnusable
from support import Gateway, is_running, stdout_of, wait_for, wait_for_change
from support.jupyter import Client, reply_of


def folder_of(gateway, snapshot_id):
    (folder,) = gateway.data_dir.rglob(snapshot_id)
    return folder


def snapshots_in(data_dir):
    return set(data_dir.rglob("cp" + "[0-9a-f]" * 20 + "*"))


def largest_part(folder):
    listed = json.loads((folder / "manifest.json").read_text())["files"]
    return folder / max(listed.keys() - {"home.tar"}, key=lambda name: listed[name]["size"])


def flip_a_byte(folder):
    with largest_part(folder).open("r+b") as file:
        byte = file.read(1)[0]
        file.seek(0)
        file.write(bytes([byte ^ 1]))


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def test_a_damaged_checkpoint_is_refused_and_its_files_are_still_exported(gateway):
    damages = {
        "does not match its checksum": flip_a_byte,
        "has 5 bytes": lambda folder: largest_part(folder).write_bytes(b"short"),
        "No such file": lambda folder: largest_part(folder).unlink(),
        "manifest cannot be read": lambda folder: (folder / "manifest.json").write_text("{"),
        "format 99": edit_manifest(format=99),
        "another": edit_manifest(backend="another", python="another"),
    }
    with gateway.sandbox() as box:
        box.files.write("work.txt", "work")
        for count, (reason, damage) in enumerate(damages.items()):
            checkpoint = box.checkpoint()
            damage(folder_of(gateway, checkpoint.id))
            # A rollback reads the stored copy only once the machine that has the frozen one is gone.
            box.pause(keep_memory=False)
            box.resume()
            stdout_of(box, f"x = {count}")
            with pytest.raises(SnapshotUnusable, match=reason):
                box.rollback(checkpoint)
            assert stdout_of(box, "print(x)") == str(count)
            exported = gateway.http.get(f"/v1/checkpoints/{checkpoint.id}/export").content
            with tarfile.open(fileobj=io.BytesIO(exported)) as archive:
                assert archive.extractfile("work.txt").read() == b"work"
            box.checkpoints.delete(checkpoint)
            assert list(gateway.data_dir.rglob(checkpoint.id)) == []


@pytest.fixture(scope="module")
def never_freezing(backend, tmp_path_factory):
    (config := (folder := tmp_path_factory.mktemp("never_freezing")) / "firecell.toml").write_text(
        "capacity.frozen_for = 0"
    )
    with Gateway(folder, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway:
        yield gateway


def test_a_damaged_pause_tells_every_kind_of_client_why(never_freezing, tmp_path):
    gateway = never_freezing
    before = snapshots_in(gateway.data_dir)
    with gateway.sandbox() as box, Client(gateway, box.info().kernel_id) as client:
        box.files.write("work.txt", "work")
        box.pause()
        (folder,) = snapshots_in(gateway.data_dir) - before
        flip_a_byte(folder)
        for call in (box.resume, box.variables, box.files.list, box.fork, box.restart):
            with pytest.raises(SnapshotUnusable, match="checksum"):
                call()
        assert box.run("1").error.name == "SnapshotUnusable"
        assert "checksum" in reply_of(client.run("1"))["evalue"]
        box.export(tmp_path / "home.tar")
        with tarfile.open(tmp_path / "home.tar") as archive:
            assert archive.extractfile("work.txt").read() == b"work"
        flip_a_byte(folder)
        assert box.files.read("work.txt") == b"work"
        box.pause()
    wait_for(lambda: snapshots_in(gateway.data_dir) == before)


@pytest.mark.process_only
def test_a_full_disk_fails_the_snapshot_and_leaves_the_sandbox_running(gateway):
    process, before = psutil.Process(gateway.process.pid), snapshots_in(gateway.data_dir)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    with gateway.sandbox() as box:
        box.files.write("large", os.urandom(2**25))
        stdout_of(box, "x = 1; import os; os.system('while sleep 0.01; do echo >> ticks; done &')")
        # To the gateway, it is as if the disk had this much room.
        process.rlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
        try:
            for operation in (box.pause, box.checkpoint, box.fork):
                with pytest.raises(DiskFull):
                    operation()
            assert box.run("x = 2", atomic=True).error.name == "DiskFull"
        finally:
            process.rlimit(resource.RLIMIT_FSIZE, limits)
        assert (stdout_of(box, "print(x)"), snapshots_in(gateway.data_dir)) == ("1", before)
        wait_for_change(box, "ticks")


@pytest.mark.process_only
def test_a_guest_that_sends_too_much_or_nonsense_loses_only_its_stored_variables(new_box):
    cases = [
        ("HEADER.pack(2, 2**60)", "over 3 times 256 MiB"),
        ("HEADER.pack(2, 0) * 10**6", "over 3 times 256 MiB"),
        ("HEADER.pack(2, 2**20) + bytes(2**20) + HEADER.pack(2, 2**60)", "over 3 times 256 MiB"),
        ("HEADER.pack(5, 2**40)", "out of place"),
        ("HEADER.pack(99, 0)", "out of place"),
        ("HEADER.pack(5, 2) + b'[]'", "did not save its state"),
    ]
    with new_box(limits={"memory_mb": 256}) as box:
        stdout_of(box, "from firecell_guest._carry import state; from firecell_guest._wire.chunks import HEADER")
        for sent, reason in cases:
            stdout_of(box, f"state.send_variables = lambda host, *_: host.sendall({sent})")
            checkpoint = box.checkpoint()
            assert (checkpoint.lost_variables, reason in str(checkpoint.losses)) == (["*"], True)
            assert checkpoint.size_bytes < 2**20
        assert not box.run("1").state_lost


@pytest.mark.process_only
def test_a_shutdown_in_mid_operation_leaves_no_process(backend, tmp_path):
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0") as gateway:
        box = gateway.sandbox()
        slow = "import time\nclass Slow:\n    def __reduce__(self): time.sleep(99)\nslow = Slow()"
        stdout_of(box, slow)
        with contextlib.suppress(httpx.ReadTimeout):
            gateway.http.post(f"/v1/sandboxes/{box.id}/pause", timeout=0.1)
        wait_for(lambda: list(gateway.data_dir.rglob("*.partial")))
        processes = gateway.descendants()
    assert (list(filter(is_running, processes)), snapshots_in(gateway.data_dir)) == ([], set())


@pytest.mark.process_only
def test_an_embedded_sandboxs_snapshots_vanish_with_a_killed_owner(backend, tmp_path):
    code = f"import firecell; b = firecell.Sandbox(backend={backend!r}); b.checkpoint(); b.pause(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], env={"TMPDIR": str(tmp_path)}, **pipes) as owner:
        owner.stdout.readline()
        assert len(snapshots_in(tmp_path)) == 2
        owner.kill()
    wait_for(lambda: list(tmp_path.iterdir()) == [])
