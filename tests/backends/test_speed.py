"""What is done for speed changes nothing that a user can see. Nothing here is timed."""

import mmap
import os

from matplotlib.font_manager import fontManager

from firecell._backends.firecracker import working_set
from support import stdout_of, wait_for


def test_a_quick_start_leaves_the_collector_on_and_the_postscript_fonts_whole(box):
    code = """
import gc, io, matplotlib.pyplot as plt
from matplotlib.font_manager import fontManager
with plt.rc_context({"ps.useafm": True}):
    plt.title("AV")
    plt.savefig(picture := io.BytesIO(), format="ps")
print(gc.isenabled(), b"/Helvetica" in picture.getvalue())
print(sorted((font.name, font.style, font.weight) for font in fontManager.afmlist if "mpl-data" in font.fname))
"""
    own = sorted((font.name, font.style, font.weight) for font in fontManager.afmlist if "mpl-data" in font.fname)
    assert stdout_of(box, code).splitlines() == ["True True", str(own)]


TRACES = """
import threading, matplotlib.pyplot as plt
from firecell_guest._results.tables.handles import HANDLES
shell = get_ipython()
print(sorted(globals()), len(In), Out, repr(_), shell.last_execution_result, plt.get_fignums(), len(HANDLES._kept))
print({event: len(callbacks) for event, callbacks in shell.events.callbacks.items()}, threading.active_count())
"""


def test_a_rehearsal_in_the_pool_leaves_no_trace(gateway):
    def first_cell(**options):
        wait_for(lambda: gateway.http.get("/healthz").json()["pool"] == 1)
        with gateway.sandbox(**options) as box:
            return box.run(TRACES), len(box.executions.list())

    # Limits of its own keep a sandbox from coming from the pool.
    (pooled, cells), (fresh, _) = first_cell(), first_cell(limits={"processes": 100})
    assert (pooled.status, pooled.execution_count, cells, pooled.files, pooled.processes) == ("ok", 1, 1, [], [])
    assert pooled.stdout == fresh.stdout
    assert "2 {} '' None [] 0" in pooled.stdout


def test_the_pool_refills_while_a_long_first_cell_runs(gateway):
    wait_for(lambda: gateway.http.get("/healthz").json()["pool"] == 1)
    with gateway.sandbox() as box:
        cell = box.submit("import time; time.sleep(1000)")
        wait_for(lambda: gateway.http.get("/healthz").json()["pool"] == 1)
        assert [one.status for one in box.executions.list() if one.id == cell.id] == ["running"]


def test_text_from_a_descriptor_stays_with_its_cell(box):
    """The kernel's other thread races the cell's end for it."""
    for number in range(100):
        assert box.run(f"import os; os.write(1, b'{number}'); sum(range({number * 200}));").stdout == str(number)


def test_the_pages_that_were_touched_are_recorded_and_read_ahead(tmp_path, monkeypatch):
    page, memory = working_set.PAGE_BYTES, tmp_path / "memory"
    memory.write_bytes(b"x" * 4096 * page)
    assert working_set.recorded(memory) is None
    with memory.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, offset=512 * page) as guest:
        guest[1000 * page] = guest[3000 * page]
        mapped, written = working_set.touched_by(os.getpid(), memory)
        working_set.record(os.getpid(), memory)
    assert (written, 3512 in mapped, 600 in mapped) == ({1512}, True, False)
    asked = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, advice: asked.append(range(start, start + size)))
    working_set.prefetch(memory)
    assert [any(number * page in read for read in asked) for number in (600, 1512, 3512)] == [False, True, True]
    for damaged in ("", '{"format": 2, "reads": []}', '{"format": 1, "reads": [-1]}'):
        memory.with_name(working_set.FILE_NAME).write_text(damaged)
        assert working_set.recorded(memory) is None
