"""Progress bars, updated displays and tracebacks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import Sandbox
from firecell._kernels.screen import Screen
from firecell._util.capped import cap_text


@pytest.fixture(scope="module")
def box(backend):
    with Sandbox(backend=backend) as sandbox:
        yield sandbox


def shown(pieces, limit=1000):
    screen = Screen(limit)
    for piece in pieces:
        screen.add(piece)
    return screen.text()


@pytest.mark.parametrize(
    ("written", "left"),
    [
        ("a\n 1%\r 50%\r100%\nb", "a\n100%\nb"),
        ("long line\rLONG", "LONG line"),
        ("1\r2\r", "2"),
        ("a,b\r\n1,2\r\n", "a,b\r\n1,2\r\n"),
        ("step 1\b2\b3", "step 3"),
        ("long line\r\x1b[Kok", "ok"),
        ("step 1\x1b[2K\x1b[1Gstep 2\x1b[2K\x1b[Gdone", "done"),
        ("a 0\nb 0\x1b[1Fa 1\nb 1", "a 1\nb 1"),
        ("outer 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1\n", "outer 1\ninner 1"),
        ("\x1b[31mred\x1b[0m\x1b[", "\x1b[31mred\x1b[0m\x1b["),
    ],
)
def test_a_rewritten_line_keeps_its_last_state(written, left):
    assert shown([written]) == shown(written) == left


@given(st.lists(st.sampled_from(["a", "bc", "\r", "\n", "\b", "\x1b[K", "\x1b[A"])).map("".join), st.integers(1, 5))
def test_where_messages_divide_the_text_makes_no_difference(text, size):
    assert shown(text[start : start + size] for start in range(0, len(text), size)) == shown([text])


@given(st.lists(st.sampled_from(["a", "\n", "\r\n", "\n" * 40, "x" * 5000])), st.integers(2, 20_000))
def test_text_that_rewrites_nothing_is_unchanged(pieces, limit):
    assert shown(pieces, limit) == cap_text("".join(pieces), limit)


def test_a_long_running_bar_is_one_line_and_is_not_cut(box):
    run = box.run("for n in range(30_000): print(f'\\r{n:6} ' + '#' * 50, end='')\nprint('\\ndone')")
    assert (run.stdout, run.truncated) == (f" 29999 {'#' * 50}\ndone\n", False)
    assert box.executions.output(run.id).count("\r") == 30_000


def test_an_update_to_an_earlier_cells_display_is_this_cells_result(box):
    box.run("from IPython.display import *; handle = display('start', display_id=True)")
    assert [result.text for result in box.run("handle.update(1); handle.update(2)").results] == ["2"]
    assert box.run("gone = display(1, display_id=True); clear_output(); gone.update(2)").results == []


def test_markup_has_its_source_as_its_text(box):
    run = box.run("from IPython.display import *; display(Markdown('*a*'), Latex('$b$'), Math('c'))")
    assert [result.text for result in run.results] == ["*a*", "$b$", "$\\displaystyle c$"]
    assert run.results[1].mime["text/latex"] == "$b$"


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("x = 1\n1 / 0", 2),
        ("\n\n  \n1 / 0\n", 4),
        ("\nx = 1\ndef (", 3),
        ("if 1:\n    a = 1\n  b = 2", 3),
        ("!true a \\\n b\nx = 1\n1 / 0", 4),
        ("def fail():\n    1 / 0\nfail()", 2),
        ("x = 1\nexec('def (')", 2),
        ("import json\njson.loads('{')", 2),
        ("import sys\nsys.stdout.write(3)", 2),
        ("input()", 1),
        ("x = 1\nexit(3)", 2),
        ("\n%%time\nx = 1\n1 / 0", 4),
        ("import matplotlib.pyplot as plt\nplt.bar([1, 2], [1, 2, 3])", 2),
        ("class A:\n    def __repr__(self): raise ValueError\nA()", 2),
        ("try: input()\nexcept Exception as error:\n    raise ValueError from error", 3),
        ("try: input()\nexcept Exception as error:\n    raise ExceptionGroup('all', [error])", 3),
    ],
)
def test_an_error_names_its_line_and_none_of_our_frames(box, code, line):
    run = box.run(code)
    assert (run.status, run.error.line, run.stderr) == ("error", line, "")
    assert run.error.name in run.error.traceback
    assert not [name for name in ("firecell_guest", "ipykernel", "IPython/") if name in run.error.traceback]


def test_the_line_is_of_this_cell_also_for_a_timeout(box):
    box.run("import time\n\n\ndef wait(): time.sleep(60)")
    error = box.run("\nwait()", timeout=0.3).error
    assert (error.name, error.line) == ("Timeout", 2)
    assert "----> 2 wait()" in error.traceback


def test_a_real_cell_has_all_its_parts(box):
    assert box.run("x = 1").to_text() == "(no output)"
    text = box.run(
        "import pandas as pd, PIL.Image; from IPython.display import *\n"
        "frame = pd.DataFrame({'region': ['North'], 'eur': [3.5]}); frame.to_csv('out.csv')\n"
        "display(frame, HTML('<style>b {}</style><b>bold</b> &amp; plain'), Markdown('# Head'), JSON({'a': 1}))\n"
        "display(PIL.Image.new('RGB', (2, 3))); frame.plot.bar(x='region'); print('\\x1b[1mhello')\n"
        "frame['missing']"
    ).to_text(3000)
    assert text.startswith("Error at line 5: KeyError: 'missing'\n")
    parts = ["stdout:\nhello", "| North | 3.5 |", "HTML: bold & plain", "# Head", '{"a": 1}', "size=2x3", "North = 3.5"]
    assert [part for part in [*parts, "File created: out.csv"] if part not in text] == []
