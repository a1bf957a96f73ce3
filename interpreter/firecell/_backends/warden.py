"""The host's handle on a warden: the process that ends a backend's sandboxes when this one ends, however it does."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from firecell._backends.guest import GUEST_PACKAGE
from firecell._backends.packets import has_news, readable, receive_outcome
from firecell._backends.pidfds import open_process

_READY_S = 300.0


def make_run_dir(parent: Path) -> Path:
    """Agents are reached through this folder, so it is closed to other users."""
    run_dir = parent.resolve() / f"firecell-{secrets.token_hex(6)}"
    run_dir.mkdir(mode=0o700, parents=True)
    return run_dir


class Warden:
    def __init__(self, program: str, run_dir: Path, cgroups: Iterable[Path], **plan: object) -> None:
        """Once `program` has started, it answers for removing `run_dir` and `cgroups`."""
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stop, self._stop = os.pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        owner = open_process(os.getpid())
        self.request({"run_dir": str(run_dir), "cgroups": list(map(str, cgroups)), **plan}, [owner, stop])
        os.close(owner)
        os.close(stop)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", "-m", f"firecell_guest._jail.{program}", str(theirs.fileno())],
                env={"PYTHONPATH": str(GUEST_PACKAGE.parent), "LANG": "C.UTF-8"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._handle = open_process(self._process.pid)

    @property
    def alive(self) -> bool:
        """Once ready, the other end says nothing more, so anything to read is the end of its socket."""
        return not has_news(self._control.fileno())

    async def ready(self) -> None:
        """Raises SetupError or TimeoutError."""
        async with asyncio.timeout(_READY_S):
            await receive_outcome(self._control)

    def complaints(self) -> str:
        return os.pread(self._stderr.fileno(), 4000, 0).decode(errors="replace")

    def request(self, request: object, descriptors: list[int]) -> None:
        socket.send_fds(self._control, [json.dumps(request).encode()], descriptors, socket.MSG_NOSIGNAL)

    async def close(self) -> None:
        """End the warden and every sandbox under it."""
        # A byte and not a hang-up, because a fork of this process may hold the pipe too.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._stop, b".")
        await readable(self._handle)
        self._process.wait()
        self._control.close()
        self._stderr.close()
        os.close(self._stop)
        os.close(self._handle)
