"""`[snapshots]`: when unnamed checkpoints of ended sandboxes make way under the quota, and when they are deleted."""

from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section


class SnapshotsSection(Section, kw_only=True, frozen=True):
    unused_after: Annotated[float, Meta(ge=0)] = 24 * 3600
    delete_after: Annotated[float, Meta(gt=0)] = 30 * 24 * 3600
