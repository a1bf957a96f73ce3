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
from firecell._util.tasks import TaskScope
from firecell_gateway._e2b import rpc
from firecell_gateway._e2b.accounts import Account
from firecell_gateway._e2b.entries import entry_at, entry_of, event_of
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

    def query(self, account: Account) -> WatchQuery:
        account.files.check_reach(folder := account.absolute(self.path))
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

    async def create_watcher(self, account: Account, request: _Watch) -> object:
        return {"watcherId": await self._watchers.add(account.sandbox, request.query(account), request.include_entry)}

    async def get_watcher_events(self, account: Account, request: _WatcherId) -> object:
        watcher = self._watchers.get(account.sandbox, request.watcher_id)
        # Clients expect to hear of what they have just done, and a trip to the agent lets that arrive.
        await account.files.stat("")
        return {"events": await watcher.take()}

    async def remove_watcher(self, account: Account, request: _WatcherId) -> None:
        self._watchers.remove(account.sandbox, request.watcher_id)


async def stat(account: Account, request: _Path) -> object:
    return {"entry": await entry_at(account.sandbox, account.absolute(request.path))}


async def make_dir(account: Account, request: _Path) -> object:
    path = account.absolute(request.path)
    with contextlib.suppress(FileNotFound):
        if (await entry_at(account.sandbox, path))["type"] == "FILE_TYPE_DIRECTORY":
            raise FileExists(f"the folder {path!r} exists")
        raise InvalidRequest(f"path {path!r} exists, and is no folder")
    await account.files.make_folder(path)
    return {"entry": await entry_at(account.sandbox, path)}


async def move(account: Account, request: _Move) -> object:
    path = account.absolute(request.destination)
    await account.files.move(MoveRequest(source=account.absolute(request.source), destination=path, overwrite=True))
    return {"entry": await entry_at(account.sandbox, path)}


async def list_dir(account: Account, request: _List) -> object:
    folder = relative_folder(path := account.absolute(request.path))
    found = await all_entries(account.files.list, folder, recursive=False, depth=request.depth or 1, details=True)
    return {"entries": [entry_of(posixpath.join(path, path_below(folder, info.path)), info) for info in found]}


async def remove(account: Account, request: _Path) -> None:
    with contextlib.suppress(FileNotFound):
        await account.files.delete(account.absolute(request.path), recursive=True)


async def watch_dir(account: Account, call: Call) -> rpc.Replies:
    request = await rpc.only_message(call, _Watch)
    async with account.sandbox.commands.watch(query := request.query(account)) as events:
        yield {"start": {}}
        async for event in events:
            yield {"filesystem": await event_of(account.sandbox, query.path, event, request.include_entry)}
    if account.sandbox.is_paused:
        raise rpc.Aborted("the sandbox was paused")
