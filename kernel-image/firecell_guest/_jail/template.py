"""The warm interpreter. It never sees user code or data: it only forks, once for each request from the host."""

import contextlib
import json
import os
import signal
import socket
import sys

from firecell_guest._interpreter import startup
from firecell_guest._jail.namespaces import MAX_PACKET_BYTES, fork_as_pid_1, reporting_failure
from firecell_guest._system import linux
from firecell_guest._wire.layout import ENVIRONMENT

_MAX_DESCRIPTORS = 8


def main() -> None:
    # `-m` put the root here. `-P` would prevent that, but IPython would then not add the working directory.
    sys.path.remove("/")
    control = socket.socket(fileno=int(sys.argv[1]))
    with reporting_failure(control):
        startup.prepare_imports()
        # Imported here so that the host hears of a broken environment.
        from firecell_guest._jail.confine import become_sandbox
        from firecell_guest._jail.seccomp import compile_filter
        from firecell_guest._kernel.warm import warm_up
        from firecell_guest._packages.environment import make_environment

        linux.mount("tmpfs", ENVIRONMENT, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755,size=1m")
        make_environment()
        linux.make_read_only(ENVIRONMENT)
        seccomp_filter = compile_filter()
        warm_up(may_be_carried=True)
    # Linux may drop the libraries' pages while all is idle, and the next sandbox would wait for the disk.
    # Without root, RLIMIT_MEMLOCK usually forbids this.
    with contextlib.suppress(OSError):
        linux.keep_resident()
    # Until now stderr went to a file on the host, which no sandbox may write to.
    os.dup2(1, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    control.send(b"{}")
    while True:
        packet, descriptors, _, _ = socket.recv_fds(control, MAX_PACKET_BYTES, _MAX_DESCRIPTORS)
        if not packet:
            return
        try:
            if fork_as_pid_1() == 0:
                signal.signal(signal.SIGHUP, signal.SIG_DFL)
                become_sandbox(json.loads(packet), descriptors, seccomp_filter)
        except OSError as error:
            os.write(descriptors[0], json.dumps({"error": f"fork: {error}"}).encode())
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
