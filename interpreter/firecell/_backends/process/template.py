"""The host's handle on one template process, by way of its warden."""

import asyncio
import contextlib
import errno
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from firecell._backends.process import cgroups, view
from firecell._backends.process.packets import SetupError, readable, receive_outcome
from firecell._backends.process.pidfds import open_process
from firecell._errors import BackendUnavailable

_WARM_UP_S = 300.0

_NAMESPACE_REMEDY = """\
The process backend needs user namespaces, and this machine forbids them or what is done in them.
  Ubuntu 23.10 and later: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
  Other systems: sudo sysctl -w user.max_user_namespaces=15000 (older Debian: kernel.unprivileged_userns_clone=1)
  Docker: run as an ordinary user, with --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
--security-opt systempaths=unconfined
firecell does not run code without isolation."""


class Template:
    """`run_dir` and `cgroups` hold what belongs to this template's sandboxes. The warden removes both."""

    def __init__(self, data_dir: Path | None) -> None:
        view.check_readable()
        name = f"firecell-{secrets.token_hex(6)}"
        # Agents are reached through this folder, so it must be closed to other users.
        self.run_dir = (data_dir / "run" if data_dir else Path(tempfile.gettempdir())).resolve() / name
        self.run_dir.mkdir(mode=0o700, parents=True)
        with contextlib.ExitStack() as until_guarded:
            until_guarded.callback(self.run_dir.rmdir)
            self.cgroups = cgroups.make_parent(name)
            if self.cgroups:
                until_guarded.callback(self.cgroups.remove)
            self._start_warden(data_dir)
            until_guarded.pop_all()
        self._warden_handle = open_process(self._warden.pid)

    def _start_warden(self, data_dir: Path | None) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stop, self._stop = os.pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.binds = view.binds()
        plan = {
            "run_dir": str(self.run_dir),
            "cgroups": [str(path) for path in self.cgroups.folders] if self.cgroups else [],
            "binds": self.binds,
            "hidden": view.places_showing(data_dir, self.binds) if data_dir else [],
            "environment": view.environment(),
        }
        owner = open_process(os.getpid())
        socket.send_fds(self._control, [json.dumps(plan).encode()], [owner, stop])
        os.close(owner)
        os.close(stop)
        with theirs:
            self._warden = subprocess.Popen(
                [sys.executable, "-P", "-S", "-m", "firecell_guest._jail.warden", str(theirs.fileno())],
                env={"PYTHONPATH": str(view.GUEST_PACKAGE.parent), "LANG": "C.UTF-8"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        """A warm template says nothing more, so anything to read is the end of its socket."""
        watch = select.poll()
        watch.register(self._control, select.POLLIN)
        return not watch.poll(0)

    async def warm(self) -> None:
        try:
            async with asyncio.timeout(_WARM_UP_S):
                await receive_outcome(self._control)
        except (SetupError, TimeoutError) as error:
            self._stderr.seek(0)
            raise unavailable(error, self._stderr.read(4000).decode(errors="replace")) from None

    def request_fork(self, request: dict[str, object], descriptors: list[int]) -> None:
        socket.send_fds(self._control, [json.dumps(request).encode()], descriptors, socket.MSG_NOSIGNAL)

    async def close(self) -> None:
        """End the template and every sandbox that came from it."""
        # A byte and not a hang-up, because a fork of this process may hold the pipe too.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._stop, b".")
        await readable(self._warden_handle)
        self._warden.wait()
        self._control.close()
        self._stderr.close()
        os.close(self._stop)
        os.close(self._warden_handle)


def unavailable(error: Exception, output: str = "") -> BackendUnavailable:
    code = error.code if isinstance(error, SetupError) else None
    text = str(error)
    remedy = ""
    if code in (errno.EPERM, errno.EACCES, errno.ENOSPC):
        remedy = _NAMESPACE_REMEDY
    elif code == errno.ENOSYS:
        remedy = "The process backend needs Linux 5.14 or later."
    elif "libseccomp.so" in text:
        remedy = "Install libseccomp: the package is libseccomp2 on Debian and Ubuntu, and libseccomp elsewhere."
    return BackendUnavailable("\n".join(filter(None, [f"cannot start a sandbox: {text}", output.strip(), remedy])))
