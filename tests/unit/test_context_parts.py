"""The lock, the merging of file changes and the writing of runs that contexts share."""

import asyncio
import random

import pytest

from firecell import FileChange
from firecell._agent.paths import Changes
from firecell._execution.effects import Effects
from firecell._execution.spool import Spool, SpoolDisk
from firecell._sandbox.locks import ReadersWriterLock


@pytest.mark.parametrize("seed", range(20))
def test_changes_that_come_in_pieces_add_up_to_the_whole(seed):
    luck, effects = random.Random(seed), Effects()
    there = {name for name in "abc" if luck.random() < 0.5}
    at_first, touched = set(there), set()
    for name in luck.choices("abc", k=8):
        change = luck.choice(["modified", "deleted"]) if name in there else "created"
        (there.discard if change == "deleted" else there.add)(name)
        touched.add(name)
        effects.add_changes(Changes([FileChange(path=name, change=change, size=0)], truncated=False))
    kinds = {(False, True): "created", (True, True): "modified", (True, False): "deleted"}
    expected = {name: kinds[name in at_first, name in there] for name in touched & (at_first | there)}
    assert {one.path: one.change for one in effects.files} == expected


@pytest.mark.parametrize("seed", range(5))
def test_runs_that_are_written_at_once_each_stay_whole(tmp_path, seed):
    luck, spool, runs = random.Random(seed), Spool(SpoolDisk(tmp_path), 4000), []
    for _ in range(300):
        if len(runs) < 3:
            runs.append((spool.begin_run(), []))
        segment, pieces = run = luck.choice(runs)
        pieces.append((spool.append(data := luck.randbytes(luck.randint(1, 60)), segment), data))
        assert segment.read(pieces[0][0].start, pieces[-1][0].end) == b"".join(data for _, data in pieces)
        if luck.random() < 0.3:
            runs.remove(run)
            spool.end_run(segment)
    assert spool.size <= 4000
    spool.close()


@pytest.mark.parametrize("seed", range(10))
def test_the_floor_is_shared_or_had_alone_in_the_order_of_asking(seed):
    luck, inside, order = random.Random(seed), [], []

    async def use(floor, place, is_alone):
        async with floor.exclusive() if is_alone else floor.shared():
            order.append(place)
            inside.append(is_alone)
            for _ in range(luck.randint(1, 4)):
                await asyncio.sleep(0)
                assert inside == [True] or True not in inside
            inside.pop()

    async def main():
        floor = ReadersWriterLock()
        await asyncio.gather(*(use(floor, place, luck.random() < 0.3) for place in range(30)))

    asyncio.run(main())
    assert order == list(range(30))
