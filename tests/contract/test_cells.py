"""What a cell's Execution says: status, text and displays."""

import asyncio
import json

import pytest

from firecell import AsyncSandbox
from support import file_exists, only_result, stdout_of, wait_for

pytestmark = pytest.mark.on_newest_python


def test_a_new_kernel_looks_new(box):
    run = box.run("[name for name in globals() if not name.startswith('_')]")
    assert run.execution_count == 1
    assert run.results[0].text == "['In', 'Out', 'get_ipython', 'exit', 'quit', 'open']"
    assert (run.status, run.files, run.truncated, run.state_lost) == ("ok", [], False, False)


def test_variables_last_between_cells(any_box):
    any_box.run("x = 20")
    run = any_box.run("import sys; print('out'); print('err', file=sys.stderr); x + 1")
    assert (run.execution_count, run.stdout, run.stderr, run.results[0].text) == (2, "out\n", "err\n", "21")


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("x = 1\n1 / 0", "ZeroDivisionError", "division by zero"),
        ("def f(:", "SyntaxError", "invalid syntax"),
        ("%no_such_magic", "UsageError", "no_such_magic"),
        ("raise SystemExit(4)", "SystemExit", "4"),
        ("exit(1); print('carried on')", "SystemExit", "1"),
        ("import matplotlib.pyplot as plt; plt.title('$ #1 $');", "ValueError", "#1"),
        ("import sys; sys.stdout = object(); 1 / 0", "ZeroDivisionError", "zero"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt", ""),
        ("raise ValueError('\\ud800')", "ValueError", "?"),
        ("input('name? ')", "StdinNotImplementedError", "input"),
        ("class A:\n def __repr__(self): raise OSError('no repr')\nA()", "OSError", "no repr"),
        ("import asyncio; await asyncio.sleep(0); [][0]", "IndexError", "out of range"),
    ],
)
def test_an_error_is_named_and_the_next_cell_runs(box, code, name, message):
    run = box.run(code, timeout=20)
    assert (run.status, run.error.name) == ("error", name)
    assert message in run.error.message
    assert "\x1b" not in run.error.traceback
    assert stdout_of(box, "print(1)") == "1"


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(0); print('carried on')",
        "exit(); print('carried on')",
        "import sys\nwith open('log', 'w') as file: sys.stdout = file",
        "import sys; sys.stdout.close()",
    ],
)
def test_habits_of_scripts_end_the_cell_and_spare_the_kernel(box, code):
    run = box.run(code, timeout=20)
    assert (run.status, run.stdout, run.stderr, run.state_lost) == ("ok", "", "", False)
    assert stdout_of(box, "print(1)") == "1"


def test_a_traceback_names_the_line_of_its_own_cell(box):
    assert "----> 2 1 / 0" in box.run("x = 1\n1 / 0").error.traceback
    stored = box.run("print(*get_ipython().history_manager.exceptions[1]['traceback'])").stdout
    assert "ZeroDivisionError" in stored
    assert "interactiveshell" not in stored
    assert box.run("%no_such_magic").error.traceback == ""
    assert "ZeroDivision" not in box.run("await __import__('asyncio').sleep(0); [][0]").error.traceback


@pytest.mark.parametrize(
    "code",
    [
        "import os; _ = os.system('echo héllo')",
        "import os; _ = os.write(1, 'héllo'.encode()[:2]); _ = os.write(1, 'héllo'.encode()[2:])",
        "import subprocess, sys; _ = subprocess.run(['echo', 'héllo'], stdout=sys.stdout)",
        "import ctypes; _ = ctypes.CDLL(None).printf('héllo'.encode())",
        "import sys; print('héllo', file=sys.__stdout__)",
        "from multiprocessing.context import ForkProcess as P; (p := P(None, print, '', ['héllo'])).start(); p.join()",
        "import sys; sys.stdout.reconfigure(encoding='utf-8'); _ = sys.stdout.buffer.write('héllo'.encode())",
        "!echo héllo",
        "%%bash\necho héllo",
    ],
)
def test_output_by_any_route_belongs_to_its_cell(box, code):
    assert [stdout_of(box, code) for _ in range(5)] == ["héllo"] * 5


def test_text_that_is_not_unicode_does_not_lose_the_rest(box):
    assert (
        stdout_of(box, "import os; print('a\\udc80b\\ud800c', flush=True); _ = os.write(1, b'd\\xffe')")
        == "a?b?c\nd\ufffde"
    )


def test_a_subprocess_can_print_more_than_a_pipe_holds(box):
    assert stdout_of(box, "import os; _ = os.system('seq 100000')").split() == [str(n + 1) for n in range(100_000)]


@pytest.mark.parametrize(
    ("expression", "kind", "mime"),
    [
        ("'1'", "text", "text/plain"),
        ("HTML('<b>x</b>')", "html", "text/html"),
        ("Markdown('*x*')", "markdown", "text/markdown"),
        ("JSON({'a': float('nan')})", "json", "application/json"),
        ("SVG('<svg xmlns=\"http://www.w3.org/2000/svg\"/>')", "image", "image/svg+xml"),
        ("__import__('PIL.Image').Image.new('RGB', (2, 2))", "image", "image/png"),
        ("len?", "text", "text/plain"),
    ],
)
def test_each_display_has_its_kind(box, expression, kind, mime):
    box.run("from IPython.display import *")
    run = box.run(expression)
    assert [(result.kind, mime in result.mime) for result in run.results] == [(kind, True)]
    assert json.loads(run.to_json(), parse_constant=pytest.fail)["status"] == "ok"


def test_updates_and_clears_leave_what_a_notebook_would_show(box):
    run = box.run(
        "from IPython.display import clear_output\n"
        "print('gone'); display(0); clear_output(wait=True); print('kept')\n"
        "handle = display(1, display_id=7); display(2); handle.update(3); clear_output(wait=True)"
    )
    assert (run.stdout, [result.text for result in run.results]) == ("kept\n", ["3", "2"])


def test_long_output_keeps_its_head_and_tail(any_box):
    run = any_box.run("print('START' + 'x' * 50_000_000 + 'END', end='')")
    assert (run.status, run.truncated) == ("ok", True)
    assert run.stdout == f"START{'x' * 499_995}\n[firecell: 49,000,008 characters cut]\n{'x' * 499_997}END"


def test_a_huge_value_or_error_is_cut_and_says_so(box):
    for code, text_of in [
        ("{}", lambda run: run.results[0].text),
        ("raise ValueError({})", lambda run: run.error.message),
    ]:
        run = box.run(code.format("'START' + 'x' * 30_000_000 + 'END'"))
        assert run.truncated
        assert len(text_of(run)) < 200_000
        assert all(piece in text_of(run) for piece in ("START", "characters cut", "END"))


def test_too_many_results_keep_the_first_and_last(box):
    run = box.run("for n in range(300): display(n)")
    expected = [*map(str, range(100)), "[firecell: 100 results cut]", *map(str, range(200, 300))]
    assert (run.truncated, [result.text for result in run.results]) == (True, expected)


@pytest.mark.parametrize(
    "start",
    [
        "def tick():\n while True: print('tick'); time.sleep(0.05)\nthreading.Thread(target=tick).start()",
        "async def tick():\n while True: print('tick'); await asyncio.sleep(0.05)\ntask = asyncio.create_task(tick())",
    ],
    ids=["thread", "task"],
)
def test_late_output_goes_to_the_cell_that_is_running(box, start):
    assert box.run(f"import asyncio, threading, time\n{start}").status == "ok"
    run = box.run("await asyncio.sleep(1)", timeout=20)
    assert (run.status, set(run.stdout.split())) == ("ok", {"tick"})


def test_output_between_cells_comes_with_the_next_and_only_once(box):
    box.run("""
import os, sys, threading, time
def fail_later():
    while not os.path.exists('go'): time.sleep(0.01)
    display('shown')
    1 / 0
def watch():
    (thread := threading.Thread(target=fail_later)).start(); thread.join()
    sys.stderr.flush(); open('done', 'w').close()
threading.Thread(target=watch).start()
""")
    box.files.write("go", "")
    wait_for(lambda: file_exists(box, "done"))
    # Its answer comes behind the output.
    box.variables()
    run = box.run("print('own')")
    assert (run.stdout, run.stderr, run.results) == ("own\n", "", [])
    assert all(words in text for words in ("'shown'", "ZeroDivisionError") for text in (run.late_output, run.to_text()))
    assert box.run("pass").late_output == ""


def test_cells_sent_together_each_get_their_own_answer(where):
    async def scenario():
        async with AsyncSandbox(**where) as box:
            return await asyncio.gather(*(box.run(f"print({n}); 1 / ({n} % 5)") for n in range(30)))

    runs = asyncio.run(scenario())
    assert [(run.stdout, run.status) for run in runs] == [(f"{n}\n", "ok" if n % 5 else "error") for n in range(30)]
    assert sorted(run.execution_count for run in runs) == list(range(1, 31))


@pytest.mark.slow_on_gvisor
def test_many_short_cells_each_get_one_whole_reply(backend):
    async def work():
        async with AsyncSandbox(backend=backend) as box:
            await box.run("import matplotlib.pyplot as plt, pandas as pd")
            # A cell takes many times longer on the other backends.
            for n in range(125 if backend == "process" else 30):
                if n % 5:
                    (result,) = (await box.run(f"pd.DataFrame({{'n': [{n}]}})", timeout=60)).results
                    assert result.table.rows == [[n]]
                else:
                    (result,) = (await box.run(f"plt.figure(dpi=20); plt.plot([{n}]);", timeout=60)).results
                    assert result.chart.axes[0].series[0].y == [n]

    async def scenario():
        await asyncio.gather(*(work() for _ in range(4)))

    asyncio.run(scenario())


def test_the_first_cell_after_a_start_or_restart_is_whole(new_box, backend):
    # A kernel takes many times longer to start on the other backends.
    for _ in range(20 if backend == "process" else 2):
        with new_box() as box:
            for n in range(10):
                run = box.run(f"print({n}); {n}", timeout=30)
                assert (run.stdout, run.results[0].text, run.execution_count) == (f"{n}\n", str(n), 1)
                box.restart()


@pytest.mark.as_ordinary_user
def test_usage_counts_this_cell_and_its_subprocesses(box):
    # gVisor's CPU clock also ticks while a busy host keeps it waiting, so some of the work is a fixed amount.
    spin = "import time\nsum(range(60_000_000))\nwhile time.process_time() < 0.6: pass"
    busy = box.run(f"import subprocess, sys; _ = subprocess.run([sys.executable, '-c', {spin!r}])").usage
    hungry = box.run("len(b'x' * 400_000_000)").usage
    quiet = box.run("import time; time.sleep(0.5)").usage
    assert busy.cpu_ms > 450 > quiet.cpu_ms
    assert hungry.peak_memory_bytes > 400_000_000 > quiet.peak_memory_bytes > 0
    assert quiet.wall_ms >= 500


def test_common_notebook_habits_work(box):
    assert only_result(box, "%matplotlib inline\n%cd -q /tmp\n%pwd").text == "'/tmp'"
    assert stdout_of(box, "import argparse; print(argparse.ArgumentParser().parse_args())") == "Namespace()"
    box.files.write("helper.py", "def double(n): return 2 * n")
    box.run("%cd -q ~")
    code = "import helper, multiprocessing\nwith multiprocessing.Pool(2) as p: print(p.map(helper.double, [1, 2]))"
    assert stdout_of(box, code) == "[2, 4]"
