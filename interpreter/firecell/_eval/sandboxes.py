"""The sandboxes of one run, so that a stop can end them all."""

import contextlib
import threading
import time
from collections.abc import Iterator

from firecell._errors import (
    CapacityExceeded,
    CheckpointNotFound,
    FirecellError,
    SandboxFailed,
    SnapshotUnusable,
    VariablesNotCarried,
)
from firecell._eval.results import KeptSandbox
from firecell._eval.tasks import TaskSettings
from firecell._models.sandboxes import longest_ttl
from firecell._sdk.sandbox import Sandbox

KEPT_S = 3600
# For room on a gateway that is full, perhaps with this run's other tasks.
_WAIT_FOR_CAPACITY_S = 900
_STOP_POLL_S = 0.1


class RunStopped(Exception):
    """The run was stopped, so this task has no result."""


class CannotStart(Exception):
    """No task would get a sandbox. The cause says why."""


class RunSandboxes:
    def __init__(self, backend: str | None, url: str | None = None, token: str | None = None) -> None:
        self.stopped = False
        self._where = (url, token, backend)
        self._live: set[Sandbox] = set()
        self._latest: Sandbox | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(
        self, task_name: str | None, settings: TaskSettings, ttl_s: float, checkpoint: str | None = None
    ) -> Iterator[Sandbox]:
        """Start a sandbox for one block. A copy of a checkpoint has that one's limits, data and image."""
        try:
            box = self._start_when_there_is_room(task_name, settings, checkpoint)
        except (SandboxFailed, CheckpointNotFound, SnapshotUnusable, VariablesNotCarried):
            raise
        except FirecellError as error:
            raise CannotStart from error
        try:
            with self._lock:
                self._live.add(box)
                self._latest = box
                if self.stopped:
                    raise RunStopped
            box.set_ttl(longest_ttl(box.info(), ttl_s))
            yield box
        finally:
            self._close(box)

    def any(self) -> Sandbox:
        """Return some sandbox, which may have ended. The SDK reaches checkpoints only by way of a sandbox."""
        if not self._latest:
            url, token, backend = self._where
            with Sandbox(url, token, backend=backend) as self._latest:
                pass
        return self._latest

    def keep(self, box: Sandbox) -> KeptSandbox:
        """Leave a sandbox running when its block ends."""
        box.set_ttl(longest_ttl(box.info(), KEPT_S))
        kept = KeptSandbox(sandbox_id=box.id, kernel_id=box.info().kernel_id)
        with self._lock:
            self._live.discard(box)
        return kept

    def is_running(self, kept: KeptSandbox) -> bool:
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

    def _start_when_there_is_room(
        self, task_name: str | None, settings: TaskSettings, checkpoint: str | None
    ) -> Sandbox:
        url, token, backend = self._where
        own = TaskSettings() if checkpoint else settings
        metadata = {"eval": task_name[-1000:]} if task_name else None
        deadline, next_try = time.monotonic() + _WAIT_FOR_CAPACITY_S, 0.0
        while not self.stopped:
            if time.monotonic() < next_try:
                time.sleep(_STOP_POLL_S)
                continue
            try:
                return Sandbox(
                    url,
                    token,
                    backend=backend,
                    image=own.image,
                    limits=own.limits,
                    data=own.data,
                    metadata=metadata,
                    checkpoint=checkpoint,
                )
            except CapacityExceeded as error:
                if (next_try := time.monotonic() + error.retry_after) > deadline:
                    raise
        raise RunStopped

    def _close(self, box: Sandbox) -> None:
        with self._lock:
            is_ours = box in self._live
            self._live.discard(box)
        if is_ours:
            # Its ttl ends one that cannot be reached.
            with contextlib.suppress(FirecellError):
                box.close()
