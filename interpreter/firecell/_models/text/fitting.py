"""Shortening text and values to a number of characters, with a notice of what was left out."""

import re

_MIDNIGHT = re.compile(r"^(\d{4}-\d\d-\d\d)T00:00:00$")


def format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e4 or abs(value) >= 1e15 else f"{value:.2f}".removesuffix(".00")
    return "null" if value is None else _MIDNIGHT.sub(r"\1", str(value))


def notice(what: str) -> str:
    return f"[firecell: {what}]"


def fit_text(text: str, room: int, head_share: float = 0.5) -> str:
    """Keep the two ends of `text` around a notice. Cut between lines where that loses little."""
    if len(text) <= room:
        return text
    kept = room - len(_cut_notice(len(text)))
    if kept < 0:
        return text[: room - 1] + "…" if room > 0 else ""
    head_chars = int(kept * head_share)
    head, tail = text[:head_chars], text[len(text) - (kept - head_chars) :]
    if (end := head.rfind("\n")) > 0.75 * len(head):
        head = head[:end]
    if 0 <= (start := tail.find("\n")) < 0.25 * len(tail):
        tail = tail[start + 1 :]
    return head + _cut_notice(len(text) - len(head) - len(tail)) + tail


def fit_lines(lines: list[str], room: int, unit: str) -> str:
    """Keep as many whole lines as fit, and give the number of the others."""
    if len(text := "\n".join(lines)) <= room:
        return text
    left = room - len(notice(f"{len(lines):,} more {unit} cut"))
    count = 0
    while (left := left - len(lines[count]) - 1) >= 0:
        count += 1
    if count == 0:
        return fit_text(text, room, head_share=1)
    return "\n".join([*lines[:count], notice(f"{len(lines) - count:,} more {unit} cut")])


def _cut_notice(count: int) -> str:
    return f"\n{notice(f'{count:,} characters cut')}\n"
