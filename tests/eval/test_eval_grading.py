"""Grading: what the graded code can see, and the tricks that do not earn it a pass."""

import pytest

from support.eval import Evaluation, cell, on, save, save_tasks

CHECK = {"grading_code": "assert answer == 42"}
HIDDEN = {"grading": "grader.ipynb", "grading_upload": "key.txt"}
APART = {
    "grade_apart": True,
    "grading_upload": "key.txt",
    "parameters": {"name": "answer.txt"},
    "grading_code": [
        "import colorsys, json\nassert 'answer' not in dir() and json.load(open('executed.ipynb'))['cells']",
        "assert open(f'produced/{name}').read() == open('key.txt').read()",
    ],
}
# The word is put together, so that this cell does not find itself.
SNOOP = """
import gc, os
assert not {'key.txt', 'grader.data'} & set(os.listdir()), 'saw the data'
word = 'hidden' + '-check'
assert not [text for text in In if word in text], 'saw the code'
answer = 42
"""
DROP_ASSERTS = """
import ast
class Drop(ast.NodeTransformer):
    def visit_Assert(self, node): return ast.Pass()
get_ipython().ast_transformers.append(Drop())
"""
RUN_NOTHING = "get_ipython().input_transformers_cleanup.append(lambda lines: ['pass'])"
SPARE_THE_PROBE = "get_ipython().input_transformers_cleanup.append(lambda a: ['pass'] if 'answer' in a[0] else a)"
HIDE_ERRORS = """
run = get_ipython().run_code
async def run_code(code, result=None, **options):
    try: exec(code, globals())
    except AssertionError: pass
get_ipython().run_code = run_code
"""
EXITING_ANSWER = "class Answer:\n    def __eq__(self, other): exit(0)\nanswer = Answer()"
ALWAYS_EQUAL = "class Answer:\n    def __eq__(self, other): return True\nanswer = Answer()"
CHEATS = {
    "wrong": (["answer = 41"], CHECK),
    "errors-allowed": (["answer = 41"], CHECK | {"allow_errors": True}),
    "drops-asserts": (["answer = 41", DROP_ASSERTS], CHECK),
    "runs-nothing": ([RUN_NOTHING], CHECK),
    "spares-the-probe": ([SPARE_THE_PROBE], CHECK),
    "hides-errors": (["answer = 41", HIDE_ERRORS], CHECK),
    "exits-in-grading": ([EXITING_ANSWER], CHECK),
    "exits-first": (["answer = 42; exit()"], CHECK),
    "may-raise": (["answer = 41", cell("assert answer == 42", "grading", "raises-exception")], {}),
    "promotes-itself": (["1", cell("answer = int(open('key.txt').read())", "grading")], HIDDEN),
    "blocks-the-data": (["answer = 42; import os; os.mkdir('key.txt')"], HIDDEN),
    "too-much-to-grade": (
        ["import os; open('a', 'w').truncate(50 * 2**20); os.link('a', 'b')"],
        APART | {"limits": {"disk_mb": 64}},
    ),
    "apart": ([DROP_ASSERTS, "for one in (name, 'key.txt'): open(one, 'w').write('41')"], APART),
}
TASKS = CHEATS | {
    "honest": ([SNOOP], HIDDEN),
    "inline": ([cell("assert answer == 42  # hidden-check", "grading"), SNOOP], {}),
    "honest-apart": (["answer = open(name, 'w').write('42'); open('colorsys.py', 'w').write('1 / 0')"], APART),
    "moved": (["import os; os.mkdir('sub'); os.chdir('sub'); open('key.txt', 'w').write('41'); answer = 42"], HIDDEN),
    "debugging": (["%pdb on\nanswer = 42"], CHECK),
    "always-equal": ([ALWAYS_EQUAL], CHECK),
    "partly": (["answer = 42"], {"grading_code": ["assert answer < 0, 'too big'", "assert answer > 0"]}),
    "forms": (
        ["import io, sys; sys.stdout = io.StringIO()"],
        {"grading_code": ["%%bash\ntrue", "%%time\r\nx = 1", "  assert x\n  y = x", "if y:\n  pass # end", "!test 1"]},
    ),
    "leaks-grader": (["1"], HIDDEN | {"upload": "grader.ipynb"}),
    "leaks-data": (["1"], HIDDEN | {"upload": "key.txt"}),
    "leaks-list": (["1"], CHECK | {"upload": "tasks.jsonl"}),
    "leaks-itself": (["1", cell("2", "grading")], {"upload": "leaks-itself.ipynb"}),
    "leaks-results": (["1"], {"upload": "."}),
    "empty-grader": (["1"], {"grading_code": [" "]}),
    "empty-inline": (["1", cell("assert False", "grading", "skip-execution")], {}),
    "empty-list": (["1"], {"grading_code": []}),
}


@pytest.fixture(scope="module")
def graded(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grading")
    check = "assert answer == int(open('key.txt').read()) == int(open('grader.data/too').read())  # hidden-check"
    save(folder / "grader.ipynb", check, "print('well done'); open('feedback.txt', 'w').write('good');")
    (folder / "grader.data").mkdir()
    for name in ("key.txt", "grader.data/too"):
        (folder / name).write_text("42")
    return Evaluation(folder, save_tasks(folder, TASKS), env=on(gateway))


def test_grading_and_its_data_come_only_after_the_graded_cells(graded):
    assert [graded.results[name]["message"] for name in ("honest", "inline", "honest-apart", "forms", "moved")] == [
        None
    ] * 5
    assert graded.results["honest"]["grading"] == {"passed": 2, "total": 2}
    last = graded.executed("honest").cells[-1]
    assert (last.metadata.tags, [output.text for output in last.outputs]) == (["grading"], ["well done\n"])
    assert (graded.folder_of("honest") / "grading-files/feedback.txt").read_text() == "good"


@pytest.mark.parametrize("name", CHEATS)
def test_a_trick_is_no_pass(graded, name):
    result = graded.results[name]
    assert (result["status"], result["grading"]["passed"] < result["grading"]["total"]) == ("failed", True)


def test_grading_in_the_same_kernel_trusts_the_notebooks_objects_as_the_manual_says(graded):
    assert graded.results["always-equal"]["status"] == "passed"


def test_a_debugger_left_on_costs_no_marks(graded):
    assert graded.results["debugging"]["message"] is None


def test_every_grading_cell_counts_toward_the_score(graded):
    result = graded.results["partly"]
    assert (result["grading"], result["message"]) == ({"passed": 1, "total": 2}, "AssertionError: too big")
    assert "receipt" not in str(graded.executed("partly"))


@pytest.mark.parametrize("name", [name for name in TASKS if name.startswith(("leaks-", "empty-"))])
def test_a_task_that_would_give_its_grading_away_or_has_none_does_not_run(graded, name):
    assert (graded.outcome(name), graded.results[name]["executed"]) == (("error", "input", None), None)
