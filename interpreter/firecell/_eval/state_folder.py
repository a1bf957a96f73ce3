"""The part of the output folder in which one run leaves state for the next."""

import contextlib
import hashlib
import shutil
from pathlib import Path

_NAME = ".state"


class StateFolder:
    def __init__(self, out: Path, url: str | None) -> None:
        """Each gateway has its own, since a checkpoint can be used and deleted only where it was taken."""
        name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16] if url else "local"
        self._folder = out / _NAME / name
        self.resume_points = self._folder / "points"
        self.ledger = self._folder / "checkpoints"
        self.gateway = self._folder / "gateway"
        self._is_local = not url

    def tidy(self) -> None:
        """Call it once the private gateway has ended. Its checkpoints go with its folder."""
        if not any(self.resume_points.glob("*.json")) and (self._is_local or not any(self.ledger.glob("*"))):
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._folder.parent.rmdir()
