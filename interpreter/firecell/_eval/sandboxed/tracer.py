"""Trace the grading's code: which checks it makes, which tests it defines, and what fails without raising."""

import ast
import asyncio
import builtins
import contextlib
import doctest
import functools
import inspect
import os
import shlex
import subprocess
import sys
import threading
import traceback
import types
import unittest
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from firecell._eval.sandboxed.detection import (
    is_check,
    is_grading_code,
    is_installed,
    is_test,
    may_check,
    outcome_of,
    raised_by_grading,
    truth_of,
)
from firecell._eval.sandboxed.instrumentation import HOOK, instrumented, is_test_name
from firecell._eval.sandboxed.runner import Test, TestRunner, is_test_case, methods_of, needed_by, outside_the_loop
from firecell._eval.sandboxed.shell import is_runner, read_script

Namespace = dict[str, Any]

_NO_TESTS_COLLECTED = 5
_COMMANDS = (os.system, subprocess.run, subprocess.call, subprocess.check_call, subprocess.check_output)
_HOOKS = "asserted checked caught forget calling entered check_truth dropped compiled collect"


class CheckTracer:
    def __init__(self, namespace: Namespace, script: str | None, started_ns: int) -> None:
        """Files that have changed since `started_ns` are the grading's."""
        self.failures: list[str] = []
        self.has_checked = False
        self._namespace = namespace
        self._script = script
        self._started_ns = started_ns
        # It names the cell that is running.
        self._token = ""
        self._seen: dict[str, object] = {}
        self._tests: dict[str, list[Test]] = {}
        # The other namespaces in which tests were defined, by id, each with its cell's token.
        self._modules: dict[int, tuple[str, Namespace]] = {}
        # Tests that the grading has run by itself, and the code of those that it has begun.
        self._done: list[object] = []
        self._entered: set[types.CodeType] = set()
        # Failures that were caught, by the cell's token and by what a later check must look at to have handled them.
        self._caught: dict[tuple[str, frozenset[object]], str] = {}
        self._skipped: list[str] = []
        self._has_run_tests = self._needs_summary = False

    def install(self) -> None:
        setattr(sys, HOOK, {name: getattr(self, name) for name in _HOOKS.split()})
        # Instrumented code must not be found by another process, nor a cached module by this one.
        sys.dont_write_bytecode = True
        wrap(builtins, "compile", self._compile)
        wrap(threading, "excepthook", self._on_thread_error)
        wrap(Future, "set_exception", self._on_future_error)
        for name in ("result", "exception"):
            wrap(Future, name, self._on_future_read)
        wrap(doctest.DocTestRunner, "run", self._on_doctest)
        for kind in (unittest.TestCase, unittest.IsolatedAsyncioTestCase):
            wrap(kind, "_callTestMethod", self._on_test_method)
        wrap(unittest.TestResult, "startTest", self._on_test_case)
        wrap(unittest.TestResult, "addSuccess", self._on_success)
        for name in ("addError", "addFailure", "addSubTest", "addUnexpectedSuccess"):
            wrap(unittest.TestResult, name, self._on_outcome)

    def report(self) -> dict[str, Any]:
        return {
            "failures": [failure[:1000] for failure in self.failures[:1000]],
            "skipped": [name[:200] for name in self._skipped[:50]],
            "has_checked": self.has_checked,
            "has_run_tests": self._has_run_tests,
            "needs_summary": self._needs_summary,
        }

    def run_tests(self, token: str) -> None:
        """Run the tests of the cell with this token. A failure that it caught, and no check read, then fails it."""
        groups = [(self._namespace, self._tests.get(token, []))]
        groups += [(module, self._tests_in(module)) for cell, module in self._modules.values() if cell == token]
        for namespace, found in groups:
            if tests := [(name, test) for name, test in found if not self._has_run(test)]:
                runner = TestRunner(namespace, self._on_return)
                runner.run(tests)
                self.failures += runner.failures
                self._skipped += runner.skipped
        self.failures += [self._caught.pop(key) for key in list(self._caught) if key[0] in (token, self._token)]

    def collect(self, namespace: Namespace | None = None) -> None:
        if namespace is not None and namespace is not self._namespace:
            self._modules.setdefault(id(namespace), (self._token, namespace))
            return
        for name, value in list(self._namespace.items()):
            if self._seen.get(name) is not value and is_test(name, value):
                self._seen[name] = value
                if not self._is_known(value):
                    self._tests.setdefault(self._token, []).append((name, value))

    def _is_known(self, value: object) -> bool:
        return any(value is test for tests in self._tests.values() for _, test in tests)

    def _tests_in(self, module: Namespace) -> list[Test]:
        """List a module's tests, unless the grading chose some. Without pytest, one with arguments is a helper."""
        tests = [(name, value) for name, value in module.items() if is_test(name, value)]
        if not ("pytest" in module or is_test_name(str(module.get("__name__")))):
            tests = [(name, test) for name, test in tests if isinstance(test, type) or not needed_by(test)]
        others = [(name, test) for name, test in tests if not (self._is_known(test) or self._has_run(test))]
        if len(others) == len(tests):
            return tests
        self._skipped += [f"{module.get('__name__')}.{name}" for name, _ in others]
        return []

    def asserted(self, value: object, names: tuple[str, ...] | None) -> bool:
        """Note an assertion, and return whether it holds. `names` is None if a failure would be lost."""
        outcome = outcome_of(value)
        if outcome and names is not None:
            self.checked(None, names)
        return outcome is not False

    def checked(self, value: object = None, names: tuple[str, ...] = ()) -> object:
        """Note a check. `names` are the variables that it reads."""
        self.has_checked = True
        self.forget(*names)
        return value

    def caught(self, is_checking: bool, names: tuple[str, ...]) -> None:
        """Note a failure that a `try` caught.

        `is_checking` says that the `try` has checks of its own, and `names` are where it keeps their outcome.
        """
        error = sys.exception()
        if is_checking or (isinstance(error, AssertionError) and raised_by_grading(error)):
            self._caught.setdefault((self._token, frozenset(names)), f"caught and passed over: {self.last_error()}")

    def forget(self, *keys: object) -> None:
        """Forget the caught failures whose outcome these variables or futures hold."""
        for key in list(self._caught):
            if not key[1].isdisjoint(keys):
                self._caught.pop(key, None)

    def last_error(self) -> str:
        return _described(sys.exception())

    def entered(self, _: None) -> None:
        if is_test_name((code := sys._getframe(1).f_code).co_name):
            self._entered.add(code)

    def check_truth(self, value: object, source: str, names: tuple[str, ...] = ()) -> object:
        """Treat a truth value that nothing else looks at as a check."""
        if (is_true := truth_of(value)) is not None:
            if not is_true:
                raise AssertionError(f"{source} is False")
            self.checked(None, names)
        return value

    def dropped(self, value: object, source: str, function: Any) -> object:
        """Check an unused result of one of the grading's own functions. Any other may give False and mean no harm."""
        if is_grading_code(function) and (may_check(function.__name__) or truth_of(value) is False):
            self.check_truth(value, source)
        return value

    def compiled(self, code: Any, filename: str = "<string>") -> Any:
        if not isinstance(code, str | bytes):
            return code
        return compile(instrumented(ast.parse(code, filename), is_cell=False), filename, "exec")

    def calling(self, function: Any, is_unused: bool = False) -> Any:
        """Return what the grading calls in place of `function`. `is_unused` says that nothing looks at its value."""
        if function is unittest.main:
            return self._unittest_main
        if function is asyncio.gather:
            return self._gather
        if any(function is one for one in _COMMANDS):
            return functools.partial(self._call_command, function, is_unused)
        if not isinstance(function, types.FunctionType | types.MethodType):
            return function
        name, package = getattr(function, "__name__", ""), str(function.__module__).partition(".")[0]
        if (package, name) in (("_pytest", "main"), ("ipytest", "run")):
            return functools.partial(self._pytest_main, function)
        self.has_checked = self.has_checked or is_check(function, name)
        is_ours = is_test_name(name) and self._is_collected(function)
        return functools.partial(self._call_test, function) if is_ours else function

    def _is_collected(self, function: Any) -> bool:
        self.collect()
        plain = getattr(function, "__func__", function)
        tests = (test for tests in self._tests.values() for _, test in tests)
        if any(plain is module.get(plain.__name__) for _, module in self._modules.values()):
            return True
        return any(plain is test or (isinstance(test, type) and plain in vars(test).values()) for test in tests)

    def _call_test(self, test: Any, /, *arguments: Any, **options: Any) -> Any:
        """Call a test. One that raised or gave a truth value is run again later, in case that was passed over."""

        def note(value: object) -> object:
            if arguments or options or truth_of(value) is not False:
                self._done.append(getattr(test, "__func__", test))
            return value

        async def awaiting(coroutine: Any) -> object:
            return note(await coroutine)

        value = test(*arguments, **options)
        return awaiting(value) if inspect.iscoroutine(value) else note(value)

    def _has_run(self, test: Any) -> bool:
        if getattr(inspect.unwrap(test), "__code__", None) in self._entered and needed_by(test):
            return True
        parts = [getattr(test, name) for name in methods_of(test)] if isinstance(test, type) else [test]
        done = self._done
        return bool(parts) and all(
            part in done if not is_test_case(test) else (test, part.__name__) in done for part in parts
        )

    def _unittest_main(self, *arguments: Any, **options: Any) -> Any:
        """Stand in for `unittest.main`, which would take the kernel's arguments for its own."""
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
            self.failures.append(f"pytest ended with exit code {int(code)}")
        self._has_run_tests |= code == 0
        return code

    def _gather(self, *arguments: Any, **options: Any) -> Any:
        """Stand in for `asyncio.gather`, which with `return_exceptions` raises nothing."""

        def look_at(done: asyncio.Future[Any]) -> None:
            errors = [] if done.cancelled() or done.exception() else done.result()
            for error in errors:
                if isinstance(error, AssertionError) and raised_by_grading(error):
                    self.failures.append(f"in a task: {_described(error)}")

        (gathered := asyncio.gather(*arguments, **options)).add_done_callback(look_at)
        return gathered

    def _call_command(self, run: Callable[..., Any], is_unused: bool, /, *arguments: Any, **options: Any) -> Any:
        self._merge_subprocess_reports(with_failures=False)
        value = run(*arguments, **options)
        if is_unused or options.get("check") or run in (subprocess.check_call, subprocess.check_output):
            code = value if isinstance(value, int) else getattr(value, "returncode", 0)
            self._note_command(_as_script(arguments[0] if arguments else options.get("args")), code)
        return value

    def _note_command(self, command: str, code: int) -> None:
        if code:
            raise AssertionError(f"`{command}` ended with exit code {code}")
        self._merge_subprocess_reports(with_failures=True)
        checks = read_script(command)
        # A runner's summary says whether it had any test to run.
        self.has_checked |= checks.is_check and not checks.runs_tests
        self._has_run_tests |= checks.runs_tests
        self._needs_summary |= checks.runs_tests and not checks.is_check
        self._skipped += [f"`{one}` (its exit code is hidden)" for one in checks.hidden if not is_runner(one)]

    def _merge_subprocess_reports(self, with_failures: bool) -> None:
        """Merge what the Python programs that it started have reported."""

    def _compile(
        self, original: Callable[..., Any], /, source: Any, filename: Any, mode: str, *more: Any, **named: Any
    ) -> Any:
        """Instrument the files that came with the grading or that it wrote, however they are run."""
        flags = more[0] if more else named.get("flags", 0)
        if (
            mode == "exec"
            and not flags & ast.PyCF_ONLY_AST
            and isinstance(source, str | bytes)
            and self._is_own(filename)
        ):
            source = instrumented(ast.parse(source, filename), is_cell=False)
        return original(source, filename, mode, *more, **named)

    def _is_own(self, filename: Any) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return os.stat(filename).st_ctime_ns >= self._started_ns and not is_installed(os.fsdecode(filename))
        return False

    def _on_return(self, name: str, test: object, value: object) -> None:
        self.check_truth(value, f"{name}()")
        self.has_checked |= is_check(test, getattr(test, "__name__", ""))

    def _on_thread_error(self, show: Callable[..., None], /, info: Any) -> None:
        if isinstance(info.exc_value, AssertionError):
            self.failures.append(f"in a thread: AssertionError: {info.exc_value}".removesuffix(": "))
        show(info)

    def _on_future_error(self, keep: Callable[..., None], /, future: Future[Any], error: Any) -> None:
        if isinstance(error, BaseException) and raised_by_grading(error, at_any_depth=True):
            self._caught[self._token, frozenset([future])] = f"in a future that was not read: {_described(error)}"
        keep(future, error)

    def _on_future_read(self, read: Callable[..., Any], /, future: Future[Any], *more: Any, **named: Any) -> Any:
        value = None
        try:
            return (value := read(future, *more, **named))
        finally:
            if not isinstance(value, AssertionError):
                self.forget(future)

    def _on_test_method(self, call: Callable[..., None], /, case: unittest.TestCase, method: Any) -> None:
        """Check what a test method returns. unittest drops that, even a coroutine."""

        async def awaiting(coroutine: Any = None) -> None:
            self.check_truth(await (coroutine or method()), f"{case.id().rpartition('.')[2]}()")

        def calling() -> None:
            if inspect.iscoroutine(value := method()):
                asyncio.run(awaiting(value))
            self.check_truth(value, f"{case.id().rpartition('.')[2]}()")

        is_async = isinstance(case, unittest.IsolatedAsyncioTestCase) and inspect.iscoroutinefunction(method)
        call(case, awaiting if is_async else calling)

    def _on_doctest(self, run: Callable[..., Any], /, runner: object, test: Any, *more: Any, **named: Any) -> Any:
        results = run(runner, test, *more, **named)
        self.has_checked |= any(not example.options.get(doctest.SKIP) for example in test.examples)
        if results.failed:
            self.failures.append(f"{results.failed} of the {results.attempted} examples of {test.name} failed")
        return results

    def _on_test_case(self, start: Callable[..., None], /, result: object, case: unittest.TestCase) -> None:
        self._done.append((type(case), case.id().rpartition(".")[2]))
        start(result, case)

    def _on_success(self, add: Callable[..., None], /, result: object, case: unittest.TestCase) -> None:
        name = case.id().rpartition(".")[2]
        self.has_checked |= is_check(getattr(case, name, None), name)
        add(result, case)

    def _on_outcome(self, add: Callable[..., None], /, result: object, case: Any, *more: Any) -> None:
        add(result, case, *more)
        # A subtest that passed has None for its error.
        if not more or more[-1]:
            why = traceback.format_exception_only(more[-1][1])[0].splitlines()[0] if more else "it was to fail"
            self.failures.append(f"{case.id().removeprefix('__main__.')}: {why}")


def _described(error: BaseException | None) -> str:
    return traceback.format_exception_only(error)[0].strip()


def _as_script(command: object) -> str:
    return shlex.join(map(str, command)) if isinstance(command, list | tuple) else str(command)


def wrap(holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(holder, name)
    setattr(holder, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


@contextlib.contextmanager
def _arguments(argv: list[str]) -> Iterator[None]:
    kernels, sys.argv = sys.argv, argv
    try:
        yield
    finally:
        sys.argv = kernels
