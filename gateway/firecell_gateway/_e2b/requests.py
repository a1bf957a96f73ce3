"""The requests of E2B's control plane about sandboxes."""

import datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

from msgspec import Meta, field

from firecell._errors import InvalidRequest
from firecell._models.sandboxes import MAX_TTL_S, OnExpiry
from firecell_gateway._e2b.network import NetworkOptions
from firecell_gateway._e2b.options import E2bModel, PagedQuery, refuse_if

_Seconds = Annotated[float, Meta(ge=0, le=MAX_TTL_S)]


class _AutoResume(E2bModel):
    enabled: bool = False


class _Sized(E2bModel):
    cpu_count: float | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")

    @property
    def has_size(self) -> bool:
        return self.cpu_count is not None or self.memory_mb is not None


class NewSandbox(_Sized):
    template_id: str = field(default="base", name="templateID")
    timeout: _Seconds | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    network: NetworkOptions | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: _AutoResume | None = None
    # As with E2B today, a sandbox always takes its token.
    secure: bool | None = None
    paused_retention_seconds: int | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None

    def check(self) -> None:
        refuse_if(self.mcp is not None, "`mcp`", "start the MCP server as a command, or use `firecell mcp`")
        refuse_if(self.iam, "`iam`", "the operator's `upstreams` add credentials")
        refuse_if(self.volume_mounts, "volumes", "upload the files, or start from a snapshot that has them")
        has_retention = self.paused_retention_seconds is not None
        refuse_if(has_retention, "`pausedRetentionSeconds`", "kill the sandbox when it is done with")
        if self.network:
            self.network.check_ingress()

    def on_expiry(self) -> OnExpiry:
        return "destroy" if not self.auto_pause else "pause_files" if self.auto_pause_memory is False else "pause"


class Connect(_Sized):
    timeout: _Seconds | None = None
    memory: bool | None = None

    def check(self) -> None:
        refuse_if(self.memory is False, "a resume without memory", "pause with `keep_memory` off instead")
        refuse_if(self.has_size, "resizing", "a sandbox keeps the limits that it was made with")


class Timeout(E2bModel):
    timeout: _Seconds


class Pause(E2bModel):
    memory: bool | None = None
    # A pause always needs the agent's answer.
    require_healthy_guest: bool | None = None


class Fork(E2bModel):
    count: int = 1
    timeout: _Seconds | None = None


class MetricsQuery(E2bModel):
    start: float = 0
    end: float = float("inf")


class SandboxQuery(PagedQuery):
    state: str = "running,paused"
    metadata: str = ""
    template: str | None = None
    started_after: Annotated[datetime.datetime, Meta(tz=True)] | None = None

    def states(self) -> set[str]:
        if unknown := (states := set(self.state.split(","))) - {"running", "paused"}:
            raise InvalidRequest(f"`state` is running or paused, and not {min(unknown)[:100]!r}")
        return states

    def wanted_metadata(self) -> dict[str, str]:
        return {unquote(name): unquote(value) for name, value in parse_qsl(self.metadata, keep_blank_values=True)}
