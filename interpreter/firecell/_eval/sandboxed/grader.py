"""Watch the grading in its kernel: which checks it makes, which tests it defines, and what fails without raising."""

import ast
import builtins
import contextlib
import doctest
import functools
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import traceback
import types
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from IPython.display import publish_display_data

from firecell._eval.sandboxed.marking import HOOK, is_test_name, marked
from firecell._eval.sandboxed.recognising import does_more_than_prepare, is_check, is_installed, is_test, truth_of
from firecell._eval.sandboxed.running import (
    Runner,
    Test,
    is_test_case,
    methods_of,
    outside_the_loop,
)

_NO_TESTS_COLLECTED = 5
_HIDES_EXIT_CODE = re.compile(r"(?<!install )\b(pytest|unittest)\b.*[|;]")


class Grader:
    """`receipt_mime` is the type of the display in which it reports on each cell."""

    def __init__(self, shell: Any, receipt_mime: str, script: str | None) -> None:
        self._shell = shell
        self._receipt_mime = receipt_mime
        self._script = script and str(Path.home() / script)
        self._receipt = self._source = ""
        self._seen: dict[str, object] = {}
        self._tests: dict[str, list[Test]] = {}
        # Tests that the grading has run by itself.
        self._done: list[object] = []
        self._failures: list[str] = []
        self._skipped: list[str] = []
        self._has_checked = self._has_run_command = self._needs_summary = False
        with tempfile.TemporaryFile() as file:
            self._started_ns = os.fstat(file.fileno()).st_ctime_ns

    def install(self) -> None:
        reports = (
            self.checked,
            self.caught,
            self.calling,
            self.judge,
            self.ran,
            self.scripted,
            self.compiled,
            self.collect,
        )
        setattr(sys, HOOK, {one.__name__: one for one in (*reports, self.finish, self.run_tests, self.link)})
        self._shell.ast_transformers.append(self)
        # Marked code must not be found by another process, nor a cached module by this one.
        sys.dont_write_bytecode = True
        if self._script:
            self._shell.user_ns["__file__"] = self._script
        _wrap(builtins, "compile", self._compile)
        _wrap(self._shell, "_showtraceback", self._on_traceback)
        _wrap(threading, "excepthook", self._on_thread_error)
        _wrap(doctest.DocTestRunner, "run", self._on_doctest)
        _wrap(unittest.TestResult, "startTest", self._on_test_case)
        _wrap(unittest.TestResult, "addSuccess", self._on_success)
        for name in ("addError", "addFailure", "addSubTest", "addUnexpectedSuccess"):
            _wrap(unittest.TestResult, name, self._on_outcome)

    def link(self, names: list[str]) -> None:
        """Have the grading's files in the working directory too, in place of any that the notebook put there."""
        if not Path.cwd().samefile(Path.home()):
            for name in names:
                with contextlib.suppress(PermissionError):
                    Path(name).unlink(missing_ok=True)
                if os.path.lexists(name) or os.access(".", os.W_OK):
                    Path(name).symlink_to(Path.home() / name)

    def visit(self, module: ast.Module) -> ast.Module:
        """IPython calls it for each cell, and for the code that a magic runs."""
        if not (isinstance(module, ast.Module) and module.body):
            return module
        last = ast.unparse(module.body[-1])
        if not (found := re.search(rf"{HOOK}\['finish'\]\('(\w+)'\)$", last)):
            return marked(module, is_cell=False)
        self._receipt, self._source = found[1], ast.unparse(module)
        self._seen, self._failures, self._skipped = dict(self._shell.user_ns), [], []
        self._has_run_command = self._needs_summary = False
        ending = module.body.pop()
        module = marked(module, is_cell=True)
        module.body.append(ending)
        return module

    def finish(self, receipt: str) -> None:
        self.collect()
        report = {
            "receipt": receipt,
            "failures": [failure[:1000] for failure in self._failures[:1000]],
            "skipped": [name[:200] for name in self._skipped[:50]],
            "has_checked": self._has_checked,
            "has_run_command": self._has_run_command,
            "needs_summary": self._needs_summary,
            "has_tests": receipt in self._tests,
        }
        publish_display_data({self._receipt_mime: json.dumps(report)})  # type: ignore[no-untyped-call]

    def run_tests(self, receipt: str) -> None:
        """Those of the cell that had this receipt."""
        if tests := [(name, test) for name, test in self._tests[receipt] if not self._has_run(test)]:
            runner = Runner(self._shell.user_ns, self._on_return)
            runner.run(tests)
            self._failures += runner.failures
            self._skipped += runner.skipped

    def collect(self, _: None = None) -> None:
        for name, value in list(self._shell.user_ns.items()):
            if self._seen.get(name) is not value and is_test(name, value):
                self._seen[name] = value
                if not any(value is test for tests in self._tests.values() for _, test in tests):
                    self._tests.setdefault(self._receipt, []).append((name, value))

    def checked(self, value: object = None) -> object:
        self._has_checked = True
        return value

    def caught(self, _: None) -> None:
        self._failures.append(traceback.format_exception_only(sys.exception())[0].strip())

    def judge(self, value: object, source: str) -> object:
        """A truth value that nothing else looks at is a check."""
        if (is_true := truth_of(value)) is not None:
            self._has_checked = True
            if not is_true:
                raise AssertionError(f"{source} is False")
        return value

    def ran(self, value: object, source: str) -> object:
        """A command whose exit code nothing else looks at is a check."""
        code = value.returncode if isinstance(value, subprocess.CompletedProcess) else None
        if source.startswith(("os.system(", "subprocess.call(")) and isinstance(value, int):
            code = value
        if source.startswith("get_ipython().system(") and "_exit_code" not in self._source:
            code = self._shell.user_ns.get("_exit_code", 0)
        if code is not None:
            source = " ".join(re.findall(r"""(?<=['"]).+(?=['"])""", source)).replace("', '", " ") or source
            self._note_command(source, code)
        return value

    def scripted(self, value: object, script: str) -> object:
        """Its magic has raised if it failed."""
        self._note_command(script, 0)
        return value

    def compiled(self, code: object) -> object:
        if not isinstance(code, str | bytes):
            return code
        return compile(marked(ast.parse(code), is_cell=False), "<string>", "exec")

    def calling(self, function: Any) -> Any:
        """What the grading calls in place of `function`."""
        if function is sys.exit or function is self._shell.exiter:
            return self._exit
        if function is unittest.main:
            return self._unittest_main
        if not isinstance(function, types.FunctionType | types.MethodType):
            return function
        name, package = getattr(function, "__name__", ""), str(function.__module__).partition(".")[0]
        if (package, name) in (("_pytest", "main"), ("ipytest", "run")):
            return functools.partial(self._pytest_main, function)
        if function is subprocess.run:
            return self._subprocess_run
        self._has_checked = self._has_checked or is_check(function, name)
        is_ours = is_test_name(name) and self._is_collected(function)
        return functools.partial(self._call_test, function) if is_ours else function

    def _is_collected(self, function: object) -> bool:
        self.collect()
        plain = getattr(function, "__func__", function)
        tests = (test for tests in self._tests.values() for _, test in tests)
        return any(plain is test or (isinstance(test, type) and plain in vars(test).values()) for test in tests)

    def _call_test(self, test: Any, /, *arguments: Any, **options: Any) -> Any:
        """One that raised or gave a truth value is run again, in case that was passed over."""

        def note(value: object) -> object:
            if arguments or options or truth_of(value) is not False:
                self._done.append(getattr(test, "__func__", test))
            return value

        async def awaiting(coroutine: Any) -> object:
            return note(await coroutine)

        value = test(*arguments, **options)
        return awaiting(value) if inspect.iscoroutine(value) else note(value)

    def _has_run(self, test: Any) -> bool:
        parts = [getattr(test, name) for name in methods_of(test)] if isinstance(test, type) else [test]
        done = self._done
        return bool(parts) and all(
            part in done if not is_test_case(test) else (test, part.__name__) in done for part in parts
        )

    def _exit(self, code: object = None) -> NoReturn:
        """A script may end so. Only the notebook's own `exit()` is a trick."""
        if code:
            raise AssertionError(f"the grading exited with {code!r}")
        self.finish(self._receipt)
        raise SystemExit

    def _unittest_main(self, *arguments: Any, **options: Any) -> Any:
        """It would take the kernel's arguments for its own."""
        with outside_the_loop():
            return unittest.main(*arguments, **{"argv": ["grading"], **options, "exit": False})

    def _pytest_main(self, main: Callable[..., int], /, *arguments: Any, **options: Any) -> int:
        given = arguments[0] if arguments else options.get("args")
        if isinstance(given, list) and any(str(one) == self._script for one in given):
            # That file is this cell, whose tests are run in any case.
            return 0
        with outside_the_loop(), _arguments(["pytest"]):
            code = main(*arguments, **options)
        if code not in (0, _NO_TESTS_COLLECTED):
            self._failures.append(f"pytest ended with exit code {int(code)}")
        self._has_run_command |= code == 0
        return code

    def _subprocess_run(self, *arguments: Any, **options: Any) -> Any:
        self._has_run_command |= bool(options.get("check"))
        return subprocess.run(*arguments, **options)

    def _note_command(self, command: str, code: int) -> None:
        if code:
            raise AssertionError(f"`{command}` ended with exit code {code}")
        self._has_run_command |= does_more_than_prepare(command)
        self._needs_summary |= bool(_HIDES_EXIT_CODE.search(command))

    def _compile(
        self, original: Callable[..., Any], /, source: Any, filename: Any, mode: str, *more: Any, **named: Any
    ) -> Any:
        """Marks the files that came with the grading or that it wrote, however they are run."""
        flags = more[0] if more else named.get("flags", 0)
        if (
            mode == "exec"
            and not flags & ast.PyCF_ONLY_AST
            and isinstance(source, str | bytes)
            and self._is_own(filename)
        ):
            source = marked(ast.parse(source, filename), is_cell=False)
        return original(source, filename, mode, *more, **named)

    def _is_own(self, filename: Any) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return os.stat(filename).st_ctime_ns >= self._started_ns and not is_installed(os.fsdecode(filename))
        return False

    def _on_return(self, name: str, test: object, value: object) -> None:
        self.judge(value, f"{name}()")
        self._has_checked |= is_check(test, getattr(test, "__name__", ""))

    def _on_traceback(self, show: Callable[..., None], /, kind: Any, error: Any, *more: Any) -> None:
        """`%run`, `%%capture` and widgets show an error and go on."""
        self._failures.append(f"{getattr(kind, '__name__', kind)}: {error}".removesuffix(": "))
        show(kind, error, *more)

    def _on_thread_error(self, show: Callable[..., None], /, facts: Any) -> None:
        if isinstance(facts.exc_value, AssertionError):
            self._failures.append(f"in a thread: AssertionError: {facts.exc_value}".removesuffix(": "))
        show(facts)

    def _on_doctest(self, run: Callable[..., Any], /, runner: object, test: Any, *more: Any, **named: Any) -> Any:
        results = run(runner, test, *more, **named)
        self._has_checked |= any(not example.options.get(doctest.SKIP) for example in test.examples)
        if results.failed:
            self._failures.append(f"{results.failed} of the {results.attempted} examples of {test.name} failed")
        return results

    def _on_test_case(self, start: Callable[..., None], /, result: object, case: unittest.TestCase) -> None:
        self._done.append((type(case), case.id().rpartition(".")[2]))
        start(result, case)

    def _on_success(self, add: Callable[..., None], /, result: object, case: unittest.TestCase) -> None:
        name = case.id().rpartition(".")[2]
        self._has_checked |= is_check(getattr(case, name, None), name)
        add(result, case)

    def _on_outcome(self, add: Callable[..., None], /, result: object, case: Any, *more: Any) -> None:
        add(result, case, *more)
        # A subtest that passed has None for its error.
        if not more or more[-1]:
            why = traceback.format_exception_only(more[-1][1])[0].splitlines()[0] if more else "it was to fail"
            self._failures.append(f"{case.id().removeprefix('__main__.')}: {why}")


def _wrap(holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(holder, name)
    setattr(holder, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


@contextlib.contextmanager
def _arguments(argv: list[str]) -> Iterator[None]:
    kernels, sys.argv = sys.argv, argv
    try:
        yield
    finally:
        sys.argv = kernels
