"""Send a folder as a tar archive. The host writes it from checked paths, so it is safe to unpack anywhere."""

import stat
import tarfile
from collections.abc import AsyncGenerator

from firecell._models.copies import CopyPlan, plan_copy
from firecell._models.files import FileInfo, check_fits_disk, mode_of_copy
from firecell._models.paths import path_below, unescape_name
from firecell._sandbox.files import FileService


class FolderArchive:
    """An archive of regular files and folders. `left_out` counts pipes, broken links and the like."""

    def __init__(self, files: FileService, folder: str, copy: CopyPlan) -> None:
        self._files = files
        self._folder = folder
        self._copy = copy
        self.left_out = len(copy.left_out)

    @classmethod
    async def of(cls, files: FileService, folder: str) -> "FolderArchive":
        """Plan the archive. What is known to fail does so here, before any of it is sent."""
        copy = await plan_copy(files.list, top := await files.stat(folder), files.disk_mb)
        for entry in filter(_seems_unreadable, copy.entries):
            async with files.read(entry.path):
                pass
        return cls(files, top.path, copy)

    async def chunks(self) -> AsyncGenerator[bytes]:
        total = -self._copy.repeated_bytes
        for entry in self._copy.entries:
            if entry.type == "folder":
                yield self._header(entry, 0)
                continue
            async with self._files.read(entry.path) as (size, chunks):
                check_fits_disk(self._folder, total := total + size, self._files.disk_mb)
                yield self._header(entry, size)
                async for chunk in chunks:
                    yield chunk
                yield bytes(-size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _header(self, entry: FileInfo, size: int) -> bytes:
        member = tarfile.TarInfo(unescape_name(path_below(self._folder, entry.path)).decode(errors="surrogateescape"))
        member.size, member.mtime = size, int(entry.modified_at.timestamp())
        member.type = tarfile.DIRTYPE if entry.type == "folder" else tarfile.REGTYPE
        member.mode = mode_of_copy(entry.details.mode if entry.details else 0, member.isdir()) & 0o755
        # GNU's format holds a name of any length as plain bytes.
        return member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


def _seems_unreadable(entry: FileInfo) -> bool:
    if entry.type != "file" or not entry.details:
        return False
    return not entry.details.mode & (stat.S_IRUSR if entry.details.owner == "user" else stat.S_IROTH)
