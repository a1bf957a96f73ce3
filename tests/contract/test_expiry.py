"""A sandbox that pauses at the end of its ttl or wakes only when told, and samples of its usage."""

import pytest

from firecell import Sandbox, SandboxPaused
from support import stdout_of, wait_for

STUBBORN = """
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
open("began", "w").close()
time.sleep(1000)
"""


def test_an_expired_sandbox_is_paused_in_mid_cell_and_waits_for_a_resume(where):
    with Sandbox(**where, on_expiry="pause", auto_resume=False) as box:
        box.run("import time; kept = 1")
        events = box.stream("print(flush=True); time.sleep(1000)")
        next(events)
        box.set_ttl(0.01)
        assert list(events)[-1].execution.status == "interrupted"
        wait_for(lambda: box.info().state == "paused")
        with pytest.raises(SandboxPaused):
            box.files.list()
        assert (box.run("kept").error.name, box.usage(), box.info().state) == ("SandboxPaused", [], "paused")
        box.set_ttl(1000)
        box.resume()
        assert stdout_of(box, "print(kept)") == "1"
        with box.fork()[0] as child:
            assert (child.info().on_expiry, child.info().auto_resume) == ("pause", False)


def test_a_cell_that_ignores_interrupts_does_not_outrun_the_ttl(new_box, monkeypatch):
    monkeypatch.setattr("firecell._sandbox.auto_pause._INTERRUPTS", 1)
    with new_box(on_expiry="pause_files") as box:
        box.submit(STUBBORN)
        wait_for(box.files.list)
        box.set_ttl(0.01)
        wait_for(lambda: box.info().state == "paused")
        box.set_ttl(1000)
        assert stdout_of(box, "import os; print(os.listdir(), 'time' in dir())") == "['began'] False"


def test_usage_shows_what_a_sandbox_takes(any_box):
    before = any_box.usage()[-1]
    any_box.files.write("ballast", bytes(2**24))
    any_box.run("held = b'x' * 2**26")
    any_box.submit("while True: pass")
    wait_for(lambda: any_box.usage()[-1].cpus_busy > 0 and any_box.usage()[-1].disk_bytes >= 2**24)
    first, *_, last = any_box.usage()
    assert first == before
    assert last.memory_bytes - before.memory_bytes > 2**25
