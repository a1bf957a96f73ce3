"""A microVM's disk. The host attaches an empty ext4 file system to each new machine, which mounts it when woken."""

import asyncio
import contextlib
import errno
import os
from pathlib import Path

from firecell_guest._system import guest_setup, linux
from firecell_guest._vm import drives, image_layer
from firecell_guest._vm.kernel_log import KernelLog
from firecell_guest._wire.layout import HOME

# The disk never outlives the machine's memory, so nothing is written to guard against a crash. The host's file reads as
# zeros, so neither are inode tables.
_MOUNT_OPTIONS = "noinit_itable,noauto_da_alloc,no_prefetch_block_bitmaps,mb_optimize_scan=0,errors=remount-ro"
_ALLOCATOR_SETTINGS = {
    # Otherwise the first folders on a large disk have thousands of bitmaps made.
    "mb_prefetch": 1,
    # Otherwise each large file goes beyond the last, and the host's file grows though there are freed blocks to use.
    "mb_stream_req": 2**31 - 1,
}


class Disk:
    def __init__(self, drives_before: int, has_image_layer: bool) -> None:
        self._device = drives.DEVICES[drives_before]
        self._has_image_layer = has_image_layer
        self._log = KernelLog()
        self.is_mounted = False
        # Write back only when memory is short or a program asks, so that a snapshot seldom finds the disk changed.
        Path("/proc/sys/vm/dirty_writeback_centisecs").write_text("0")
        # The multi-generational LRU can call for a kill while it still has dirty pages to write.
        with contextlib.suppress(FileNotFoundError):
            Path("/sys/kernel/mm/lru_gen/enabled").write_text("n")

    def mount(self, disk_mb: int, memory_mb: int) -> None:
        drives.wait_for_size(self._device, disk_mb * 2**20)
        flags = linux.MS_NOSUID | linux.MS_NODEV
        linux.mount(f"/dev/{self._device}", guest_setup.STAGING, "ext4", flags, _MOUNT_OPTIONS)
        for name, value in _ALLOCATOR_SETTINGS.items():
            Path("/sys/fs/ext4", self._device, name).write_text(str(value))
        if self._has_image_layer:
            image_layer.enter()
        guest_setup.use_disk(memory_mb)
        os.chdir(HOME)
        self.is_mounted = True
        asyncio.get_running_loop().add_reader(self._log.descriptor, self._end_if_write_was_lost)

    def _end_if_write_was_lost(self) -> None:
        """End the machine. Linux would carry on, and later read zeros where a program believes that it wrote."""
        failure = f"I/O error, dev {self._device},".encode()
        if any(record.partition(b";")[2].startswith(failure) for record in self._log.new_records()):
            os._exit(errno.EIO)
