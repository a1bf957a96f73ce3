"""The host's proxy between a scripted guest and a scripted server. Names and addresses here never meet a socket."""

import asyncio
import ipaddress
import os
from unittest import mock

from firecell._config import Config
from firecell._config.upstreams import Upstream
from firecell._egress.connection import EgressConnection
from firecell._egress.contacts import ContactCounter
from firecell._egress.policy import EgressPolicy, OperatorPolicy
from firecell._models.network import Network

PUBLIC = "9.9.9.9"
CREDENTIAL = b"sk-live/AbC+123xyz"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

with mock.patch.dict(os.environ, KEY=CREDENTIAL.decode()):
    API = Upstream(
        name="api", url="http://api.test/v1", methods=("GET", "POST"), paths=("/items/**",), credential_env="KEY"
    )
POLICY = EgressPolicy(Network(allow=["a.test"], upstreams=["api"]), OperatorPolicy(Config(upstreams=(API,))), "default")


class ScriptedStream:
    """A stream that gives its data in pieces once `may_begin` is set, and ends once `may_end` is."""

    def __init__(self, data, piece_bytes, may_begin, may_end):
        self.heard = bytearray()
        self.has_said_all = asyncio.Event()
        self.has_heard_the_end = False
        self._pieces = [data[start : start + piece_bytes] for start in range(0, len(data), piece_bytes)][::-1]
        self._may_begin, self._may_end = may_begin, may_end

    async def read(self):
        if self._may_begin:
            await self._may_begin.wait()
        if self._pieces:
            return self._pieces.pop()
        self.has_said_all.set()
        if self._may_end:
            await self._may_end.wait()
        return b""

    async def write(self, data):
        self.heard += data

    async def write_eof(self):
        self.has_heard_the_end = True
        if self._may_end:
            self._may_end.set()

    def close(self):
        pass


class Exchange:
    """One connection through the proxy. It stands in for the dialer, and records the outcome."""

    def __init__(self, answers, own):
        self.looked_up, self.dialled = [], []
        self._answers, self._own = answers, own

    async def run(self, request, reply, policy, piece_bytes):
        self._guest_may_end = asyncio.Event()
        self._guest_may_end.set()
        guest = ScriptedStream(request, piece_bytes, None, self._guest_may_end)
        self._server = ScriptedStream(reply, piece_bytes, guest.has_said_all, None)
        contacts = ContactCounter(print)
        contacts.begin()
        await EgressConnection(guest, lambda: policy, contacts, self).serve(None)
        self.to_guest, self.to_server, self.contacts = bytes(guest.heard), bytes(self._server.heard), contacts.end()
        self.was_whole = guest.has_heard_the_end
        self.status_line = self.to_guest.partition(b"\r\n")[0].decode("latin-1")

    async def resolve(self, target):
        self.looked_up.append(target.host)
        return list(map(ipaddress.ip_address, self._answers))

    def is_host_address(self, address):
        return str(address) in self._own

    async def connect(self, address, target, tls):
        self.dialled.append((str(address), target.port))
        # A client that has asked waits for the reply.
        self._guest_may_end.clear()
        return self._server


def run_exchange(request, reply=OK, policy=POLICY, answers=(PUBLIC,), own=(), piece_bytes=2**16):
    asyncio.run((exchange := Exchange(answers, own)).run(request, reply, policy, piece_bytes))
    return exchange
