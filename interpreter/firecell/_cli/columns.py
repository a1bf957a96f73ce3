"""Lists of things, for a person."""

import datetime
from collections.abc import Sequence


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def minute(time: datetime.datetime | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%MZ") if time else "never"
