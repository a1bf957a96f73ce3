"""The variables of a kernel's environment: the sandbox's, and those of one cell."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping


def set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    time.tzset()
    if "TMPDIR" in variables:
        tempfile.tempdir = variables["TMPDIR"] or "/tmp"


@contextlib.contextmanager
def temporary_variables(variables: Mapping[str, str] | None) -> Iterator[None]:
    if not variables:
        yield
        return
    before = {name: os.environ.get(name) for name in variables}
    try:
        set_variables(variables)
        yield
    finally:
        set_variables(before)
