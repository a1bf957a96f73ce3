"""Data sources in a microVM. The snapshot has spare drives, which the host fills after the restore."""

import os
import subprocess
from collections.abc import Sequence

from firecell_guest._system import data_sources, linux
from firecell_guest._vm import drives


def prepare() -> None:
    subprocess.run(["/usr/sbin/modprobe", "erofs"], check=True)
    os.makedirs(data_sources.DATA, exist_ok=True)


def mount(sources: Sequence[tuple[str, int]]) -> None:
    """Mount the sources, given each one's name and its drive's size."""
    for device, (name, size_bytes) in zip(drives.DEVICES, sources, strict=False):
        drives.wait_for_size(device, size_bytes)
        os.mkdir(target := f"{data_sources.DATA}/{name}")
        linux.mount(f"/dev/{device}", target, "erofs", linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV)
