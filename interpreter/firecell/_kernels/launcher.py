"""Have a machine do what a sandbox does first, while nobody waits for it."""

import asyncio
import uuid

from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._backends.base import Machine
from firecell._kernels.cell import Cell
from firecell._kernels.kernel import Kernel
from firecell._models.machines import MachineSpec
from firecell._sandbox.files import list_changes

_FIRST_CELLS = (
    "import pandas as pd\npd.DataFrame({'name': ['a', 'b'], 'count': [1, 2], 'share': [0.25, 0.75]})",
    "import matplotlib.pyplot as plt\nplt.plot([0, 1], [0.5, 1.5])\nplt.title('warm')\nplt.show()",
)


async def rehearse(kernel: Kernel) -> None:
    """Take the page faults of a first table, and leave no trace. The machine is discarded if that fails."""
    try:
        await kernel.inquire({"about": "rehearsal"})
        await list_changes(kernel.relay)
    except BaseException:
        await kernel.discard()
        raise


async def run_first_cells(machine: Machine, shape: MachineSpec) -> None:
    """In a machine that nobody will be given."""
    kernel = Kernel(machine, shape)
    try:
        for code in _FIRST_CELLS:
            await kernel.execute(
                Cell(lambda *_: None, uuid.uuid4().hex), code, AGENT_TIMEOUT_S, lambda: asyncio.sleep(0)
            )
            await list_changes(kernel.relay)
    finally:
        await kernel.relay.hang_up()
