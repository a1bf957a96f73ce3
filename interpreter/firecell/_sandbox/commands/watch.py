"""Watch a sandbox's folder for changes."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from firecell._agent.paths import from_wire, to_wire
from firecell._agent.protocol import WatchFolder
from firecell._agent.streams import Reply, decode, only_part
from firecell._errors import FileNotFound
from firecell._models.commands import WatchEvent, WatchKind, WatchQuery
from firecell._models.paths import is_safe_relative
from firecell._sandbox.commands.channel import CommandChannel, StreamPaused

_Batch = list[tuple[WatchKind, str, bool]]


@contextlib.asynccontextmanager
async def watch_folder(channel: CommandChannel, query: WatchQuery) -> AsyncIterator[AsyncIterator[WatchEvent]]:
    """Wake the sandbox, and give the folder's events once the watch is in place."""
    with channel.reader():
        async with channel.lifecycle.awake():
            pass
        async with contextlib.aclosing(_events(channel, query)) as events:
            await anext(events, None)
            yield events


async def _events(channel: CommandChannel, query: WatchQuery) -> AsyncGenerator[WatchEvent]:
    """Yield the events, with an overflow each time that the watch starts. The first one says that it is in place."""
    request = WatchFolder(to_wire(query.path), query.recursive)
    has_begun = False
    try:
        while True:
            async with channel.long_stream(request, f"folder {query.path!r}") as stream:
                has_begun = True
                yield WatchEvent(type="overflow")
                with channel.translating_errors():
                    try:
                        while batch := decode(decode(only_part(await stream.pull(0)), Reply).value, _Batch):
                            for count, (kind, name, is_folder) in enumerate(batch):
                                if count % 256 == 0:
                                    await asyncio.sleep(0)
                                yield _event(kind, name, is_folder)
                        return
                    except ConnectionError:
                        if not stream.was_aborted:
                            raise
    except StreamPaused:
        return
    except FileNotFound:
        if not has_begun:
            raise
        yield WatchEvent(type="remove", is_folder=True)


def _event(kind: WatchKind, name: str, is_folder: bool) -> WatchEvent:
    """Build an event, or an overflow if its path leaves the folder. A client may use the path on its own disk."""
    path = from_wire(name)
    if path and not is_safe_relative(path):
        return WatchEvent(type="overflow")
    return WatchEvent(type=kind, path=path, is_folder=is_folder)
