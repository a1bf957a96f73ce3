"""The operator's token when none is set. It is stored, since sandboxes that outlive a gateway need their clients."""

import contextlib
import logging
import os
import re
import secrets
from pathlib import Path

_log = logging.getLogger("firecell")


def operators_token(path: Path, chosen: str | None, has_sandboxes: bool) -> str:
    """The chosen one, or the last gateway's if it left sandboxes, or else a new one."""
    with contextlib.suppress(OSError, ValueError):
        if not chosen and has_sandboxes and re.fullmatch("[0-9a-f]{48}", stored := path.read_text()):
            return stored
    path.unlink(missing_ok=True)
    if chosen:
        return chosen
    token = secrets.token_hex(24)
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(token)
    except OSError as error:
        _log.warning("cannot write to %s, so the next start will have another token: %s", path, error.strerror)
    return token
