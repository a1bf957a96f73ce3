"""The kernel's side of a script. It starts the process, publishes its displays, and ends the cell as it ended."""

import ast
import contextlib
import json
import os
import re
import signal
import sys
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

# Taken before the kernel wraps it, since this fork is not one that the script made.
_unreported_fork = os.fork
_POLL_S = 0.05
_MAGIC_LINE = re.compile(r"^[ \t]*(?:[%!]|[\w, ]+=[ \t]*[%!])", re.MULTILINE)
# What nbconvert turns a magic into.
_EXPORTED_MAGIC = re.compile(r"^get_ipython\(\)\.(?:run_\w+_magic|system)\(", re.MULTILINE)


class ScriptFailed(Exception):
    """A stand-in for the exception that ended the script's process. A subclass has that exception's name."""

    def __init__(self, message: str, traceback: str, line: int | None) -> None:
        super().__init__(message)
        self.line = line
        self._traceback = traceback

    def _render_traceback_(self) -> list[str]:
        return [self._traceback]


def needs_ipython(source: str) -> bool:
    """Tell whether it has magics, with which `python` could not run it."""
    if not (_MAGIC_LINE.search(source) or _EXPORTED_MAGIC.search(source)):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
    except SyntaxError:
        return True
    return any(isinstance(one, ast.Expr) and _EXPORTED_MAGIC.match(ast.unparse(one)) for one in statements)


def run_script(shell: Any, name: str, source: str) -> None:
    # Imported late: multiprocessing picks a key as it loads, which every fork of the template would share.
    from multiprocessing.connection import Pipe

    from firecell_guest._script.child import become_script

    ours, theirs = Pipe()
    if not (pid := _unreported_fork()):
        ours.close()
        become_script(shell, name, source, theirs)
    theirs.close()
    # An interrupt goes to the whole group, and is the script's to handle.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with ours:
            code, error = _follow(shell, pid, ours)
    finally:
        signal.signal(signal.SIGINT, handler)
    if code < 0 and not error:
        _die_of(-code)
    if code and not error:
        # A real SystemExit would come with IPython's advice on how to see its traceback.
        error = {"name": "SystemExit", "message": str(code), "traceback": f"SystemExit: {code}", "line": None}
    if error:
        raise type(error["name"], (ScriptFailed,), {})(error["message"], error["traceback"], error["line"])


def _follow(shell: Any, pid: int, script: "Connection") -> tuple[int, dict[str, Any] | None]:
    """Publish the script's displays until it ends. Return its exit code, and its exception if it had one."""
    error = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            if script.poll(_POLL_S):
                report = json.loads(script.recv_bytes())
                error = report.get("error", error)
                if "display" in report:
                    shell.display_pub.publish(**report["display"])
                script.send_bytes(b"")
            # Its own forks can hold the pipe open after it has ended.
            elif os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), error


def _die_of(number: int) -> None:
    """End the kernel by the script's signal. The host then reports a crash, or the memory limit, as for a cell."""
    sys.stdout.flush()
    sys.stderr.flush()
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
