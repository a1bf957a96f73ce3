"""Making a sandbox's data sources into a mount that it can attach. An ordinary user needs a new process for that."""

import asyncio
import json
import socket
from collections.abc import Mapping
from pathlib import Path

from firecell._backends.guest import start_program
from firecell._backends.supervision.packets import receive_outcome, require_descriptors

_MAKING_S = 60.0


async def make_tree(folders: Mapping[str, str], scratch: Path) -> int:
    """Return a descriptor of the mount, for the caller to close.

    `scratch` is any folder that holds none of the sources. It is not changed.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        ours.send(json.dumps({"scratch": str(scratch), "folders": folders}).encode())
        with theirs:
            maker = start_program("_jail.data_tree", theirs)
        try:
            async with asyncio.timeout(_MAKING_S):
                handles = await receive_outcome(ours)
        finally:
            maker.kill()
            maker.wait()
    require_descriptors(handles, 1)
    return handles[0]
