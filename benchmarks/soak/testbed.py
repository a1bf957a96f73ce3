"""The soak's own namespaces, its small disk, and the gateways that follow one another there."""

import contextlib
import errno
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from rows.servers import TOKEN, environment

from firecell_guest._system import guest_setup, linux

PORT = 8888
POOL = 2
TIMEOUT_S = 180

_DISK_MB = 128


def enter_namespaces():
    """Run this command again as PID 1. It then sees only its own processes and mounts, and they end with it."""
    if os.getpid() != 1:
        rights = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        options = [*rights, "--mount", "--net", "--pid", "--mount-proc", "--kill-child=SIGTERM"]
        os.execvp("unshare", ["unshare", *options, *sys.orig_argv])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    guest_setup.bring_up_loopback()


def wait_for(condition, what):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {TIMEOUT_S} s for {what}")
        time.sleep(0.01)
    return value


class Testbed:
    def __init__(self, folder):
        self.disk = folder / "disk"
        self.data_dir = self.disk / "data"
        self.log = folder / "gateway.log"
        self.gateway = None
        self.is_up = threading.Event()
        # Cgroups are the whole machine's, and these names tell ours from the rest.
        self.run_names = set()

    def __enter__(self):
        self.disk.mkdir()
        linux.mount("tmpfs", str(self.disk), "tmpfs", 0, f"size={_DISK_MB}m")
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGTERM)
        subprocess.run(["umount", "--lazy", self.disk], check=True)

    def start(self):
        options = [f"--port={PORT}", "--backend=process", f"--data-dir={self.data_dir}", f"--pool={POOL}"]
        variables = {**environment(self.log.parent), "FIRECELL_TOKEN": TOKEN}
        with self.log.open("ab") as log:
            command = [sys.executable, "-m", "firecell", "serve", "--on-stop=destroy", *options]
            self.gateway = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log)
        if not any(line.startswith(b"listening on") for line in self.gateway.stdout):
            raise RuntimeError(f"the gateway did not start: {self.log.read_text()[-2000:]}")
        self.note_runs()
        self.is_up.set()

    def stop(self, how):
        self.is_up.clear()
        if self.gateway:
            self.note_runs()
            self.gateway.send_signal(how)
            self.gateway.wait(TIMEOUT_S)
            self.gateway.stdout.close()

    def note_runs(self):
        self.run_names.update(path.name for path in self.data_dir.glob("run/*"))

    def reap_orphans(self):
        """Reap orphaned processes, as PID 1 must."""
        for child in psutil.Process().children():
            if child.pid != self.gateway.pid:
                os.waitpid(child.pid, os.WNOHANG)

    def agent_socket_of(self, sandbox_id):
        """Return the path of the sandbox's agent socket, or None while it is paused. A rollback has two."""
        with contextlib.suppress(FileNotFoundError):
            return next(self.data_dir.glob(f"run/*/doors/{sandbox_id}-*"), None)
        return None

    def agent_of(self, sandbox_id):
        if agent_socket := self.agent_socket_of(sandbox_id):
            with contextlib.suppress(OSError, psutil.NoSuchProcess), dial(agent_socket) as connection:
                pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                # Until its agent listens, the socket is the gateway's.
                if pid and _depth(pid) == 3:
                    return psutil.Process(pid)
        return None

    def template(self):
        for process in psutil.Process(self.gateway.pid).children(recursive=True):
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if "firecell_guest._jail.template" in process.cmdline() and _depth(process.pid) == 2:
                    return process
        return None

    @contextlib.contextmanager
    def filling(self):
        """Yield a function that fills the disk."""
        with (path := self.disk / "filler").open("wb", buffering=0) as filler:

            def fill():
                try:
                    while True:
                        filler.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

            try:
                yield fill
            finally:
                path.unlink()


@contextlib.contextmanager
def short_address(path):
    """Yield a short path to a socket, whose address has room for only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


@contextlib.contextmanager
def dial(agent_socket):
    with socket.socket(socket.AF_UNIX) as connection:
        with short_address(agent_socket) as address:
            connection.connect(address)
        yield connection


def _depth(pid):
    """Count the PID namespaces that a process is in, from the soak's."""
    status = Path(f"/proc/{pid}/status").read_text()
    return len(status.partition("NSpid:")[2].partition("\n")[0].split())
