"""The self-test that ends `firecell image build`: all that firecell asks of Firecracker or runsc, on this host."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from firecell._backends.firecracker.backend import FirecrackerBackend
from firecell._backends.gvisor.backend import GvisorBackend
from firecell._errors import FirecellError, SandboxFailed
from firecell._kernels.cell import Cell
from firecell._kernels.instance import Instance
from firecell._kernels.launcher import Launcher
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits
from firecell._snapshots.scratch import ScratchFolder
from firecell_guest._wire import WireError

Step = Callable[[str], contextlib.AbstractContextManager[object]]

_HOSTNAME = "self-test"
_CELL_S = 60.0
# Each stage leaves its own bytes in memory and in a file, so a snapshot that is stale or corrupt fails a check.
_SET_UP = """
import os, pathlib, random, subprocess, pandas
file, child = pathlib.Path("file"), subprocess.Popen(["sleep", "infinity"])
def enter(stage):
    global noise
    file.write_bytes(noise := random.Random(stage).randbytes(2**20))
def check(stage):
    assert noise == random.Random(stage).randbytes(2**20), "memory is not as it was left"
    assert file.read_bytes() == noise, "a file is not as it was left"
    assert child.poll() is None, "a process has ended"
enter(1)
"""


class SelfTestFailed(Exception):
    """Its message completes a sentence about the program that was tested."""


async def run(backend: FirecrackerBackend | GvisorBackend, data_dir: Path, step: Step) -> None:
    """Open a backend, make its warm snapshot, and take one machine through its whole life."""

    @contextlib.contextmanager
    def stage(title: str) -> Iterator[None]:
        try:
            with step(f"Self-test: {title}"):
                yield
        except (FirecellError, OSError, WireError) as error:
            raise SelfTestFailed(f"failed the self-test ({title}): {str(error) or repr(error)}") from None

    spec = MachineSpec.of(Limits())
    async with contextlib.AsyncExitStack() as held:
        held.push_async_callback((await backend.open()).close)
        held.callback((scratch := ScratchFolder(data_dir / "run")).close)

        def hold(instance: Instance) -> Instance:
            held.push_async_callback(instance.close)
            return instance

        async def save(instance: Instance) -> Path:
            (folder := scratch.path / uuid.uuid4().hex).mkdir()
            async with instance.frozen():
                await backend.save(instance.machine, folder)
            return folder

        async def restore(folder: Path) -> Instance:
            return hold(Instance(await backend.restore(folder, spec, _HOSTNAME, is_copy=False), spec))

        if isinstance(backend, GvisorBackend):
            with stage("reading the whole root"):
                await backend.check_root(None)
        with stage("warm snapshot"):
            await backend.prepare(spec)
        with stage("restore"):
            first = hold(await Launcher(backend).start(spec, _HOSTNAME))
        with stage("cell"):
            await _run_cell(first, _SET_UP)
        with stage("checkpoint"):
            checkpoint = await save(first)
            await _run_cell(first, "check(1); enter(2)")
        with stage("rollback"):
            rolled_back = await restore(checkpoint)
            await first.close()
            await _run_cell(rolled_back, "check(1); enter(3)")
        with stage("pause"):
            paused = await save(rolled_back)
            await rolled_back.close()
            resumed = await restore(paused)
            await _run_cell(resumed, "check(3)")
        with stage("taking over"):
            await resumed.disconnect()
            handover = backend.handover(resumed.machine)
            # As a shim would pass them on.
            handover = dataclasses.replace(handover, handles=list(map(os.dup, handover.handles)))
            await _run_cell(hold(Instance(await backend.reattach(handover, spec), spec)), "check(3)")


async def _run_cell(instance: Instance, code: str) -> None:
    outcome = await instance.main.execute(Cell(lambda *_: None, uuid.uuid4().hex), code, _CELL_S)
    if outcome.status != "ok":
        raise SandboxFailed(outcome.error.message if outcome.error else f"a cell's status is {outcome.status}")
