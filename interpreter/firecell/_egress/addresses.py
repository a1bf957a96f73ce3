"""Classify addresses as public or not. `ipaddress.is_global` differs between patch releases of Python."""

import enum
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_network

from firecell._models.network_rules import Address, unmapped

Range = IPv4Network | IPv6Network


class AddressScope(enum.Enum):
    PUBLIC = enum.auto()
    PRIVATE = enum.auto()
    # Where clouds serve a machine's credentials.
    LINK_LOCAL = enum.auto()


def _ranges(text: str) -> list[Range]:
    return [ip_network(one) for one in text.split()]


# With the metadata services that lie elsewhere: Azure's, Alibaba's and, on IPv6, Amazon's and Google's.
_LINK_LOCAL = _ranges("169.254.0.0/16 fe80::/10 168.63.129.16 100.100.100.200 fd00:ec2::/32 fd20:ce::254")
# 2001::/23 holds Teredo and 2002::/16 is 6to4. Both lead to an IPv4 address of the sender's choice.
_PRIVATE = _ranges("""
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
    2001::/23 2001:db8::/32 2002::/16 3fff::/20
""")
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


def scope_of(address: Address, also_private: Iterable[Range] = ()) -> AddressScope:
    # On a host with IPv6 alone, every IPv4 site resolves to one of NAT64's.
    address = IPv4Address(int(address) & 0xFFFF_FFFF) if address in _NAT64 else unmapped(address)
    if any(address in one for one in _LINK_LOCAL):
        return AddressScope.LINK_LOCAL
    if any(address in one for one in (*_PRIVATE, *also_private)):
        return AddressScope.PRIVATE
    return AddressScope.PUBLIC if address.version == 4 or address in _GLOBAL_UNICAST else AddressScope.PRIVATE
