"""Which limits a cell met. This explains an outcome and enforces nothing, so the guest's word is good enough."""

import re
from collections.abc import Iterator

from firecell._models.executions import CellError, Usage
from firecell._models.machines import MachineSpec

# Any short cell can use a whole quota, so only a long one that nearly did was held back by it.
_LONG_CELL_MS, _NEARLY = 1000, 0.8
_STARTING = re.compile(r"fork|spawn")
_LAST_FRAME_CHARS = 600


def limits_in(shape: MachineSpec, error: CellError | None, usage: Usage) -> Iterator[str]:
    """Those that show in a cell's outcome, also if it has since let go of what it held."""
    if shape.cpus and usage.wall_ms >= _LONG_CELL_MS and usage.cpu_ms >= _NEARLY * shape.cpus * usage.wall_ms:
        yield "cpus"
    match error:
        case CellError(name="OSError", message=message) if message.startswith("[Errno 24] "):
            yield "open_files"
        case CellError(name="OSError", message=message) if message.startswith("[Errno 28] "):
            yield "disk_mb"
        case CellError(name="RuntimeError", message="can't start new thread"):
            yield "processes"
        case CellError(name="BlockingIOError", traceback=traceback) if _STARTING.search(traceback[-_LAST_FRAME_CHARS:]):
            yield "processes"
