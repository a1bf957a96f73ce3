"""The start and the end of a shim and its supervisor, which every backend shares."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from firecell_guest._jail.namespaces import MAX_PACKET_BYTES, reporting_failure
from firecell_guest._supervisor import orphans
from firecell_guest._supervisor.shim import Shim
from firecell_guest._system import linux
from firecell_guest._wire import handover


def main(supervise: Callable[[socket.socket, dict[str, Any], list[int]], None]) -> None:
    """Become the shim, and fork the supervisor.

    The program's argument is the descriptor of a socket that brings the plan.

    `supervise` runs the sandboxes until one of the descriptors in its list is readable, and then ends them.
    """
    # A service manager signals every process at once. This one must stay to clean up after the owner.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # Sandboxes would inherit what the owner blocks, as Ray does SIGINT, and no cell could then be interrupted.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = socket.socket(fileno=int(sys.argv[1]))
    # With the owner's end held here, a supervisor does not see a hang-up when an owner leaves its machines running.
    plan, (owner, control_end, owners_end, _claim) = handover.receive(channel)
    control = socket.socket(fileno=control_end)
    stop, stopper = os.pipe()
    with reporting_failure(control):
        pid = os.fork()
        if pid == 0:
            channel.close()
            for descriptor in (owner, owners_end, stopper):
                os.close(descriptor)
            try:
                supervise(control, plan, [stop])
            finally:
                _clean_up(plan)
            os._exit(0)
    control.close()
    shim = Shim(channel, owner, pid, plan)
    shim.watch()
    os.close(stopper)
    os.waitpid(pid, 0)
    # The supervisor may have been killed.
    _clean_up(plan)


def serve_starts(start: Callable[..., None], control: socket.socket, plan: dict[str, Any], until: list[int]) -> None:
    """Supervise machines that are each a program of their own. `start` is given each request and its descriptors."""
    # The end of a PID namespace's first process kills all the others. The network namespace stays empty.
    linux.unshare(linux.CLONE_NEWPID | linux.CLONE_NEWNET)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    first = os.fork()
    if first == 0:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        linux.keep_only_descriptors([])
        while True:
            signal.pause()
    # Nothing can start in the namespace once that process has been killed, so this supervisor must then make way.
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


def _clean_up(plan: dict[str, Any]) -> None:
    orphans.remove_cgroups_when_empty(list(map(Path, plan["cgroups"])))
    # Last, since it names the cgroups for whoever must finish this.
    shutil.rmtree(plan["run_dir"], ignore_errors=True)
