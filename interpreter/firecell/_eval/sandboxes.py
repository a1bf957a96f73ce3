"""The sandboxes of one run, so that a stop can end them all."""

import contextlib
import threading
from collections.abc import Iterator

from firecell import FirecellError, Sandbox
from firecell._errors import CheckpointNotFound, SandboxFailed, SnapshotUnusable, VariablesNotCarried
from firecell._eval.tasks import Settings
from firecell._eval.verdict import Kept

KEPT_S = 3600


class Stopped(Exception):
    """The run was stopped, so what became of this task says nothing about it."""


class CannotStart(Exception):
    """No task would get a sandbox. The cause says why."""


class Sandboxes:
    def __init__(self, backend: str | None, url: str | None = None, token: str | None = None) -> None:
        self.stopped = False
        self._where = (url, token, backend)
        self._live: set[Sandbox] = set()
        self._latest: Sandbox | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(
        self, task_name: str, settings: Settings, ttl_s: float, checkpoint: str | None = None
    ) -> Iterator[Sandbox]:
        """A copy of a checkpoint has its limits and its data."""
        url, token, backend = self._where
        if self.stopped:
            raise Stopped
        limits, data = (None, None) if checkpoint else (settings.limits, settings.data)
        metadata = {"eval": task_name[-1000:]}
        try:
            box = Sandbox(
                url,
                token,
                backend=backend,
                limits=limits,
                data=data,
                ttl=ttl_s,
                metadata=metadata,
                checkpoint=checkpoint,
            )
        except (SandboxFailed, CheckpointNotFound, SnapshotUnusable, VariablesNotCarried):
            raise
        except FirecellError as error:
            raise CannotStart from error
        try:
            with self._lock:
                self._live.add(box)
                self._latest = box
                if self.stopped:
                    raise Stopped
            yield box
        finally:
            self._close(box)

    def any(self) -> Sandbox:
        """One that may have ended. The SDK reaches checkpoints only by way of a sandbox."""
        if not self._latest:
            url, token, backend = self._where
            with Sandbox(url, token, backend=backend) as self._latest:
                pass
        return self._latest

    def keep(self, box: Sandbox) -> Kept:
        """Leave it running when its block ends."""
        box.set_ttl(KEPT_S)
        kept = Kept(sandbox_id=box.id, kernel_id=box.info().kernel_id)
        with self._lock:
            self._live.discard(box)
        return kept

    def is_running(self, kept: Kept) -> bool:
        url, token, _ = self._where
        with contextlib.suppress(FirecellError):
            Sandbox.connect(kept.sandbox_id, url, token)
            return True
        return False

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            live = list(self._live)
        for box in live:
            self._close(box)

    def _close(self, box: Sandbox) -> None:
        with self._lock:
            is_ours = box in self._live
            self._live.discard(box)
        if is_ours:
            # Its ttl ends one that cannot be reached.
            with contextlib.suppress(FirecellError):
                box.close()
