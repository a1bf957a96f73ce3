"""The requests that a sandbox is serving, and the jobs that they start. A default ttl counts from the last of them."""

import asyncio
import datetime
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from firecell._errors import CapacityExceeded
from firecell._util.tasks import TaskScope

MAX_WAITING_CELLS = 256

Value = TypeVar("Value")
Work = asyncio.Task[Any]


class ActivityTracker:
    """It tells the tenant's requests, which renew a default ttl, from those of others, such as a sandbox token's."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self.last_request_at = datetime.datetime.now(datetime.UTC)
        # What Jupyter calls `last_activity`, by which idle kernels are culled.
        self.last_activity = self.last_request_at
        self._on_use = on_use
        self._tenants: set[Work] = set()
        self._others: set[Work] = set()
        self._last_others: set[Work] | None = None

    @property
    def is_serving_tenant(self) -> bool:
        return bool(self._tenants)

    def note_activity(self, _: object = None) -> None:
        self.last_activity = datetime.datetime.now(datetime.UTC)

    def note(self, is_tenants: bool, work: Work | None) -> None:
        """Count a request, which lasts until its `work` is done."""
        if work and work not in self._tenants and is_tenants:
            work.add_done_callback(self._note_tenants_request)
        if work:
            self.add_work(work, is_tenants)
        if is_tenants:
            self._note_tenants_request()

    def add_child_job(self, job: Work) -> None:
        """Count a job as the work of the request that starts it, also once that has been answered."""
        if (parent := asyncio.current_task()) in self._tenants or parent in self._others:
            self.add_work(job, parent in self._tenants)

    def add_work(self, work: Work, is_tenants: bool) -> None:
        if work not in (group := self._tenants if is_tenants else self._others):
            group.add(work)
            work.add_done_callback(group.discard)
            if is_tenants:
                work.add_done_callback(lambda _: self._on_use())

    def is_finishing_others(self) -> bool:
        """Whether any of the others' requests that were under way at the first call still goes on.

        Later ones do not count, or they would renew the ttl.
        """
        if self._last_others is None:
            self._last_others = set(self._others)
        return not self._last_others.isdisjoint(self._others)

    def _note_tenants_request(self, _: object = None) -> None:
        self.last_request_at, self._last_others = datetime.datetime.now(datetime.UTC), None
        self._on_use()


class Jobs:
    """A sandbox's cells and operations. Each goes on, within its limits, when its client goes away."""

    def __init__(self, tasks: TaskScope, requests: ActivityTracker) -> None:
        self.first_ended = asyncio.Event()
        self._tasks = tasks
        self._requests = requests
        self._jobs: set[Work] = set()

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._jobs)

    def check_room(self) -> None:
        if len(self._jobs) > MAX_WAITING_CELLS:
            raise CapacityExceeded(f"{MAX_WAITING_CELLS} cells are already waiting in this sandbox")

    def start(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        self._jobs.add(job := self._tasks.spawn(work))
        self._requests.add_child_job(job)
        job.add_done_callback(self._on_done)
        return job

    async def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Start a job and wait for it. Cancelling the caller does not cancel the job."""
        return await asyncio.shield(self.start(work))

    def _on_done(self, job: Work) -> None:
        self._jobs.discard(job)
        self._requests.note_activity()
        self.first_ended.set()
