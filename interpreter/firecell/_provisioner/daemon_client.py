"""One kernel's control connection to the daemon. It uses no fixed event loop, since a kernel manager has several."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import socket
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from firecell._errors import BackendUnavailable, SandboxFailed, error_for_code
from firecell._provisioner.control import PROTOCOL, ControlEvent, Ended, Failed, Interrupt, Note, Ready, Start, encode

_POLL_S = 0.005
_CLOSING_S = 10.0
_LOG_TAIL_CHARS = 2000


def private_folder() -> Path:
    """Return this user's private folder for sockets, whose paths must be short."""
    folder = Path(tempfile.gettempdir(), f"firecell-kernels-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise BackendUnavailable(f"{folder} is not a folder of this user's alone; remove it, or set TMPDIR to another")
    return folder


class DaemonClient:
    def __init__(self, python: str, env: Mapping[str, str], client_pid: int, note: Callable[[str], None]) -> None:
        self._python = python
        self._env = dict(env)
        if data_dir := env.get("FIRECELL_DATA_DIR"):
            self._env["FIRECELL_DATA_DIR"] = os.path.abspath(data_dir)
        self._client_pid = client_pid
        self._note = note
        self._address = private_folder() / _daemon_name(python, env, client_pid)
        self._socket: socket.socket | None = None
        self._unread = b""
        self._is_ready = False
        self._ended: Ended | None = None

    async def start(self, spec_folder: str, connection_file: str, notebook_folder: str) -> None:
        """Start or restart the kernel, and raise whatever kept its sandbox from starting."""
        request = Start(PROTOCOL, *map(_absolute, (spec_folder, connection_file, notebook_folder)))
        # A daemon that has been idle may leave just as it is called.
        for _ in range(2):
            self.poll()
            self._is_ready, self._ended = False, None
            self._socket = self._socket or self._connect()
            self._send(request)
            while not (self.poll() or self._is_ready):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            if self._socket:
                break
        if (ended := self.poll()) and not self._is_ready:
            raise error_for_code(ended.problem or "")(ended.reason)

    def poll(self) -> Ended | None:
        """Read what the daemon has sent, without waiting. Return how the kernel ended, if it has."""
        while self._socket:
            try:
                received = self._socket.recv(2**16)
            except BlockingIOError:
                break
            except OSError:
                received = b""
            *lines, self._unread = (self._unread + received).split(b"\n")
            for line in lines:
                self._handle(msgspec.json.decode(line, type=ControlEvent))
            if not received:
                self.disconnect()
                self._ended = self._ended or Ended(SandboxFailed.code, self._exit_reason())
        return self._ended

    def fileno(self) -> int:
        return self._socket.fileno() if self._socket else -1

    def interrupt(self) -> None:
        self._send(Interrupt())

    async def close(self) -> None:
        """Close the connection, and wait for the daemon to destroy the sandbox."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _CLOSING_S
        while self._socket and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
            self.poll()
        self.disconnect()

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._unread = None, b""

    def _send(self, request: Start | Interrupt) -> None:
        if self._socket:
            # `poll` reports a daemon that has gone.
            with contextlib.suppress(OSError):
                self._socket.sendall(encode(request))

    def _handle(self, event: ControlEvent) -> None:
        if isinstance(event, Note):
            self._note(event.text)
        elif isinstance(event, Ready):
            self._is_ready, self._ended = True, None
        elif isinstance(event, Failed):
            self._ended = Ended(event.problem, event.reason)
        elif self._is_ready:
            # Before that, it is a late event of the kernel that is being replaced.
            self._ended = event

    def _exit_reason(self) -> str:
        log_tail = ""
        with contextlib.suppress(OSError):
            log_tail = self._address.with_suffix(".log").read_text(errors="replace")[-_LOG_TAIL_CHARS:]
        return f"the process that keeps the sandboxes has ended. {log_tail}".strip()

    def _connect(self) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            # Of two kernels that start at once, only one may start the daemon.
            lock = os.open(self._address.parent, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if connection.connect_ex(str(self._address)):
                    self._start_daemon(connection)
            except OSError as error:
                raise BackendUnavailable(f"cannot start {self._python} to listen at {self._address}: {error}") from None
            finally:
                os.close(lock)
            on_failure.pop_all()
        connection.setblocking(False)
        return connection

    def _start_daemon(self, connection: socket.socket) -> None:
        self._address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, self._address.with_suffix(".log").open("wb") as log:
            listener.bind(str(self._address))
            listener.listen()
            connection.connect(str(self._address))
            daemon = subprocess.Popen(
                [self._python, "-P", "-m", "firecell._provisioner.keeper", str(self._client_pid)],
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                cwd="/",
                env=self._env,
                # Out of reach of the signals that a client sends to a kernel's process group.
                start_new_session=True,
            )
        threading.Thread(target=daemon.wait, name="firecell-daemon", daemon=True).start()


def _absolute(path: str) -> bytes:
    return os.fsencode(os.path.realpath(path))


def _daemon_name(python: str, env: Mapping[str, str], client_pid: int) -> str:
    """Name the daemon. Kernels share one, and its warm template, if they have one client and would behave alike."""
    variables = sorted(item for item in env.items() if item[0].startswith(("FIRECELL_", "XDG_", "PYTHON", "HOME")))
    # Containers may share a temporary folder, and repeat one another's pids.
    pid_namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return hashlib.sha256(ascii((python, client_pid, pid_namespace, variables)).encode()).hexdigest()[:16]
