"""Trace the grading in its kernel, and report on each of its cells."""

import ast
import contextlib
import inspect
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from IPython.display import publish_display_data

from firecell._eval.sandboxed.instrumentation import HOOK, instrumented
from firecell._eval.sandboxed.subprocesses import SubprocessTracer
from firecell._eval.sandboxed.tracer import CheckTracer, wrap


class Grader(CheckTracer):
    def __init__(self, shell: Any, token_mime: str, script: str | None, loader: str) -> None:
        """`token_mime` is the type of the display in which it reports on each cell."""
        with tempfile.TemporaryFile() as file:
            super().__init__(shell.user_ns, script and str(Path.home() / script), os.fstat(file.fileno()).st_ctime_ns)
        self._shell = shell
        self._token_mime = token_mime
        self._source = ""
        self._subprocesses = SubprocessTracer(loader, self._started_ns)

    def install(self) -> None:
        super().install()
        getattr(sys, HOOK).update(
            {one.__name__: one for one in (self.ran, self.scripted, self.finish, self.run_tests, self.link)}
        )
        self._shell.ast_transformers.append(self)
        if self._script:
            self._shell.user_ns["__file__"] = self._script
        wrap(self._shell, "_showtraceback", self._on_traceback)

    def link(self, names: list[str]) -> None:
        """Link the grading's files into the working directory, in place of any that the notebook put there."""
        if not Path.cwd().samefile(Path.home()):
            for name in names:
                with contextlib.suppress(PermissionError):
                    Path(name).unlink(missing_ok=True)
                if os.path.lexists(name) or os.access(".", os.W_OK):
                    Path(name).symlink_to(Path.home() / name)

    def visit(self, module: ast.Module) -> ast.Module:
        """Instrument code before it runs. IPython calls this for each cell, and for the code that a magic runs."""
        if not (isinstance(module, ast.Module) and module.body):
            return module
        last = ast.unparse(module.body[-1])
        if not (found := re.search(rf"{HOOK}\['finish'\]\('(\w+)'\)$", last)):
            return instrumented(module, is_cell=False)
        self._token, self._source = found[1], ast.unparse(module)
        self._seen, self.failures, self._skipped = dict(self._shell.user_ns), [], []
        self._has_run_tests = self._needs_summary = False
        ending = module.body.pop()
        module = instrumented(module, is_cell=True)
        module.body.append(ending)
        return module

    def finish(self, token: str) -> None:
        self.collect()
        self._merge_subprocess_reports(with_failures=False)
        waiting = [*self._tests, *(cell for cell, _ in (*self._modules.values(), *self._caught))]
        report = self.report() | {"token": token, "has_tests": token in waiting}
        publish_display_data({self._token_mime: json.dumps(report)})  # type: ignore[no-untyped-call]

    def scripted(self, value: object, script: str) -> object:
        """Note a script that a cell magic ran. The magic has raised if it failed."""
        self._note_command(script, 0)
        return value

    def calling(self, function: Any, is_unused: bool = False) -> Any:
        if function is sys.exit or function is self._shell.exiter:
            return self._exit
        if inspect.ismethod(function) and function == self._shell.system:
            self._merge_subprocess_reports(with_failures=False)
        return super().calling(function, is_unused)

    def ran(self, value: object, command: str) -> object:
        """Note a `!command`, which fails the cell if nothing else looks at its exit code."""
        if "_exit_code" not in self._source:
            self._note_command(self._shell.var_expand(command, depth=1), self._shell.user_ns.get("_exit_code", 0))
        return value

    def _merge_subprocess_reports(self, with_failures: bool) -> None:
        for report in self._subprocesses.take_reports():
            self.failures += report["failures"] if with_failures else []
            self._skipped += report["skipped"]
            self.has_checked |= report["has_checked"]
            self._has_run_tests |= report["has_run_tests"]

    def _exit(self, code: object = None) -> NoReturn:
        """Stand in for `exit()`, with which a grading script may end. Only the notebook's own `exit()` is a trick."""
        if code:
            raise AssertionError(f"the grading exited with {code!r}")
        self.finish(self._token)
        raise SystemExit

    def _on_traceback(self, show: Callable[..., None], /, kind: Any, error: Any, *more: Any) -> None:
        """Record an error as a failure: `%run`, `%%capture` and widgets show an error and go on."""
        self.failures.append(f"{getattr(kind, '__name__', kind)}: {error}".removesuffix(": "))
        show(kind, error, *more)
