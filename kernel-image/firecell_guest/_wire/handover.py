"""What an owner and a custodian say to each other: JSON packets with descriptors. No sandbox takes part.

It is apart from `_wire`, whose import of asyncio would slow every first start.
A custodian can be older than the gateway that calls on it, so it speaks first and gives its version.

    custodian, to a caller   {"version", "machines": N}, then N of {"place", "notes"} with their handles
    the caller               {"do": "own"} with a pidfd of itself
    an owner                 {"do": "keep", "place", "notes", "deadline", "rescue"?} with the machine's handles
    an owner                 {"do": "leave"}
    custodian                {"stays": true}, unless it ends, which closes the line
"""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

VERSION = 1
SOCKET = "custodian"

_MAX_PACKET_BYTES = 2**16
_MAX_HANDLES = 16


def send(line: socket.socket, packet: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(line, [json.dumps(packet).encode()], descriptors, socket.MSG_NOSIGNAL)


def receive(line: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """The packet is empty at the end of the line."""
    try:
        packet, descriptors, flags, _ = socket.recv_fds(line, _MAX_PACKET_BYTES, _MAX_HANDLES)
    except ConnectionResetError:
        # A peer that ends with packets unread causes this once. What it had sent is still to be had.
        return receive(line)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    content: dict[str, Any] = json.loads(packet or b"{}")
    # Linux drops the descriptors that a process has no room for.
    return ({**content, "is_cut": True} if flags & socket.MSG_CTRUNC else content), descriptors
