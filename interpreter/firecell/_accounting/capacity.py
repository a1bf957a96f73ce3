"""The host's capacity for sandboxes. A start that finds no room waits briefly, and is then refused."""

import asyncio
import contextlib
import datetime
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from firecell._accounting.host_disk import HostDisk
from firecell._backends import cgroups
from firecell._config import Config
from firecell._config.capacity import CapacityConfig
from firecell._errors import CapacityExceeded, InvalidRequest
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Limits
from firecell._models.stored import StoredSandbox

MAX_WAITING = 256
# Nothing tells us when the host's memory or disk is freed.
_POLL_S = 0.25


class Load(NamedTuple):
    """What sandboxes take of the host. The fields are named for the keys of `[capacity]` that bound them."""

    sandboxes: int = 0
    running: int = 0
    memory_mb: int = 0
    disk_mb: int = 0

    @classmethod
    def of_new(cls, count: int, spec: MachineSpec) -> "Load":
        return cls(count, count, count * spec.memory_mb, count * spec.host_disk_mb)

    @classmethod
    def of_waking(cls, spec: MachineSpec) -> "Load":
        return cls.of_new(1, spec)._replace(sandboxes=0)


class _Offer(NamedTuple):
    since: datetime.datetime
    release: Callable[[], Awaitable[None]]


_UNITS = (
    Load._fields,
    ("sandboxes, running or paused", "running sandboxes", "MiB of sandboxes' memory", "MiB of sandboxes' disks"),
)


class Capacity:
    def __init__(self, config: CapacityConfig, disk: HostDisk | None = None) -> None:
        self.disk = disk or HostDisk(config, Path())
        self._config = config
        self._total = Load()
        # By the id of a sandbox, or by the reservation of some that are starting.
        self._loads: dict[object, Load] = {}
        # The frozen sandboxes that can give their memory back, by id.
        self._offers: dict[str, _Offer] = {}
        self._waiting = 0
        self._freed = asyncio.Event()

    def count(self, stored: StoredSandbox) -> None:
        """Count a sandbox as it now is, whether or not it fits: an earlier gateway may have allowed more."""
        paused = Load(sandboxes=1, memory_mb=stored.shape.memory_mb if stored.freeze else 0)
        self._set(stored.id, paused if stored.snapshot_id else Load.of_new(1, stored.shape))

    def offer(self, sandbox_id: str, since: datetime.datetime, release: Callable[[], Awaitable[None]]) -> None:
        """Let a frozen sandbox's memory be taken, oldest first. Calling `release` must `withdraw` the offer."""
        self._offers[sandbox_id] = _Offer(since, release)
        self._freed.set()
        self._freed.clear()

    def withdraw(self, sandbox_id: str) -> None:
        self._offers.pop(sandbox_id, None)

    def relieve_host(self) -> None:
        """Begin to release a frozen sandbox, if the host is short of memory."""
        if self._offers and self.host_shortage():
            self._release_oldest()

    def release(self, holder: object) -> None:
        self._set(holder, Load())

    async def reserve(self, load: Load) -> contextlib.ExitStack:
        """Wait for room and hold it, or raise CapacityExceeded.

        Closing the result gives the room back. Do that as the sandboxes are counted, with no `await` between.
        """
        for key, unit, wanted in zip(*_UNITS, load, strict=True):
            if (most := getattr(self._config, key)) and wanted > most:
                raise InvalidRequest(f"this takes {wanted:,} {unit}, and the operator's `capacity.{key}` is {most:,}")
        self.disk.check_could_fit(load.disk_mb)
        deadline = time.monotonic() + self._config.wait
        while shortage := (limit_passed := self._limit_passed(load)) or self._shortage_for(load):
            if self._can_make_room(load):
                await asyncio.shield(self._release_oldest())
                continue
            left_s = deadline - time.monotonic()
            if left_s <= 0 or self._waiting >= MAX_WAITING:
                retry_after = max(1, math.ceil(self._config.wait))
                raise CapacityExceeded(f"there is no room: {shortage}; try again later", retry_after=retry_after)
            with self._counted_as_waiting(), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left_s if limit_passed else min(left_s, _POLL_S)):
                    await self._freed.wait()
        reservation = contextlib.ExitStack()
        self._set(reservation, load)
        reservation.callback(self.release, reservation)
        return reservation

    def has_room(self, load: Load) -> bool:
        return self._can_make_room(load) or not (self._limit_passed(load) or self._shortage_for(load))

    def host_shortage(self) -> str | None:
        if (least_mb := self._config.min_free_mb) and available_mb() < least_mb:
            return f"the host has less memory available than `capacity.min_free_mb`, {least_mb:,}"
        return None

    def _shortage_for(self, load: Load) -> str | None:
        return (self.host_shortage() if load.memory_mb else None) or self.disk.shortage(load.disk_mb)

    def _can_make_room(self, load: Load) -> bool:
        """Return whether there are frozen sandboxes to release, and no limit would be passed without them."""
        offered_mb = sum(self._loads[sandbox_id].memory_mb for sandbox_id in self._offers)
        return bool(offered_mb) and not self._limit_passed(load, offered_mb)

    def _release_oldest(self) -> Awaitable[None]:
        return min(self._offers.values(), key=lambda offer: offer.since).release()

    def _limit_passed(self, load: Load, freed_mb: int = 0) -> str | None:
        total = self._total._replace(memory_mb=self._total.memory_mb - freed_mb)
        for key, unit, used, wanted in zip(*_UNITS, total, load, strict=True):
            if wanted and (most := getattr(self._config, key)) and used + wanted > most:
                return f"the operator's `capacity.{key}` allows {most:,} {unit}, and this would pass that"
        return None

    def _set(self, holder: object, load: Load) -> None:
        before = self._loads.pop(holder, Load())
        if any(load):
            self._loads[holder] = load
        self._total = Load(*(total - old + new for total, old, new in zip(self._total, before, load, strict=True)))
        self.disk.granted_mb = self._total.disk_mb
        if load < before:
            self._freed.set()
            self._freed.clear()

    @contextlib.contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1


def check_fits_host(config: Config, memory_mb: int, count: int = 1) -> None:
    """Refuse a request for more memory than the host has, unless the operator has set a bound.

    The default is always given, however small the host. What is stored is not checked, so that it still opens.
    """
    if count * memory_mb <= (most_mb := total_mb()) or config.capacity.memory_mb or config.limits.max.memory_mb:
        return
    if memory_mb > config.limits.spec_for(Limits()).memory_mb:
        asked = f"the request's `memory_mb`, which by default is twice its `disk_mb`, is {memory_mb:,}"
        if count > 1:
            asked = f"{count} forks with a `memory_mb` of {memory_mb:,} take {count * memory_mb:,}"
        remedy = "the operator's `limits.max.memory_mb` can allow more"
        raise InvalidRequest(f"{asked}, and the host has {most_mb:,}; {remedy}")


@functools.cache
def total_mb() -> int:
    """Return the host's memory, or the limit of the container or the service that this process is in."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.own_memory_limit())) // 2**20


def available_mb() -> float:
    """Return what Linux could give without swapping. A host that does not say has no shortage."""
    with contextlib.suppress(OSError), open("/proc/meminfo", "rb") as lines:
        return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(b"MemAvailable:")), math.inf)
    return math.inf
