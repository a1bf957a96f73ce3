"""Parse and match the URL paths of an upstream.

One that two servers could read differently is refused, not repaired.
"""

import re
import unicodedata
from urllib.parse import quote, unquote

_AMBIGUOUS = re.compile(r"[/\\%;?#\x00-\x1f\x7f]|\A[.\s]+\Z")


def parse_path(path: str) -> list[str]:
    """Return a path's decoded segments. Raises ValueError with the cause."""
    if not path.startswith("/"):
        raise ValueError("a path starts with /")
    try:
        segments = [unquote(one, errors="strict") for one in path[1:].split("/")]
    except UnicodeDecodeError:
        raise ValueError("a path is UTF-8") from None
    # Some servers fold the likes of a full-width dot before they route.
    if "" in segments[:-1] or any(_AMBIGUOUS.search(unicodedata.normalize("NFKC", one)) for one in segments):
        raise ValueError("a path has no //, . or .., and none of /\\%;?# or a control character in a segment")
    return segments


def format_path(segments: list[str]) -> str:
    return "".join("/" + quote(one, safe="!$&'()*+,=:@") for one in segments)


def parse_pattern(pattern: str) -> list[str]:
    segments = parse_path(pattern)
    if "**" in segments[:-1] or any("*" in one and one not in ("*", "**") for one in segments):
        raise ValueError("* stands for one whole segment, and ** for all that follow, at the end")
    return segments


def matches(pattern: list[str], segments: list[str]) -> bool:
    if pattern[-1] == "**":
        pattern = pattern[:-1]
        segments = segments[: len(pattern)]
    return len(pattern) == len(segments) and all(
        bool(segment) if wanted == "*" else wanted == segment for wanted, segment in zip(pattern, segments, strict=True)
    )
