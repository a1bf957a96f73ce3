"""`firecell doctor`: a backend is called ready only after it has run a cell."""

import argparse
import contextlib
import textwrap

import msgspec

from firecell._backends.firecracker.release import Releases
from firecell._backends.registry import BACKEND_NAMES, HARD_LIMITS_REMEDY, configured_backend, no_fallback_message
from firecell._errors import FirecellError
from firecell._images import gvisor
from firecell._sdk.sandbox import Sandbox
from firecell._util.data_dir import data_dir

_WHEN_SOFT = {"memory_mb": "polled", "cpus": "only picks cores"}


class _BackendReport(msgspec.Struct):
    backend: str
    ready: bool
    detail: str
    soft_limits: list[str] = []
    hard_limits: list[str] = []
    warning: str | None = None


def main(arguments: argparse.Namespace) -> int:
    reports = [msgspec.structs.replace(_try(name), warning=_warning(name)) for name in BACKEND_NAMES]
    ready = [report.backend for report in reports if report.ready]
    wanted = configured_backend() or "process"
    chosen = wanted if wanted in ready else None
    if arguments.json:
        print(msgspec.json.encode({"auto": chosen, "backends": reports}).decode())
    else:
        for report in reports:
            print(f"{report.backend}: {'ready' if report.ready else 'not ready'}")
            print(textwrap.indent(report.detail, "  "))
            if report.warning:
                print(textwrap.indent(f"Warning: {report.warning}", "  "))
        if chosen:
            print(f"\nauto takes {chosen}, the strongest backend that is set up.")
        else:
            print(f"\n{no_fallback_message(wanted) if ready else 'No backend is ready.'}")
    return 0 if chosen else 1


def _warning(name: str) -> str | None:
    """Say why the release that a backend runs should be replaced, if it should."""
    # One that cannot be read is reported as not ready.
    with contextlib.suppress(FirecellError, OSError):
        if name == "gvisor" and (runtime := gvisor.find(data_dir(None))):
            return runtime.warning()
        if name == "firecracker" and configured_backend() == name:
            return Releases(data_dir(None)).in_use().warning()
    return None


def _try(name: str) -> _BackendReport:
    try:
        with Sandbox(backend=name) as box:
            info = box.info()
            run = box.run("pass", timeout=min(30, info.ceilings.get("timeout", 30)))
    except FirecellError as error:
        return _BackendReport(name, False, str(error))
    if run.error:
        return _BackendReport(name, False, f"A trial cell failed: {run.error.message}")
    limits = f"All limits are hard: {', '.join(info.hard_limits)}."
    if info.soft_limits:
        soft = ", ".join(f"{limit} ({_WHEN_SOFT[limit]})" for limit in info.soft_limits)
        limits = f"Hard limits: {', '.join(info.hard_limits)}.\nSoft limits: {soft}.\n{HARD_LIMITS_REMEDY}"
    return _BackendReport(name, True, f"It ran a cell. {limits}", info.soft_limits, info.hard_limits)
