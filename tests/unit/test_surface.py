"""A program that was written for a release must work with every later one."""

from pathlib import Path

import firecell
import surface

PINNED = surface.parse(Path(surface.__file__).with_name("surface.txt").read_text())


def missing(these, among):
    return [
        f"{name} {word}".strip()
        for name, words in these.items()
        for word in ([""] if name not in among else set(words) - set(among[name]))
    ]


def test_no_public_name_argument_flag_route_or_setting_is_lost():
    assert missing(PINNED, among=surface.current()) == []


def test_nothing_becomes_public_by_accident():
    assert missing(surface.current(), among=PINNED) == [], "if it is meant: python tests/surface.py > tests/surface.txt"
    assert sorted(name for name in vars(firecell) if not name.startswith("_")) == sorted(firecell.__all__)
