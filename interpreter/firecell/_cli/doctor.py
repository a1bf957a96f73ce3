"""`firecell doctor`: a backend is called ready only after it has run a cell."""

import argparse
import textwrap

import msgspec

from firecell import FirecellError, Sandbox
from firecell._backends import BACKEND_NAMES, backend_set_up, no_fallback

_SOFT_LIMITS = (
    "Limits on memory and CPU are soft here: memory is polled, and `cpus` only picks cores.\n"
    "Hard ones need the right to create {}."
)
_CGROUPS_NEEDED = {
    "gvisor": "cgroups with the memory and cpu controllers",
    "process": "cgroup v1 groups, which root has on a v1 host",
}


class _Finding(msgspec.Struct):
    backend: str
    ready: bool
    detail: str
    soft_limits: list[str] = []


def main(arguments: argparse.Namespace) -> int:
    findings = [_try(name) for name in BACKEND_NAMES]
    ready = [finding.backend for finding in findings if finding.ready]
    wanted = backend_set_up() or "process"
    chosen = wanted if wanted in ready else None
    if arguments.json:
        print(msgspec.json.encode({"auto": chosen, "backends": findings}).decode())
    else:
        for finding in findings:
            print(f"{finding.backend}: {'ready' if finding.ready else 'not ready'}")
            print(textwrap.indent(finding.detail, "  "))
        if chosen:
            print(f"\nauto takes {chosen}, the strongest backend that is set up.")
        else:
            print(f"\n{no_fallback(wanted) if ready else 'No backend is ready.'}")
    return 0 if chosen else 1


def _try(name: str) -> _Finding:
    try:
        with Sandbox(backend=name) as box:
            run = box.run("pass", timeout=30)
            soft_limits = box.info().soft_limits
    except FirecellError as error:
        return _Finding(name, False, str(error))
    if run.error:
        return _Finding(name, False, f"A trial cell failed: {run.error.message}")
    limits = _SOFT_LIMITS.format(_CGROUPS_NEEDED[name]) if soft_limits else "All limits are hard."
    return _Finding(name, True, f"It ran a cell. {limits}", soft_limits)
