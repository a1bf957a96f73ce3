"""What was chosen when a kernelspec was installed. It is stored, so later releases must go on reading it."""

import hashlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from firecell._errors import InvalidRequest, Unauthorized

FILE_NAME = "firecell.json"
VERSION = 1


class _Versioned(Struct):
    version: int


class KernelspecSettings(Struct, kw_only=True):
    version: int = VERSION
    url: str | None = None
    ca_file: str | None = None
    backend: str = "auto"
    memory_mb: int | None = None
    image: str | None = None
    data: list[str] | None = None
    offers: list[str] = []
    trust_output: bool = False


def read_settings(spec_folder: Path) -> KernelspecSettings:
    path = spec_folder / FILE_NAME
    try:
        text = path.read_bytes()
        if msgspec.json.decode(text, type=_Versioned).version > VERSION:
            raise InvalidRequest(f"{path} is from a later firecell; upgrade, or run `firecell kernel install` again")
        return msgspec.json.decode(text, type=KernelspecSettings)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"cannot read {path}: {error}; run `firecell kernel install` again") from None


def token_file(spec_folder: Path) -> Path:
    """Not in the kernelspec: Jupyter serves that folder's files, and a sandbox may see a prefix's `share`."""
    user_config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    name = hashlib.sha256(os.fsencode(spec_folder.resolve())).hexdigest()[:32]
    return Path(user_config, "firecell", "kernel-tokens", name)


def read_token(spec_folder: Path) -> str:
    """The variable is for the users of a kernelspec that someone else installed."""
    try:
        return token_file(spec_folder).read_text().strip()
    except FileNotFoundError:
        if token := os.environ.get("FIRECELL_TOKEN", "").strip():
            return token
    raise Unauthorized("this user has no token for the gateway: set FIRECELL_TOKEN, or run `firecell kernel install`")
