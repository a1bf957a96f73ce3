"""One value in few characters."""

import re

_MIDNIGHT = re.compile(r"^(\d{4}-\d\d-\d\d)T00:00:00$")


def brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e4 or abs(value) >= 1e15 else f"{value:.2f}".removesuffix(".00")
    return "null" if value is None else _MIDNIGHT.sub(r"\1", str(value))
