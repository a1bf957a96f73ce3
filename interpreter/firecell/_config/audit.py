"""The table `[audit]`."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section


class AuditConfig(Section, kw_only=True, frozen=True):
    enabled: bool = True
    path: Path | None = None
    max_age_days: Annotated[float, Meta(gt=0, le=36_500)] = 30
    max_size_mb: Annotated[int, Meta(ge=1, le=2**20)] = 512
    required: bool = False

    def __post_init__(self) -> None:
        if self.required and not self.enabled:
            raise ValueError("a trail that is `required` must be `enabled`")
