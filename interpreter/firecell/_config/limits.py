"""`[limits]`: what a sandbox gets unless it asks, and the most that it may ask for."""

import dataclasses
import math
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import asdict

from firecell._config.section import Section
from firecell._errors import InvalidRequest
from firecell._models.executions import DEFAULT_TIMEOUT_S, Timeout
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits, RequestedLimits, Ttl

_TEN_YEARS_S = 3650 * 86_400
_LIMIT_NAMES = (*Limits.__struct_fields__, "timeout", "ttl", "lifetime")


class Defaults(RequestedLimits, kw_only=True, frozen=True):
    timeout: Timeout | None = None
    ttl: Ttl | None = None


class Ceilings(Defaults, kw_only=True, frozen=True):
    """The most that may be asked for. `lifetime` bounds a sandbox's running time, however often its ttl is renewed."""

    lifetime: Annotated[float, Meta(gt=0, le=_TEN_YEARS_S)] | None = None


class LimitsConfig(Section, kw_only=True, frozen=True):
    require_hard: bool = False
    allow_root: bool | None = None
    default: Defaults = field(default_factory=Defaults)
    max: Ceilings = field(default_factory=Ceilings)

    def __post_init__(self) -> None:
        if excess := self._excess(_given(self.default)):
            name, value, key, ceiling = excess
            raise ValueError(f"`limits.default.{name}` is {value:.10g}, which is above `{key}`, {ceiling:.10g}")

    def ceilings(self) -> dict[str, int | float]:
        return _given(self.max)

    def check(self, **asked: float | None) -> None:
        self._refuse_excess(asked, "the request's")

    def why_no_root(self) -> str | None:
        if self.allow_root is None and self.require_hard:
            return "root makes some limits soft, so the operator's `limits.require_hard` needs `limits.allow_root` too"
        return "the operator's `limits.allow_root` is false" if self.allow_root is False else None

    def check_root(self, is_wanted: bool | None) -> None:
        if is_wanted and (reason := self.why_no_root()):
            raise InvalidRequest(f"a sandbox cannot have `root` here: {reason}")

    def spec_for(
        self, asked: Limits, root: bool = False, offers_disk: bool = False, host_mb: float = math.inf
    ) -> MachineSpec:
        """Fill in the defaults. A requested limit above its ceiling is refused, and a default one is lowered.

        If the backend `offers_disk`, files that could take over half of the memory get one. A `disk_mb` that comes
        without a `memory_mb` raises that to twice as much, unless there is a disk and the host has only `host_mb`.
        """
        self.check(**asdict(asked))
        chosen = {name: getattr(asked, name) or getattr(self.default, name) for name in Limits.__struct_fields__}
        most_mb, disk_mb = self.max.memory_mb or math.inf, chosen["disk_mb"] or 0
        memory_mb = min(MachineSpec.of(Limits(**chosen)).memory_mb, most_mb)
        has_disk = offers_disk and disk_mb > memory_mb // 2
        if not (root or asked.memory_mb or (self.default.memory_mb and not asked.disk_mb)):
            raised_mb = min(max(memory_mb, 2 * disk_mb), most_mb)
            memory_mb = memory_mb if has_disk and raised_mb > host_mb else raised_mb
        chosen["memory_mb"] = memory_mb
        return self._lowered(MachineSpec.of(Limits(**chosen), has_disk, root))

    def spec_for_saved(self, saved: MachineSpec) -> MachineSpec:
        """Apply the current ceilings to a saved spec.

        The saved state may not fit in less, so a limit above its ceiling is refused, and only what had no limit gets
        one.
        """
        self.check_root(saved.root)
        self._refuse_excess(saved.limits(), "the saved state's")
        return self._lowered(saved)

    def timeout_for(self, asked_s: float | None) -> float:
        return min(asked_s or self.default.timeout or DEFAULT_TIMEOUT_S, self.max.timeout or float("inf"))

    def ttl_for(self, wanted_s: float | None) -> float | None:
        return _least(wanted_s, self.max.ttl)

    def _lowered(self, spec: MachineSpec) -> MachineSpec:
        held: dict[str, Any] = {name: _least(value, getattr(self.max, name)) for name, value in spec.limits().items()}
        return dataclasses.replace(spec, **held)

    def _refuse_excess(self, asked: dict[str, Any], whose: str) -> None:
        if excess := self._excess(asked):
            name, value, key, ceiling = excess
            raise InvalidRequest(f"{whose} `{name}` is {value:.10g}, and the operator's `{key}` is {ceiling:.10g}")

    def _excess(self, asked: dict[str, Any]) -> tuple[str, float, str, float] | None:
        for name, value in asked.items():
            for bound in ("ttl", "lifetime") if name == "ttl" else (name,):
                if value and (ceiling := getattr(self.max, bound)) and value > ceiling:
                    return name, value, f"limits.max.{bound}", ceiling
        return None


def soft_limits_of(spec: MachineSpec, backends: list[str]) -> list[str]:
    """Add to a backend's soft limits those that only the guest holds, if its code can become root."""
    return [*backends, "processes", "open_files"] if spec.root else backends


def hard_limits(soft_limits: list[str]) -> list[str]:
    return [name for name in _LIMIT_NAMES if name not in soft_limits]


def _given(limits: Limits) -> dict[str, Any]:
    return {name: value for name, value in asdict(limits).items() if value is not None}


def _least(*values: float | None) -> float | None:
    return min((value for value in values if value is not None), default=None)
