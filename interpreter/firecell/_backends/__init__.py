"""The ways to isolate code, and the choice among them. No backend knows what a cell is."""

import logging
import os
import sys
from pathlib import Path

from firecell import _data_dir
from firecell._backends.base import Backend
from firecell._errors import BackendUnavailable, InvalidRequest

# Strongest first.
BACKEND_NAMES = ("firecracker", "process")

_log = logging.getLogger("firecell")


async def open_backend(name: str, data_dir: Path | None) -> Backend:
    """Start the named backend, or with `auto` the strongest that is set up. A name is never swapped for another.

    Without `data_dir`, the process backend keeps its sockets under the system's temporary folder.
    """
    if name not in ("auto", *BACKEND_NAMES):
        raise InvalidRequest(f"there is no backend named {name!r}; choose from auto, {', '.join(BACKEND_NAMES)}")
    if sys.platform != "linux":
        raise BackendUnavailable("sandboxes need Linux; from here, use a gateway: Sandbox(url=..., token=...)")
    if name != "process":
        reason = why_no_firecracker(data_dir)
        if reason is None:
            # From here on a failure is an error: whoever set up microVMs must not get a weaker boundary.
            from firecell._backends.firecracker.backend import FirecrackerBackend

            return await FirecrackerBackend(_data_dir.data_dir(data_dir)).open()
        if name == "firecracker":
            raise BackendUnavailable(f"the firecracker backend is not ready: {reason}")
        _log.info("auto passes over the firecracker backend: %s", reason)
    from firecell._backends.process.backend import ProcessBackend

    backend = ProcessBackend(data_dir)
    await backend.open()
    return backend


def why_no_firecracker(data_dir: Path | None = None) -> str | None:
    """What this machine or its operator has yet to provide, with the remedy."""
    from firecell._backends.firecracker import host
    from firecell._images.store import Images

    if reason := host.why_no_kvm():
        return reason
    if os.geteuid() != 0:
        return "its jailer needs root; run firecell as root, after `firecell image build`"
    if Images(folder := _data_dir.data_dir(data_dir)).find() is None:
        return f"there is no image in {folder}; run `firecell image build`"
    return None
