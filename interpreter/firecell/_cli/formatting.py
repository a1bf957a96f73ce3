"""Format columns, times and untrusted text for a terminal, so that nothing in that text can hide or pass for ours."""

import datetime
import json
import shlex
from collections.abc import Sequence

import msgspec

from firecell._models.executions import FileChange, Process
from firecell._models.network import Contact


def column_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(column_lines(rows)))


def minute(time: datetime.datetime | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%MZ") if time else "never"


def visible(text: str) -> str:
    """Put text on one line. Controls, and marks that are invisible or turn the direction of text, are spelled out."""
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def quoted(text: str) -> list[str]:
    return [f"    | {visible(line)}" for line in text.removesuffix("\n").split("\n")] if text else []


def json_line(value: object) -> str:
    """Encode a value as JSON in ASCII, since a terminal also obeys controls that JSON need not escape."""
    return json.dumps(msgspec.to_builtins(value)).replace("\x7f", "\\u007f")


def effects(files: list[FileChange], processes: list[Process], network: list[Contact]) -> list[str]:
    lines = [f"file {one.change}: {one.path} ({one.size:,} bytes)" for one in files]
    for process in processes:
        state = " (still running)" if process.is_running else ""
        lines.append(f"process {process.pid or '?'}{state}: {shlex.join(process.command) or '(a fork)'}")
    for one in network:
        amounts = f"{one.connections} connections, {one.bytes_sent:,} bytes sent, {one.bytes_received:,} received"
        lines.append(f"host {one.outcome}: {one.host}:{one.port} ({one.reason or amounts})")
    return [f"    {visible(line)}" for line in lines]
