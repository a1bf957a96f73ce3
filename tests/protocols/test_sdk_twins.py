"""The blocking classes are derived from the async ones, and must still look hand-written to a user's tools."""

import collections.abc
import inspect
import pydoc
import re
import subprocess
import sys
import typing

import pytest

import firecell
from firecell import AsyncSandbox, Sandbox

# Each line with a comment is a mistake, and the comment is the code of the error that mypy must report for it.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import firecell
from firecell import AsyncCommand, AsyncSandbox, Command, Event, Execution, FileInfo, Sandbox, WatchEvent


class Mine(Sandbox):
    pass


def blocking() -> None:
    with Sandbox(ttl=5) as box:
        assert_type(box.run("1", timeout=2), Execution)
        assert_type(Sandbox.run(box, code="1"), Execution)
        assert_type(box.stream("1"), Iterator[Event])
        assert_type(box.files.list(recursive=True), list[FileInfo])
        assert_type(box.commands.start("ls", cwd="/"), Command)
        assert_type(box.commands.get("id").kill(), bool)
        assert_type(box.fork(2), list[Sandbox])
        assert_type(Mine().fork(), list[Mine])
        assert_type(Mine.connect("id"), Mine)
        assert_type(firecell.Audit().entries(after=1), Iterator[firecell.AuditEntry])
        assert_type(firecell.Keys("url").create("acme"), firecell.NewKey)
        with box.files.watch() as watch:
            assert_type(watch.get(1), WatchEvent | None)
        box.install("a", ["b"], upgrade=True)
        box.run(1)  # arg-type
        box.run()  # call-arg
        box.run("1", timeuot=2)  # call-arg
        box.run("1", language="cobol")  # arg-type
        box.commands.run("ls", cwd=1)  # arg-type
        box.commands.start("ls", background=True)  # call-arg
        box.fork(count="2")  # arg-type
        box.run("1").stdot  # attr-defined
    Sandbox(ttl="5")  # arg-type


async def awaited() -> None:
    async with AsyncSandbox(ttl=5) as box:
        assert_type(await box.run("1", timeout=2), Execution)
        assert_type(box.stream("1"), AsyncIterator[Event])
        assert_type(await box.commands.start("ls"), AsyncCommand)
        assert_type(await box.fork(), list[AsyncSandbox])
        await box.run(1)  # arg-type
        box.restart()  # unused-coroutine
    await Sandbox().run("1")  # misc
"""


def twins():
    pairs = [
        (getattr(firecell, name.removeprefix("Async")), getattr(firecell, name))
        for name in firecell.__all__
        if name.startswith("Async")
    ]
    for name, _ in inspect.getmembers(Sandbox, lambda member: isinstance(member, property)):
        if name not in ("id", "_driver"):
            pairs.append(tuple(returned(getattr(kind, name).fget) for kind in (Sandbox, AsyncSandbox)))
    parts = {blocking.__name__: (blocking, awaited) for blocking, awaited in pairs}
    return [*parts.values(), tuple(returned(kind.watch) for kind in parts["Files"])]


def returned(function):
    return typing.get_type_hints(function)["return"]


def methods(kind):
    return {name: one for name, one in inspect.getmembers(kind, inspect.isroutine) if not name.startswith("_")}


def test_mypy_passes_right_uses_and_reports_each_mistake(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "program.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    reported = set(re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", printed, re.MULTILINE))
    lines = enumerate(PROGRAM.split("\n"), 1)
    assert reported == {(str(number), line.partition("  # ")[2]) for number, line in lines if "  # " in line}, printed


@pytest.mark.on_newest_python
@pytest.mark.parametrize(("blocking", "awaited"), twins(), ids=lambda kind: kind.__name__)
def test_twins_have_the_same_methods_arguments_and_docstrings(blocking, awaited):
    def described(kind):
        return {name: (inspect.signature(one).parameters, one.__doc__) for name, one in methods(kind).items()}

    assert described(blocking) == described(awaited) != {}
    assert inspect.signature(blocking).parameters == inspect.signature(awaited).parameters
    for name, method in methods(blocking).items():
        assert not inspect.iscoroutinefunction(method)
        assert not inspect.isasyncgenfunction(method)
        assert method.__qualname__ == f"{blocking.__name__}.{name}"
        assert "Async" not in str(inspect.signature(method))


@pytest.mark.parametrize("name", ["run", "stream", "fork"])
def test_no_library_that_unwraps_a_blocking_method_takes_it_for_an_async_one(name):
    unwrapped = inspect.unwrap(getattr(Sandbox, name))
    assert not inspect.iscoroutinefunction(unwrapped)
    assert not inspect.isasyncgenfunction(unwrapped)


def test_help_shows_a_blocking_method_with_its_docstring():
    page = pydoc.render_doc(Sandbox, renderer=pydoc.plaintext)
    assert re.search(r"\|  run\([\s|]*self,[\s|]*code: str,", page)
    assert "Run a cell. A cell that fails raises nothing here" in page
    assert returned(Sandbox.stream) == collections.abc.Iterator[firecell.Event]


def test_a_wrong_argument_names_the_class_that_was_called(box):
    with pytest.raises(TypeError, match=r"^Sandbox\.run\(\) got an unexpected keyword argument 'timeuot'"):
        box.run("1", timeuot=1)
