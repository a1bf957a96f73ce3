"""Tell which limits a cell met. This explains an outcome and enforces nothing, so the guest's word is good enough."""

import re
from collections.abc import Iterable, Iterator

from firecell._kernels.kernel import Kernel
from firecell._models.executions import CellError, Usage
from firecell._models.machines import MachineSpec

# Any short cell can use a whole quota, so only a long one that nearly did was held back by it.
_LONG_CELL_MS, _NEARLY = 1000, 0.8
_STARTING = re.compile(r"fork|spawn")
_LAST_FRAME_CHARS = 600


def limits_hit(
    kernel: Kernel, error: CellError | None, usage: Usage, reported: Iterable[str]
) -> dict[str, int | float]:
    """Return the value of each limit that the host or the agent saw a cell meet."""
    spec = kernel.instance.spec
    seen = {"memory_mb": kernel.has_hit_memory_limit(), "output_mb": kernel.output_budget.is_spent}
    names = {*reported, *_inferred(spec, error, usage), *filter(seen.get, seen)}
    return {name: getattr(spec, name) for name in sorted(names)}


def _inferred(spec: MachineSpec, error: CellError | None, usage: Usage) -> Iterator[str]:
    """Name the limits that show in a cell's outcome, also if it has since let go of what it held."""
    if spec.cpus and usage.wall_ms >= _LONG_CELL_MS and usage.cpu_ms >= _NEARLY * spec.cpus * usage.wall_ms:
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
