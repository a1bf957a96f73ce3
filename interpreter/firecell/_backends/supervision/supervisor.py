"""The host's client of a supervisor, which ends a backend's machines when this process ends, unless they are kept."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterable
from pathlib import Path

from firecell._backends.guest import start_program
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import ShimConnection
from firecell._backends.supervision.packets import is_readable, readable, receive_outcome
from firecell._backends.supervision.pidfds import open_process
from firecell_guest._wire.handover import send

_READY_S = 300.0


def make_run_dir(parent: Path) -> Path:
    """Make a private folder for a supervisor's machines, and remove those of supervisors that were killed."""
    for earlier in parent.glob("firecell-*"):
        # The parent may be /tmp, where anyone can put a folder of that name.
        with contextlib.suppress(OSError):
            if not earlier.is_symlink() and earlier.lstat().st_uid == os.geteuid():
                orphans.remove_if_unclaimed(earlier)
    run_dir = parent.resolve() / f"firecell-{secrets.token_hex(6)}"
    run_dir.mkdir(mode=0o700, parents=True)
    return run_dir


def machine_name(hostname: str) -> str:
    """Name a machine's socket, folder and cgroup. During a rollback, two machines have one hostname."""
    return f"{hostname}-{secrets.token_hex(4)}"


class SupervisorClient:
    def __init__(self, program: str, run_dir: Path, cgroups: Iterable[Path], **plan: object) -> None:
        """Start a backend's shim and supervisor. From then on, they remove `run_dir` and `cgroups`."""
        cgroups = list(cgroups)
        with contextlib.ExitStack() as passed_on, contextlib.ExitStack() as unless_started:
            self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
            shim, their_shim = socket.socketpair(type=socket.SOCK_SEQPACKET)
            for ours, theirs in ((self._control, their_control), (shim, their_shim)):
                unless_started.enter_context(ours)
                passed_on.enter_context(theirs)
            self._stderr = unless_started.enter_context(tempfile.TemporaryFile())
            unless_started.callback(shutil.rmtree, run_dir, ignore_errors=True)
            claim = passed_on.enter_context(orphans.claim(run_dir, cgroups))
            passed_on.callback(os.close, owner := open_process(os.getpid()))
            descriptors = [owner, their_control.fileno(), self._control.fileno(), claim.fileno()]
            send(shim, {"run_dir": str(run_dir), "cgroups": list(map(str, cgroups)), **plan}, descriptors)
            self._process = start_program(f"_supervisor.{program}", their_shim, self._stderr)
            unless_started.pop_all()
        self.shim = ShimConnection(run_dir, shim)
        self._handle = open_process(self._process.pid)

    @property
    def alive(self) -> bool:
        """Whether it takes requests. Once ready it sends nothing more, so a readable socket has been closed."""
        return not is_readable(self._control.fileno())

    @property
    def has_ended(self) -> bool:
        """Whether it has no machine left, and has cleaned up."""
        return is_readable(self._handle)

    async def ready(self) -> None:
        """Wait until it takes requests. Raises SetupError or TimeoutError."""
        async with asyncio.timeout(_READY_S):
            await receive_outcome(self._control)

    def error_output(self) -> str:
        return os.pread(self._stderr.fileno(), 4000, 0).decode(errors="replace")

    def request(self, request: object, descriptors: list[int]) -> socket.socket:
        """Ask for a machine. Return the socket on which its outcome will come, for the caller to close."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs:
                packet = json.dumps(request).encode()
                socket.send_fds(self._control, [packet], [theirs.fileno(), *descriptors], socket.MSG_NOSIGNAL)
        except BaseException:
            ours.close()
            raise
        return ours

    async def close(self) -> None:
        """End every machine that is not kept. With none left, the supervisor ends too, and its folder goes."""
        if not await self.shim.detach():
            await readable(self._handle)
            self._process.wait()
            # It and its child may both have been killed.
            orphans.remove_if_unclaimed(self.shim.run_dir)
        self._control.close()
        self._stderr.close()
        os.close(self._handle)
