"""Files and their changes, as envd describes them."""

import contextlib
import posixpath
import stat

from firecell._errors import FileNotFound, InvalidRequest, SandboxFailed
from firecell._models.commands import WatchEvent
from firecell._models.files import FileInfo
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b.rpc import Aborted

_TYPES = {"folder": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_LETTERS = {"file": "-", "folder": "d", "link": "L"}


async def entry_at(sandbox: LiveSandbox, path: str) -> dict[str, object]:
    return entry_of(path, await sandbox.files.stat(path))


def entry_of(path: str, info: FileInfo) -> dict[str, object]:
    """Describe a file. A symbolic link has the type of what it leads to."""
    if (details := info.details) is None:
        raise SandboxFailed("the sandbox described a file without its details")
    entry: dict[str, object] = {
        "name": posixpath.basename(path),
        "path": path,
        "type": _TYPES.get(details.link_type or info.type, "FILE_TYPE_FILE"),
        "size": str(min(details.entry_size, 2**63 - 1)),
        "mode": details.mode & 0o777,
        "permissions": _LETTERS.get(info.type, "?") + stat.filemode(details.mode)[1:],
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": info.modified_at,
        "metadata": details.metadata,
    }
    return entry | {"isSymlink": True, "symlinkTarget": details.link_target} if info.type == "link" else entry


async def event_of(sandbox: LiveSandbox, folder: str, event: WatchEvent, with_entry: bool) -> object:
    if event.type == "overflow":
        raise Aborted("some of the folder's changes were missed; list it, and watch it again")
    described: dict[str, object] = {"name": event.path or ".", "type": f"EVENT_TYPE_{event.type.upper()}"}
    if with_entry and event.type not in ("remove", "rename") and not sandbox.is_paused:
        with contextlib.suppress(FileNotFound, InvalidRequest):
            described["entry"] = await entry_at(sandbox, posixpath.join(folder, event.path))
    return described
