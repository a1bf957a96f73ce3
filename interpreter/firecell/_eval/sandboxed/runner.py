"""Run tests that exist only as objects in a kernel: with pytest if they may need it, and otherwise plainly."""

import asyncio
import contextlib
import functools
import inspect
import os
import sys
import tempfile
import traceback
import types
import unittest
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from firecell._eval.sandboxed.instrumentation import is_test_name

Test = tuple[str, Any]

_FIXTURE_MARKS = ("_fixture_function_marker", "_pytestfixturefunction")
_AROUND_TESTS = ("setup_module", "teardown_module", "setup_function", "teardown_function", "setUpModule")
_PYTEST_OPTIONS = ("-q", "-s", "--tb=short", "--color=no", "--noconftest", "-pno:cacheprovider", "-pno:faulthandler")


def is_fixture(value: object) -> bool:
    return any(inspect.getattr_static(value, name, None) is not None for name in _FIXTURE_MARKS)


def is_test_case(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, unittest.TestCase)


def methods_of(group: type) -> list[str]:
    """List a class's test methods, in the order in which they were written."""
    names = dict.fromkeys(name for base in reversed(group.__mro__) for name in vars(base))
    tests = [name for name in names if is_test_name(name) and callable(getattr(group, name))]
    return tests or (["runTest"] if is_test_case(group) and "runTest" in names else [])


def classes_in(group: type) -> list[type]:
    return [value for name, value in vars(group).items() if name.startswith("Test") and isinstance(value, type)]


def needed_by(function: Callable[..., object]) -> list[str]:
    """List the arguments that a function must be given. Each of `mock.patch`'s decorators gives one."""
    given = sum(one.new is sys.modules["unittest.mock"].DEFAULT for one in getattr(function, "patchings", ()))
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return [one.name for one in named if one.default is one.empty][given:]


@contextlib.contextmanager
def outside_the_loop() -> Iterator[None]:
    """Hide the kernel's running event loop, inside which a test could not start one of its own."""
    if (loop := asyncio._get_running_loop()) is None:
        yield
        return
    if task := asyncio.current_task():
        asyncio.tasks._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        if task:
            asyncio.tasks._enter_task(loop, task)


class TestRunner:
    def __init__(self, namespace: dict[str, Any], on_return: Callable[[str, object, object], None]) -> None:
        """`on_return` gets the name, the function and the value of each test that returns."""
        self.failures: list[str] = []
        self.skipped: list[str] = []
        self._namespace = namespace
        self._on_return = on_return

    def run(self, tests: list[Test]) -> None:
        with outside_the_loop():
            if sys.modules.get("pytest") or (any(map(_takes_arguments, tests)) and find_spec("pytest")):
                self._run_with_pytest(tests)
            else:
                self._run_plainly(tests)

    def _run_plainly(self, tests: list[Test]) -> None:
        module = types.SimpleNamespace(**self._namespace)
        with self._reporting("the module"), _set_up_and_torn_down(module, "module", sys.modules["__main__"]):
            for name, test in tests:
                with self._reporting(name):
                    if is_test_case(test):
                        # Its failures are seen as those of any unittest run are.
                        result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(test))
                        self.skipped += [f"{name}.{case.id().rpartition('.')[2]}" for case, _ in result.skipped]
                    elif isinstance(test, type):
                        self._run_class(name, test)
                    else:
                        with _set_up_and_torn_down(module, "function", test):
                            self._call(name, test)

    def _run_class(self, name: str, group: type) -> None:
        with _set_up_and_torn_down(group, "class", group):
            for method in methods_of(group):
                with self._reporting(f"{name}.{method}"):
                    instance = group()
                    with _set_up_and_torn_down(instance, "method", test := getattr(instance, method)):
                        self._call(f"{name}.{method}", test)
            for inner in classes_in(group):
                self._run_class(f"{name}.{inner.__name__}", inner)

    def _call(self, name: str, test: Callable[[], object]) -> None:
        if needed := needed_by(test):
            raise TypeError(
                f"it cannot be run: it takes {', '.join(needed)}, and the sandbox has no pytest to give that"
            )
        self._finish(name, test, test())

    def _finish(self, name: str, test: object, value: object) -> None:
        if inspect.isgenerator(value) or inspect.isasyncgen(value):
            raise TypeError("it cannot be run: a test may not yield")
        self._on_return(name, test, asyncio.run(value) if inspect.iscoroutine(value) else value)

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except unittest.SkipTest:
            self.skipped.append(name)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            shown = traceback.TracebackException.from_exception(error)
            shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith("firecell.")]
            print(f"{name} failed:\n{''.join(shown.format())}", file=sys.stderr)
            self.failures.append(f"{name}: {type(error).__name__}: {error}".removesuffix(": "))

    def _run_with_pytest(self, tests: list[Test]) -> None:
        import pytest

        module = types.ModuleType("test_grading")
        for name, value in list(self._namespace.items()):
            if is_fixture(value) or name in (*_AROUND_TESTS, "tearDownModule", "pytestmark", "pytest_generate_tests"):
                setattr(module, name, value)
        for place, (name, test) in enumerate(tests):
            setattr(module, f"{name}_{place + 1}" if hasattr(module, name) else name, test)

        class InMemory(pytest.Module):
            def _getobj(self) -> types.ModuleType:
                return module

        @pytest.hookimpl(wrapper=True)
        def call(pyfuncitem: Any) -> Any:
            test = pyfuncitem.obj
            is_run_by_plugin = inspect.iscoroutinefunction(test) and "anyio_backend" in pyfuncitem.funcargs
            if not is_run_by_plugin:
                pyfuncitem.obj = lambda **given: self._finish(pyfuncitem.name, test, test(**given))
            try:
                return (yield)
            finally:
                pyfuncitem.obj = test

        def note(report: Any) -> None:
            name = report.nodeid.partition("::")[2] or "pytest"
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                why = crash.message if crash else getattr(report.longrepr, "errorstring", str(report.longrepr))
                self.failures.append(f"{name}: {why.strip().splitlines()[0]}")
            elif report.skipped:
                self.skipped.append(name)

        plugin = types.ModuleType("firecell_grading")
        vars(plugin).update(
            pytest_pycollect_makemodule=lambda module_path, parent: InMemory.from_parent(parent, path=module_path),
            pytest_pyfunc_call=call,
            pytest_runtest_logreport=note,
            pytest_collectreport=note,
        )
        # The notebook's folder and variables have no say in which tests run.
        os.environ.pop("PYTEST_ADDOPTS", None)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "test_grading.py")).touch()
            Path(folder, "pytest.ini").write_text("[pytest]\nfilterwarnings = error::pytest.PytestCollectionWarning\n")
            code = pytest.main([str(file), *_PYTEST_OPTIONS], [plugin])
        if code == pytest.ExitCode.INTERRUPTED and not self.failures:
            raise KeyboardInterrupt
        if code and not self.failures:
            self.failures.append(f"pytest could not run the tests, and ended with {int(code)}")


def _takes_arguments(test: Test) -> bool:
    if not isinstance(value := test[1], type):
        return bool(needed_by(value))
    return any(needed_by(functools.partial(getattr(value, name)))[1:] for name in methods_of(value))


@contextlib.contextmanager
def _set_up_and_torn_down(holder: object, scope: str, subject: object) -> Iterator[None]:
    """Call pytest's `setup_method` and the like around a block. Their argument is optional."""

    def call(name: str) -> None:
        if function := getattr(holder, name, None):
            function(*[subject] * len(needed_by(function)))

    call(f"setup_{scope}")
    try:
        yield
    finally:
        call(f"teardown_{scope}")
