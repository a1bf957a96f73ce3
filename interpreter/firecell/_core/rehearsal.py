"""Have a machine do what a sandbox does first, while nobody waits for it."""

import asyncio
import uuid

from firecell._backends.base import Machine, Shape
from firecell._backends.door import ANSWER_S
from firecell._core.cell import Cell
from firecell._core.files import list_changes
from firecell._core.kernel import Kernel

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


async def run_first_cells(machine: Machine, shape: Shape) -> None:
    """In a machine that nobody will be given."""
    kernel = Kernel(machine, shape)
    try:
        for code in _FIRST_CELLS:
            await kernel.execute(Cell(lambda *_: None, uuid.uuid4().hex), code, ANSWER_S, lambda: asyncio.sleep(0))
            await list_changes(kernel.relay)
    finally:
        await kernel.relay.hang_up()
