"""Dividing a budget of characters among the parts of a text."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from firecell._models.text.fitting import fit_text, notice

GAP = "\n\n"
# A part with less room than this would say nothing, so whole parts give way instead.
USEFUL_CHARS = 200


class Part(NamedTuple):
    """A part of the text. `unit` is `results`, `text`, or the name by which a notice calls it."""

    whole: str
    fit: Callable[[int], str]
    unit: str = "results"

    @property
    def least(self) -> int:
        return min(len(self.whole), USEFUL_CHARS)

    def within(self, room: int) -> str:
        return self.whole if len(self.whole) <= room else self.fit(room)


def text_part(text: str, unit: str = "results") -> Part:
    return Part(text, lambda room: fit_text(text, room), unit)


def share_room(parts: list[Part], room: int) -> list[str]:
    """Divide the room among the parts: short ones stay whole, and long ones share the rest equally."""
    kept = _those_that_fit(parts, room)
    if not kept:
        return [fit_text(GAP.join(part.whole for part in parts), room)]
    room -= len(GAP) * (len(kept) - 1)
    texts = [""] * len(kept)
    for done, index in enumerate(sorted(range(len(kept)), key=lambda index: len(kept[index].whole))):
        texts[index] = kept[index].within(room // (len(kept) - done))
        room -= len(texts[index])
    return texts


def _those_that_fit(parts: list[Part], room: int) -> list[Part]:
    """Drop parts until the rest fit, and put a notice in their place."""
    needed = sum(part.least + len(GAP) for part in parts) - len(GAP)
    if needed <= room or (len(parts) == 1 and room >= USEFUL_CHARS):
        return parts
    gone: set[int] = set()
    amounts: dict[str, int] = {}
    for group in _dropping_order(parts):
        for index in group:
            part = parts[index]
            gone.add(index)
            needed -= part.least + len(GAP)
            amounts[part.unit] = amounts.get(part.unit, 0) + (len(part.whole) if part.unit == "text" else 1)
        left_out = text_part(_left_out(amounts))
        if needed + len(GAP) + left_out.least <= room or (len(gone) == len(parts) - 1 and room >= USEFUL_CHARS):
            kept = [part for index, part in enumerate(parts) if index not in gone]
            # It goes where the first results were, so that none of the others seems to follow their label.
            first = min(gone, key=lambda index: (parts[index].unit != "results", index))
            kept.insert(first - sum(index < first for index in gone), left_out)
            return kept
    return []


def _dropping_order(parts: list[Part]) -> list[list[int]]:
    """List the parts that may be dropped. Results go first, from the middle, each with the text that led up to it."""
    results = [index for index, part in enumerate(parts) if part.unit == "results"]
    # The last result is the value of the cell, and stays.
    groups = [list(range(before + 1, index + 1)) for before, index in itertools.pairwise(results[:-1])]
    groups = [results[:1], *groups] if len(results) > 1 else []
    order = [groups[place] for place in sorted(range(len(groups)), key=lambda place: abs(2 * place - len(groups)))]
    others = [[index] for index in reversed(range(len(parts))) if not results or not results[0] <= index <= results[-1]]
    before_last = [[index] for index in range(results[-2] + 1, results[-1])] if len(results) > 1 else []
    return [*order, *others, *before_last] if results else others[:-1]


def _left_out(amounts: dict[str, int]) -> str:
    counted = {"results": "results", "text": "characters of text"}
    names = [f"{amount:,} {counted[unit]}" if unit in counted else unit for unit, amount in amounts.items()]
    return notice(f"{', '.join(names)} cut")
