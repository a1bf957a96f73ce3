"""The log of the guest's Linux."""

import contextlib
import os
from collections.abc import Iterator

_RECORD_BYTES = 8192


class KernelLog:
    """One reader's place in the log. Only root can make one."""

    def __init__(self) -> None:
        self.descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)

    def new_records(self) -> Iterator[bytes]:
        with contextlib.suppress(BlockingIOError):
            while True:
                # This says that older records were overwritten. The next read gives the oldest that is left.
                with contextlib.suppress(BrokenPipeError):
                    yield os.read(self.descriptor, _RECORD_BYTES)
