"""The addresses that no sandbox of a cluster reaches, whatever its policy and the operator's settings say."""

import asyncio
import contextlib
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from firecell._cluster.rpc import ray_nodes
from firecell._config.gateway import ClusterConfig
from firecell._models.network_rules import Address, Target, unmapped
from firecell._util.periodic import repeat

_POLL_S = 5.0
_POSTGRESQL_PORT = "5432"


class ClusterAddresses:
    """The addresses of Ray's nodes, the database and the bucket.

    Ray picks its ports as it goes, so all of a node's are closed. An address that was once closed stays so.
    """

    def __init__(self, settings: ClusterConfig, ray_address: str) -> None:
        head = urlsplit(f"//{ray_address}")
        self._services = {*_services_of(settings), *([(head.hostname, head.port)] if head.hostname else [])}
        self._nodes: set[Address] = set()
        self._endpoints: set[tuple[Address, int | None]] = set()

    def includes(self, target: Target, address: Address, is_the_hosts: bool) -> bool:
        address = unmapped(address)
        return (
            is_the_hosts
            or address.is_loopback
            or address.is_unspecified
            or address in self._nodes
            or (address, target.port) in self._endpoints
            # A bucket can be named before its server's name.
            or any(f".{target.host}".endswith(f".{host}") and target.port == port for host, port in self._services)
        )

    async def refresh(self) -> None:
        for host in {node["NodeManagerAddress"] for node in await ray_nodes() if node["Alive"]}:
            self._nodes.update(await _addresses_of(host))
        for host, port in self._services:
            self._endpoints.update((address, port) for address in await _addresses_of(host))

    async def watch(self) -> None:
        await repeat(self.refresh, _POLL_S, "list the addresses of Ray's nodes")


def _services_of(settings: ClusterConfig) -> list[tuple[str, int | None]]:
    services: list[tuple[str, int | None]] = []
    if settings.database:
        from psycopg.conninfo import conninfo_to_dict

        parts = conninfo_to_dict(settings.database)

        def listed(name: str) -> list[str]:
            return str(parts.get(name) or os.environ.get(f"PG{name.upper()}", "")).split(",")

        hosts = [host.lower() for host in listed("host") + listed("hostaddr") if host and host[0] not in "/@"]
        services += [(host, int(port or _POSTGRESQL_PORT)) for host in hosts for port in listed("port")]
    if settings.s3:
        endpoint = urlsplit(settings.s3.endpoint or "")
        if endpoint.hostname:
            services.append((endpoint.hostname, endpoint.port or (443 if endpoint.scheme == "https" else 80)))
    return services


async def _addresses_of(host: str) -> list[Address]:
    with contextlib.suppress(ValueError):
        return [unmapped(ipaddress.ip_address(host))]
    with contextlib.suppress(OSError):
        answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [unmapped(ipaddress.ip_address(answer[4][0])) for answer in answers]
    return []
