"""The cache of a build's steps. `images/.layers/KEY-TIME/files` holds what one step changed, as overlayfs has it."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

FILES = "files"

_FORMAT = 1
_INFO = "layer.json"


class LayerInfo(msgspec.Struct):
    format: int
    size_bytes: int
    entries: int
    # The variables of an OCI base.
    env: dict[str, str] = {}


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, *inputs]).encode()).hexdigest()[:24]


def stacked(layers: Sequence[str]) -> list[str]:
    """Return the layers' folders as overlayfs takes them, the topmost first."""
    return [f"{layer}/{FILES}" for layer in reversed(layers)]


class LayerCache:
    def __init__(self, images_folder: Path) -> None:
        self.folder = images_folder / ".layers"

    def newest(self, key: str) -> str | None:
        """Return the latest layer with this key. A forced build adds another, and older builds keep theirs."""
        return max((folder.name for folder in self.folder.glob(f"{key}-*")), default=None)

    def cached_stack(self, inputs_of_steps: Iterable[object]) -> list[str] | None:
        """Return the cached layers for these steps, or None if a step would have to run."""
        stack: list[str] = []
        for inputs in inputs_of_steps:
            if (layer := self.newest(key_of(stack, inputs))) is None:
                return None
            stack.append(layer)
        return stack

    def all(self) -> list[str]:
        return [folder.name for folder in self.folder.glob("*")]

    def files(self, layer: str) -> Path:
        return self.folder / layer / FILES

    def info(self, layer: str) -> LayerInfo:
        return msgspec.json.decode((self.folder / layer / _INFO).read_bytes(), type=LayerInfo)

    def add(self, key: str, made: Path, env: dict[str, str]) -> str:
        """Move `made`, which holds the folder `files`, into the cache. The caller has synced it."""
        sizes = [
            os.lstat(os.path.join(parent, name)).st_size
            for parent, folders, files in os.walk(made / FILES)
            for name in (*folders, *files)
        ]
        with (made / _INFO).open("wb", buffering=0) as file:
            file.write(msgspec.json.encode(LayerInfo(_FORMAT, sum(sizes), len(sizes), env)))
            os.fsync(file.fileno())
        return made.rename(self.folder / f"{key}-{time.time_ns():016x}").name
