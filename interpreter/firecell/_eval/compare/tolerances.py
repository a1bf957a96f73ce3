"""When two values, or two texts, count as the same: always for known noise, and otherwise as the user chose."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from firecell._eval.compare.noise import mask_durations, mask_noise
from firecell._eval.tasks import Ignored, TaskSettings, as_list

# The order of a sum, and so the number of threads, changes the last two of a double's 16 or 17 digits.
_ROUND_OFF = 1e-14
_FULL_DIGITS = 16
# In a number so large that round-off passes this, even the last digits may be a result, such as cents.
_MAX_ROUND_OFF = 1e-9

# Not part of a word, a version or a time of day.
_NUMBER = re.compile(r"(?<![\w.])(?<!\d:)(-?\d{1,40}(?:\.\d{0,40})?(?:[eE][-+]?\d{1,3})?)(?![\w]|\.\d)")
_INTEGER = re.compile(r"-?\d+")
# NumPy 2 wraps the repr of a scalar, and NumPy 1 did not.
_NUMPY_SCALAR = re.compile(r"\bnp\.(?:(?:u?int|float)\d\d?\(([^()]{1,40})\)|(True|False)_)")


@dataclass(frozen=True)
class Tolerances:
    tolerance: float | None = None
    abs_tolerance: float = 0
    picture_tolerance: float = 0
    ignore: frozenset[Ignored] = frozenset()
    masks: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def of(cls, settings: TaskSettings) -> "Tolerances":
        return cls(
            settings.tolerance,
            settings.abs_tolerance or 0,
            settings.picture_tolerance or 0,
            frozenset(settings.ignore or ()),
            tuple(map(re.compile, as_list(settings.mask))),
        )

    def same_value(self, old: object, new: object) -> bool:
        """Compare two JSON values. Two integers are counts or keys, and must be equal."""
        if isinstance(old, bool) or isinstance(new, bool):
            return old is new
        if isinstance(old, str) and isinstance(new, str):
            return old == new or self.masked(old) == self.masked(new)
        if isinstance(old, int | float) and isinstance(new, int | float) and float in (type(old), type(new)):
            return old == new or repr(old) == repr(new) or self._are_close(repr(old), repr(new))
        return old == new

    def same_text(self, old: str, new: str) -> bool:
        if old == new:
            return True
        old, new = (_NUMPY_SCALAR.sub(lambda found: found[1] or found[2], self.masked(text)) for text in (old, new))
        old_parts, new_parts = _NUMBER.split(old), _NUMBER.split(new)
        return old_parts[::2] == new_parts[::2] and all(map(self._same_number, old_parts[1::2], new_parts[1::2]))

    def masked(self, text: str) -> str:
        for pattern in self.masks:
            text = pattern.sub("<masked>", text)
        text = mask_noise(text)
        return mask_durations(text) if "durations" in self.ignore else text

    def _same_number(self, old: str, new: str) -> bool:
        """Compare two numbers as text. Without a tolerance, how a number is written counts too: 3.10 is not 3.1."""
        if old == new or (_INTEGER.fullmatch(old) and _INTEGER.fullmatch(new)):
            return old == new
        if float(old) == float(new) and not (self.tolerance or self.abs_tolerance):
            return old.lstrip("-") == new.lstrip("-")
        return self._are_close(old, new)

    def _are_close(self, old: str, new: str) -> bool:
        one, other = float(old), float(new)
        if not (math.isfinite(one) and math.isfinite(other)):
            return False
        if math.isclose(one, other, rel_tol=self.tolerance or 0, abs_tol=self.abs_tolerance):
            return True
        digits = max(len(text.lower().partition("e")[0].replace(".", "").lstrip("-0")) for text in (old, new))
        is_round_off = math.isclose(one, other, rel_tol=_ROUND_OFF) and abs(one - other) < _MAX_ROUND_OFF
        return self.tolerance != 0 and digits >= _FULL_DIGITS and is_round_off


_MAX_PLACE_CHARS = 200


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


def mismatches(
    old: object, new: object, tolerances: Tolerances, place: str = ""
) -> Iterator[tuple[str, object, object]]:
    """Yield each place where two JSON values differ, with the stored value and the new one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{place}.{key}".removeprefix(".")[-_MAX_PLACE_CHARS:]
            yield from mismatches(old.get(key, _Absent()), new.get(key, _Absent()), tolerances, inner)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"the length of {place or 'the list'}", len(old), len(new)
        else:
            for index, (one, other) in enumerate(zip(old, new, strict=True)):
                yield from mismatches(one, other, tolerances, f"{place}[{index}]")
    elif not tolerances.same_value(old, new):
        yield place or "the top", old, new
