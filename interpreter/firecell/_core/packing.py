"""A folder as a tar archive. The host writes it from checked paths, so it is safe to unpack anywhere."""

import tarfile
from collections.abc import AsyncGenerator

from firecell._core.files import Files
from firecell._models.files import FileInfo, check_fits_disk, entries_to_copy, mode_of_copy
from firecell._models.paths import below, name_bytes, relative_folder


class Archive:
    """It holds regular files and folders. `left_out` counts pipes, broken links and the like."""

    def __init__(self, files: Files, folder: str, entries: list[FileInfo], left_out: int) -> None:
        self._files = files
        self._folder = folder
        self._entries = entries
        self.left_out = left_out

    @classmethod
    async def of(cls, files: Files, folder: str) -> "Archive":
        entries, left_out = await entries_to_copy(files.list, folder := relative_folder(folder))
        check_fits_disk(folder, sum(entry.size for entry in entries), files.disk_mb)
        return cls(files, folder, entries, len(left_out))

    async def chunks(self) -> AsyncGenerator[bytes]:
        total = 0
        for entry in self._entries:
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
        member = tarfile.TarInfo(name_bytes(below(self._folder, entry.path)).decode(errors="surrogateescape"))
        member.size, member.mtime = size, int(entry.modified_at.timestamp())
        if entry.type == "folder":
            member.type, member.mode = tarfile.DIRTYPE, 0o755
        elif entry.details:
            member.mode = mode_of_copy(entry.details.mode) & 0o755
        # GNU's format holds a name of any length as plain bytes.
        return member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
