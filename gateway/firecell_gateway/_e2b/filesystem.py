"""envd's Filesystem service."""

import contextlib
import posixpath
from typing import Annotated

from msgspec import Meta

from firecell._errors import FileExists, FileNotFound, InvalidRequest
from firecell._models.commands import WatchQuery
from firecell._models.files import MoveRequest, all_entries
from firecell._models.parsing import build_request
from firecell._models.paths import path_below, relative_folder
from firecell._sandbox.sandbox import LiveSandbox
from firecell._util.tasks import TaskScope
from firecell_gateway._e2b import rpc
from firecell_gateway._e2b.entries import entry_at, entry_of, event_of
from firecell_gateway._e2b.files import absolute
from firecell_gateway._e2b.options import E2bModel
from firecell_gateway._e2b.watchers import PolledWatches
from firecell_gateway._web.handler import Call, Route

_SERVICE = "/filesystem.Filesystem"


class _Path(E2bModel):
    path: str = ""


class _List(_Path):
    depth: Annotated[int, Meta(ge=0, le=2**31)] = 0


class _Move(E2bModel):
    source: str
    destination: str


class _Watch(_Path):
    recursive: bool = False
    include_entry: bool = False
    # It lifts a restriction that is never met here, since a sandbox has no such mounts.
    allow_network_mounts: bool = False

    def query(self, sandbox: LiveSandbox) -> WatchQuery:
        sandbox.files.check_reach(folder := absolute(self.path))
        return build_request(WatchQuery, path=folder, recursive=self.recursive)


class _WatcherId(E2bModel):
    watcher_id: str


class Filesystem:
    def __init__(self, tasks: TaskScope) -> None:
        self._watchers = PolledWatches(tasks)

    def routes(self) -> list[Route]:
        return [
            rpc.unary(f"{_SERVICE}/Stat", _Path, stat),
            rpc.unary(f"{_SERVICE}/MakeDir", _Path, make_dir),
            rpc.unary(f"{_SERVICE}/Move", _Move, move),
            rpc.unary(f"{_SERVICE}/ListDir", _List, list_dir),
            rpc.unary(f"{_SERVICE}/Remove", _Path, remove),
            rpc.stream(f"{_SERVICE}/WatchDir", watch_dir, {"keepalive": {}}),
            rpc.unary(f"{_SERVICE}/CreateWatcher", _Watch, self.create_watcher),
            rpc.unary(f"{_SERVICE}/GetWatcherEvents", _WatcherId, self.get_watcher_events),
            rpc.unary(f"{_SERVICE}/RemoveWatcher", _WatcherId, self.remove_watcher),
        ]

    async def create_watcher(self, sandbox: LiveSandbox, request: _Watch) -> object:
        return {"watcherId": await self._watchers.add(sandbox, request.query(sandbox), request.include_entry)}

    async def get_watcher_events(self, sandbox: LiveSandbox, request: _WatcherId) -> object:
        watcher = self._watchers.get(sandbox, request.watcher_id)
        # Clients expect to hear of what they have just done, and a trip to the agent lets that arrive.
        await sandbox.files.stat("")
        return {"events": await watcher.take()}

    async def remove_watcher(self, sandbox: LiveSandbox, request: _WatcherId) -> None:
        self._watchers.remove(sandbox, request.watcher_id)


async def stat(sandbox: LiveSandbox, request: _Path) -> object:
    return {"entry": await entry_at(sandbox, absolute(request.path))}


async def make_dir(sandbox: LiveSandbox, request: _Path) -> object:
    path = absolute(request.path)
    with contextlib.suppress(FileNotFound):
        if (await entry_at(sandbox, path))["type"] == "FILE_TYPE_DIRECTORY":
            raise FileExists(f"the folder {path!r} exists")
        raise InvalidRequest(f"path {path!r} exists, and is no folder")
    await sandbox.files.make_folder(path)
    return {"entry": await entry_at(sandbox, path)}


async def move(sandbox: LiveSandbox, request: _Move) -> object:
    path = absolute(request.destination)
    await sandbox.files.move(MoveRequest(source=absolute(request.source), destination=path, overwrite=True))
    return {"entry": await entry_at(sandbox, path)}


async def list_dir(sandbox: LiveSandbox, request: _List) -> object:
    folder = relative_folder(path := absolute(request.path))
    found = await all_entries(sandbox.files.list, folder, recursive=False, depth=request.depth or 1, details=True)
    return {"entries": [entry_of(posixpath.join(path, path_below(folder, info.path)), info) for info in found]}


async def remove(sandbox: LiveSandbox, request: _Path) -> None:
    with contextlib.suppress(FileNotFound):
        await sandbox.files.delete(absolute(request.path), recursive=True)


async def watch_dir(sandbox: LiveSandbox, call: Call) -> rpc.Replies:
    request = await rpc.only_message(call, _Watch)
    async with sandbox.commands.watch(query := request.query(sandbox)) as events:
        yield {"start": {}}
        async for event in events:
            yield {"filesystem": await event_of(sandbox, query.path, event, request.include_entry)}
    if sandbox.is_paused:
        raise rpc.Aborted("the sandbox was paused")
