"""The backends by name, and the choice among them. A backend's code is imported only when it is opened."""

import logging
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from firecell._backends import host
from firecell._backends.base import Backend
from firecell._errors import BackendUnavailable, InvalidRequest
from firecell._util import data_dir as _data_dir

HARD_LIMITS_REMEDY = """\
Hard ones need the right to create cgroups with the memory and cpu controllers. Root has it, outside most containers.
With cgroup v2, so does a unit with `Delegate=yes`: systemd-run --user --scope -p Delegate=yes firecell serve"""

_log = logging.getLogger("firecell")


class _Registration(NamedTuple):
    # Given the data directory, it says what the host or its operator has yet to provide, with the remedy.
    why_not_ready: Callable[[Path | None], str | None]
    # Its arguments are `data_dir` and `is_lazy`, as in `open_backend`.
    open: Callable[[Path | None, bool], Awaitable[Backend]]


def why_no_firecracker(data_dir: Path | None = None) -> str | None:
    from firecell._images.store import ImageStore

    if reason := host.why_no_kvm():
        return reason
    if os.geteuid() != 0:
        return "its jailer needs root; run firecell as root, after `firecell image build`"
    if (image := ImageStore(folder := _data_dir.data_dir(data_dir)).find()) is None:
        return f"there is no image in {folder}; run `firecell image build`"
    if "firecracker" not in image.backends():
        return f"the image in {folder} is not packed for it; run `firecell image build --backend firecracker`"
    return None


async def _open_firecracker(data_dir: Path | None, is_lazy: bool) -> Backend:
    from firecell._backends.firecracker.backend import FirecrackerBackend

    return await FirecrackerBackend(_data_dir.data_dir(data_dir)).open()


def why_no_gvisor(data_dir: Path | None = None) -> str | None:
    from firecell._images import gvisor

    if reason := host.why_not_x86():
        return reason
    if os.geteuid() != 0:
        return "setting up its jails needs root; run firecell as root, after `firecell image build`"
    if gvisor.find(folder := _data_dir.data_dir(data_dir)) is None:
        return f"it is not set up in {folder}; run `firecell image build --backend gvisor`"
    return None


async def _open_gvisor(data_dir: Path | None, is_lazy: bool) -> Backend:
    from firecell._backends.gvisor.backend import GvisorBackend

    return await GvisorBackend(_data_dir.data_dir(data_dir)).open()


async def _open_process(data_dir: Path | None, is_lazy: bool) -> Backend:
    from firecell._backends.process.backend import ProcessBackend

    backend = ProcessBackend(data_dir)
    if not is_lazy:
        await backend.open()
    return backend


# Strongest first. The process backend needs no setting up, and finds out what the host lacks by trying.
_BACKENDS = {
    "firecracker": _Registration(why_no_firecracker, _open_firecracker),
    "gvisor": _Registration(why_no_gvisor, _open_gvisor),
    "process": _Registration(lambda _: None, _open_process),
}
BACKEND_NAMES = tuple(_BACKENDS)


async def open_backend(name: str, data_dir: Path | None, require_hard: bool = False, is_lazy: bool = False) -> Backend:
    """Start the named backend, or with `auto` the strongest that is set up. A name is never swapped for another.

    Without `data_dir`, the process backend keeps its sockets under the system's temporary folder. With `is_lazy`, it
    warms its default image up only when a sandbox needs that, and knows its soft limits only after the first.
    """
    if name not in ("auto", *BACKEND_NAMES):
        raise InvalidRequest(f"there is no backend named {name!r}; choose from auto, {', '.join(BACKEND_NAMES)}")
    if sys.platform != "linux":
        raise BackendUnavailable("sandboxes need Linux; from here, use a gateway: Sandbox(url=..., token=...)")
    chosen = (configured_backend(data_dir) or "process") if name == "auto" else name
    if (name, chosen) == ("auto", "process"):
        for stronger in BACKEND_NAMES[:-1]:
            _log.info("auto passes over the %s backend: %s", stronger, _BACKENDS[stronger].why_not_ready(data_dir))
    try:
        if reason := _BACKENDS[chosen].why_not_ready(data_dir):
            raise BackendUnavailable(f"the {chosen} backend is not ready: {reason}")
        backend = await _BACKENDS[chosen].open(data_dir, is_lazy and not require_hard)
    except BackendUnavailable as error:
        if chosen in (name, "process"):
            raise
        raise BackendUnavailable(f"{error}\n{no_fallback_message(chosen)}") from None
    if require_hard and backend.soft_limits:
        await backend.close()
        raise BackendUnavailable(
            f"`limits.require_hard` is set, and these limits of the {chosen} backend are soft here: "
            f"{', '.join(backend.soft_limits)}.\n{HARD_LIMITS_REMEDY}"
        )
    return backend


def configured_backend(data_dir: Path | None = None) -> str | None:
    """Return the backend that root has built an image for. `auto` takes no weaker one, even while KVM is missing."""
    from firecell._images import auto_backend

    return auto_backend.read(_data_dir.data_dir(data_dir)) if os.geteuid() == 0 else None


def no_fallback_message(name: str) -> str:
    return (
        f"auto runs nothing: the {name} backend is set up here, so it does not fall back to a weaker boundary.\n"
        "Mend that backend, remove its image with `firecell image rm`, or ask for another by name."
    )
