"""Data sources in a microVM. The snapshot has spare drives, which the host fills after the restore."""

import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from firecell_guest._system import data_sources, linux

# After the image and the guest's code.
_DEVICES = [f"vd{letter}" for letter in "cdefghijklmnopqrstuvwxyz"]
_SECTOR_BYTES = 512
_POLL_S = 0.001


def prepare() -> None:
    subprocess.run(["/usr/sbin/modprobe", "erofs"], check=True)
    os.makedirs(data_sources.DATA, exist_ok=True)


def mount(sources: Sequence[tuple[str, int]]) -> None:
    """Mount the sources, given each one's name and its drive's size. The host holds the deadline."""
    for device, (name, size_bytes) in zip(_DEVICES, sources, strict=False):
        # Linux learns of the new size by an interrupt.
        while int(Path(f"/sys/block/{device}/size").read_text()) != size_bytes // _SECTOR_BYTES:
            time.sleep(_POLL_S)
        os.mkdir(target := f"{data_sources.DATA}/{name}")
        linux.mount(f"/dev/{device}", target, "erofs", linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV)
