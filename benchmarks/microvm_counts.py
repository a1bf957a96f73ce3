"""Count what a microVM does from its creation to a first table and chart. Counts hold in an emulator too.

sudo .venv/bin/python benchmarks/microvm_counts.py
"""

import asyncio
import collections
import functools

from firecell import Sandbox
from firecell._agent import streams
from firecell._agent.relay import Relay
from firecell._backends.firecracker import vm, working_set
from firecell._backends.firecracker.hardware import MEMORY, STATE
from firecell._kernels.kernel import Kernel
from firecell._util.data_dir import data_dir

TABLE = "import pandas as pd\npd.DataFrame({'region': ['North', 'South'], 'sales': [3.5, 4.25]})"
CHART = "import matplotlib.pyplot as plt\nplt.plot([1, 2, 3], [3.5, 4.25, 2.0])\nplt.title('Sales')\nplt.show()"

steps, machines = [], []


def note(owner, name, describe):
    """Add a step for each call of a coroutine that succeeds, unless it began while another such call was waiting."""
    original, waiting = getattr(owner, name), set()

    @functools.wraps(original)
    async def noting(*arguments, **options):
        shares_a_trip = owner is Relay and bool(waiting)
        waiting.add(mark := object())
        try:
            result = await original(*arguments, **options)
        finally:
            waiting.remove(mark)
        if not shares_a_trip:
            steps.append((*describe(*arguments), asyncio.current_task()))
        return result

    setattr(owner, name, noting)


def watch():
    note(vm.MicroVM, "restore", lambda machine: machines.append(machine) or ("machine", "restored"))
    note(vm, "_check", lambda response: ("API calls", response.url.path))
    note(vm.MicroVM, "_connect_to_agent", lambda _: ("round trips", "connect"))
    for module in (streams, vm):
        note(module, "ask", lambda _, service: ("round trips", service))
    note(Relay, "_call", lambda _, name, *more: ("round trips", name))
    note(Kernel, "execute", lambda *_: ("round trips", "cell"))


def without_other_pings(taken):
    """A slow guest is pinged again and again. Those pings overlap, and only the first answer is waited for."""
    answered = next(task for _, name, task in taken if name == "ping")
    return [(kind, name) for kind, name, task in taken if task is answered or task.get_coro().__name__ != "ping"]


def one_sandbox():
    """Its steps to a first table, its memory file, and the pages that it had touched after each stage."""
    steps.clear()
    with Sandbox(backend="firecracker") as box:
        jail = machines[-1].jail
        memory = jail.origin / MEMORY
        assert box.run(TABLE).results[0].table
        to_table, touched = without_other_pings(steps), {"table": working_set.touched_by(jail.pid, memory)}
        assert box.run(CHART).results[0].chart
        touched["table and chart"] = working_set.touched_by(jail.pid, memory)
        (cached,) = (file for file in data_dir().glob("snapshots/*/memory") if file.samefile(memory))
    return to_table, cached, touched


def main():
    watch()
    # It keeps the backend open, and pays for a snapshot if there is none.
    with Sandbox(backend="firecracker") as first:
        # After a cell, none of its own steps is still under way.
        first.run("pass")
        taken, memory, touched = one_sandbox()
    by_kind = collections.defaultdict(list)
    for kind, name in taken:
        by_kind[kind].append(name)
    for kind in ("API calls", "round trips"):
        print(f"{kind} from create to the first table: {len(by_kind[kind])} ({', '.join(by_kind[kind])})")
    prefetched = {page for pages in working_set.recorded(memory) for page in pages}
    for stage, (mapped, written) in touched.items():
        share = len(mapped & prefetched) / len(mapped)
        print(
            f"pages after the first {stage}: {len(mapped):,} mapped, {len(written):,} written, {share:.1%} prefetched"
        )
    print(f"pages in the working set: {len(prefetched):,}")
    size, state = memory.stat(), memory.with_name(STATE).stat()
    print(f"snapshot: {size.st_size / 2**20:,.0f} MiB of memory in {size.st_blocks / 2**11:,.0f} MiB of disk, ", end="")
    print(f"and {state.st_size / 2**10:,.0f} KiB of state")


if __name__ == "__main__":
    main()
