"""Secrets are masked in the log, the audit trail and, on request, output, however they are cut up."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firecell import TextEvent
from firecell._oversight.masking import MASK, MAX_MATCH_CHARS, Masker, Splitter
from support import Gateway
from support.jupyter import Client, text_of
from support.oversight import write_config

SECRET = "s3cret-value"
SETTINGS = f"[masking]\nvalues = ['{SECRET}']\npatterns = ['tok_[0-9]+']\n"
LETTER_BY_LETTER = f"for letter in 'a {SECRET} b tok_123': print(letter, end='', flush=True)"
_PATTERNS = ["ab+c", "b[ac]{2}", "^c+a", "ca$", r"\bab\b"]

texts = st.text("abc \n", max_size=60)
values = st.lists(st.text("abc\n", min_size=2, max_size=5), max_size=3)
patterns = st.lists(st.sampled_from(_PATTERNS), max_size=2)
cuts = st.lists(st.integers(0, 60), max_size=20)


def in_pieces(masker, text, places):
    splitter, places = Splitter(masker), [0, *sorted(places), len(text)]
    return [*(splitter.feed(text[start:end]) for start, end in itertools.pairwise(places)), splitter.flush()]


@given(texts, values, patterns, cuts)
def test_any_cutting_gives_what_pythons_own_search_masks_in_the_whole(text, values, patterns, cuts):
    hidden = set()
    for expression in (*(f"(?=({re.escape(value)}))" for value in values), *(f"({one})" for one in patterns)):
        hidden.update(place for found in re.finditer(expression, text, re.M) for place in range(*found.span(1)))
    expected = re.sub("#+", MASK, "".join("#" if place in hidden else one for place, one in enumerate(text)))
    masker = Masker(values, patterns)
    assert masker.text(text) == "".join(in_pieces(masker, text, cuts)) == expected


@settings(max_examples=50)
@given(st.integers(0, 3 * MAX_MATCH_CHARS), st.integers(1, MAX_MATCH_CHARS - 2), st.lists(st.integers(0, 20_000)))
def test_a_match_is_found_anywhere_in_a_long_line(before, length, cuts):
    masker, start, end = Masker([SECRET], ["<x+>"]), "é" * before, "." * 6000
    text = f"{start}<{'x' * length}>{end}{SECRET}"
    assert masker.text(text) == "".join(in_pieces(masker, text, cuts)) == f"{start}{MASK}{end}{MASK}"


def test_what_is_held_back_says_nothing_of_a_secret():
    right, wrong = (Splitter(Masker([SECRET])).feed(f"done\n{guess}") for guess in (SECRET[:3], "xyz"))
    assert right == wrong == "done\n"


def test_patterns_that_would_backtrack_or_rescan_for_ever_end():
    assert Masker([], ["(a+)+b"]).text("a" * 10**6) == "a" * 10**6
    assert Masker([], ["a.*b|a"]).text("a" * 10**5 + "\nrest") == f"{MASK}\nrest"


def test_a_value_is_masked_as_json_repr_and_a_url_write_it():
    value = 'p"ss\\wörd/\n'
    for written in (json.dumps(value), repr(value), "=p%22ss%5Cw%C3%B6rd%2F%0A&"):
        assert Masker([value]).text(written)[1:-1] == MASK


def test_the_trail_is_always_masked_and_output_on_request(new_box, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, f"{SETTINGS}[audit]\npath = 'trail/db'")))
    with new_box() as box:
        assert box.run(LETTER_BY_LETTER).stdout == f"a {SECRET} b tok_123"
        *events, end = box.stream(LETTER_BY_LETTER, mask=True)
        assert events == [TextEvent(stream="stdout", text=end.execution.stdout)]
        assert end.execution.stdout == f"a {MASK} b {MASK}"
        code = f"import os, pandas; x = '{SECRET}'; os.system(f'touch {{x}}'); display(pandas.DataFrame({{x: [x]}}))"
        run = box.run(f"{code}; print('Z' + x[1:], end='\\r' + x[0]); raise KeyError(x)", mask=True)
        assert SECRET not in run.to_json()
        assert (run.results[0].table.rows, run.files[0].path, run.stdout) == ([[MASK]], MASK, MASK)
    assert MASK in box.audit()[1].code
    assert not any(SECRET.encode() in path.read_bytes() for path in (tmp_path / "trail").iterdir())


@pytest.mark.process_only
def test_an_operator_can_mask_all_output_and_the_log_is_masked(backend, tmp_path):
    (tmp_path / "key").write_text("the-credential")
    upstream = "name = 'api'\nurl = 'https://api.invalid'\nmethods = ['GET']\npaths = ['/']\ncredential_file = 'key'"
    config = write_config(tmp_path, f"{SETTINGS}outputs = true\n[[upstreams]]\n{upstream}")
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway:
        gateway.http.get("/v1/sandboxes", headers={"X-Request-Id": SECRET})
        with gateway.sandbox() as box, Client(gateway, box.info().kernel_id) as client:
            assert box.run("print('the-credential')").stdout == f"{MASK}\n"
            assert (
                text_of(client.run(f"{LETTER_BY_LETTER}\ndisplay('{SECRET}'); {{}}['{SECRET}']"))
                == f"a {MASK} b {MASK}"
            )
            assert SECRET not in json.dumps(client.seen)
    assert (SECRET in gateway.log.read_text(), MASK in gateway.log.read_text()) == (False, True)
