"""Warming does not show, on any backend. test_differential.py has the comparison with a stock kernel."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from firecell._agent.messages import Message
from firecell._kernels.cell import Cell
from support import stdout_of

AGG = "import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt\n"
WITH_LIB = {"PYTHONPATH": "/home/user/lib", "REGION": "North"}
FROM_LIB = "import mine, os; print(mine.__file__, os.environ['REGION'])"


def titles(run):
    return [result.chart.axes[0].title for result in run.results if result.chart]


def colours(box, path):
    return len(Image.open(io.BytesIO(box.files.read(path))).getcolors(2**24))


def test_a_shown_agg_figure_is_returned_once_and_stays_open(box):
    run = box.run(AGG + "plt.plot([1, 2]); plt.title('a'); plt.show(); plt.savefig('a.png')")
    assert (titles(run), run.stderr, colours(box, "a.png") > 2) == (["a"], "", True)
    assert titles(box.run("plt.figure(); plt.title('b'); plt.show()")) == ["b"]
    assert titles(box.run("plt.figure(1); plt.title('c'); plt.savefig('c.png'); plt.gcf().show()")) == ["c"]
    assert titles(box.run("plt.gca().ticklabel_format(style='sci'); plt.show(); plt.figure(2).show()")) == ["c", "b"]


def test_the_chosen_backend_outlasts_a_rollback(box):
    box.run(AGG)
    assert box.run("1 / 0", atomic=True).rolled_back
    box.run("plt.plot([1, 2]); plt.show(); plt.savefig('a.png')")
    assert colours(box, "a.png") > 2


def test_libraries_find_jupyter(box):
    code = "import pandas; print(type(get_ipython()).__name__, pandas.get_option('display.max_columns'))"
    assert stdout_of(box, code) == "ZMQInteractiveShell 20"


def test_matplotlibrc_is_read_after_a_restart(box):
    width = "import matplotlib; print(matplotlib.rcParams['lines.linewidth'])"
    assert stdout_of(box, width) == "1.5"
    box.files.write("matplotlibrc", "lines.linewidth: 7")
    box.restart()
    assert stdout_of(box, width) == "7.0"


def test_a_font_in_the_home_is_found(box):
    (source,) = stdout_of(box, "import matplotlib; print(matplotlib.get_data_path() + '/fonts/ttf/cmr10.ttf')").split()
    box.run(f"!mkdir .fonts; cp {source} .fonts/own.ttf")
    box.restart()
    code = "from matplotlib.font_manager import fontManager; print(fontManager.ttflist[-1].fname)"
    assert stdout_of(box, code) == "/home/user/.fonts/own.ttf"


@pytest.mark.lengthy
def test_a_start_up_variable_holds_in_every_kernel_of_the_sandbox(new_box):
    with new_box(env=WITH_LIB) as box:
        box.files.write("lib/mine.py", "")
        # The cold start takes longer than this.
        first = box.run(FROM_LIB, timeout=1.5)
        assert (first.stdout, first.stderr, first.state_lost) == ("/home/user/lib/mine.py North\n", "", False)
        assert first.execution_count == 1
        assert box.run(FROM_LIB, context=box.contexts.create()).stdout == first.stdout
        box.restart()
        assert box.run(FROM_LIB).stdout == first.stdout
        (child,) = box.fork()
        with child:
            child.files.write("lib/other.py", "")
            assert child.run(f"import other; {FROM_LIB}").stdout == first.stdout


def test_an_ordinary_variable_costs_no_cold_start(new_box):
    code = "from firecell_guest._interpreter.startup import START; print(START.is_cold)"
    with new_box(env={"LANGCHAIN_API_KEY": "k", "TZ": "UTC", "MPLBACKEND": "agg", "PYTHONUNBUFFERED": "1"}) as box:
        assert stdout_of(box, code) == "False"


def test_a_variable_with_which_no_kernel_starts_is_named(new_box):
    with new_box(env={"PYTHONHASHSEED": "many"}) as box:
        run = box.run("1")
        assert (run.status, "PYTHONHASHSEED" in run.stderr, box.run("2").stderr) == ("ok", True, "")


def test_a_variable_that_comes_too_late_is_named(box, new_box):
    box.run("kept = 1")
    with new_box(checkpoint=box.checkpoint(), env={"PYTHONOPTIMIZE": "1", "REGION": "North"}) as copy:
        run = copy.run("kept")
        assert (run.status, "read PYTHONOPTIMIZE when it started" in run.stderr) == ("ok", True)


def test_a_restart_completes_open_files_and_outlasts_a_handler_that_hangs(box):
    box.run("import atexit, time; f = open('a', 'w'); f.write('kept'); atexit.register(time.sleep, 600)")
    box.restart()
    assert (box.files.read("a"), box.run("f").error.name) == (b"kept", "NameError")


@pytest.mark.parametrize(
    "code",
    [
        "import ipywidgets\nwith ipywidgets.Output():\n    1 / 0",
        "import ipywidgets\n@ipywidgets.interact(n=1)\ndef f(n): 1 / 0",
        "try:\n    1 / 0\nexcept ZeroDivisionError:\n    get_ipython().showtraceback()",
    ],
    ids=["output", "interact", "shown"],
)
def test_an_exception_that_is_shown_and_handled_does_not_fail_the_cell(box, code):
    run = box.run(f"{code}\nprint('runs on')")
    assert (run.status, run.stdout, "ZeroDivisionError" in run.stderr) == ("ok", "runs on\n", True)


def test_an_error_keeps_its_line_when_a_library_wraps_the_showing_of_it(box):
    box.run("shell = get_ipython(); show = shell.showtraceback; shell.showtraceback = lambda *a, **k: show(*a, **k)")
    run = box.run("x = 1\n1 / 0")
    assert (run.error.line, "1 / 0" in run.error.traceback, run.stderr) == (2, True, "")


def test_clearing_a_widget_leaves_the_rest_of_the_cell(box):
    run = box.run("""
import ipywidgets
print('before')
out = ipywidgets.Output()
for n in range(3):
    with out:
        out.clear_output(wait=True)
        print('step', n)
print('after')
""")
    assert run.stdout.splitlines() == ["before", "step 2", "after"]


@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.sampled_from(["print", "clear"]))))
def test_no_output_is_lost_but_by_the_clearing_of_its_own_place(steps):
    cell, places = Cell(lambda *_: None, "id"), {"a": [], "b": [], None: []}

    def send(kind, content):
        cell.take(Message(kind, "id", json.dumps(content).encode()))

    for number, (widget, action) in enumerate(steps):
        if widget:
            send("comm_msg", {"comm_id": widget, "data": {"state": {"msg_id": "id"}}})
        if action == "print":
            places[widget].append(str(number))
            send("stream", {"name": "stdout", "text": f"{number}\n"})
        elif widget:
            places[widget].clear()
            send("clear_output", {})
        if widget:
            send("comm_msg", {"comm_id": widget, "data": {"state": {"msg_id": ""}}})
    cell.output.flush()
    lines = cell.output.text("stdout").split()
    assert len(lines) == len(set(lines))
    for shown in places.values():
        assert [line for line in lines if line in shown] == shown
