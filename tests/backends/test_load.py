"""What keeps many sandboxes from costing each other much. Nothing here is timed."""

import asyncio
import os
import subprocess
import sys

from firecell._backends.process import polling
from firecell._backends.procfs import ProcessStat, ProcFs
from firecell._kernels.output import Output


def test_a_flood_of_controls_is_folded_over_many_turns_and_to_the_same_text():
    bar = "".join(f"\r\x1b[K{number}" for number in range(5000))
    patient, hasty = (Output(lambda event, size: None) for _ in range(2))
    patient.write("stderr", bar)
    assert sum(iter(patient.fold_some, False)) > 50
    for text in (bar, "\n", bar):
        hasty.write("stderr", text)
    assert (patient.text("stderr"), hasty.text("stderr")) == ("4999", "4999\n4999")


def test_once_a_cell_is_interrupted_one_long_message_is_folded_and_then_only_short_ones():
    def fold(text):
        output.write("stdout", text)
        return sum(iter(output.fold_some, False))

    output, bar = Output(lambda event, size: None), "\r\x1b[Kx" * 9000 + "\n"
    output.hurry()
    assert (fold(bar) > 100, output.text("stdout")) == (True, "x\n")
    assert sum(fold(bar) for _ in range(5)) < 20
    fold("\r\x1b[K1%\r\x1b[K2%")
    *_, kept, last = output.text("stdout").split("\n")
    assert (kept.endswith(bar[-40_000:-1]), last) == (True, "2%")


def test_only_still_sandboxes_are_polled_less_often_in_a_crowd(tmp_path, monkeypatch):
    async def rests():
        def rest_after_a_look(cpu_ms):
            monkeypatch.setattr(ProcFs, "processes", lambda _: [ProcessStat("2", cpu_ms, 0)])
            look, interval_s = timers[-1][1:]
            look(interval_s)
            return timers[-1][0]

        timers, loop = [], asyncio.get_running_loop()
        monkeypatch.setattr(loop, "call_later", lambda *timer: timers.append(timer) or loop.call_soon(int))
        *others, last = [polling.PollingMeter(0, 0, 2**30) for _ in range(300)]
        in_a_crowd = list(map(rest_after_a_look, [1, 1, 2]))
        for meter in others:
            meter.close()
        alone = rest_after_a_look(2)
        last.close()
        return in_a_crowd, alone

    monkeypatch.setattr(polling.PollingMeter, "_open", set())
    monkeypatch.setattr(polling, "_REST_FACTOR", 0)
    disk = os.statvfs(tmp_path)
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((*disk[:2], 0, 0, *disk[4:])))
    assert asyncio.run(rests()) == ([0.25, 6, 0.25], 0.25)


def test_work_is_taken_run_in_thread_and_is_still_done_in_a_program_that_is_ending():
    program = """
import asyncio, atexit, threading
from firecell._util.threads import run_in_thread
async def show():
    print(await run_in_thread(threading.current_thread) is threading.main_thread())
asyncio.run(show())
atexit.register(lambda: asyncio.new_event_loop().run_until_complete(show()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
