"""Reading a value can run the user's own `__str__`. What that prints, displays or warns of is not the cell's output."""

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
