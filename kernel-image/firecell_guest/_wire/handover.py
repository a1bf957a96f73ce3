"""What an owner and a shim say to each other: JSON packets with descriptors. No sandbox takes part.

A shim can be older than the gateway that calls on it, so it speaks first and gives its version.

    shim, to a caller   {"version", "machines": N}, then N of {"place", "notes"} with their handles
    the caller          {"do": "own"} with a pidfd of itself
    an owner            {"do": "keep", "place", "notes", "deadline", "rescue"?} with the machine's handles
    an owner            {"do": "leave"}
    shim                {"stays": true}, unless it ends, which closes the channel
"""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

VERSION = 1
# The shims of earlier releases listen under this name too.
SOCKET = "custodian"

_MAX_PACKET_BYTES = 2**16
_MAX_HANDLES = 16


def send(channel: socket.socket, packet: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(packet).encode()], descriptors, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Receive a packet and its descriptors. The packet is empty once the peer has closed the channel."""
    try:
        packet, descriptors, flags, _ = socket.recv_fds(channel, _MAX_PACKET_BYTES, _MAX_HANDLES)
    except ConnectionResetError:
        # A peer that ends with packets unread causes this once. What it had sent is still to be had.
        return receive(channel)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    content: dict[str, Any] = json.loads(packet or b"{}")
    # Linux drops the descriptors that a process has no room for.
    return ({**content, "is_cut": True} if flags & socket.MSG_CTRUNC else content), descriptors
