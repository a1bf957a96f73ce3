"""Granting versions of data sources to sandboxes, and removing the versions that nothing uses."""

import asyncio
import contextlib
import errno
import hashlib
import json
import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from firecell._config.data import DataSource
from firecell._datasources import cache
from firecell._datasources.copying import Copier
from firecell._datasources.folder import FolderOrigin
from firecell._datasources.origin import DataOrigin, OriginError
from firecell._errors import DataUnavailable, DiskFull, FirecellError, InvalidRequest, SnapshotUnusable
from firecell._models.machines import DatasetVersion
from firecell._util import data_dir as _data_dir
from firecell._util.tasks import TaskScope
from firecell._util.threads import run_in_daemon_thread

# A gateway's versions are kept apart: what it has stored needs them even while it is not there to lock them.
_OF_GATEWAY, _OF_PROGRAMS = "editions", "editions-embedded"
_S3_REFRESH_S = 60.0
# Embedding programs share their versions, and each may have other sources.
_OTHERS_KEPT_S = 7 * 86_400.0

_log = logging.getLogger("firecell")


class DataSources:
    def __init__(
        self,
        sources: Iterable[DataSource],
        data_dir: Path | None,
        is_gateway: bool,
        in_use: Callable[[], Iterable[DatasetVersion]],
        secret_files: Iterable[Path] = (),
    ) -> None:
        """Offer `sources`, without the `secret_files`. `in_use` gives the versions of all sandboxes and checkpoints."""
        self._sources = {source.name: source for source in sources}
        self._data_dir = _data_dir.data_dir(data_dir)
        self._private = [self._data_dir, *secret_files]
        self._caches = Path(_OF_GATEWAY if is_gateway else _OF_PROGRAMS)
        self._is_gateway = is_gateway
        self._in_use = in_use
        # By name, with the time at which the origin was listed.
        self._latest: dict[str, tuple[DatasetVersion, float]] = {}
        self._failures: dict[str, tuple[FirecellError, float]] = {}
        self._updating: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._locks: dict[str, int] = {}
        self._pinned: dict[asyncio.Task[Any], list[DatasetVersion]] = {}
        self._stop = threading.Event()
        self._copying: set[asyncio.Future[tuple[Path, int]]] = set()
        self._sweeping = TaskScope("removing old versions of data")
        self._needs_sweep = False
        self._may_sweep = not is_gateway and bool(self._sources)

    def pin_for_task(self, versions: Iterable[DatasetVersion]) -> None:
        """Keep versions until the current task ends. The sandbox that it starts is not yet among those in use."""
        task = asyncio.current_task()
        assert task
        for version in versions:
            if task not in self._pinned:
                task.add_done_callback(self._pinned.pop)
            self._pinned.setdefault(task, []).append(version)

    async def grant(self, names: Sequence[str], tenant: str) -> tuple[DatasetVersion, ...]:
        """Return the current version of each named source, pinned for the calling task."""
        offered = sorted(name for name, source in self._sources.items() if source.serves(tenant))
        # One message for both, so that a tenant learns nothing of another's sources.
        if refused := [name for name in names if name not in offered]:
            choice = f"choose from {', '.join(offered)}" if offered else "the operator's file offers none"
            raise InvalidRequest(f"there is no data source {refused[0]!r}; {choice}")
        asked_at, granted = time.monotonic(), []
        for name in sorted(set(names)):
            granted.append(await self._current(self._sources[name], asked_at))
            self.pin_for_task(granted[-1:])
        return tuple(granted)

    def why_withdrawn(self, versions: Iterable[DatasetVersion], tenant: str) -> str | None:
        """Say which source the tenant has lost, if any. A name that now means another origin counts as lost."""
        for version in versions:
            source = self._sources.get(version.name)
            if not (source and source.serves(tenant) and Path(version.place).parent == self._cache_of(source)):
                return f"the operator has withdrawn its data source {version.name!r}"
        return None

    def check_restorable(self, versions: Sequence[DatasetVersion], tenant: str) -> None:
        """Refuse a snapshot whose data is withdrawn or gone. All of it is refused, as its memory may hold the data."""
        reason = self.why_withdrawn(versions, tenant)
        if gone := [one.name for one in versions if not one.files(self._data_dir).is_dir()]:
            reason = reason or f"the host's copy of its data source {gone[0]!r} has been removed"
        if reason:
            raise SnapshotUnusable(f"the snapshot is refused: {reason}. Its files can still be exported.")

    def begin_sweeping(self) -> None:
        """Allow sweeps. A gateway knows what is in use only once it has recovered all that it stored."""
        self._may_sweep = bool(self._sources) or (self._data_dir / self._caches).exists()
        self.sweep_soon()

    def sweep_soon(self) -> None:
        self._needs_sweep = True
        if self._may_sweep and not self._stop.is_set() and all(task.done() for task in self._sweeping):
            self._sweeping.spawn(self._sweep_while_needed())

    def stop(self) -> None:
        """Abandon the copies that are under way. A later sweep removes whatever they leave."""
        self._stop.set()
        for copying in self._copying:
            copying.cancel()

    async def close(self) -> None:
        await self._sweeping.join()
        self._release_all_but(set())

    def _cache_of(self, source: DataSource) -> Path:
        s3 = source.s3
        origin = [s3.endpoint, s3.bucket, s3.prefix.removesuffix("/")] if s3 else os.path.abspath(source.path or "")
        return self._caches / hashlib.sha256(json.dumps(origin).encode()).hexdigest()[:24]

    async def _current(self, source: DataSource, asked_at: float) -> DatasetVersion:
        refresh_s = (_S3_REFRESH_S if source.s3 else 0.0) if source.refresh_s is None else source.refresh_s
        async with self._updating[source.name]:
            latest, listed_at = self._latest.get(source.name, (None, 0.0))
            # Those that waited together share one listing, or its failure.
            if latest and listed_at + refresh_s >= asked_at and latest.files(self._data_dir).is_dir():
                return latest
            failure, failed_at = self._failures.get(source.name, (None, 0.0))
            if failure and failed_at > asked_at:
                raise failure
            listed_at = time.monotonic()
            try:
                with _translating_errors(source.name):
                    folder, lock = await self._update_unless_stopped(source)
            except FirecellError as error:
                self._failures[source.name] = error, time.monotonic()
                raise
            version = DatasetVersion(source.name, str(folder.relative_to(self._data_dir)))
            if self._locks.setdefault(version.place, lock) != lock:
                os.close(lock)
            self._latest[source.name] = version, listed_at
        if version != latest:
            self.sweep_soon()
        return version

    async def _update_unless_stopped(self, source: DataSource) -> tuple[Path, int]:
        if not self._stop.is_set():
            self._copying.add(copying := asyncio.wrap_future(run_in_daemon_thread(lambda: self._update(source))))
            copying.add_done_callback(self._copying.discard)
            await asyncio.wait([copying])
            if not copying.cancelled():
                return copying.result()
        raise OriginError("firecell is shutting down")

    def _update(self, source: DataSource) -> tuple[Path, int]:
        with contextlib.closing(self._open_origin(source)) as origin:
            copier = Copier(source, origin, self._stop)
            return cache.VersionCache(self._data_dir / self._cache_of(source)).update(source.name, copier, self._stop)

    def _open_origin(self, source: DataSource) -> DataOrigin:
        if source.s3 is None:
            assert source.path
            return FolderOrigin(source.path, self._private)
        try:
            from firecell._datasources.s3 import S3Origin
        except ModuleNotFoundError as error:
            raise OriginError(f"{error.name} is not installed; install firecell with its extra `s3`") from None
        return S3Origin(source.s3)

    async def _sweep_while_needed(self) -> None:
        while self._needs_sweep and not self._stop.is_set():
            self._needs_sweep = False
            latest = [version for version, _ in self._latest.values()]
            needed = {one.place for group in (self._in_use(), latest, *self._pinned.values()) for one in group}
            self._release_all_but(needed)
            # A program that is ending can start no thread.
            with contextlib.suppress(RuntimeError):
                await asyncio.to_thread(self._sweep, {self._data_dir / place for place in needed})

    def _sweep(self, needed: set[Path]) -> None:
        offered = {self._data_dir / self._cache_of(source) for source in self._sources.values()}
        others_s = 0.0 if self._is_gateway else _OTHERS_KEPT_S
        for folder in (self._data_dir / self._caches).glob("*"):
            try:
                cache.VersionCache(folder).sweep(needed, math.inf if folder in offered else others_s)
            except OSError as error:
                _log.warning("cannot remove old versions of data: %s", error)

    def _release_all_but(self, needed: set[str]) -> None:
        for place in self._locks.keys() - needed:
            os.close(self._locks.pop(place))


@contextlib.contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OriginError as error:
        raise DataUnavailable(f"the data source {name!r} is unavailable: {error}") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFull(f"the host's disk has no room for a copy of the data source {name!r}") from None
        raise DataUnavailable(f"the data source {name!r} cannot be copied: {error.strerror}") from None
