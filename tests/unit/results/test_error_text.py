"""Errors in the text for a model: folded tracebacks, and advice in place of the operator's remedy."""

import traceback

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import CellError
from firecell._execution.pipeline import empty_execution
from firecell._models.text.advice import advised


def text_of(name, message, frames="", line=None):
    error = CellError(name=name, message=message, traceback=frames, line=line)
    return empty_execution("x", "error", error, False).to_text()


def test_a_group_in_pythons_format_keeps_each_member_and_folds_the_libraries():
    try:
        pd.DataFrame()["usd"]
    except KeyError as error:
        group = ExceptionGroup("two", [error, TypeError("other")])
    text = text_of("ExceptionGroup", str(group), "".join(traceback.format_exception(group)))
    assert 'pd.DataFrame()["usd"]' in text
    assert "frames in pandas cut]" in text
    assert (text.count("KeyError: 'usd'"), text.count("TypeError: other"), "site-packages" in text) == (1, 1, False)


@pytest.mark.parametrize(
    "frames",
    [
        "Error in f(): boom\nTraceback:\n\n1. f()\n2. stop('boom')",
        "Stack trace:\nError: bang\n    at file:///usr/lib/python3/site-packages/x.js:1:7\n\n    at <anonymous>:1:22",
    ],
)
def test_another_languages_traceback_is_unchanged(frames):
    assert text_of("Oops", "boom!", frames) == f"Error: Oops: boom!\n{frames}"


LINES = [
    "Cell In[1], line 2",
    "  Cell In[1], line 3 in f",
    "File /lib/python3.11/a.py:1, in f()",
    "File <string>:1",
    "",
]
LINES += ['  |   File "~/a.py", line 1, in f', "----> 2 f(", "      3 )", "    ^", "Oops: no", "  +-+--- 1 ---", "x"]
LINES += ["The above exception was the direct cause of the following exception:", "Traceback (most recent call last):"]


@given(st.lists(st.sampled_from(LINES), max_size=25).map("\n".join), st.none() | st.integers(1, 4), st.booleans())
def test_any_traceback_can_be_folded(frames, line, is_quoted):
    assert text_of("Oops", frames if is_quoted else "no", frames, line).startswith("Error")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("The cell was not run: the image has been removed; run `firecell image build`", "the image has been removed"),
        ("its jailer needs root; run firecell as root, after `firecell image build`", "its jailer needs root"),
        ("the image is old, so run `firecell image build`; cannot make a snapshot", "cannot make a snapshot"),
        ("/a cannot run programs; set FIRECELL_DATA_DIR elsewhere", "/a cannot run programs"),
    ],
)
def test_the_operators_remedy_gives_way_to_advice(message, cause):
    assert text_of("BackendUnavailable", message).endswith(
        f"{cause}. Only the operator can mend this, so tell the user."
    )
    assert "firecell" not in advised("BackendUnavailable", message).lower()
    assert message in text_of("BackendUnavailable", message, "raised by the cell's own code")
