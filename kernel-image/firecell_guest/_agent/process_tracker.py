"""The processes started since the last report. The kernel reports its own, and /proc shows those that last."""

import asyncio
import contextlib
import itertools
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path

from firecell_guest._agent import process_trees
from firecell_guest._kernel.process_reports import ADDRESS, MAX_COMMAND_CHARS, shortened
from firecell_guest._system import procfs
from firecell_guest._system.renderer_command import RENDERER_COMMAND
from firecell_guest._system.root_setup import MONITOR_COMMAND

MAX_LISTED = 200
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.01, 0.1
_MAX_REPORT_BYTES = 2**15
_REPORTS_AT_ONCE = 64
_PF_KTHREAD = 0x200000


class ProcessTracker:
    def __init__(
        self,
        kernel_pids: Callable[[], list[int]],
        is_busy: Callable[[], bool],
        command_sessions: Callable[[], set[int]],
    ) -> None:
        """Listen for reports. The processes in `command_sessions` are those of running commands, and no cell's."""
        self._command_sessions = command_sessions
        self._kernel_pids = kernel_pids
        self._is_busy = is_busy
        # By pid. `os.system` tells none, so its shell has a negative number until it is seen.
        self._commands: dict[int, list[str]] = {}
        self._shells = itertools.count(1)
        # Unreported forks that were first seen right after such a shell was reported.
        self._perhaps_shells: set[int] = set()
        self._omitted = 0
        self._known: set[int] = set()
        self._newest: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._reports.bind(ADDRESS)
        asyncio.get_running_loop().add_reader(self._reports, self._read_reports)

    def watch(self, pause_s: float = _FIRST_POLL_S) -> None:
        """Scan from time to time, for as long as a kernel is busy."""
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + pause_s:
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_later(pause_s, self._poll, pause_s)

    def take(self) -> dict[str, object]:
        """Return the processes that were started since the last call."""
        self._scan()
        listed = [
            {"pid": pid if pid > 0 else None, "command": command, "is_running": pid > 0 and bool(_command_line(pid))}
            for pid, command in self._commands.items()
            if command != RENDERER_COMMAND and (command or pid not in self._perhaps_shells or _command_line(pid))
        ]
        self._perhaps_shells.clear()
        omitted, self._commands, self._omitted = self._omitted, {}, 0
        return {"processes": listed, "processes_omitted": omitted}

    def _poll(self, pause_s: float) -> None:
        self._timer = None
        has_found_new = self._scan()
        if self._is_busy():
            self.watch(_FIRST_POLL_S if has_found_new else min(2 * pause_s, _SLOWEST_POLL_S))

    def _read_reports(self) -> None:
        """Read the waiting reports, which any code in the sandbox can send."""
        for _ in range(_REPORTS_AT_ONCE):
            try:
                pid, words = json.loads(self._reports.recv(_MAX_REPORT_BYTES))
                command = shortened(word.encode(errors="replace").decode() for word in words)
            except OSError:
                return
            except (ValueError, TypeError, AttributeError, RecursionError):
                continue
            if type(pid) is not int or not 0 < pid < 2**31:
                self._add(-next(self._shells), command)
            elif pid in self._commands:
                self._commands[pid] = command or self._commands[pid]
                self._perhaps_shells.discard(pid)
            elif pid not in self._known:
                self._add(pid, command)
            self.watch()

    def _scan(self) -> bool:
        """Compare /proc with what is known. Return whether it has new processes."""
        self._read_reports()
        kernels = self._kernel_pids()
        try:
            present = set(procfs.other_pids()).difference(kernels, process_trees.monitors())
        except OSError:
            return False
        if sessions := self._command_sessions():
            present = {pid for pid in present if pid not in sessions and procfs.session_of(pid) not in sessions}
        # A shell is reported before it starts, so by now each that is present has been.
        noted_before = self._known | self._commands.keys()
        self._read_reports()
        noted = self._known | self._commands.keys()
        new = sorted(present - noted)
        self._known = present | (noted - noted_before)
        # Until it runs a program, a fork has the command line of its parent.
        forks = [pid for pid, one in self._commands.items() if pid in present and (not one or pid in self._newest)]
        self._newest = set(new)
        own = _command_line(kernels[0]) if kernels and (new or forks) else []
        for pid in forks:
            if (command := _command_line(pid)) and command not in (own, MONITOR_COMMAND):
                self._note_command(pid, command)
        for pid in new:
            command = _command_line(pid)
            name = [] if command else _name(pid)
            # In the middle of `exec` it has no command line, and still its parent's name.
            if (command and command in (own, MONITOR_COMMAND)) or (name and kernels and name == _name(kernels[0])):
                self._note_fork(pid)
            elif command:
                self._note_command(pid, command)
            elif name:
                # A shell that has ended has only its name left, and `os.system` has listed its own without a pid.
                if name != ["sh"] or all(key > 0 for key in self._commands):
                    self._note_command(pid, name)
            elif not os.path.exists(f"/proc/{pid}"):
                # The kernel's report of it may still come.
                self._known.discard(pid)
        return bool(new)

    def _note_command(self, pid: int, command: list[str]) -> None:
        """Note a command. It may be a shell that was reported without a pid, and without the `--` that libc adds."""
        words = [word for word in command if word != "--"]
        is_news = self._commands.get(pid) != command
        if is_news and (shell := next((key for key, one in self._commands.items() if key < 0 and one == words), 0)):
            self._commands = {pid if key == shell else key: one for key, one in self._commands.items()}
        if pid in self._commands:
            self._commands[pid] = command
        else:
            self._add(pid, command)

    def _note_fork(self, pid: int) -> None:
        if next(reversed(self._commands), 0) < 0:
            self._perhaps_shells.add(pid)
        self._add(pid, [])

    def _add(self, pid: int, command: list[str]) -> None:
        if len(self._commands) < MAX_LISTED:
            self._commands[pid] = command
        else:
            self._omitted += 1
            if pid > 0 and len(self._known) < 2**16:
                self._known.add(pid)


def _command_line(pid: int) -> list[str]:
    return shortened(procfs.command_line(pid, 4 * MAX_COMMAND_CHARS + 4))


def _name(pid: int) -> list[str]:
    """Return the name of a process without a command line, or nothing if it is gone or is Linux's own thread."""
    with contextlib.suppress(OSError):
        name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().partition(b"(")[2].rpartition(b")")
        if (fields := rest.split())[6:] and not int(fields[6]) & _PF_KTHREAD:
            return [name.decode(errors="replace")]
    return []
