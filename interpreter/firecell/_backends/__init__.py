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

NO_FALLBACK = (
    "auto runs nothing: microVMs are set up here, so it does not fall back to a weaker boundary.\n"
    "Mend the firecracker backend, remove its image with `firecell image rm`, or ask for `process` by name."
)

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
            from firecell._backends.firecracker.backend import FirecrackerBackend

            return await FirecrackerBackend(_data_dir.data_dir(data_dir)).open()
        if name == "firecracker":
            raise BackendUnavailable(f"the firecracker backend is not ready: {reason}")
        if wants_microvms(data_dir):
            raise BackendUnavailable(f"the firecracker backend is not ready: {reason}\n{NO_FALLBACK}")
        _log.info("auto passes over the firecracker backend: %s", reason)
    from firecell._backends.process.backend import ProcessBackend

    backend = ProcessBackend(data_dir)
    await backend.open()
    return backend


def wants_microvms(data_dir: Path | None = None) -> bool:
    """Whoever built an image must not get a weaker boundary, even on a day when KVM is missing."""
    from firecell._images.store import Images

    return os.geteuid() == 0 and bool(Images(_data_dir.data_dir(data_dir)).names())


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
