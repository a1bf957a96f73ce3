"""The bookkeeping of capacity, without sandboxes."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import CapacityExceeded, DiskFull, InvalidRequest
from firecell._accounting import capacity
from firecell._accounting.capacity import MAX_WAITING, Capacity, Load
from firecell._accounting.host_disk import HostDisk
from firecell._config.capacity import CapacityConfig
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits


def load_of(count, memory_mb):
    return Load.of_new(count, MachineSpec.of(Limits(memory_mb=memory_mb)))


ONE = load_of(1, 128)


def test_those_who_wait_get_room_in_order_as_it_comes_and_one_who_leaves_takes_none():
    async def scenario():
        room = Capacity(CapacityConfig(running=1, wait=60))
        held = await room.reserve(ONE)
        leaver, first, second = (asyncio.create_task(room.reserve(ONE)) for _ in range(3))
        await asyncio.sleep(0)
        leaver.cancel()
        held.close()
        held = await first
        assert not second.done()
        held.close()
        await second

    asyncio.run(scenario())


def test_past_the_most_who_may_wait_the_next_is_refused_without_waiting():
    async def scenario():
        room = Capacity(CapacityConfig(running=1, wait=59.5))
        await room.reserve(ONE)
        waiting = [asyncio.create_task(room.reserve(ONE)) for _ in range(MAX_WAITING)]
        await asyncio.sleep(0)
        with pytest.raises(CapacityExceeded) as refusal:
            await room.reserve(ONE)
        assert (refusal.value.retry_after, any(one.done() for one in waiting)) == (60, False)

    asyncio.run(scenario())


def test_a_host_that_is_short_of_memory_starts_nothing_until_it_recovers(monkeypatch):
    assert 0 < capacity.available_mb() < 2**30
    with pytest.raises(CapacityExceeded, match=r"`capacity.min_free_mb`"):
        asyncio.run(Capacity(CapacityConfig(min_free_mb=2**30, wait=0)).reserve(ONE))
    readings = [1000, 255]
    monkeypatch.setattr(capacity, "available_mb", readings.pop)
    asyncio.run(Capacity(CapacityConfig(wait=60)).reserve(ONE))
    assert readings == []


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([128, 250])) | st.integers(0, 5), max_size=30))
def test_a_start_is_admitted_exactly_when_it_fits(steps):
    async def scenario():
        room, held = Capacity(CapacityConfig(running=6, memory_mb=1000, min_free_mb=0, wait=0)), []
        for step in steps:
            if isinstance(step, int):
                if held:
                    held.pop(step % len(held))[1].close()
                continue
            loads = [load_of(*step), *(load for load, _ in held)]
            if sum(load.running for load in loads) <= 6 and sum(load.memory_mb for load in loads) <= 1000:
                held.append((loads[0], await room.reserve(loads[0])))
            else:
                with pytest.raises(CapacityExceeded):
                    await room.reserve(loads[0])

    asyncio.run(scenario())


def with_host_disk(monkeypatch, **config):
    """Return the capacity of a host with 10,000 MiB free, and the MiB that its sandboxes have written."""
    written_mb, config = [0], CapacityConfig(wait=0, min_free_mb=0, min_free_disk_mb=1000, **config)

    def disk_usage(_):
        return SimpleNamespace(total=20_000 * 2**20, free=(10_000 - written_mb[0]) * 2**20)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    return Capacity(config, HostDisk(config, Path(), lambda: written_mb[0] * 2**20)), written_mb


def reserve_disk(room, disk_mb):
    return asyncio.run(room.reserve(Load.of_new(1, MachineSpec.of(Limits(disk_mb=disk_mb), has_disk=True))))


def test_neither_a_start_nor_a_snapshot_takes_the_room_that_a_disk_may_yet_fill(monkeypatch):
    room, written_mb = with_host_disk(monkeypatch)
    room.disk.check_room(2**40)
    with pytest.raises(InvalidRequest, match="the host's disk has 20,000"):
        reserve_disk(room, 20_001)
    with reserve_disk(room, 6000):
        for written_mb[0] in (0, 5000):
            with pytest.raises(CapacityExceeded, match="has 3,000 MiB to spare"):
                reserve_disk(room, 3001)
            with room.disk.holding(2000 * 2**20), pytest.raises(DiskFull, match="has 1,000 MiB to spare"):
                room.disk.check_room(1001 * 2**20)
            with reserve_disk(room, 3000):
                asyncio.run(room.reserve(ONE))
    written_mb[0] = 0
    reserve_disk(room, 9000)


def test_an_operator_may_overcommit_the_disk_until_it_is_nearly_full(monkeypatch):
    room, written_mb = with_host_disk(monkeypatch, disk_mb=50_000)
    reserve_disk(room, 40_000)
    with pytest.raises(CapacityExceeded, match=r"`capacity.disk_mb` allows 50,000"):
        reserve_disk(room, 10_001)
    written_mb[0] = 9001
    with pytest.raises(CapacityExceeded, match=r"`capacity.min_free_disk_mb`"):
        reserve_disk(room, 1)
