"""Lines that tell a model which limits a cell met, and which hosts it could not reach."""

from collections.abc import Mapping

from firecell._models.executions import Execution

_SHOWN_HOSTS = 3
_MEANINGS = {
    "memory_mb": "a process was killed for lack of memory; files count as memory",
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


def limit_lines(limits_hit: Mapping[str, float]) -> list[str]:
    return [
        f"Limit reached: {name} = {value:.10g} ({_MEANINGS.get(name, 'see the manual')})."
        for name, value in limits_hit.items()
    ]
