"""Lines that tell a model which limits a cell met, which hosts it could not reach, and what was lost."""

from collections.abc import Mapping, Sequence

from firecell._models.executions import Execution
from firecell._models.text.fitting import fit_text, notice

_SHOWN_HOSTS = 3
NOTICE_CHARS = 2000
_MEANINGS = {
    "memory_mb": "a process was killed for lack of memory; files may count as memory",
    "cpus": "the cell used all the CPU that it may",
    "disk_mb": "the disk is full; delete files",
    "processes": "no more processes or threads can start",
    "open_files": "a process can open no more files",
    "output_mb": "later output was dropped",
    "timeout": "seconds for this cell",
    "ttl": "seconds until the sandbox expired",
    "lifetime": "seconds that a sandbox may run in all",
}


def network_lines(execution: Execution) -> list[str]:
    """Say why hosts were not reached. Some clients, curl and git among them, do not show what the proxy said."""
    reasons = list(dict.fromkeys(contact.reason for contact in execution.network if contact.reason))
    lines = [f"Network: {reason}." for reason in reasons[:_SHOWN_HOSTS]]
    if len(reasons) > _SHOWN_HOSTS:
        lines.append(f"Network: {len(reasons) - _SHOWN_HOSTS} more were not reached.")
    return lines


def fitting_losses(losses: Sequence[str], room: int) -> list[str]:
    """Keep as many whole losses as fit in a list, and say that the others are cut."""
    for count in reversed(range(1, len(losses) + 1)):
        kept = [*losses[:count], *[notice("more losses cut")] * (count < len(losses))]
        if len("; ".join(kept)) <= room:
            return kept
    return [fit_text("; ".join(losses), room, head_share=1).replace("\n", " ").rstrip()]


def loss_list(losses: Sequence[str], room: int | None = None) -> str:
    return "; ".join(losses if room is None else fitting_losses(losses, room))


def loss_notice(losses: Sequence[str]) -> str:
    """Word losses for a client that can show them only in a cell's output."""
    return f"lost in a rollback, a resume or a copy: {loss_list(losses, NOTICE_CHARS)}"


def limit_lines(limits_hit: Mapping[str, float]) -> list[str]:
    return [
        f"Limit reached: {name} = {value:.10g} ({_MEANINGS.get(name, 'see the manual')})."
        for name, value in limits_hit.items()
    ]
