"""`auto.json` in the data directory: the backend that the image was set up for. `auto` takes no weaker one."""

import contextlib
from pathlib import Path
from typing import Literal

import msgspec

from firecell._images import gvisor
from firecell._images.recipe import DEFAULT_NAME
from firecell._images.store import ImageStore

_FILE = "auto.json"


class _AutoBackend(msgspec.Struct):
    format: Literal[1]
    backend: Literal["firecracker", "gvisor"]


def read(data_dir: Path) -> str | None:
    if DEFAULT_NAME not in ImageStore(data_dir).names() and not gvisor.exists(data_dir):
        return None
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((data_dir / _FILE).read_bytes(), type=_AutoBackend).backend
    # Firecracker's is written only after a trial, and one that cannot be read must not weaken the boundary.
    return "firecracker"


def write(data_dir: Path, backend: Literal["firecracker", "gvisor"]) -> None:
    unnamed = data_dir / f"{_FILE}.new"
    unnamed.write_bytes(msgspec.json.encode(_AutoBackend(1, backend)))
    unnamed.rename(data_dir / _FILE)


def forget(data_dir: Path) -> None:
    (data_dir / _FILE).unlink(missing_ok=True)
