"""`[capacity]`: how much all sandboxes together may take."""

from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class CapacityConfig(Section, kw_only=True, frozen=True):
    """`sandboxes` counts paused ones too. `memory_mb` bounds the sum of the running ones' limits."""

    sandboxes: _Count = 1000
    running: _Count | None = None
    memory_mb: Annotated[int, Meta(ge=128, le=2**30)] | None = None
    min_free_mb: Annotated[int, Meta(ge=0, le=2**30)] = 256
    wait: Annotated[float, Meta(ge=0, le=60)] = 2.0
