"""The host's bound on a sandbox, gVisor included."""

import dataclasses

from firecell._backends.cgroups import Cgroup
from firecell._models.machines import MachineSpec

# For gVisor, the warm interpreter, and what a cell takes between two looks of the agent, which holds the limit itself.
_OWN_MEMORY_MB, _OWN_MEMORY_SHARE = 512, 8


def bound_mb(limit_mb: int) -> int:
    return limit_mb + limit_mb // _OWN_MEMORY_SHARE + _OWN_MEMORY_MB


def bound(group: Cgroup, spec: MachineSpec) -> None:
    group.limit(dataclasses.replace(spec, memory_mb=bound_mb(spec.memory_mb)))
    group.kill_all_on_oom()
