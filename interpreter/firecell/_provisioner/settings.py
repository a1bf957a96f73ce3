"""The settings that a kernelspec was installed with. They are stored, so later releases must go on reading it."""

import hashlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from firecell._errors import InvalidRequest, Unauthorized
from firecell._util.formats import LaterFormat, decode_versioned

FILE_NAME = "firecell.json"
VERSION = 1


class KernelspecSettings(Struct, kw_only=True):
    version: int = VERSION
    url: str | None = None
    ca_file: str | None = None
    backend: str = "auto"
    memory_mb: int | None = None
    image: str | None = None
    data: list[str] | None = None
    root: bool | None = None
    offers: list[str] = []
    trust_output: bool = False


def read_settings(spec_folder: Path) -> KernelspecSettings:
    path = spec_folder / FILE_NAME
    try:
        return decode_versioned(path.read_bytes(), KernelspecSettings, VERSION, "version")
    except LaterFormat:
        raise InvalidRequest(
            f"{path} is from a later firecell; upgrade, or run `firecell kernel install` again"
        ) from None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"cannot read {path}: {error}; run `firecell kernel install` again") from None


def token_file(spec_folder: Path) -> Path:
    """Return where a kernelspec's token is kept.

    That is not in the kernelspec: Jupyter serves that folder's files, and a sandbox may see a prefix's `share`.
    """
    user_config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    name = hashlib.sha256(os.fsencode(spec_folder.resolve())).hexdigest()[:32]
    return Path(user_config, "firecell", "kernel-tokens", name)


def read_token(spec_folder: Path) -> str:
    """Read the stored token, or else FIRECELL_TOKEN, which serves those who did not install the kernelspec."""
    try:
        return token_file(spec_folder).read_text().strip()
    except FileNotFoundError:
        if token := os.environ.get("FIRECELL_TOKEN", "").strip():
            return token
    raise Unauthorized("this user has no token for the gateway: set FIRECELL_TOKEN, or run `firecell kernel install`")
