"""The firecracker backend's warden. It starts each jailer, so that no microVM can outlive it."""

import contextlib
import functools
import json
import os
import select
import signal
import socket
from collections.abc import Callable
from typing import Any

from firecell_guest._jail.namespaces import MAX_PACKET_BYTES
from firecell_guest._supervisor import orphans, process
from firecell_guest._system import linux


def guard(start: Callable[..., None], control: socket.socket, plan: dict[str, Any], until: list[int]) -> None:
    """`start` is given each request and its descriptors."""
    # The end of a PID namespace's first process kills all the others. The network namespace stays empty.
    linux.unshare(linux.CLONE_NEWPID | linux.CLONE_NEWNET)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    first = os.fork()
    if first == 0:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        linux.keep_only_descriptors([])
        while True:
            signal.pause()
    # Nothing can start in the namespace once that process has been killed, so this warden must then make way.
    handle = linux.pidfd_open(first)
    try:
        control.send(b"{}")
        while select.select([control.fileno(), handle, *until], [], [])[0] == [control.fileno()]:
            packet, descriptors, _, _ = socket.recv_fds(control, MAX_PACKET_BYTES, 3)
            if not packet:
                break
            start(json.loads(packet), *descriptors)
    finally:
        orphans.kill(handle)
        # With SIGCHLD ignored, this lasts until every child has ended.
        with contextlib.suppress(ChildProcessError):
            os.wait()


def _start_jailer(command: list[str], answer: int, console: int, errors: int) -> None:
    # The owner may have stopped waiting.
    with socket.socket(fileno=answer) as owner, contextlib.suppress(ConnectionError):
        try:
            streams = [(os.POSIX_SPAWN_DUP2, console, 1), (os.POSIX_SPAWN_DUP2, errors, 2)]
            pid = os.posix_spawn(command[0], command, {}, file_actions=streams, setsigdef=[signal.SIGCHLD])
            handles = [linux.pidfd_open(pid), os.open(f"/proc/{pid}/stat", os.O_RDONLY)]
        except OSError as error:
            owner.send(json.dumps({"error": str(error)}).encode())
            return
        finally:
            os.close(console)
            os.close(errors)
        try:
            socket.send_fds(owner, [b"{}"], handles)
        except OSError:
            os.kill(pid, signal.SIGKILL)
        finally:
            for handle in handles:
                os.close(handle)


if __name__ == "__main__":
    process.main(functools.partial(guard, _start_jailer))
