"""Trace the Python programs that the grading starts, as its cells are traced."""

import contextlib
import json
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from firecell._eval.sandboxed.tracer import CheckTracer

# Every Python runs this as it starts. One that was given the grading's code starts again, with the launcher.
_SITECUSTOMIZE = """
import os, re, sys

def is_grading_code(name):
    if name == '-c':
        return re.search('assert|raise|exit|test', sys.orig_argv[-len(sys.argv)])
    if name in ('', '-'):
        return not (sys.flags.inspect or os.isatty(0))
    is_script = name.endswith('.py') and name != {launcher!a} and os.path.isfile(name)
    return is_script and os.stat(name).st_ctime_ns >= {started_ns}

if sys.version_info >= (3, 11) and is_grading_code(sys.argv[0]):
    start = len(sys.orig_argv) - len(sys.argv) + (sys.argv[0] == '') - (sys.argv[0] == '-c')
    options, rest = sys.orig_argv[1:start], sys.orig_argv[start:]
    if sys.argv[0] != '-c' or rest[0] == '-c':
        os.execv(sys.executable, [sys.executable, *options, {launcher!a}, *rest])
sys.path.remove(os.path.dirname(__file__))
own = sys.modules.pop(__name__)
try:
    import sitecustomize
except ImportError:
    sys.modules[__name__] = own
"""


class SubprocessTracer:
    def __init__(self, loader: str, started_ns: int) -> None:
        """Have each new Python start under a tracer. `loader` is an expression that gives this module."""
        folder = Path(tempfile.mkdtemp(prefix="firecell-grading-"))
        self._reports, launcher = folder / "reports", folder / "launcher.py"
        launcher.write_text(f"{loader}.run({str(self._reports)!a}, {started_ns})", "utf-8")
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(launcher=str(launcher), started_ns=started_ns))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))

    def take_reports(self) -> list[dict[str, Any]]:
        """Return the reports of the programs that have ended since the last call."""
        with contextlib.suppress(FileNotFoundError):
            lines = self._reports.read_text().splitlines()
            self._reports.unlink()
            return list(map(json.loads, lines))
        return []


def run(reports: str, started_ns: int) -> None:
    """Do as `python` would with this process's arguments, then run the tests that were defined, and report."""
    sys.argv = sys.argv[1:] or [""]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    script = None
    if sys.argv[0] in ("-c", "-", ""):
        source = sys.argv.pop(1).encode() if sys.argv[0] == "-c" else sys.stdin.buffer.read()
    else:
        script = main.__file__ = os.path.abspath(sys.argv[0])
        source = Path(script).read_bytes()
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script)) if script else ""
    tracer = CheckTracer(vars(main), script, started_ns)
    tracer.install()
    has_ended_well, pid = False, os.getpid()
    try:
        try:
            exec(tracer.compiled(source, script or "<string>"), vars(main))
        except SystemExit as ending:
            if ending.code:
                raise
        tracer.collect()
        tracer.run_tests("")
        if tracer.failures:
            sys.exit(tracer.failures[0])
        has_ended_well = True
    except AssertionError:
        tracer.failures.append(tracer.last_error())
        raise
    finally:
        if os.getpid() == pid:
            report = tracer.report() | {"has_checked": has_ended_well and tracer.has_checked}
            with open(reports, "a") as file:
                print(json.dumps(report), file=file)
