"""Errors that a model cannot mend, worded for one. Their own messages address a program's author or the operator."""

import re

_TELL = "Only the operator can mend this, so tell the user."
_WAIT = "Try again later, and tell the user if it lasts."
_ADVICE = {
    "LanguageUnavailable": "Use Python instead. A Python cell that starts with %%bash runs shell commands.",
    "QuotaExceeded": "If you cannot, tell the user.",
    "SandboxPaused": "Code cannot resume it, so tell the user.",
    **dict.fromkeys(("BackendUnavailable", "DataUnavailable", "SnapshotUnusable", "Unauthorized"), _TELL),
    **dict.fromkeys(("FirecellError", "GatewayUnreachable", "RateLimited"), _WAIT),
}
_CLAUSE_END = re.compile(r"(?<=[.;]) |, (?=so run )")
_FOR_THE_OPERATOR = re.compile(r"\bfirecell (?:image|serve|doctor|key)\b|\bFIRECELL_[A-Z]|\bas root\b|`Authorization:")

NETWORK_ADVICE = "Code cannot change the network policy: work without that, or ask the user."


def advised(name: str, message: str) -> str:
    """Replace the operator's remedy in one of firecell's errors with what a model can do."""
    if name not in _ADVICE:
        return message
    cause = " ".join(one for one in _CLAUSE_END.split(message) if not _FOR_THE_OPERATOR.search(one)).rstrip(".; ")
    return f"{cause}. {_ADVICE[name]}" if cause else _ADVICE[name]
