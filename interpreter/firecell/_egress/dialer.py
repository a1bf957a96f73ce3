"""Resolve names, and connect to addresses."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import ssl
from concurrent.futures import Executor

from firecell._http.streams import ByteStream, SocketStream
from firecell._models.network_rules import Address, Target, address_of, unmapped

# A look-up cannot be cancelled, so slow names must not let one sandbox take every thread.
_LOOKUPS_AT_ONCE = 4


class Dialer:
    """One sandbox's access to the host's resolver and sockets. The caller holds the deadlines."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def resolve(self, target: Target) -> list[Address]:
        if address := address_of(target.host):
            return [address]
        await self._lookups.acquire()
        lookup = asyncio.get_running_loop().run_in_executor(self._threads, _look_up, target)
        lookup.add_done_callback(lambda _: self._lookups.release())
        return await asyncio.shield(lookup)

    def is_host_address(self, address: Address) -> bool:
        """Say whether the address is the host's own: the route to such a one starts at it. Nothing is sent."""
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))
            starts_there = ipaddress.ip_address(probe.getsockname()[0]) == address
        return starts_there or (address.version == 4 and _can_send_from(address))

    async def connect(self, address: Address, target: Target, tls: ssl.SSLContext | None) -> ByteStream:
        name = target.host if tls else None
        return SocketStream(*await asyncio.open_connection(str(address), target.port, ssl=tls, server_hostname=name))


def _can_send_from(address: Address) -> bool:
    """Detect a secondary IPv4 address, whose route starts at the primary. With `ip_nonlocal_bind`, any can be bound."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((str(address), 0))
            probe.connect((str(address), 9))
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EINVAL):
                return False
            raise
    return True


def _look_up(target: Target) -> list[Address]:
    with contextlib.suppress(OSError):
        answers = socket.getaddrinfo(target.host.encode(), target.port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(unmapped(ipaddress.ip_address(answer[4][0])) for answer in answers))
    return []
