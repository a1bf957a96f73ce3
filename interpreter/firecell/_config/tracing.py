"""The table `[tracing]`."""

from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section


class TracingConfig(Section, kw_only=True, frozen=True):
    endpoint: Annotated[str, Meta(pattern=r"^https?://\S+$")] | None = None
    service_name: str = "firecell"
