"""A worker's right to own things: a row with a fencing number, which it must keep renewing."""

import asyncio
import logging
import os
import signal
from typing import NoReturn

from firecell._cluster import schema, watchdog
from firecell._cluster.postgres import AsyncPostgres, DatabaseFailed
from firecell._config.gateway import ClusterConfig
from firecell._util.tasks import TaskScope

_TAKE = "INSERT INTO leases (node, until) VALUES (?, clock_timestamp() + ? * interval '1 s') RETURNING fence"
_RENEW = """
    UPDATE leases SET until = clock_timestamp() + ?2 * interval '1 s' WHERE fence = ?1 AND until > clock_timestamp()
    RETURNING fence
"""
_RENEWALS_IN_A_LEASE = 8
# The rest is for the sandboxes to be killed in.
_SAFE_SHARE = 0.8
_POLL_S = 0.2

_log = logging.getLogger("firecell")


class Lease:
    """A lease. Its time is counted from before each request, by this host's clock, so no two clocks need agree."""

    def __init__(self, settings: ClusterConfig) -> None:
        self.fence = 0
        self._length_s = settings.lease
        self._postgres = AsyncPostgres(settings)
        self._tasks = TaskScope("renewing the lease", lambda _: _end_worker("its lease is no longer renewed"))

    async def take(self, node: str) -> None:
        await self._postgres.transaction(schema.create_tables)
        asked_at = watchdog.now()
        ((self.fence,),) = await self._postgres.rows(_TAKE, node, self._length_s)
        self._watchdog = watchdog.Watchdog(asked_at + self._length_s * _SAFE_SHARE)
        self._tasks.spawn(self._renew_for_ever())

    def check(self) -> None:
        """End the worker if the lease has run out. After the host was frozen, it may run before its watchdog does."""
        if watchdog.now() >= self._watchdog.deadline:
            _end_worker("its lease could not be renewed in time")

    async def give_up(self) -> None:
        await self._tasks.close()
        try:
            await self._postgres.rows(
                "UPDATE leases SET until = '-infinity' WHERE fence = ? RETURNING fence", self.fence
            )
        except DatabaseFailed as error:
            _log.warning("the lease is left to run out: %s", error)
        self._watchdog.close()
        await self._postgres.close()

    async def _renew_for_ever(self) -> None:
        while True:
            # The loop's clock skips a stall, and the lease's does not.
            due_at = watchdog.now() + self._length_s / _RENEWALS_IN_A_LEASE
            while (left_s := due_at - watchdog.now()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(min(left_s, _POLL_S))
            asked_at = watchdog.now()
            try:
                if not await self._postgres.rows(_RENEW, self.fence, self._length_s):
                    _end_worker("its lease has ended")
                self._watchdog.extend(asked_at + self._length_s * _SAFE_SHARE)
            except DatabaseFailed as error:
                _log.warning("cannot renew the lease, and will end every sandbox here before it runs out: %s", error)
            except OSError:
                _end_worker("the process that enforces its lease has gone")


def _end_worker(reason: str) -> NoReturn:
    _log.error("the worker ends, with its sandboxes: %s", reason)
    os.kill(os.getpid(), signal.SIGKILL)
    raise SystemExit
