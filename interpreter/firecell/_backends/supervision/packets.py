"""The packets in which a supervisor or a new machine reports on its start. They come before any user code runs."""

import asyncio
import errno
import json
import os
import select
import socket
from collections.abc import Sequence

_MAX_PACKET_BYTES = 2**16
_MAX_DESCRIPTORS = 3


class SetupError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def is_readable(descriptor: int) -> bool:
    watch = select.poll()
    watch.register(descriptor, select.POLLIN)
    return bool(watch.poll(0))


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def receive_outcome(source: socket.socket) -> list[int]:
    """Return the descriptors that come with a success, or raise SetupError."""
    await readable(source.fileno())
    try:
        packet, descriptors, _, _ = socket.recv_fds(source, _MAX_PACKET_BYTES, _MAX_DESCRIPTORS)
    except ConnectionError:
        packet = b""
    if not packet:
        raise SetupError("its process ended without a word")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    outcome = json.loads(packet)
    if "error" in outcome:
        raise SetupError(outcome["error"], outcome.get("errno"))
    return descriptors


def require_descriptors(received: Sequence[int], count: int) -> None:
    """Raise EMFILE if fewer came than were sent. Linux drops the descriptors that this process has no room for."""
    if len(received) < count:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
