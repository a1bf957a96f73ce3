"""`[network]`: the most that a sandbox's policy may open."""

import ipaddress
from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section
from firecell._models.network import check_each
from firecell._network.rules import parse_rule, parse_target


class NetworkSettings(Section, kw_only=True, frozen=True):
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
