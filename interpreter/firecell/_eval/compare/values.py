"""Compare nested JSON values."""

from collections.abc import Iterator

from firecell._eval.compare.leeway import Leeway

_MAX_PLACE_CHARS = 200


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


def mismatches(old: object, new: object, leeway: Leeway, place: str = "") -> Iterator[tuple[str, object, object]]:
    """Each place where they differ, with the stored value and the new one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{place}.{key}".removeprefix(".")[-_MAX_PLACE_CHARS:]
            yield from mismatches(old.get(key, _Absent()), new.get(key, _Absent()), leeway, inner)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"the length of {place or 'the list'}", len(old), len(new)
        else:
            for index, (one, other) in enumerate(zip(old, new, strict=True)):
                yield from mismatches(one, other, leeway, f"{place}[{index}]")
    elif not leeway.same_value(old, new):
        yield place or "the top", old, new
