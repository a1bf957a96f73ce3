"""Muting the user's code while a value is read. What its `__str__` prints, displays or warns of is no cell's output."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

# Not a swap of sys.stdout, which would also swallow what other threads print.
MUTED = ContextVar("muted", default=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    token = MUTED.set(True)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        MUTED.reset(token)
