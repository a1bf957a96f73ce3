"""The requests that a sandbox is serving, and when its tenant's last one was. A default ttl counts from that."""

import asyncio
import datetime
from collections.abc import Callable
from typing import Any

Work = asyncio.Task[Any]


class RequestTracker:
    def __init__(self, on_use: Callable[[], None]) -> None:
        self.last_request_at = datetime.datetime.now(datetime.UTC)
        self._on_use = on_use
        self._tenants: set[Work] = set()
        self._others: set[Work] = set()
        self._last_others: set[Work] | None = None

    @property
    def is_serving_tenant(self) -> bool:
        return bool(self._tenants)

    def note(self, is_tenants: bool, work: Work | None) -> None:
        """A request lasts until its `work` is done."""
        if work and work not in self._tenants and is_tenants:
            work.add_done_callback(self._note_asking)
        if work:
            self.add_work(work, is_tenants)
        if is_tenants:
            self._note_asking()

    def add_child_job(self, job: Work) -> None:
        """A job that a request starts is that client's, also once the request has been answered."""
        if (asker := asyncio.current_task()) in self._tenants or asker in self._others:
            self.add_work(job, asker in self._tenants)

    def add_work(self, work: Work, is_tenants: bool) -> None:
        if work not in (group := self._tenants if is_tenants else self._others):
            group.add(work)
            work.add_done_callback(group.discard)
            if is_tenants:
                work.add_done_callback(lambda _: self._on_use())

    def is_finishing_others(self) -> bool:
        """Whether any goes on of those under way at the first call. Later ones do not count, or they would renew."""
        if self._last_others is None:
            self._last_others = set(self._others)
        return not self._last_others.isdisjoint(self._others)

    def _note_asking(self, _: object = None) -> None:
        self.last_request_at, self._last_others = datetime.datetime.now(datetime.UTC), None
        self._on_use()
