"""Losses: short phrases, such as "the thread `worker`", for what a rollback, a resume or a copy does not bring back.

A variable of any context but the main one is named `CONTEXT:variable`, and `CONTEXT:*` stands for all of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from firecell._errors import VariablesNotCarried
from firecell._models.stored import EVERY_VARIABLE, StoredSandbox

MAX_LOSSES = 200
MAX_LOSS_CHARS = 500

KERNEL_REPLACED = "all earlier variables (the kernel was replaced)"
EARLIER_KERNEL = "all earlier variables (the kernel has ended or restarted since the last cell)"
ROOTS_CHANGES = "what root changed outside the writable folders, such as apt's packages"
# How a phrase for all of the main kernel's variables starts.
ALL_VARIABLES = ("all variables (", "all earlier variables (")
# It ends the phrase for what a rollback has ended but its snapshot never had. That is no loss of state.
STARTED_LATER = " (started after the snapshot)"
_MORE = "more things than can be listed"
# Further variables are listed without their reasons, many to a phrase.
_EXPLAINED_VARIABLES = 50


def merged(*lists: Iterable[str]) -> list[str]:
    """Join lists of phrases, in order, without repeats and within the bounds."""
    phrases = list(dict.fromkeys(_bounded(phrase) for one in lists for phrase in one))
    return phrases if len(phrases) <= MAX_LOSSES else [*phrases[: MAX_LOSSES - 1], _MORE]


def to_report(stored: StoredSandbox, phrases: Sequence[str]) -> dict[str, Any]:
    """Return the changes to a stored sandbox by which its clients will be told of these losses."""
    return {name: merged(getattr(stored, name), phrases) for name in ("unreported_losses", "unshown_losses")}


def described(reasons: Mapping[str, str], others: Iterable[str] = ()) -> list[str]:
    """Word what a snapshot lacks: the variables, from the reason for each name, and the `others`."""
    names = list(reasons)
    explained = [phrase_for(name, reasons[name]) for name in names[:_EXPLAINED_VARIABLES]]
    return merged(explained, others, _listed(names[_EXPLAINED_VARIABLES:]))


def or_named(losses: list[str], variables: Iterable[str]) -> list[str]:
    """Return the phrases, or else word the bare names, which are all that some stored rows have."""
    return losses or described(dict.fromkeys(variables, ""))


def phrase_for(name: str, reason: str = "") -> str:
    context, _, own = name.rpartition(":")
    named = f"the variable `{own}`" if is_variable(own) else f"`{own}`"
    what = "all variables" if own == EVERY_VARIABLE else named
    return what + (f" of the context `{context}`" if context else "") + (f" ({reason})" if reason else "")


def is_variable(name: str) -> bool:
    """Tell a variable's name from that of something in a module, such as `math.hook`."""
    return "." not in name


def refusal(losses: Sequence[str]) -> VariablesNotCarried:
    """Make the error for a copy that would lack these. It has no advice, which each interface adds."""
    note = " Once another cell has run, the kernel's end no longer counts." if EARLIER_KERNEL in losses else ""
    return VariablesNotCarried(f"the copy would lack {'; '.join(losses)}. No copy was made.{note}")


def _listed(names: list[str]) -> list[str]:
    phrases: list[str] = []
    for name in names:
        if phrases and len(longer := f"{phrases[-1]}, `{name}`") <= MAX_LOSS_CHARS:
            phrases[-1] = longer
        else:
            phrases.append(f"also `{name}`")
    return phrases


def _bounded(phrase: str) -> str:
    """Keep a guest's phrase short and on one line."""
    if not phrase.isprintable():
        phrase = "".join(character if character.isprintable() else " " for character in phrase)
    return phrase if len(phrase) <= MAX_LOSS_CHARS else f"{phrase[: MAX_LOSS_CHARS - 1]}…"
