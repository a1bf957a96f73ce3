"""The host's pure handling of what a guest sends: caps, bundles, messages and paths."""

import json
import posixpath

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import InvalidRequest
from firecell._agent.messages import Message
from firecell._kernels.cell import Cell
from firecell._kernels.output import Output
from firecell._kernels.results import to_result
from firecell._models.paths import relative_path
from firecell._util.capped import CappedList, CappedText


@given(st.lists(st.text("ab\r\né😀", max_size=30)), st.integers(2, 40))
def test_capped_text_is_the_whole_or_its_two_ends(pieces, limit):
    capped, whole = CappedText(limit), "".join(pieces)
    for piece in pieces:
        capped.add(piece)
    if len(whole) <= limit:
        assert capped.text() == whole
    else:
        tail = limit // 2
        notice = f"\n[firecell: {len(whole) - limit:,} characters cut]\n"
        assert capped.text() == whole[: limit - tail] + notice + whole[-tail:]


@given(st.lists(st.integers(0, 50)))
def test_a_capped_list_keeps_its_ends_within_its_limits(sizes):
    capped = CappedList(max_items=8, max_bytes=100)
    for place, size in enumerate(sizes):
        capped.add(place, size)
    kept = capped.head + capped.tail
    assert kept == [*range(len(capped.head)), *range(len(capped.head) + capped.cut, len(sizes))]
    assert len(kept) <= 8
    assert sum(sizes[place] for place in kept) <= 100
    assert bool(capped.cut) == (len(sizes) > 8 or sum(sizes) > 100)


KEYS = ["name", "text", "data", "transient", "status", "traceback", "payload", "source", "text/plain", "image/png"]
KEYS += ["application/vnd.firecell.table+json", "application/vnd.firecell.chart+json", "rows", "columns", "axes"]
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["stdout", "error", "page", "", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)
TYPES = ["stream", "display_data", "update_display_data", "clear_output", "status", "error", "execute_reply"]


@given(st.lists(st.tuples(st.sampled_from(TYPES), values.map(lambda v: json.dumps(v).encode()) | st.binary())))
def test_any_messages_fold_to_strict_json(messages):
    cell = Cell(lambda event, size: None, "id")
    for kind, content in messages:
        cell.take(Message(kind, cell.id, content))
    document = msgspec.json.encode([cell.output.results(), cell.output.text("stdout"), cell.failure()])
    assert len(json.loads(document, parse_constant=pytest.fail)) == 3


def result_of(bundle):
    return to_result({name: msgspec.Raw(json.dumps(value)) for name, value in bundle.items()})


def test_updates_count_against_the_cap_on_results():
    output, big = Output(lambda event, size: None), {"text/plain": msgspec.Raw(json.dumps("x" * 12_000_000))}
    for name in "ab":
        output.display({}, name)
        output.update(big, name)
    assert not output.truncated
    for _ in range(2):
        output.display(big, None)
    assert output.truncated


def test_malformed_parts_of_a_bundle_are_left_out_and_named():
    deep = json.loads("[" * 200 + "]" * 200)
    result = result_of({"text/plain": "x", "image/png": "a", "text/html": 3, "a/deep": deep, "a/wide": [[]] * 200_000})
    assert (result.kind, result.mime, result.png) == ("text", {"text/plain": "x"}, None)
    assert "a/deep, a/wide, image/png, text/html" in result.text


def test_a_ragged_table_is_not_a_table():
    table = {"columns": [], "rows": [[1]], "total_rows": 1, "total_columns": 0, "index_columns": 0, "truncated": False}
    assert result_of({"text/plain": "x", "application/vnd.firecell.table+json": table}).kind == "text"


@given(st.lists(st.sampled_from(["a", "..", ".", "/", "/home/user/", "\0", "é"])).map("".join))
def test_an_accepted_path_stays_in_the_home_unless_it_is_absolute(path):
    try:
        relative = relative_path(path)
    except InvalidRequest:
        return
    whole = relative if relative.startswith("/") and path.startswith("/") else f"/home/user/{relative}"
    assert posixpath.normpath(posixpath.join("/home/user", relative)) == whole
    assert relative_path(relative) == relative
