"""The recipe that ships with firecell."""

import hashlib
from pathlib import Path

import msgspec

import firecell_guest

FOLDER = Path(firecell_guest.__file__).parent / "recipes"
DEFAULT_NAME = "default"


class Recipe(msgspec.Struct, forbid_unknown_fields=True):
    suite: str
    kernel: str
    apt: list[str]
    pip: list[str]


def load() -> Recipe:
    return msgspec.toml.decode((FOLDER / f"{DEFAULT_NAME}.toml").read_bytes(), type=Recipe)


def digest() -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(FOLDER.iterdir()))).hexdigest()
