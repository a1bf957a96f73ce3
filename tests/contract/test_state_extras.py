"""What a fork has besides plain variables. Each probe must give what it gives in a sandbox that was left alone."""

import tomllib
from pathlib import Path

import pytest

from firecell import VariablesNotCarried
from support import stdout_of

pytestmark = [pytest.mark.on_newest_python, pytest.mark.process_only]

PRELUDE = """
import contextlib, csv, functools, io, os, re, sys, numpy as np, pandas as pd
def raised(call, *arguments):
    try: return call(*arguments)
    except Exception as error: return f'{type(error).__name__}: {error}'
def write(path, text):
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    with open(path, 'w') as file: file.write(text)
"""

GROUPS = tomllib.loads((Path(__file__).parents[1] / "corpus/extras.toml").read_text())
CASES = {name: [(one["cell"], one["probe"]) for one in group] for name, group in GROUPS.items()}

MODULE = """
import dataclasses, enum, functools, itertools, logging, math, threading, typing
print('imported', file=open('imports', 'a'))
COUNT, SEEN, NESTED, MISSING, T = 0, [], {'a': []}, object(), typing.TypeVar('T')
log, lock = logging.getLogger(__name__), threading.Lock()
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Config(typing.Generic[T]):
    size: int = 1
    made = []
config = Config()
def counted(function):
    calls = 0
    def wrapper():
        nonlocal calls; calls += 1
        return function(), calls
    return wrapper
@counted
def bump():
    global COUNT; COUNT += 1
    return COUNT
def remember(one=MISSING, into=[]):
    into.append(one is MISSING)
    return into
math.from_module = getattr(math, 'from_module', 0) * 0 + 1
"""


def shown(box, code):
    run = box.run(code)
    return run.error, run.stdout, [(one.text, sorted(one.mime), one.chart) for one in run.results]


def check(new_box, cases, generations=1):
    with new_box() as alone, new_box() as box:
        for code in (PRELUDE, *(code for code, _ in cases)):
            stdout_of(alone, code), stdout_of(box, code)
        copies = [box]
        try:
            for _ in range(generations):
                copies += copies[-1].fork()
            right = {probe: shown(alone, probe) for _, probe in cases}
            assert {probe: error for probe, (error, *_) in right.items() if error} == {}
            for copy in (copies[-1], box):
                got = {probe: shown(copy, probe) for probe in right}
                assert not [(probe, got[probe], right[probe]) for probe in right if got[probe] != right[probe]]
        finally:
            for copy in copies[1:]:
                copy.close()


@pytest.mark.parametrize("groups", ["patches shell", "settings", "objects databases"])
def test_a_fork_of_a_fork_is_as_its_original(new_box, groups):
    check(new_box, [case for name in groups.split() for case in CASES[name]], generations=2)


def test_a_fork_has_the_settings_of_the_libraries_for_analysis(new_box):
    check(new_box, CASES["libraries"])


def test_own_modules_are_copied_whatever_has_become_of_their_source(new_box):
    source = (f"write('package/own.py', {MODULE!r})", "1")
    check(new_box, [source, *CASES["modules"], ("write('package/own.py', 'broken(')", "1")], generations=2)


def test_own_modules_that_cannot_be_copied_are_imported_again_and_get_their_data(new_box):
    source = MODULE + "import ssl; context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)"
    client = ("from package.own import context", "context is own.context, context.check_hostname")
    check(new_box, [(f"write('package/own.py', {source!r})", "1"), *CASES["modules"], client], generations=2)


LOST = """
import asyncio, duckdb, ipywidgets, math, signal, sqlite3, threading
math.hook = (n for n in 'a')
write('own.py', 'fine = 1'); import own; own.lazy = (n for n in 'a')
async def poll(): await asyncio.sleep(99)
asyncio.create_task(poll())
threading.Thread(target=threading.Event().wait, name='worker', daemon=True).start()
ipywidgets.Button().on_click(lambda _: 1)
duckdb.sql('begin')
import polars; polars.set_random_seed(1)
custom = sqlite3.connect(':memory:'); custom.create_function('twice', 1, lambda n: 2 * n)
writing = sqlite3.connect('a.db'); writing.execute('create table t (n)'); writing.execute('insert into t values (1)')
"""


def test_what_cannot_be_carried_is_named_and_the_rest_is_carried(new_box):
    with new_box() as box:
        stdout_of(box, PRELUDE + LOST)
        with pytest.raises(VariablesNotCarried, match=r"math\.hook"):
            box.fork()
        with box.fork(accept_loss=True)[0] as child:
            run = child.run("print(own.fine, hasattr(own, 'lazy'), hasattr(math, 'hook'))")
        assert run.stdout == "1 False False\n"
        named = [
            "`math.hook`",
            "`own.lazy`",
            "task `poll`",
            "thread `worker`",
            "Button",
            "default connection",
            "set_random_seed",
            "twice",
            "`writing`",
        ]
        assert [sum(name in loss for loss in run.losses) for name in named] == [1] * len(run.losses)
