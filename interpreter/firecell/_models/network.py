"""A sandbox's network policy, and the record of the hosts that it contacted."""

from collections.abc import Callable, Iterable
from typing import Annotated

from msgspec import Meta, Struct

from firecell._models.network_rules import parse_rule, parse_target

# It becomes part of a variable's name.
EndpointName = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{0,39}$(?!\n)")]

MAX_RULES = 256
_RULES = "HOST, *.DOMAIN or *, each with :PORT or :* if not for ports 80 and 443."


class Network(Struct, kw_only=True, frozen=True):
    """A sandbox's policy. `forwards` maps names to HOST:PORT. `upstreams` names some of the operator's."""

    allow: list[str] = []
    forwards: dict[str, str] = {}
    upstreams: list[str] = []


class RequestedNetwork(Network, kw_only=True, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """All that a sandbox may reach. `forwards` maps names to HOST:PORT. `upstreams` names some of the operator's."""

    allow: Annotated[list[str], Meta(max_length=MAX_RULES, description=_RULES)] = []
    forwards: Annotated[dict[EndpointName, str], Meta(max_length=16)] = {}
    upstreams: Annotated[list[EndpointName], Meta(max_length=64)] = []

    def __post_init__(self) -> None:
        check_each("allow", self.allow, parse_rule)
        check_each("forwards", self.forwards.values(), parse_target)

    @classmethod
    def of(cls, policy: Network) -> "RequestedNetwork":
        return cls(allow=policy.allow, forwards=policy.forwards, upstreams=policy.upstreams)

    def policy(self) -> Network:
        return Network(allow=self.allow, forwards=self.forwards, upstreams=self.upstreams)


class Contact(Struct, kw_only=True):
    """The traffic to one host and port, as the host's proxy saw it.

    `outcome` is allowed, refused or failed. `upstream` names one of the operator's.
    """

    host: str
    port: int
    outcome: str
    connections: int = 1
    bytes_sent: int = 0
    bytes_received: int = 0
    reason: str | None = None
    upstream: str | None = None


def check_each(key: str, texts: Iterable[str], parse: Callable[[str], object]) -> None:
    for text in texts:
        try:
            parse(text)
        except ValueError as error:
            raise ValueError(f"{text[:100]!r} in `{key}` is not valid: {error}") from None
