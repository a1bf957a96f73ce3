"""The order of a cell's outputs, from the kernel's messages to the text."""

import itertools
import json
import re

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from firecell import Execution, TextEvent
from firecell._audit.masking import Masker
from firecell._execution.pipeline import empty_execution
from firecell._kernels.order import MAX_SPANS, with_masked_streams
from firecell._kernels.output import MAX_STREAM_CHARS, Output

KINDS = ["stdout", "stderr", "results"]


def bundle(text):
    return {"text/plain": msgspec.Raw(json.dumps(text))}


def outcome(output):
    output.flush()
    fields = {name: output.text(name) for name in ("stdout", "stderr")}
    fields |= {"results": output.results(), "order": output.order()}
    run = msgspec.structs.replace(empty_execution("x", "ok", None, False), **fields)
    for kind in KINDS:
        assert sum(span.length for span in run.order if span.kind == kind) == len(getattr(run, kind))
    return msgspec.json.decode(run.to_json(), type=Execution)


def folded(steps, masker=None):
    output = Output(lambda event, size: None)
    output.masker = masker
    for kind, text in steps:
        if kind == "clear":
            output.clear(wait=False)
        elif kind == "results":
            output.display(bundle(text), None)
        else:
            output.write(kind, text)
    return outcome(output)


def listed(events):
    return [(one.stream, one.text) if isinstance(one, TextEvent) else ("results", one.result.text) for one in events]


def joined(steps):
    groups = [(kind, [text for _, text in group]) for kind, group in itertools.groupby(steps, lambda step: step[0])]
    return [(kind, text) for kind, texts in groups for text in (texts if kind == "results" else ["".join(texts)])]


step = st.tuples(st.sampled_from(KINDS), st.text("ab😀\n", min_size=1, max_size=6))


@given(st.lists(step | st.just(("clear", "")), max_size=30), st.sampled_from([None, Masker(["a\nkey\nof\nlines"])]))
def test_outputs_come_back_as_they_came_since_the_last_clearing(steps, masker):
    since = list(itertools.takewhile(lambda one: one[0] != "clear", reversed(steps)))[::-1]
    assert listed(folded(steps, masker).outputs()) == joined(since)


controls = st.lists(st.sampled_from(["a", "bcd", "\n", "\r", "\b", "\x1b[A", "\x1b[2K", "\x1b[9G", "key"]), max_size=6)


@given(st.lists(st.tuples(st.sampled_from(KINDS), controls.map("".join)), max_size=20), st.booleans())
def test_the_order_covers_all_output_whatever_is_written_over_or_masked(steps, is_masked):
    run = folded(steps, Masker(["keya"]) if is_masked else None)
    masked = with_masked_streams(run, Masker(["bcda"]))
    for kind in KINDS:
        assert sum(span.length for span in masked.order if span.kind == kind) == len(getattr(masked, kind))


def test_a_rewritten_line_is_whole_and_where_it_was_last_written():
    steps = [("stderr", "warned\n\rstep 1"), ("results", "one"), ("stderr", "\rstep 10\n"), ("results", "two")]
    assert listed(folded(steps).outputs()) == [("stderr", "warned\n"), steps[1], ("stderr", "step 10\n"), steps[3]]


def test_a_secret_is_masked_across_other_output():
    steps = [("stdout", "a hun"), ("results", "one"), ("stdout", "ter2 b\n"), ("results", "two"), ("stdout", "c")]
    expected = [("stdout", "a [masked]"), steps[1], ("stdout", " b\n"), *steps[3:]]
    assert listed(folded(steps, Masker(["hunter2"])).outputs()) == expected
    assert listed(with_masked_streams(folded(steps), Masker(["hunter2"])).outputs()) == expected


@given(st.sets(st.integers(0, 18)), st.integers(1, 40))
def test_a_secret_that_colours_divide_is_not_put_together_by_the_text(places, step):
    text = "".join("\x1b[1;31m" * (place in places) + letter for place, letter in enumerate("a hunter2 tok_12 b\n"))
    steps = [("stdout", text[start : start + step]) for start in range(0, len(text), step)]
    assert folded(steps, Masker(["hunter2"], ["tok_[0-9]+"])).to_text() == "stdout:\na [masked] [masked] b"


def test_a_secret_is_masked_as_html_spells_it():
    assert Masker(["a&b'c"]).text("<td>a&amp;b'c<td>a&amp;b&#x27;c") == "<td>[masked]<td>[masked]"


def test_an_updated_display_keeps_its_place_and_held_output_is_released_in_order():
    events = []
    output = Output(lambda event, size: events.append(event))
    output.hold()
    output.display(bundle("old"), "id")
    output.write("stderr", "then\n")
    output.write("stdout", "last\n")
    output.update(bundle("new"), "id")
    output.release(outcome(output))
    assert listed(events) == [("results", "new"), ("stderr", "then\n"), ("stdout", "last\n")]


def test_both_ends_keep_their_order_past_every_cap():
    count, padding = MAX_SPANS, "." * (2 * MAX_STREAM_CHARS // MAX_SPANS)
    steps = [step for n in range(count) for step in (("stdout", f"label {n}{padding}\n"), ("results", f"table {n}"))]
    run = folded(steps)
    outputs = listed(run.outputs())
    assert (outputs[:200], outputs[-198:]) == (steps[:200], steps[-198:])
    words = re.findall(r"(?:label|table) \d+", run.to_text())
    pairs = list(zip(words[::2], words[1::2], strict=True))
    assert all(label[6:] == table[6:] for label, table in pairs)
    assert (words[0], words[-1], len(pairs) > 50) == ("label 0", f"table {count - 1}", True)


def test_an_execution_stored_with_no_order_has_its_streams_first():
    fields = json.loads(folded([("results", "one"), ("stderr", "two"), ("stdout", "three")]).to_json())
    del fields["order"]
    assert msgspec.convert(fields, Execution).to_text() == "stdout:\nthree\n\nstderr:\ntwo\n\none"


def test_alternations_spend_little_on_headings():
    steps = [("stdout", "a\n"), ("results", "1"), ("stdout", "b\n"), ("stderr", "c\n"), ("stdout", "d\n")]
    assert folded(steps).to_text() == "stdout:\na\n\n1\n\nb\n\nstderr:\nc\n\nstdout:\nd"
    lines = [f"{n}\n" for n in range(5000)]
    run = folded(zip(itertools.cycle(KINDS[:2]), lines))
    assert run.to_text(10**6) == "stdout and stderr:\n" + "".join(lines).rstrip()
    assert len(re.findall(r"^\d+$", run.to_text(), re.MULTILINE)) > 1700


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from([0, 30, 700])), max_size=40),
    st.integers(0, 500) | st.integers(0, 9000),
)
def test_the_text_keeps_its_budget_and_the_order_and_has_all_that_fits(shapes, budget):
    run = folded([(kind, f"<{n}>{'.' * size}\n") for n, (kind, size) in enumerate(shapes)])
    whole, text = run.to_text(10**9), run.to_text(budget)
    numbers = [int(number) for number in re.findall(r"<(\d+)>", text)]
    assert len(text) <= budget
    assert numbers == sorted(set(numbers))
    assert re.findall(r"<(\d+)>", whole) == [str(n) for n in range(len(shapes))]
    assert (text == whole) == (len(whole) <= budget)
    if budget > 2000 and text != whole:
        assert len(text) > 0.7 * budget
