"""The drives that a snapshot has only placeholders for, until the host fills them after the restore."""

import time
from pathlib import Path

# After the image and the guest's code come those of the data sources, if any, and then the disk.
DEVICES = [f"vd{letter}" for letter in "cdefghijklmnopqrstuvwxyz"]

_SECTOR_BYTES = 512
_POLL_S = 0.001


def wait_for_size(device: str, size_bytes: int) -> None:
    """Wait until Linux has learnt of a drive's new size, by an interrupt. The host holds the deadline."""
    while int(Path(f"/sys/block/{device}/size").read_text()) != size_bytes // _SECTOR_BYTES:
        time.sleep(_POLL_S)
