"""What a sandbox reached, or tried to."""

from msgspec import Struct


class Contact(Struct, kw_only=True):
    """As the host saw it. `outcome` is allowed, refused or failed, and `upstream` names one of the operator's."""

    host: str
    port: int
    outcome: str
    connections: int = 1
    bytes_sent: int = 0
    bytes_received: int = 0
    reason: str | None = None
    upstream: str | None = None
