"""What a sandbox's network policy and the operator's settings allow together. Nothing here does I/O."""

import ipaddress
from collections.abc import Callable

from firecell._config import Config
from firecell._config.upstreams import Upstream
from firecell._egress.addresses import AddressScope, scope_of
from firecell._egress.errors import EgressRefused
from firecell._errors import NetworkNotPermitted
from firecell._models.network import MAX_RULES, Network
from firecell._models.network_rules import (
    WEB_PORTS,
    Address,
    Rule,
    Target,
    address_of,
    is_covered,
    parse_rule,
    parse_target,
    rule_for,
)


class OperatorPolicy:
    """The most that the operator lets any sandbox reach."""

    def __init__(self, config: Config) -> None:
        self._rules = [parse_rule(text) for text in config.network.permit]
        self._ranges = [ipaddress.ip_network(text) for text in config.network.private_ranges]
        self._upstreams = {upstream.name: upstream for upstream in config.upstreams}
        self.private = {parse_target(text) for text in config.network.allow_private}
        # No policy opens these. It takes the arguments of `check_address`.
        self.is_cluster_address: Callable[[Target, Address, bool], bool] = lambda *_: False

    def scope_of(self, address: Address) -> AddressScope:
        return scope_of(address, self._ranges)

    def is_private(self, host: str) -> bool:
        """Say whether a host is private, as far as can be told without a look-up."""
        address = address_of(host)
        return self.scope_of(address) is not AddressScope.PUBLIC if address else f".{host}".endswith(".localhost")

    def permits(self, rule: Rule) -> bool:
        return rule.only_target in self.private or (not self.is_private(rule.pattern) and is_covered(rule, self._rules))

    def permitted_rules(self, pattern: str) -> list[str]:
        """Narrow the operator's rules to the hosts that `pattern` matches. A private one opens only by its own name."""
        texts = [str(target) for target in sorted(self.private) if target.host == pattern]
        for rule in self._rules:
            if rule.includes(pattern):
                texts += Rule(pattern, rule.ports).texts()
            elif Rule(pattern, None).includes(rule.pattern) and rule.only_target not in self.private:
                texts += rule.texts()
        return [text for text in dict.fromkeys(texts) if self.permits(parse_rule(text))]

    def upstream(self, name: str, tenant: str) -> Upstream | None:
        upstream = self._upstreams.get(name)
        return upstream if upstream and (upstream.tenants is None or tenant in upstream.tenants) else None

    def check(self, network: Network, tenant: str) -> None:
        """Raise NetworkNotPermitted if a requested policy goes beyond the operator's."""
        for text in _rule_texts(network):
            if self.permits(rule := parse_rule(text)):
                continue
            if not self.is_private(rule.pattern):
                raise NetworkNotPermitted(f"{text!r} is not within the operator's `network.permit`")
            needed = rule.only_target or f"{Target(rule.pattern, 0).url_host}:PORT"
            raise NetworkNotPermitted(f"{text!r} is a private address: {_private_remedy(needed)}")
        for name in network.upstreams:
            if not self.upstream(name, tenant):
                known = ", ".join(one for one in self._upstreams if self.upstream(one, tenant)) or "none"
                raise NetworkNotPermitted(f"the operator offers no upstream {name!r}; on offer: {known}")


class EgressPolicy:
    """One sandbox's policy. Each check asks the operator's again, since a restarted gateway may permit less."""

    def __init__(self, network: Network, operator: OperatorPolicy, tenant: str) -> None:
        self.network = network
        self._operator = operator
        self._tenant = tenant
        self._rules = [parse_rule(text) for text in _rule_texts(network)]
        self._named = {rule.only_target for rule in self._rules}

    def names_host(self, host: str) -> bool:
        """Say whether a rule names one port of this host, or of a name under it."""
        return any(target and f".{target.host}".endswith(f".{host}") for target in self._named)

    def check_target(self, target: Target) -> None:
        """Check a host and a port. Call it before any look-up, since a name alone can carry data out."""
        if self._operator.is_private(target.host):
            if not self._opens_private(target):
                own = ". No server in the sandbox has that port" if is_loopback(target.host) else ""
                raise EgressRefused(f"{target} is a private address: {_private_remedy(target)}{own}")
        elif not self._operator.permits(rule_for(target)):
            raise EgressRefused(f"{target} is not allowed, and is not within the operator's network.permit")
        elif not is_covered(rule_for(target), self._rules):
            rule = target.url_host if target.port in WEB_PORTS else target
            raise EgressRefused(f'{target} is not allowed: ask for "{rule}" in network.allow')

    def check_address(self, target: Target, address: Address, is_host_address: bool = False) -> None:
        """Check an address that `target` resolved to. The host's own are private even if they are routable."""
        if self._operator.is_cluster_address(target, address, is_host_address):
            raise EgressRefused(f"{target} leads to the cluster's own machines, which no policy opens")
        scope = self._operator.scope_of(address)
        is_public = scope is AddressScope.PUBLIC and not is_host_address
        if is_public or self._opens_private(Target(str(address), target.port)):
            return
        if scope is AddressScope.LINK_LOCAL:
            raise EgressRefused(f"{target} leads to a link-local address, which no name opens")
        if not self._opens_private(target):
            raise EgressRefused(f"{target} leads to a private address: {_private_remedy(target)}")

    def forward(self, name: str) -> Target:
        if name not in self.network.forwards:
            raise EgressRefused(f'there is no forward "{name}" in network.forwards')
        return parse_target(self.network.forwards[name])

    def upstream(self, name: str) -> Upstream:
        if name not in self.network.upstreams:
            raise EgressRefused(f'this upstream is not allowed: ask for "{name}" in network.upstreams')
        if not (upstream := self._operator.upstream(name, self._tenant)):
            raise EgressRefused(f'the operator no longer offers the upstream "{name}"')
        return upstream

    def check_includes(self, other: Network, whose: str) -> None:
        """Raise NetworkNotPermitted if `other` allows more than this policy."""
        beyond = [text for text in _rule_texts(other) if not self._includes(text)]
        beyond += [name for name in other.upstreams if name not in self.network.upstreams]
        if beyond:
            raise NetworkNotPermitted(f"{beyond[0]!r} is beyond the network policy of {whose}")

    def intersection(self, other: Network) -> Network:
        """Return what both policies allow, less any rules that only partly overlap."""
        theirs = EgressPolicy(other, self._operator, self._tenant)
        kept = [text for text in other.allow if self._includes(text)]
        kept_rules = [parse_rule(text) for text in kept]
        narrower = [text for text in self.network.allow if not is_covered(parse_rule(text), kept_rules)]
        return Network(
            allow=[*kept, *filter(theirs._includes, narrower)][:MAX_RULES],
            forwards={name: text for name, text in other.forwards.items() if self._includes(text)},
            upstreams=[name for name in other.upstreams if name in self.network.upstreams],
        )

    def _includes(self, text: str) -> bool:
        """Say whether this policy allows all that a rule does.

        A wildcard matches a private address, but naming that address opens more than the wildcard does.
        """
        rule = parse_rule(text)
        if rule.only_target in self._operator.private:
            return rule.only_target in self._named
        return is_covered(rule, self._rules)

    def _opens_private(self, target: Target) -> bool:
        return target in self._named and target in self._operator.private


def _rule_texts(network: Network) -> list[str]:
    return [*network.allow, *network.forwards.values()]


def is_loopback(host: str) -> bool:
    address = address_of(host)
    return address.is_loopback or address.is_unspecified if address else host == "localhost"


def _private_remedy(target: object) -> str:
    return f'it needs "{target}" in network.allow, and the operator\'s --allow-private {target}'
