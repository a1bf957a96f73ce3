"""Translate E2B's network rules to a policy and back. Its open internet is all that the operator permits."""

import ipaddress
import re
from typing import Any

from msgspec import field

from firecell._errors import InvalidRequest
from firecell._manager.view import CallerView
from firecell._models.network import MAX_RULES, Network, RequestedNetwork
from firecell._models.network_rules import Target, parse_rule
from firecell._models.parsing import build_request
from firecell_gateway._e2b.options import E2bModel, refuse_if

ALL_TRAFFIC = "0.0.0.0/0"

_HOST_MASK = re.compile(r"(?:[A-Za-z0-9._:\[\]-]|\$\{PORT\}){1,255}")


class Egress(E2bModel):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    dns_servers: list[str] | None = None
    rules: dict[str, Any] | None = None
    egress_proxy: Any = None


class NetworkUpdate(Egress):
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")


class NetworkOptions(Egress):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = None
    https_ports: list[int] | None = None

    def check_ingress(self) -> None:
        if self.mask_request_host and not _HOST_MASK.fullmatch(self.mask_request_host):
            raise InvalidRequest("`maskRequestHost` is a host name, with or without a port, and may hold `${PORT}`")
        refuse_if(self.https_ports, "`httpsPorts`", "serve plain HTTP, since the gateway does the TLS")
        refuse_if(self.expose_localhost_ports is False, "`exposeLocalhostPorts: false`", "a sandbox has only loopback")


def is_restricted(egress: Egress, has_internet: bool | None) -> bool:
    return has_internet is False or bool(egress.allow_out or egress.deny_out)


def policy_for(view: CallerView, egress: Egress, has_internet: bool | None) -> RequestedNetwork:
    refuse_if(egress.rules, "`rules` that add headers", "the operator's `upstreams` add credentials")
    refuse_if(egress.egress_proxy, "`egressProxy`", "all traffic leaves by the gateway's own proxy")
    refuse_if(egress.dns_servers, "`dnsServers`", "the gateway looks names up, and a sandbox has no DNS")
    allowed, denied = egress.allow_out or [], egress.deny_out or []
    if len(allowed) + len(denied) > MAX_RULES:
        raise InvalidRequest(f"`allowOut` and `denyOut` have at most {MAX_RULES} entries together")
    ranges = [_range_in_denial(text) for text in denied]
    is_closed = has_internet is False or any(one.prefixlen == 0 and one.version == 4 for one in ranges)
    for one in () if is_closed else ranges:
        # Private addresses are closed already.
        refuse_if(
            not one.is_private or one.prefixlen < 7,
            f"denying {one} alone",
            "deny all traffic, and allow what is needed",
        )
    rules = [
        *(() if is_closed else view.permitted_rules("*")),
        *(rule for text in allowed for rule in _rules(view, text)),
    ]
    return build_request(RequestedNetwork, allow=list(dict.fromkeys(rules)))


def describe(view: CallerView, policy: Network) -> dict[str, Any]:
    everything = view.permitted_rules("*")
    if everything and set(everything) <= set(policy.allow):
        return {"allowInternetAccess": True, "network": {}}
    hosts = [text.removesuffix(":*") for text in policy.allow]
    return {"allowInternetAccess": False, "network": {"allowOut": hosts, "denyOut": [ALL_TRAFFIC]}}


def _range_in_denial(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise InvalidRequest(f"{text[:100]!r} in `denyOut` is no address and no range of them") from None


def _rules(view: CallerView, text: str) -> list[str]:
    """Translate an `allowOut` entry. If the operator permits none of it, it is kept, to be refused with the reason."""
    try:
        addresses = ipaddress.ip_network(text, strict=False)
    except ValueError:
        host = text
    else:
        if addresses.prefixlen == 0:
            return view.permitted_rules("*")
        refuse_if(addresses.num_addresses > 1, f"allowing the range {text}", "name its hosts or addresses")
        host = Target(str(addresses.network_address), 0).url_host
    try:
        pattern = parse_rule(f"{host}:*").pattern
    except ValueError:
        # It has a port, as firecell's own rules may, or else it is not valid.
        return [host]
    return view.permitted_rules(pattern) or [host]
