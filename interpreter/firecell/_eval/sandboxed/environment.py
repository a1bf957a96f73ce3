"""A digest of what a new sandbox has to work with: its packages, its image and its data sources."""

import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# These are made for each sandbox, or at each start of its backend.
_EPHEMERAL = {"/dev", "/proc", "/sys", "/run", "/tmp", "/home", "/mnt", "/workspace", "/var/tmp", "/var/cache"}
_EPHEMERAL |= {"/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/opt/firecell"}
# It has an image's warm-up code.
_PLAN = Path("/opt/firecell/plan.json")
_OWN_VARIABLES = ("HOSTNAME", "JPY_", "FIRECELL_")


def digest(has_image: bool) -> str:
    """Digest the environment. Without an image it is the host's, of which only packages and commands count."""
    tops = ["/"] if has_image else [*sorted(filter(os.path.isabs, sys.path)), "/data", "/usr/bin"]
    variables = sorted(pair for pair in os.environ.items() if not pair[0].startswith(_OWN_VARIABLES))
    whole = hashlib.sha256(ascii([sys.version, variables]).encode())
    whole.update(_PLAN.read_bytes() if os.access(_PLAN, os.R_OK) else b"")
    seen = {*_EPHEMERAL, os.getcwd()}
    for top in (top for top in tops if not top.startswith(f"{_PLAN.parent}/")):
        for entry in _files_in(top, seen):
            whole.update(ascii(entry).encode())
    return whole.hexdigest()


def _files_in(folder: str, seen: set[str]) -> Iterator[object]:
    if folder in seen:
        return
    seen.add(folder)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if entry.is_symlink():
            yield entry.path, os.readlink(entry.path)
        elif entry.is_dir():
            yield from () if entry.name == "__pycache__" else _files_in(entry.path, seen)
        elif entry.path not in seen:
            info = entry.stat()
            yield entry.path, info.st_size, info.st_mtime_ns
