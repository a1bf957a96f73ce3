"""Hosts, ports and the rules that match them. Hosts are normalised, so rules can be compared as text."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from firecell._models.ports import parse_port

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

WEB_PORTS = frozenset({80, 443})

_MAX_NAME_CHARS = 253
_MAX_TEXT_CHARS = 300
_HOST_AND_PORT = re.compile(r"(\[[^\[\]]*\]|[^:\[\]]*)(?::([^:]*))?")
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
# A resolver takes a name that ends so for an address: 2130706433, 0x7f.1 and 0177.0.0.1 are all 127.0.0.1.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


class Target(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.url_host}:{self.port}"

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host


class Rule(NamedTuple):
    """A set of hosts and ports. `pattern` is a host, `*.` and a domain, or `*`. `ports` is None for all."""

    pattern: str
    ports: frozenset[int] | None

    @property
    def only_target(self) -> Target | None:
        """The one host and port that the rule matches, or None if it matches more."""
        if self.ports and len(self.ports) == 1 and not self.pattern.startswith("*"):
            return Target(self.pattern, min(self.ports))
        return None

    def includes(self, pattern: str) -> bool:
        """Return whether the rule matches every host that `pattern` does, on some port."""
        return self.pattern in ("*", pattern) or (self.pattern.startswith("*.") and pattern.endswith(self.pattern[1:]))

    def texts(self) -> list[str]:
        host = Target(self.pattern, 0).url_host
        if self.ports == WEB_PORTS:
            return [host]
        return [f"{host}:{port}" for port in (sorted(self.ports) if self.ports else ["*"])]


def rule_for(target: Target) -> Rule:
    return Rule(target.host, frozenset({target.port}))


def is_covered(rule: Rule, rules: Iterable[Rule]) -> bool:
    """Return whether `rules` match every host and port that `rule` does."""
    ports = [one.ports for one in rules if one.includes(rule.pattern)]
    return None in ports or (rule.ports is not None and rule.ports <= {port for some in ports for port in some or ()})


def parse_rule(text: str) -> Rule:
    """Parse a rule such as `*.example.com:443`. Like the two parsers below, it raises ValueError with the cause."""
    host, port = _split(text)
    ports = WEB_PORTS if port is None else None if port == "*" else frozenset({parse_port(port)})
    if host == "*":
        return Rule(host, ports)
    if not host.startswith("*."):
        return Rule(parse_host(host), ports)
    if address_of(domain := parse_host(host[2:])):
        raise ValueError("a wildcard stands before a domain, not an address")
    return Rule(f"*.{domain}", ports)


def parse_target(text: str, default_port: int | None = None) -> Target:
    host, port = _split(text)
    if port is not None:
        return Target(parse_host(host), parse_port(port))
    if default_port is None:
        raise ValueError("it needs a port, as in HOST:PORT")
    return Target(parse_host(host), default_port)


def parse_host(text: str) -> str:
    if text.startswith("["):
        if "%" in text:
            raise ValueError("an IPv6 address takes no zone")
        return str(unmapped(ipaddress.IPv6Address(text[1:-1])))
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > _MAX_NAME_CHARS or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("a host is a name such as example.com, or an address")
    if _NUMBER.fullmatch(labels[-1]) and not address_of(name):
        raise ValueError("an IPv4 address is four decimal numbers, with no leading zeros")
    return name


def address_of(host: str) -> Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def unmapped(address: Address) -> Address:
    return (address.ipv4_mapped if isinstance(address, ipaddress.IPv6Address) else None) or address


def _split(text: str) -> tuple[str, str | None]:
    if len(text) > _MAX_TEXT_CHARS or "/" in text or not (parts := _HOST_AND_PORT.fullmatch(text)):
        raise ValueError("write HOST or HOST:PORT, with no scheme or path, and an IPv6 address in brackets")
    return parts[1], parts[2]


def _to_ascii(name: str) -> str:
    # Python's own codec is IDNA 2003, which takes straße.de for strasse.de. Clients use this library.
    import idna

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError:
        raise ValueError("it is not a valid international name") from None
