"""`[ports]`: the way in to servers that run in sandboxes."""

import re
from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section


class PortsSection(Section, kw_only=True, frozen=True):
    enabled: bool = True
    origin: str | None = None
    connections_per_sandbox: Annotated[int, Meta(ge=1, le=256)] = 128

    def __post_init__(self) -> None:
        if self.origin is not None and not re.fullmatch(r"https?://\*(\.[a-z0-9-]+)+(:[0-9]{1,5})?", self.origin):
            raise ValueError("`origin` is a wildcard in lower case, with no path, such as https://*.preview.example")
