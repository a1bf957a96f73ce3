"""Why a cell did not reach a host. Some clients, curl and git among them, do not show what the proxy said."""

from firecell._models.executions import Execution

_SHOWN = 3


def unreached(execution: Execution) -> list[str]:
    reasons = list(dict.fromkeys(contact.reason for contact in execution.network if contact.reason))
    lines = [f"Network: {reason}." for reason in reasons[:_SHOWN]]
    return [*lines, f"Network: {len(reasons) - _SHOWN} more were not reached."] if len(reasons) > _SHOWN else lines
