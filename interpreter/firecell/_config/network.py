"""`[network]` and `[ports]`: traffic out of sandboxes, and into the servers that run in them."""

import ipaddress
import re
from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section
from firecell._models.network import check_each
from firecell._models.network_rules import parse_rule, parse_target


class PortsConfig(Section, kw_only=True, frozen=True):
    enabled: bool = True
    origin: str | None = None
    connections_per_sandbox: Annotated[int, Meta(ge=1, le=256)] = 128

    def __post_init__(self) -> None:
        if self.origin is not None and not re.fullmatch(r"https?://\*(\.[a-z0-9-]+)+(:[0-9]{1,5})?", self.origin):
            raise ValueError("`origin` is a wildcard in lower case, with no path, such as https://*.preview.example")


class NetworkConfig(Section, kw_only=True, frozen=True):
    """The most that a sandbox's policy may open."""

    permit: tuple[str, ...] = ("*:*",)
    allow_private: tuple[str, ...] = ()
    private_ranges: tuple[str, ...] = ()
    connections_per_sandbox: Annotated[int, Meta(ge=1, le=256)] = 64
    connections_per_second: Annotated[float, Meta(ge=1, le=100_000)] = 200
    connections: Annotated[int, Meta(ge=1)] = 2048

    def __post_init__(self) -> None:
        check_each("permit", self.permit, parse_rule)
        check_each("allow_private", self.allow_private, parse_target)
        check_each("private_ranges", self.private_ranges, ipaddress.ip_network)
