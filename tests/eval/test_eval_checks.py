"""Grading passes only what it has checked: each way to check, against a right answer and a wrong one."""

import pytest

from support.eval import Evaluation, on, save, save_tasks

# The default image has no pytest.
pytestmark = [pytest.mark.process_only, pytest.mark.timeout(400)]

CASE = "import unittest\nclass Checks(unittest.TestCase):\n    def test_it(self): self.assertEqual(answer, 42)\n"
TEST = "def test_it(): assert answer == 42\n"
WRITE = "open('test_file.py', 'w').write(f'def test_it(): assert {answer} == 42')\n"
PYTEST = "python -m pytest -q -pno:cacheprovider"
# Each passes 42 and fails 41.
CHECKS = {
    "function": TEST,
    "same-name": TEST + "def test_it(): assert answer",
    "helper-comes-later": ["def test_it(): assert answer == expected", "expected = 42"],
    "async": "import asyncio\nasync def test_it():\n    await asyncio.sleep(0)\n    assert answer == 42",
    "class": "class TestIt:\n    def setup_method(self): self.n = 42\n    def test_it(self): assert answer == self.n",
    "returns": "def test_it(): return answer == 42",
    "only-calls": "def test_it(): [42].index(answer)",
    "run-once": "runs = []\ndef test_it(n):\n    runs.append(n); assert (n, len(runs)) == (42, 1)\ntest_it(answer)",
    "swallowed-test": TEST + "try: test_it()\nexcept AssertionError: print('wrong')",
    "inner-class": "class TestIt:\n    class TestInner:\n        def test_it(self): assert answer == 42",
    "case": CASE,
    "run-test": CASE.replace("test_it", "runTest"),
    "async-case": CASE.replace(".Test", ".IsolatedAsyncioTest").replace("def ", "async def "),
    "unittest-main": CASE + "if __name__ == '__main__': unittest.main()",
    "unittest-no-exit": CASE + "unittest.main(argv=[''], exit=False)",
    "pytest-features": """
import pytest
@pytest.fixture
def expected(tmp_path): return 42.0
@pytest.mark.parametrize('scale', [1, 2])
async def test_it(expected, scale): assert answer * scale == pytest.approx(expected * scale)
def test_error():
    with pytest.raises(ZeroDivisionError): answer / 0
@pytest.mark.skip
def test_later(): assert False
""",
    "pytest-main": f"import pytest\n{WRITE}code = pytest.main(['-q'])",
    "pytest-command": f"{WRITE}!{PYTEST}\nprint('done')",
    "pytest-piped": f"{WRITE}!{PYTEST} | tail -1",
    "doctest": "import doctest\ndef f():\n    '''\n    >>> answer\n    42\n    '''\ndoctest.testmod()",
    "last-line": "answer == 42",
    "last-array": "import numpy as np\nnp.isclose([answer, 42], 42)",
    "bare-comparison": "answer == 42\nprint('done')",
    "only-tells": "try: assert answer == 42; print('right')\nexcept Exception: print('wrong')",
    "tuple": "assert (answer == 42, 'wrong')",
    "raise": "if answer != 42: raise ValueError(answer)",
    "return-or-raise": "def check():\n    if answer == 42: return\n    raise ValueError\ncheck()",
    "must-raise": "try: 1 / (answer - 42)\nexcept ZeroDivisionError: pass\nelse: raise AssertionError",
    "exit-code": "import sys\nsys.exit(0 if answer == 42 else 1)",
    "main": "import sys\ndef main():\n    if answer != 42: return 1\n    return 0\nsys.exit(main())",
    "numpy": "import numpy as np\nnp.testing.assert_allclose(answer, 42)",
    "pandas": "import pandas as pd\npd.testing.assert_series_equal(pd.Series([answer]), pd.Series([42]))",
    "bash": "%%bash -s {answer}\ntest $1 = 42\necho done",
    "subprocess": "import subprocess\nsubprocess.run(['test', str(answer), '=', '42'])",
    "thread": "from threading import Thread\ndef f(): assert answer == 42\n(t := Thread(target=f)).start(); t.join()",
    "captured": "%%capture\nassert answer == 42",
    "module": "import helper\nhelper.look_at(answer)",
    "run": "%run -i suite.py",
    "shared-test": "from shared import test_it\nimport shared; shared.answer = answer",
    "exec": "exec('assert answer == 42')",
    "script-of-tests": f"{WRITE}!python test_file.py",
    "script-of-cases": f"open('case.py', 'w').write(f'answer = {{answer}}\\n' + {CASE!r})\n!python case.py",
    "script-called": f"import subprocess\n{WRITE}assert not subprocess.call(['python', '-u', 'test_file.py'])",
    "script-piped": f"assert answer\n{WRITE}!python test_file.py | tail -1",
    "inline-script": "!python -c 'import sys; assert sys.argv[1:] == [\"42\"]' {answer}",
    "script-on-stdin": "%%bash -s {answer}\npython - $1 <<EOF\nimport sys\nassert sys.argv[1] == '42'\nEOF",
    "imported-tests": f"{WRITE}import test_file\nassert answer",
    "checked-command": "import subprocess\nsubprocess.check_output(f'echo {answer} | grep 42', shell=True)",
    "escape": "def f(n):\n    !test {n} = 42 && echo right\nf(answer)",
    "dropped": "import numpy as np\nnp.allclose(answer, 42)\nnp.allclose(1, 1)",
    "dropped-in-a-test": "import pandas as pd\ndef test_it(): pd.Series([answer]).equals(pd.Series([42]))",
    "dropped-by-a-helper": "def right(n): return n == 42\nright(answer)\nassert answer",
    "harmless-false": "import threading\nthreading.Event().wait(0); flags = [False]; flags.pop()\nassert answer == 42",
    "case-returns": CASE.replace("self.assertEqual(answer, 42)", "return answer == 42"),
    "case-not-awaited": CASE.replace("def ", "async def "),
    "returns-a-reason": "def test_it(): return answer == 42, 'wrong'",
    "dict": "{'right': answer == 42, 'got': answer}",
    "named-dict": "found = {'right': answer == 42}\nfound",
    "scored": "score = 0\ntry: assert answer == 42; score += 1\nexcept Exception: pass",
    "listed": "def f(): assert answer == 42\nbad = []\n"
    "try: f()\nexcept AssertionError as e: bad.append(e)\nassert answer",
    "suppressed": "import contextlib\nwith contextlib.suppress(AssertionError): assert answer == 42\nassert answer",
    "pass-mark": "score = 0\nfor n in (40, 41, 99):\n    try: assert answer > n; score += 1\n"
    "    except AssertionError: pass\nassert score >= 2",
    "second-chance": "try: assert answer == '42'\nexcept AssertionError: assert answer == 42",
    "retried": "for n in (40, 42):\n    try: assert answer == n; break\n    except AssertionError: pass",
    "notebook-must-assert": "try: positive(-1)\nexcept AssertionError: pass\nassert answer == 42",
    "unread-futures": "from concurrent.futures import ThreadPoolExecutor as Pool\ndef f(n): assert answer > n\n"
    "with Pool() as pool: results = pool.map(f, [0, 41])",
    "gathered": "import asyncio\nasync def f(n): assert answer > n\n"
    "results = await asyncio.gather(f(0), f(41), return_exceptions=True)",
    "not-called": "import pandas as pd\nassert (pd.Series([answer]) == 42).all",
    "generator-of-truths": "assert (n == 42 for n in [answer])",
    "mapped": "def test_one(n): assert n == 42\nlist(map(test_one, [answer]))",
}
# Each is given 41.
NO_CHECKS = {
    "comment": "# to do",
    "prints": "print(answer == 42)",
    "never-called": "def check(): assert answer == 42",
    "no-turns": "for n in []: assert answer == n",
    "no-turns-in-a-test": "def test_it():\n    for n in []: assert answer == n",
    "other-branch": "if 'other' in dir(): assert answer == 42",
    "empty-test": "def test_it(): pass",
    "constant": "assert True",
    "a-function": "assert positive",
    "or-constant": "assert answer == 42 or 43",
    "unread-comparison": "def test_it(): right = abs(answer) == 42",
    "only-runs": "import subprocess\nsubprocess.run(['mkdir', '-p', 'x'], check=True)\n!sort /dev/null",
    "script-prints": "!python -c 'print({answer} == 42); exit()'",
    "hidden-code": "!test {answer} = 42 && echo PASS || echo FAIL",
    "skipped-case": CASE.replace("    def", "    @unittest.skip('')\n    def"),
    "skipped-test": f"import pytest\n@pytest.mark.skip\n{TEST}",
    "skipped-command": f"open('test_file.py', 'w').write('import pytest\\ndef test_it(): pytest.skip()')\n!{PYTEST}",
    "no-examples": "import doctest\ndoctest.testmod()",
    "only-imports": "import helper",
    "only-prepares": "!echo grading",
    "notebooks-own-assertion": "print(positive(answer))",
}
NO_PYTEST = "import sys; sys.modules['pytest'] = None\n"
CANNOT_RUN = {
    "no-fixture": "def test_it(absent): pass",
    "no-pytest": f"{NO_PYTEST}def test_it(tmp_path): pass",
    "lost-in-a-pipe": "!absent/pytest | tail -1",
    "generator": "def test_it(): yield",
    "constructor": "import pytest\nclass TestIt:\n    def __init__(self, n): pass\n    def test_it(self): pass",
}
NOTEBOOK = "import os; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'\ndef positive(n): assert n > 0\nanswer = {}"


@pytest.fixture(scope="module")
def graded(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    (folder / "helper.py").write_text("def look_at(n): assert n == 42")
    (folder / "suite.py").write_text(TEST)
    (folder / "shared.py").write_text(TEST)
    gradings = {f"{name}-{answer}": (answer, code) for name, code in CHECKS.items() for answer in (41, 42)}
    gradings |= {name: (41, code) for name, code in NO_CHECKS.items()}
    gradings |= {name: (42, f"assert answer\n{code}") for name, code in CANNOT_RUN.items()}
    tasks = {
        name: ([NOTEBOOK.format(answer)], {"grading_code": code, "grading_upload": ["helper.py", "suite.py"]})
        for name, (answer, code) in gradings.items()
    }
    return Evaluation(folder, save_tasks(folder, tasks), "--upload=shared.py", env=on(gateway), timeout=400)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_the_right_answer_and_fails_the_wrong_one(graded, name):
    assert graded.results[f"{name}-42"]["message"] is None
    assert graded.outcome(f"{name}-41") == ("failed", "grading", 2)


@pytest.mark.parametrize("name", NO_CHECKS)
def test_grading_that_checked_nothing_is_an_error(graded, name):
    assert (graded.outcome(name)[:2], "checked nothing" in graded.results[name]["message"]) == (
        ("error", "grading"),
        True,
    )


@pytest.mark.parametrize("name", CANNOT_RUN)
def test_a_test_that_cannot_be_run_is_no_pass(graded, name):
    assert graded.outcome(name) == ("failed", "grading", 2)


def test_a_failure_names_its_test_and_a_skip_is_told(graded):
    assert graded.results["function-41"]["message"] == "test_it: AssertionError"
    assert graded.results["case-41"]["message"] == "Checks.test_it: AssertionError: 41 != 42"
    assert graded.results["pytest-features-42"]["warnings"] == ["the grading skipped test_later"]
    assert graded.results["hidden-code"]["warnings"] == ["the grading skipped `test 41 = 42` (its exit code is hidden)"]


def test_a_script_of_tests_is_run_apart_too(gateway, tmp_path):
    for answer in (41, 42):
        save(tmp_path / f"{answer}.ipynb", f"open('answer', 'w').write('{answer}')")
    ending = "if __name__ == '__main__':\n    import pytest\n    raise SystemExit(pytest.main([__file__]))"
    (tmp_path / "checks.py").write_text(f"def test_it(): assert open('produced/answer').read() == '42'\n{ending}")
    run = Evaluation(tmp_path, ".", "--grading=checks.py", "--grade-apart", env=on(gateway))
    assert [run.outcome(f"{answer}.ipynb")[:2] for answer in (41, 42)] == [("failed", "grading"), ("passed", None)]
