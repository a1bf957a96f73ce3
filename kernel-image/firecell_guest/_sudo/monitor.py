"""The parent of a command that `sudo` runs, and of all that it leaves behind. It starts as root."""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import termios
from typing import Any, NoReturn

from firecell_guest._system import linux
from firecell_guest._system.sudo_protocol import NUMBER


def main() -> None:
    """Serve the client whose connection is the standard input."""
    with open("/proc/self/comm", "w") as name, contextlib.suppress(OSError):
        name.write("sudo")
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with socket.socket(fileno=0) as client:
        client.setblocking(True)
        size, standard, _, _ = socket.recv_fds(client, NUMBER.size, 3)
        request = json.loads(client.recv(NUMBER.unpack(size)[0], socket.MSG_WAITALL))
        if request["has_terminal"]:
            fcntl.ioctl(standard[0], termios.TIOCSCTTY, 0)
            os.fchown(standard[0], request["uid"], -1)
        if not _follow(client, _start(request, standard)):
            # Whatever killed the client, such as a timeout, was meant for the command.
            from firecell_guest._agent.process_trees import kill_trees

            kill_trees(os.getpid())
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _start(request: dict[str, Any], standard: list[int]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if not (pid := os.fork()):
        _become_command(request, standard)
    # The child does this too, since either may be first.
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for descriptor in standard:
        os.close(descriptor)
    return pid


def _become_command(request: dict[str, Any], standard: list[int]) -> NoReturn:
    step = "cannot start the command"
    try:
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        linux.keep_only_descriptors([])
        os.setpgid(0, 0)
        if request["has_terminal"]:
            os.tcsetpgrp(0, os.getpid())
        os.umask(request["umask"])
        step = f"cannot change directory to {request['cwd']}"
        os.chdir(request["cwd"])
        step = f"cannot become uid {request['uid']}"
        os.setgroups(request["groups"])
        os.setgid(request["gid"])
        os.setuid(request["uid"])
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN if number in request["ignored"] else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        step = request["program"]
        os.environ.update(request["env"])
        linux.execvp(request["program"], request["argv"])
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError) and step == request["program"]
        cause = (
            "command not found"
            if is_missing
            else os.strerror(error.errno or 0)
            if isinstance(error, OSError)
            else error
        )
        os.write(2, os.fsencode(f"sudo: {step}: {cause}\n"))
    finally:
        os._exit(1)


def _follow(client: socket.socket, pid: int) -> bool:
    """Pass signals to the command and its statuses to the client. Return False if the client has gone first."""
    changes, changed = socket.socketpair()
    changed.setblocking(False)
    with changes, changed, contextlib.suppress(ConnectionError):
        signal.set_wakeup_fd(changed.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            while True:
                while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                    if child[0] == pid:
                        client.send(NUMBER.pack(child[1]))
                        if not os.WIFSTOPPED(child[1]):
                            return True
                if client not in select.select([client, changes], [], [])[0]:
                    changes.recv(256)
                elif not (numbers := client.recv(256)):
                    break
                else:
                    for number in numbers:
                        os.killpg(os.getpgid(pid), number)
        finally:
            signal.set_wakeup_fd(-1)
    return False
