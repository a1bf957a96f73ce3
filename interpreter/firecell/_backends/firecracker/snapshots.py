"""What a warm snapshot of a microVM holds and depends on."""

import functools
import hashlib
import json
import os

from firecell._backends import host
from firecell._backends.firecracker.hardware import CODE_DRIVE, Hardware
from firecell._images import store

STATE, MEMORY = "state", "memory"
# With the drives, which Firecracker opens again on each restore.
FILES = (STATE, MEMORY, store.ROOT, CODE_DRIVE)

_FORMAT = 1


def key(firecracker_digest: str, image: store.Image, hardware: Hardware, code_drive: bytes) -> str:
    inputs = [_FORMAT, firecracker_digest, host.cpu(), os.uname().release, os.uname().version, image.stamp()]
    return _digest(json.dumps([*inputs, hardware.requests()]), code_drive)


@functools.lru_cache(32)
def _digest(inputs: str, code_drive: bytes) -> str:
    """Hash a snapshot's inputs. It is cached, since each start asks for it and the drive has a megabyte."""
    return hashlib.sha256(inputs.encode() + code_drive).hexdigest()[:32]
