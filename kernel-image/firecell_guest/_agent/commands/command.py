"""The life of one command: a fork of the agent that is confined as a kernel is, and then starts a program."""

import asyncio
import contextlib
import errno
import fcntl
import os
import resource
import signal
import struct
import termios
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest._agent import process_trees
from firecell_guest._agent.commands import leader
from firecell_guest._agent.commands.log import FULL_CREDIT_S
from firecell_guest._agent.commands.output import OutputReader
from firecell_guest._agent.commands.stdin import StdinWriter
from firecell_guest._agent.root import Confine
from firecell_guest._agent.tasks import first_readable
from firecell_guest._system import linux, procfs
from firecell_guest._wire import AS_ROOT
from firecell_guest._wire.commands import STDERR, STDOUT
from firecell_guest._wire.layout import HOME

_IUTF8 = 0x4000
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM)


class CommandProcess:
    def __init__(self, request: dict[str, Any], confine: Confine) -> None:
        self.described: dict[str, Any] = request["described"]
        self.is_running = True
        self._started_at = time.monotonic()
        self._has_timed_out = False
        # None until the leader has said whether the program started.
        self._failure: str | None = None
        size = self.described["terminal"]
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._start_report, report = _pipe(ours, theirs)
            if size:
                master, slave = _terminal(ours, size)
                stdin, pipes, standard = os.dup(master), {master: STDOUT}, [slave] * 3
                ours.callback(os.close, stdin)
            else:
                (in_end, stdin), (stdout, out_end) = _pipe(theirs, ours), _pipe(ours, theirs)
                stderr, error_end = _pipe(ours, theirs)
                pipes, standard = {stdout: STDOUT, stderr: STDERR}, [in_end, out_end, error_end]
            self.pid = self.leader = os.fork()
            if not self.pid:
                _become_leader(request, standard, report, confine)
            ours.pop_all()
        for descriptor in (stdin, self._start_report, *pipes):
            os.set_blocking(descriptor, False)
        # While the agent holds the slave, a program that closes it for a moment does not end the output.
        self._slave: int | None = slave if size else None
        self._master = master if size else -1
        self.stdin = StdinWriter(stdin, bool(size))
        self.output = OutputReader(pipes, request["first_credit_s"], bool(size))
        timeout_s = self.described["timeout"]
        self._deadline = timeout_s and asyncio.get_running_loop().call_later(timeout_s, self._time_out)

    async def started(self) -> None:
        """Wait until the program has started. Raise OSError if it could not be run."""
        try:
            await first_readable(self._start_report)
            self.read_start_report()
        finally:
            os.close(self._start_report)
        if self._failure and self._failure.endswith(os.strerror(errno.EAGAIN)):
            raise OSError(errno.EAGAIN, "the sandbox has no room for another process")
        if self._failure:
            raise OSError(errno.ENOEXEC, self._failure)

    def read_start_report(self) -> None:
        """Take the program's pid, if it has come. Until then, and if there is none, the leader stands for it."""
        if self._failure is None:
            with contextlib.suppress(BlockingIOError):
                report = os.read(self._start_report, 4096).decode(errors="replace")
                self.pid, self._failure = (int(report), "") if report.isdecimal() else (self.leader, report)

    def describe(self) -> dict[str, Any]:
        return {**self.described, "pid": self.pid, "is_running": self.is_running}

    def send_signal(self, number: int) -> None:
        """Signal its process group, and the one that it has moved to. SIGKILL goes to all that it has started."""
        if number == signal.SIGKILL:
            process_trees.kill_trees(self.leader, self.pid)
            # /proc may hide these, as it does the leader just after the fork.
            for pid in {self.leader, self.pid}:
                procfs.send_signal(pid, number)
        groups = {self.leader}
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(self.pid))
        # Just after the fork it is still in the agent's group, 1, and a signal to that goes to every process.
        for group in groups - {os.getpgrp()}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)
        if number == signal.SIGSTOP:
            # `sudo` passes every other signal on.
            for pid in process_trees.under_sudo({self.leader, self.pid}):
                procfs.send_signal(pid, number)

    def resize(self, size: dict[str, int]) -> None:
        if self._slave is None:
            raise OSError(errno.ENOTTY, "it has no terminal")
        _set_size(self._slave, size)
        before, self.described["terminal"] = self.described["terminal"], size
        try:
            os.tcgetpgrp(self._master)
        except OSError:
            # gVisor neither signals the job in the foreground, nor says which that is.
            for pid in procfs.pids() if size != before else ():
                if procfs.session_of(pid) == self.leader:
                    procfs.send_signal(pid, signal.SIGWINCH)

    def on_exit(self, exit_code: int, usage: resource.struct_rusage) -> None:
        self.is_running = False
        if self.pid == self.leader:
            # If it was killed as it started the program, nothing else would ever end that.
            self.send_signal(signal.SIGKILL)
        if self._deadline:
            self._deadline.cancel()
        self.stdin.close()
        if self._slave is not None:
            os.close(self._slave)
        self.output.finish(
            {
                "exit_code": exit_code,
                "has_timed_out": self._has_timed_out and exit_code == -signal.SIGKILL,
                "wall_ms": 1000 * (time.monotonic() - self._started_at),
                "cpu_ms": 1000 * (usage.ru_utime + usage.ru_stime),
            }
        )

    def _time_out(self, may_wait: bool = True) -> None:
        """Kill the command, after making up for any time that a stalled reader, such as a gateway, has held it up."""
        if may_wait and (owed_s := min(self.output.held_s, FULL_CREDIT_S)):
            self._deadline = asyncio.get_running_loop().call_later(owed_s, self._time_out, False)
            return
        self._has_timed_out = True
        self.send_signal(signal.SIGKILL)


def _pipe(owner_of_reader: contextlib.ExitStack, owner_of_writer: contextlib.ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    owner_of_reader.callback(os.close, reader)
    owner_of_writer.callback(os.close, writer)
    return reader, writer


def _terminal(owner: contextlib.ExitStack, size: dict[str, int]) -> tuple[int, int]:
    master, slave = os.openpty()
    owner.callback(os.close, master)
    owner.callback(os.close, slave)
    _set_size(slave, size)
    modes = termios.tcgetattr(slave)
    modes[0] |= _IUTF8
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return master, slave


def _set_size(terminal: int, size: dict[str, int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size["rows"], size["columns"], 0, 0))


def _become_leader(request: dict[str, Any], standard: Sequence[int], report: int, confine: Confine) -> NoReturn:
    """Confine this fork, start the program and lead its session. The pid, or why there is none, goes to `report`."""
    argv, folder = request["argv"], os.path.join(HOME, request["cwd"])
    step = "it cannot be confined"
    try:
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        confine(report, request["service"].endswith(AS_ROOT))
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        if request["described"]["terminal"]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        step = f"its `cwd` {folder[-400:]!r} cannot be entered"
        os.chdir(folder)
        step = f"the program {argv[0][-400:]!r} cannot be run"
        own_variables = dict(os.environ)
        os.environ.update(request["env"])
        # A program inherits what is blocked or ignored.
        program = os.posix_spawnp(argv[0], argv, os.environ, setsigmask=(), setsigdef=_IGNORED_SIGNALS)
        os.write(report, b"%d" % program)
        for descriptor in (0, 1, 2, report):
            os.close(descriptor)
        # When memory runs out, killing this one would free next to none.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        leader.lead(program, own_variables)
    except BaseException as error:
        os.write(report, f"{step}: {getattr(error, 'strerror', None) or error}".encode(errors="replace"))
    finally:
        os._exit(127)
