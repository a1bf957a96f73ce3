"""A secret is masked however the text is cut up, and in bounded time."""

import itertools
import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from firecell._audit.masking import MASK, MAX_MATCH_CHARS, Masker, StreamMasker

SECRET = "s3cret-value"
_PATTERNS = ["ab+c", "b[ac]{2}", "^c+a", "ca$", r"\bab\b"]
texts = st.text("abc \n", max_size=60)
values = st.lists(st.text("abc\n", min_size=2, max_size=5), max_size=3)
patterns = st.lists(st.sampled_from(_PATTERNS), max_size=2)
cuts = st.lists(st.integers(0, 60), max_size=20)


def in_pieces(masker, text, places):
    splitter, places = StreamMasker(masker), [0, *sorted(places), len(text)]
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
    right, wrong = (StreamMasker(Masker([SECRET])).feed(f"done\n{guess}") for guess in (SECRET[:3], "xyz"))
    assert right == wrong == "done\n"


def test_patterns_that_would_backtrack_or_rescan_for_ever_end():
    assert Masker([], ["(a+)+b"]).text("a" * 10**6) == "a" * 10**6
    assert Masker([], ["a.*b|a"]).text("a" * 10**5 + "\nrest") == f"{MASK}\nrest"


def test_a_value_is_masked_as_json_repr_and_a_url_write_it():
    value = 'p"ss\\wörd/\n'
    for written in (json.dumps(value), repr(value), "=p%22ss%5Cw%C3%B6rd%2F%0A&"):
        assert Masker([value]).text(written)[1:-1] == MASK
