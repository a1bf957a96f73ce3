"""What a sandbox takes of its limits."""

import datetime

from msgspec import Struct


class UsageSample(Struct, kw_only=True):
    """As the sandbox reports it. `cpus_busy` is out of `cpus`, over a tenth of a second.

    `memory_bytes` adds up the resident memory of its processes. Its files, in `disk_bytes`, count as memory too.
    """

    at: datetime.datetime
    cpus: float
    cpus_busy: float
    memory_bytes: int
    disk_bytes: int
