"""When two numbers, or two texts with numbers in them, count as the same."""

import math
import re

# Below this, a result that should be zero differs between machines in every digit.
_NOISE = 1e-12
# pandas shows six decimals. With fewer, or few digits, a step in the last place is more than rounding.
_ROUNDED_DECIMALS = 6
_ROUNDED_DIGITS = 4

# Not part of a word, a version or a time of day.
_NUMBER = re.compile(r"(?<![\w.])(?<!\d:)(-?\d{1,40}(?:\.\d{0,40})?(?:[eE][-+]?\d{1,3})?)(?![\w]|\.\d)")
_INTEGER = re.compile(r"-?\d+")


def same_scalar(old: object, new: object, tolerance: float) -> bool:
    if isinstance(old, bool) or isinstance(new, bool):
        return old is new
    if isinstance(old, int | float) and isinstance(new, int | float):
        return _close(old, new, tolerance)
    return old == new


def same_text(old: str, new: str, tolerance: float, by_value: bool = False) -> bool:
    """Unless `by_value`, how a number is written counts too: 3.10 is not 3.1."""
    if old == new:
        return True
    old_parts, new_parts = _NUMBER.split(old), _NUMBER.split(new)
    return old_parts[::2] == new_parts[::2] and all(
        _same_number(one, other, tolerance, by_value)
        for one, other in zip(old_parts[1::2], new_parts[1::2], strict=True)
    )


def _close(old: float, new: float, tolerance: float) -> bool:
    """Two integers are counts or keys, and must be equal."""
    if old == new or not tolerance or (isinstance(old, int) and isinstance(new, int)):
        return old == new
    try:
        return math.isclose(old, new, rel_tol=tolerance, abs_tol=_NOISE)
    except OverflowError:
        return False


def _same_number(old: str, new: str, tolerance: float, by_value: bool) -> bool:
    if old == new or (_INTEGER.fullmatch(old) and _INTEGER.fullmatch(new)):
        return old == new
    if not (math.isfinite(float(old)) and math.isfinite(float(new))):
        return False
    if float(old) == float(new):
        return by_value or old.lstrip("-") == new.lstrip("-")
    return _close(float(old), float(new), tolerance) or (tolerance > 0 and _rounded_apart(old, new))


def _rounded_apart(old: str, new: str) -> bool:
    """Values that all but agree can fall on either side of a rounding boundary."""
    decimals = old.partition(".")[2]
    if not (decimals.isdecimal() and len(decimals) == len(new.partition(".")[2]) >= _ROUNDED_DECIMALS):
        return False
    steps = [int(digits) for text in (old, new) if _INTEGER.fullmatch(digits := text.replace(".", ""))]
    return len(steps) == 2 and abs(steps[0] - steps[1]) == 1 and min(map(abs, steps)) >= 10 ** (_ROUNDED_DIGITS - 1)
