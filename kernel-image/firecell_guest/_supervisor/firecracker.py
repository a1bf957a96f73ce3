"""The firecracker backend's supervisor. It starts each jailer, so that no microVM can outlive it."""

import contextlib
import functools
import json
import os
import signal
import socket

from firecell_guest._supervisor.main import main, serve_starts
from firecell_guest._system import linux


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
    main(functools.partial(serve_starts, _start_jailer))
