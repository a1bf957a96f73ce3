"""What the firecracker and gvisor backends share: each sandbox is restored from a cached snapshot of a warm guest."""

import abc
import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol, Self

from firecell._backends import host
from firecell._backends.base import Machine
from firecell._backends.jail import Jail, LaunchError, MonitorError
from firecell._backends.snapshot_cache import SnapshotCache
from firecell._backends.supervision import orphans
from firecell._backends.supervision.packets import SetupError
from firecell._backends.supervision.supervisor import SupervisorClient
from firecell._errors import BackendUnavailable, FirecellError, SandboxFailed
from firecell._images.store import ImageStore
from firecell._models.machines import MachineSpec
from firecell_guest._wire import WireError

# Host paths, by their names in a jail.
Files = dict[str, Path]

_log = logging.getLogger("firecell")


class _SuspectSnapshot(SandboxFailed):
    """A machine was refused, ended or stayed silent as it started, which a damaged snapshot would explain."""


class _JailedMachine(Protocol):
    @property
    def jail(self) -> Jail: ...

    async def kill(self) -> None: ...


class WarmStartBackend(abc.ABC):
    """A backend that makes a warm snapshot on first use, and makes it again if a machine cannot start from it."""

    _supervisor: SupervisorClient

    def __init__(self, data_dir: Path, snapshot_files: Sequence[str]) -> None:
        self.soft_limits: list[str] = []
        self._data_dir = data_dir
        self._images = ImageStore(data_dir)
        self._cache = SnapshotCache(data_dir, snapshot_files)
        # One snapshot is made at a time: each takes a machine's whole memory, and as much disk.
        self._making = asyncio.Lock()
        self._replacing = asyncio.Lock()

    async def open(self) -> Self:
        if reason := host.why_no_jails(self._data_dir) or host.why_not_private(self._data_dir):
            raise BackendUnavailable(reason)
        self._supervisor = await self._start_supervisor()
        return self

    async def start(self, spec: MachineSpec, hostname: str) -> Machine:
        key, files = await self._warm_snapshot(spec)
        try:
            return await self._start_warm(key, files, spec, hostname)
        except _SuspectSnapshot as error:
            _log.warning("making a warm snapshot again: %s", error)
            self._remove_snapshot(key)
        key, files = await self._warm_snapshot(spec)
        return await self._start_warm(key, files, spec, hostname)

    async def close(self) -> None:
        await self._close_spares()
        await self._close_supervisor(self._supervisor)

    @abc.abstractmethod
    async def _start_supervisor(self) -> SupervisorClient:
        """Start a supervisor, and wait for it with `_awaiting_ready`. This is called again if it dies."""

    @abc.abstractmethod
    async def _warm_snapshot(self, spec: MachineSpec) -> tuple[str, Files]:
        """Return the cache key and the files of the warm snapshot for `spec`, by way of `_find_or_make`."""

    @abc.abstractmethod
    async def _start_warm(self, key: str, files: Files, spec: MachineSpec, hostname: str) -> Machine:
        """Restore a new machine from a warm snapshot, inside `_killed_on_failure`."""

    async def _close_spares(self) -> None:  # noqa: B027
        """End any processes that were started ahead of need, before their supervisor is closed or replaced."""

    def _remove_snapshot(self, key: str) -> None:
        self._cache.remove(key)

    async def _find_or_make(self, key: str, spec: MachineSpec, make: Callable[[str], Awaitable[None]]) -> Files:
        """Find a snapshot in the cache, or have `make` add it. Its argument starts the message of any failure."""
        if files := self._cache.find(key):
            return files
        failure = "cannot make a snapshot"
        if not spec.image and (image := self._images.find()) and not image.is_current:
            failure = f"the image is older than this firecell, so run `firecell image build`; {failure}"
        async with self._making:
            while not (files := self._cache.find(key)):
                await make(failure)
        return files

    @contextlib.asynccontextmanager
    async def _awaiting_ready(self, supervisor: SupervisorClient, failure: str) -> AsyncIterator[None]:
        """Run the block once a new supervisor is ready. It is closed if the wait or the block fails."""
        try:
            await supervisor.ready()
            yield
        except BaseException as error:
            await self._close_supervisor(supervisor)
            if isinstance(error, SetupError):
                raise BackendUnavailable(f"{failure}: {error}") from None
            raise

    async def _replace_dead_supervisor(self) -> None:
        async with self._replacing:
            if not (dead := self._supervisor).alive:
                await self._close_spares()
                await self.open()
                await self._close_supervisor(dead)

    async def _close_supervisor(self, supervisor: SupervisorClient) -> None:
        await supervisor.close()
        # A supervisor that was killed has not cleaned up.
        orphans.sweep(self._data_dir)

    @contextlib.asynccontextmanager
    async def _killed_on_failure(self, machine: _JailedMachine, failure: str) -> AsyncIterator[None]:
        """Kill a starting machine if the block fails, and add its monitor's output to the error."""
        try:
            yield
        except BaseException as error:
            try:
                output = await machine.jail.error_output(is_ending=isinstance(error, MonitorError))
            finally:
                await machine.kill()
            if isinstance(error, MonitorError | OSError | SetupError | WireError | SandboxFailed):
                raise self._start_error(error, failure, output) from None
            raise

    def _start_error(self, error: Exception, failure: str, output: str) -> FirecellError:
        is_suspect = isinstance(error, MonitorError | FileNotFoundError | TimeoutError)
        kind = _SuspectSnapshot if is_suspect and not isinstance(error, LaunchError) else SandboxFailed
        return kind(f"{failure}: {str(error) or 'it did not answer in time'}\n{output}".strip())
