"""Vega works out a chart in a process of its own, which the sandbox's user never meets."""

import pytest

from firecell import Sandbox
from firecell_guest._results.charts.vega import child
from support import stdout_of

SETUP = """
import altair as alt, os, pandas as pd, subprocess, sys
from firecell_guest._results.charts.vega import child
doubled = alt.Chart(pd.DataFrame({'k': ['a', 'b'], 'n': [1, 4]})).transform_calculate(m='2 * datum.n')
doubled = doubled.mark_bar().encode(x='k', y='m:Q')
endless = alt.Chart(alt.sequence(0, 60_000, as_='n')).transform_loess('n', 'n', bandwidth=1)
endless = endless.mark_line().encode(x='n:Q', y='n:Q')
"""


@pytest.fixture(scope="module")
def plotter(backend):
    with Sandbox(backend=backend) as box:
        assert box.run(SETUP).status == "ok"
        yield box


def plot_of(run):
    (axes,) = run.results[0].chart.axes
    return axes


@pytest.mark.on_gvisor
def test_a_transform_is_read_and_leaves_no_trace(plotter):
    run = plotter.run("doubled")
    assert [(bars.x, bars.y) for bars in plot_of(run).series] == [(["a", "b"], [2, 8])]
    assert (run.processes, run.files, run.losses, run.limits_hit, run.stderr) == ([], [], [], {}, "")
    assert plotter.run("os.wait()").error.name == "ChildProcessError"
    assert stdout_of(plotter, "print('vl_convert' in sys.modules)") == "False"


@pytest.mark.process_only
def test_a_cell_that_showed_a_transform_is_undone_exactly(plotter):
    plotter.run("numbers = (n for n in range(3))")
    run = plotter.run("next(numbers); display(doubled); 1 / 0", atomic=True)
    assert (run.rolled_back, run.losses, plot_of(run).unread) == (True, [], [])
    assert stdout_of(plotter, "print(next(numbers)); del numbers") == "0"


def test_a_command_that_only_resembles_the_renderer_is_listed(plotter):
    run = plotter.run("subprocess.run([*child.RENDERER_COMMAND, 'x'], input=b'', capture_output=True);")
    assert [process.command[-1] for process in run.processes] == ["x"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_SECONDS", 1), ("MAX_BYTES", 2**20)])
def test_a_runaway_costs_only_the_reading(plotter, limit, value):
    run = plotter.run(f"child.{limit} = {value}; display(endless); child.{limit} = {getattr(child, limit)}")
    assert (run.status, plot_of(run).unread) == ("ok", ["transformed data"])
    assert plotter.run("os.wait()").error.name == "ChildProcessError"


@pytest.mark.process_only
def test_a_sandbox_with_no_memory_to_spare_keeps_its_kernel(backend):
    with Sandbox(backend=backend, limits={"memory_mb": 300}) as box:
        room = 275 * 2**20 - box.run(SETUP).usage.peak_memory_bytes
        assert box.run(f"kept = b'x' * {room}").status == "ok"
        run = box.run("alt.Chart(alt.sequence(0, 1e7, as_='n')).mark_point().encode(x='n:Q')")
        assert (run.status, run.state_lost, plot_of(run).unread) == ("ok", False, ["transformed data"])


def test_a_timeout_stops_the_renderer_and_keeps_the_variables(plotter):
    run = plotter.run("endless", timeout=0.7)
    assert not run.state_lost
    assert plotter.run("doubled; os.wait()").error.name == "ChildProcessError"


def test_without_vl_convert_plain_layers_are_still_read(plotter):
    plain = "alt.Chart(doubled.data).mark_point().encode(x='k', y='n')"
    run = plotter.run(f"sys.modules['vl_convert'] = None; display(doubled + {plain}); del sys.modules['vl_convert']")
    assert ([one.y for one in plot_of(run).series], plot_of(run).unread) == (
        [[1, 4]],
        ["transformed data (needs vl-convert-python)"],
    )
