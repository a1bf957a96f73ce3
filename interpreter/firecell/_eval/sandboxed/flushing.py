"""Write out what a kernel's open files still hold in their buffers."""

import contextlib
import gc
import io


def flush_files() -> None:
    for value in gc.get_objects():
        if issubclass(type(value), io.BufferedIOBase | io.TextIOWrapper):
            with contextlib.suppress(Exception):
                value.flush()
