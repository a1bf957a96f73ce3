"""Compare nested JSON values, with a tolerance for numbers."""

from collections.abc import Iterator

from firecell._eval.compare.numbers import same_scalar

_MAX_PLACE_CHARS = 200


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


def mismatches(old: object, new: object, tolerance: float, place: str = "") -> Iterator[tuple[str, object, object]]:
    """Each place where they differ, with the stored value and the new one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{place}.{key}".removeprefix(".")[-_MAX_PLACE_CHARS:]
            yield from mismatches(old.get(key, _Absent()), new.get(key, _Absent()), tolerance, inner)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"the length of {place or 'the list'}", len(old), len(new)
        else:
            for index, (one, other) in enumerate(zip(old, new, strict=True)):
                yield from mismatches(one, other, tolerance, f"{place}[{index}]")
    elif not same_scalar(old, new, tolerance):
        yield place or "the top", old, new
