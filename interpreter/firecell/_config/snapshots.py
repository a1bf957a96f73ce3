"""`[snapshots]`: which checkpoints may make way when the quota is reached."""

from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section


class SnapshotsSection(Section, kw_only=True, frozen=True):
    unused_after: Annotated[float, Meta(ge=0)] = 24 * 3600
