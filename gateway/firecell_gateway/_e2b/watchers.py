"""Watches for a client that polls for their events, as the synchronous Python SDK does."""

import asyncio
import secrets

from firecell._errors import FileNotFound, FirecellError
from firecell._models.commands import WatchEvent, WatchQuery
from firecell._sandbox.sandbox import LiveSandbox
from firecell._util.tasks import TaskScope
from firecell_gateway._e2b.entries import event_of
from firecell_gateway._e2b.rpc import Aborted

MAX_WAITING_EVENTS = 10_000
_MAX_WAITING_CHARS = 1_000_000
# The sandbox chooses an entry's size.
_MAX_ENTRY_CHARS = 2**22
# Ended watches that are kept for one sandbox. The library limits those that still run.
_MAX_ENDED = 16


class PolledWatch:
    def __init__(self, sandbox: LiveSandbox, query: WatchQuery, with_entries: bool, tasks: TaskScope) -> None:
        self.sandbox = sandbox
        self.query = query
        self.with_entries = with_entries
        self.has_begun = asyncio.Event()
        self.failure: FirecellError | None = None
        self._waiting: list[WatchEvent] = []
        self._waiting_chars = 0
        self.task = tasks.spawn(self._listen())
        self.task.add_done_callback(lambda _: self.has_begun.set())

    async def take(self) -> list[object]:
        """Return the events so far, before any failure. In a large reply, the later ones have no entry."""
        if self.failure and not self._waiting:
            raise Aborted(str(self.failure))
        taken, self._waiting, self._waiting_chars = self._waiting, [], 0
        described, room = [], _MAX_ENTRY_CHARS if self.with_entries else 0
        for event in taken:
            described.append(await event_of(self.sandbox, self.query.path, event, with_entry=room > 0))
            room -= len(str(described[-1]))
        return described

    async def _listen(self) -> None:
        try:
            async with self.sandbox.commands.watch(self.query) as events:
                self.has_begun.set()
                async for event in events:
                    self._waiting_chars += len(event.path)
                    is_full = len(self._waiting) >= MAX_WAITING_EVENTS or self._waiting_chars > _MAX_WAITING_CHARS
                    if is_full or event.type == "overflow":
                        raise Aborted("some of the folder's changes were missed; list it, and watch it again")
                    self._waiting.append(event)
            raise Aborted("the watch has ended: its folder is gone, or its sandbox was paused")
        except FirecellError as error:
            self.failure = error


class PolledWatches:
    def __init__(self, tasks: TaskScope) -> None:
        self._tasks = tasks
        self._by_sandbox: dict[LiveSandbox, dict[str, PolledWatch]] = {}

    async def add(self, sandbox: LiveSandbox, query: WatchQuery, with_entries: bool) -> str:
        watcher = PolledWatch(sandbox, query, with_entries, self._tasks)
        try:
            await watcher.has_begun.wait()
        except BaseException:
            watcher.task.cancel()
            raise
        if watcher.failure:
            raise watcher.failure
        self._by_sandbox = {one: own for one, own in self._by_sandbox.items() if not one.end_reason}
        own = self._by_sandbox.setdefault(sandbox, {})
        for ended in [name for name, one in own.items() if one.task.done()][:-_MAX_ENDED]:
            del own[ended]
        own[watcher_id := f"w{secrets.token_hex(8)}"] = watcher
        return watcher_id

    def get(self, sandbox: LiveSandbox, watcher_id: str) -> PolledWatch:
        if watcher := self._by_sandbox.get(sandbox, {}).get(watcher_id):
            return watcher
        raise FileNotFound(f"this sandbox has no watcher {watcher_id[:100]!r}")

    def remove(self, sandbox: LiveSandbox, watcher_id: str) -> None:
        self.get(sandbox, watcher_id).task.cancel()
        del self._by_sandbox[sandbox][watcher_id]
