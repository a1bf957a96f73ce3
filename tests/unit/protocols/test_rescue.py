"""The shim's saving of a disk's files, from an agent that the test plays."""

import datetime
import os
import shutil
import socket
from types import SimpleNamespace

import pytest

from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits
from firecell._store.rescued import rescue_order
from firecell_guest._supervisor import rescue
from firecell_guest._wire.chunks import HEADER, HOME_ARCHIVE, ChunkKind


def store(folder, has_disk):
    spec = MachineSpec.of(Limits(disk_mb=500_000), has_disk)
    until = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    order = rescue_order(SimpleNamespace(shape=spec, held_until=lambda: until, expires_at=None), "key", folder)
    shim, agent = socket.socketpair()
    with shim, agent:
        agent.sendall(HEADER.pack(ChunkKind.HOME, 5) + b"files" + HEADER.pack(ChunkKind.REPORT, 2) + b"{}")
        saving = rescue.Rescue(order, folder, [shim.fileno()])
        try:
            saving._store(shim, folder)
        finally:
            os.close(saving._last_handle)
    return (folder / HOME_ARCHIVE).read_bytes()


def test_a_large_disk_gets_more_time(tmp_path, monkeypatch):
    seconds = iter(range(0, 10**6, 1000))
    monkeypatch.setattr(rescue, "time", SimpleNamespace(time=rescue.time.time, monotonic=lambda: next(seconds)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    assert store(tmp_path, has_disk=True) == b"files"
    with pytest.raises(ConnectionResetError, match="too long"):
        store(tmp_path, has_disk=False)


def test_a_disks_files_do_not_fill_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    assert store(tmp_path, has_disk=False) == b"files"
    with pytest.raises(ValueError, match="nearly full"):
        store(tmp_path, has_disk=True)
