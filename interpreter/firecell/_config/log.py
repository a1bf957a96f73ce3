"""`[log]`: what a gateway writes to standard error."""

from typing import Literal

from firecell._config.section import Section


class LogSection(Section, kw_only=True, frozen=True):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
