"""Making a sandbox's data sources into a mount that it can attach. An ordinary user needs a new process for that."""

import asyncio
import errno
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from firecell._backends.guest import GUEST_PACKAGE
from firecell._backends.supervision.packets import receive_outcome

_MAKING_S = 60.0


async def make_tree(folders: Mapping[str, str], scratch: Path) -> int:
    """Return a descriptor of the mount, for the caller to close.

    `scratch` is any folder that holds none of the sources. It is not changed.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        ours.send(json.dumps({"scratch": str(scratch), "folders": folders}).encode())
        with theirs:
            maker = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-P", "-S", "-m", "firecell_guest._jail.data_tree", str(theirs.fileno())],
                env={"PYTHONPATH": str(GUEST_PACKAGE.parent), "LANG": "C.UTF-8"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            async with asyncio.timeout(_MAKING_S):
                handles = await receive_outcome(ours)
        finally:
            maker.kill()
            maker.wait()
    # Linux drops the descriptors that this process has no room for.
    if not handles:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return handles[0]
