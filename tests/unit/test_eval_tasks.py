"""The task list, and the executed notebook's validity for any input."""

import json

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import InvalidRequest
from firecell._eval.discovery import find_tasks
from firecell._eval.document import blank_document
from firecell._eval.plan import parameters_code
from firecell._eval.tasks import Task, TaskSettings, read_task_list
from firecell._models.sandboxes import RequestedLimits
from firecell._sources.notebooks import read_notebook

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
PARAMETERS = st.dictionaries(st.sampled_from(["n", "größe", "_x"]), JSON)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks") / "tasks.jsonl"


@given(st.lists(PARAMETERS, max_size=3), st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans(), st.booleans())
def test_parameters_reach_python_unchanged_however_the_list_is_saved(file, settings, ending, has_mark, is_ascii):
    lines = [json.dumps({"notebook": "a.ipynb", "parameters": one}, ensure_ascii=is_ascii) for one in settings]
    file.write_bytes(ending.join(lines).encode("utf-8-sig" if has_mark else "utf-8"))
    for task, parameters in zip(read_task_list(file), settings, strict=True):
        exec(parameters_code(task.parameters), {}, variables := {})
        assert (repr(variables), task.notebook) == (repr(parameters), str(file.parent / "a.ipynb"))


@given(st.dictionaries(st.sampled_from(Task.__struct_fields__), JSON, max_size=2).map(json.dumps) | st.text())
def test_any_line_is_a_task_or_is_refused_by_its_number(file, line):
    line = line.replace("\r", "").replace("\n", "").replace('{"', '{"notebook": "a.ipynb", "', 1)
    file.write_text(f'{{"notebook": "a.ipynb"}}\n{line}')
    try:
        outcome = len(read_task_list(file)) == 1 + bool(line.strip())
    except InvalidRequest as error:
        outcome = "line 2" in str(error)
    assert outcome


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"notebook": "a", "paramters": {}}', "unknown field `paramters`"),
        ('{"id": "a"}', "`notebook`"),
        ('{"notebook": "a", "parameters": {"x; exit()": 1}}', "not a name"),
        ('{"notebook": "a", "parameters": {"class": 1}}', "not a name"),
        ('{"notebook": "a", "limits": {"memory_mb": 1}}', "memory_mb"),
        ('{"notebook": "a", "id": 1}\n{"notebook": "b", "id": "1"}', "2 tasks have the id '1'"),
        ('{"notebook": "a", "parameters": {"x": ' + "[" * 100_000, "line 1"),
        ('{"notebook": "a", "parameters": {"x": ' + "[" * 100 + "]" * 100 + "}}", "over 100 levels"),
        ('{"notebook": "a", "compare": true, "compar\\u0065": false}', "line 1.*'compare' is repeated"),
        ('{"notebook": "a", "parameters": {"x": [{"n": 1, "n": 2}]}}', "'n' is repeated"),
        ("\n", "no notebook or task"),
    ],
    ids=range(11),
)
def test_a_bad_list_says_why(file, text, words):
    file.write_text(text)
    with pytest.raises(InvalidRequest, match=words):
        find_tasks([file], TaskSettings(), file.parent / "out")


def test_a_tasks_settings_win_over_the_options_or_join_them(file):
    own = {"parameters": {"n": 2}, "upload": "b", "compare": False, "limits": {"cpus": 1}}
    file.write_text(json.dumps({"notebook": "a", "timeout": None, "grading_upload": None, **own}))
    limits = RequestedLimits(memory_mb=512)
    options = TaskSettings(parameters={"n": 1, "m": 1}, upload=["c"], compare=True, timeout=5, limits=limits)
    (task,) = find_tasks([file], options, file.parent / "out")
    assert (task.parameters, task.upload) == ({"n": 2, "m": 1}, ["c", str(file.parent / "b")])
    assert (task.compare, task.timeout, task.limits) == (False, 5, RequestedLimits(memory_mb=512, cpus=1))


def fields(*names):
    return st.dictionaries(st.sampled_from(names), JSON, max_size=2)


@given(
    st.sampled_from(["code", "markdown", "raw"]),
    fields("id", "source", "attachments", "outputs", "execution_count", "stray"),
    fields("tags", "name", "collapsed", "scrolled", "jupyter", "execution", "format"),
    fields("kernelspec", "language_info", "title", "authors", "orig_nbformat"),
)
def test_a_notebook_that_is_read_comes_out_valid(file, kind, flaws, cell_metadata, metadata):
    cell = {"cell_type": kind, "source": "1", "metadata": cell_metadata, **flaws}
    path = file.with_suffix(".ipynb")
    path.write_text(json.dumps({"nbformat": 4, "nbformat_minor": 2, "metadata": metadata, "cells": [cell, cell]}))
    try:
        notebook = read_notebook(path)
    except InvalidRequest:
        return
    assert list(nbformat.validator.iter_validate(blank_document(notebook["metadata"], notebook["cells"]))) == []
