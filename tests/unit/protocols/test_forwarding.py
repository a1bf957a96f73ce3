"""The forwarder's timing, which the egress and ingress proxies share, between a client and a server on socket pairs."""

import asyncio
import contextlib
import socket

import pytest

from firecell._egress.upstreams import PlainReply
from firecell._http.forwarding import Forwarder, ReplyLimits, StreamClient
from firecell._http.messages import ReplyTimeout
from firecell._http.streams import SocketStream


@contextlib.asynccontextmanager
async def forwarding(request, limits=None):
    """Give the client's end, the server's end, and the task that forwards between them."""
    sockets = [*socket.socketpair(), *socket.socketpair()]
    client, inward, outward, server = ends = [SocketStream(*await asyncio.open_connection(sock=one)) for one in sockets]
    await client.write(request)
    head = await (proxy := StreamClient(inward)).read_head()
    task = asyncio.create_task(Forwarder(head, "/", [("Host", "a")], limits).run(proxy, outward, PlainReply()))
    try:
        async with asyncio.timeout(30):
            yield client, server, task
    finally:
        for end in ends:
            end.close()


async def read_until(stream, ending):
    data = b""
    while not data.endswith(ending):
        data += await stream.read()
    return data


def test_a_client_that_waits_to_send_its_body_is_told_to_go_on():
    async def talk():
        request = b"PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n"
        async with forwarding(request) as (client, server, task):
            assert await client.read() == b"HTTP/1.1 100 Continue\r\n\r\n"
            await client.write(b"body")
            assert b"Expect" not in await read_until(server, b"body")
            await server.write(b"HTTP/1.1 204 Done\r\n\r\n")
            await task
            assert (await client.read()).startswith(b"HTTP/1.1 204 Done")

    asyncio.run(talk())


def test_a_client_that_leaves_ends_the_wait_for_a_silent_server():
    async def talk():
        async with forwarding(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n") as (client, server, task):
            await read_until(server, b"\r\n\r\n")
            client.close()
            await task

    with pytest.raises(ConnectionResetError):
        asyncio.run(talk())


def test_a_silent_server_is_given_up_on_where_there_are_limits():
    async def talk():
        limits = ReplyLimits(timeout_s=0.01, max_headers=10, max_interim_replies=1)
        async with forwarding(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", limits) as (_, _, task):
            await task

    with pytest.raises(ReplyTimeout):
        asyncio.run(talk())
