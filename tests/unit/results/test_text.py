"""`to_text`: an Execution for a model's context."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firecell import CellError, Column, Execution, FileChange, InvalidRequest, Result, Table, Usage


def execution(**fields):
    blank = {"id": "x", "execution_count": 1, "status": "ok", "stdout": "", "stderr": "", "truncated": False}
    blank |= {"state_lost": False, "error": None, "results": [], "files": []}
    return Execution(**blank | fields, usage=Usage(wall_ms=0, cpu_ms=0, peak_memory_bytes=0))


def table_result(rows, total_rows=None):
    columns = [Column(name=f"c{place}", type="string") for place in range(len(rows[0]))]
    shape = {"total_rows": total_rows or len(rows), "total_columns": len(columns)}
    table = Table(columns=columns, rows=rows, **shape, index_columns=0, truncated=bool(total_rows))
    return Result(kind="table", text="", mime={}, table=table)


def text_result(text):
    return Result(kind="text", text=text, mime={"text/plain": text})


texts = st.builds(str.__mul__, st.text("a|\n字 ", max_size=8), st.sampled_from([1, 10, 300]))
tables = st.builds(lambda text, h, w: table_result([[text] * w] * h), texts, st.integers(1, 30), st.integers(1, 12))
errors = st.builds(CellError, name=st.just("Oops"), message=texts, traceback=texts)
files = st.builds(FileChange, path=texts, change=st.just("created"), size=st.just(1))
executions = st.builds(
    execution,
    status=st.just("error"),
    error=st.none() | errors,
    stdout=texts,
    stderr=texts,
    state_lost=st.booleans(),
    losses=st.lists(texts.filter(bool), max_size=6),
    results=st.lists(tables | texts.map(text_result), max_size=8),
    files=st.lists(files, max_size=5),
)


@settings(max_examples=150)
@given(executions, st.integers(0, 60) | st.integers(0, 600) | st.integers(0, 6000))
def test_it_keeps_its_budget_leads_with_the_error_and_declares_any_cut(run, budget):
    whole, text = run.to_text(10**9), run.to_text(budget)
    assert len(text) <= budget
    assert (text == whole) == (len(whole) <= budget)
    if text != whole and budget:
        assert re.search(r"\[firecell: [^\]]* cut\]|…", text)
    if run.error and budget >= 100:
        assert text.startswith("Error: Oops")


def test_many_losses_leave_room_for_the_error_and_do_not_claim_all_variables():
    losses = [f"the variable `g{number}` (it is a generator)" for number in range(200)]
    error = CellError(name="NameError", message="no g7", traceback="Cell In[2], line 1\n----> 1 g7", line=1)
    assert execution(state_lost=True, losses=losses[:1]).to_text() == f"Lost: {losses[0]}. Other variables are kept."
    text = execution(status="error", error=error, state_lost=True, losses=losses, stdout="printed").to_text(500)
    assert re.fullmatch(
        r"Error at line 1: NameError: no g7\nLost: (the variable `g\d` \(it is a generator\); ){5,}"
        r"\[firecell: more losses cut\]\. Other variables are kept\.\nCell In.*\n----> 1 g7\n\nstdout:\nprinted",
        text,
    )
    assert "kept" not in execution(state_lost=True, losses=["all variables (they are too large)"]).to_text()


def test_a_table_is_markdown_whatever_its_text():
    text = execution(results=[table_result([["a|b\nc", None], ["null", 0.1 + 0.2]], total_rows=5)]).to_text()
    assert text.splitlines() == [
        "Table: 5 rows x 2 columns (string, string)",
        "",
        "| c0 | c1 |",
        "|---|---|",
        "| a\\|b\\nc | null |",
        '| "null" | 0.30000000000000004 |',
        "",
        "[firecell: 3 more rows cut]",
    ]


def test_a_table_gives_up_whole_rows_and_columns_and_counts_them():
    text = execution(results=[table_result([["value"] * 100] * 100)]).to_text(1000)
    header, _, *rows = (line for line in text.splitlines() if line.startswith("|"))
    width = header.count("c")
    assert len(rows) >= 5
    assert set(rows) == {"| value " * width + "|"}
    assert text.endswith(f"[firecell: {100 - len(rows)} more rows, {100 - width} more columns cut]")


def test_many_results_share_a_bound_on_the_html_that_is_read():
    result = Result(kind="html", text="", mime={"text/html": "<p>start" + " " * 49_992})
    assert execution(results=[result]).to_text() == "HTML: start"
    assert execution(results=[result] * 200).to_text().endswith("start\n[firecell: 40,000 characters of HTML cut]")


def test_a_flood_does_not_crowd_out_the_rest():
    results = [text_result(f"result {number}") for number in range(200)]
    text = execution(stdout="first\n" + "noise\n" * 10_000 + "last\n", results=results).to_text(800)
    kept, (cut,) = re.findall(r"result (\d+)", text), re.findall(r"(\d+) results cut", text)
    assert (kept[0], kept[-1], len(kept) + int(cut)) == ("0", "199", 200)
    assert re.match(r"stdout:\nfirst\n.*characters cut.*\nlast\n", text, re.DOTALL)


@pytest.mark.parametrize("budget", [-1, 1.5, None, True])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(InvalidRequest, match="max_chars"):
        execution().to_text(budget)
