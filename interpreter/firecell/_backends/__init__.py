"""The ways to isolate code, and the choice among them. No backend knows what a cell is."""

import sys
from pathlib import Path

from firecell._backends.base import Backend
from firecell._errors import BackendUnavailable, InvalidRequest

# Strongest first.
BACKEND_NAMES = ("process",)
PLANNED_BACKENDS = ("firecracker",)


async def open_backend(name: str, data_dir: Path | None) -> Backend:
    """Start the named backend, or with `auto` the strongest that is ready. A name is never swapped for another.

    Sockets go in a private folder under `data_dir`, or else under the system's temporary folder.
    """
    if name in PLANNED_BACKENDS:
        raise BackendUnavailable(f"this version of firecell does not include the {name} backend")
    if name not in ("auto", *BACKEND_NAMES):
        raise InvalidRequest(f"there is no backend named {name!r}; choose from auto, {', '.join(BACKEND_NAMES)}")
    if sys.platform != "linux":
        raise BackendUnavailable("sandboxes need Linux; from here, use a gateway: Sandbox(url=..., token=...)")
    from firecell._backends.process.backend import ProcessBackend

    backend = ProcessBackend(data_dir)
    await backend.open()
    return backend
