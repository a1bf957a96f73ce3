"""Environment variables, as a base, its recipes and firecell each add theirs."""

from collections.abc import Mapping

_SEARCH_PATHS = ("PATH", "PYTHONPATH")


def merge(*sets: Mapping[str, str]) -> dict[str, str]:
    """A later value replaces an earlier one, but a later search path goes in front of it."""
    merged: dict[str, str] = {}
    for variables in sets:
        for name, value in variables.items():
            if name in _SEARCH_PATHS:
                entries = dict.fromkeys(f"{value}:{merged.get(name, '')}".split(":"))
                value = ":".join(entry for entry in entries if entry.startswith("/"))
            merged[name] = value
    return merged
