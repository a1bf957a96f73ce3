"""How a cell asks to be treated: by nbclient's tags, or by nbval's tags and comments."""

from typing import NamedTuple

from firecell._sources.notebooks import Json, tags_of

_COMMENTS = {
    "NBVAL_SKIP": ("skip", True),
    "NBVAL_RAISES_EXCEPTION": ("may_raise", True),
    "NBVAL_CHECK_OUTPUT": ("compare", True),
    "NBVAL_IGNORE_OUTPUT": ("compare", False),
    "PYTEST_VALIDATE_IGNORE_OUTPUT": ("compare", False),
}
_TAGS = {
    **{name.lower().replace("_", "-"): meaning for name, meaning in _COMMENTS.items()},
    "skip-execution": ("skip", True),
    "raises-exception": ("may_raise", True),
    "skip-compare": ("compare", False),
}


class Markers(NamedTuple):
    skip: bool = False
    may_raise: bool = False
    compare: bool | None = None


def markers_of(cell: Json) -> Markers:
    """Read a cell's markers. As in nbval, the last of two wins, and a comment wins over a tag."""
    lines = map(str.strip, cell["source"].splitlines())
    comments = [line.lstrip("#").strip() for line in lines if line.startswith("#")]
    found = [*map(_TAGS.get, tags_of(cell)), *map(_COMMENTS.get, comments)]
    return Markers(**dict(filter(None, found)))
