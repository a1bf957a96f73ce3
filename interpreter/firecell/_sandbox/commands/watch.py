"""Hear of the changes in a sandbox's folder."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from firecell._agent.streams import Reply, decode, only_part
from firecell._errors import FileNotFound
from firecell._models.commands import WatchEvent, WatchKind, WatchQuery
from firecell._models.paths import escape_name, is_safe_relative, unescape_name
from firecell._sandbox.commands.channel import CommandChannel, StreamPaused

_Batch = list[tuple[WatchKind, str, bool]]


@contextlib.asynccontextmanager
async def watch_folder(line: CommandChannel, query: WatchQuery) -> AsyncIterator[AsyncIterator[WatchEvent]]:
    with line.reader():
        async with line.continuity.awake():
            pass
        async with contextlib.aclosing(_events(line, query)) as events:
            await anext(events, None)
            yield events


async def _events(line: CommandChannel, query: WatchQuery) -> AsyncGenerator[WatchEvent]:
    """Each time that the watch begins there is an overflow, so the first says that it is in place."""
    about, path = f"folder {query.path!r}", unescape_name(query.path).decode("latin-1")
    has_begun = False
    try:
        while True:
            async with line.long_stream("watch", about, path=path, recursive=query.recursive) as lasting:
                has_begun = True
                yield WatchEvent(type="overflow")
                with line.translating_errors():
                    try:
                        while batch := decode(decode(only_part(await lasting.pull(0)), Reply).value, _Batch):
                            for count, (kind, name, is_folder) in enumerate(batch):
                                if count % 256 == 0:
                                    await asyncio.sleep(0)
                                yield _event(kind, name, is_folder)
                        return
                    except ConnectionError:
                        if not lasting.was_aborted:
                            raise
    except StreamPaused:
        return
    except FileNotFound:
        if not has_begun:
            raise
        yield WatchEvent(type="remove", is_folder=True)


def _event(kind: WatchKind, name: str, is_folder: bool) -> WatchEvent:
    """A client may use these paths on its own disk, so only those that stay inside a folder get through."""
    path = escape_name(name.encode("latin-1", errors="replace"))
    if path and not is_safe_relative(path):
        return WatchEvent(type="overflow")
    return WatchEvent(type=kind, path=path, is_folder=is_folder)
