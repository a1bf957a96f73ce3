"""Copy files between a notebook's folder and its sandbox."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator
from pathlib import Path

from firecell._errors import InvalidRequest
from firecell._models.files import check_fits_disk
from firecell._models.paths import escape_name, join, relative_folder, unescape_name
from firecell._provisioner.magics import TransferMagic
from firecell._provisioner.upload_allowlist import offered_files, open_file
from firecell._sdk import local, transfers
from firecell._sdk.drivers import SandboxDriver
from firecell_guest._wire.layout import name_for_root

# A download lands nowhere else, so it can replace nothing that the user wrote.
DOWNLOADS = "firecell-out"


class NotebookFolder:
    def __init__(self, path: Path, offers: list[str], driver: SandboxDriver) -> None:
        self._path = path
        self._offers = offers
        self._driver = driver

    async def run_magic(self, magic: TransferMagic) -> AsyncIterator[str]:
        """Run a transfer, yielding a line for the user about each path."""
        try:
            paths = shlex.split(magic.arguments)
        except ValueError as error:
            raise InvalidRequest(f"cannot read the paths of %{magic.name}: {error}") from None
        if not paths:
            raise InvalidRequest(f"%{magic.name} needs one or more paths")
        for path in paths:
            yield await (self._upload(path) if magic.name == "upload" else self._download(path))

    async def _upload(self, pattern: str) -> str:
        files = await asyncio.to_thread(offered_files, self._path, self._offers, pattern)
        if not files:
            # The same words whether or not it exists.
            raise InvalidRequest(
                f"{pattern!r} names no file that is offered. Of the notebook's folder, this kernel offers "
                f"{shlex.join(self._offers)}, without links or hidden files. "
                "To offer more, run `firecell kernel install` with --offer."
            )
        size = sum(files.values())
        check_fits_disk(pattern, size, (await self._driver.info()).limits.disk_mb or 0)
        for names in sorted(files):
            with await asyncio.to_thread(open_file, self._path, names) as file:
                await transfers.write(self._driver, escape_name(os.fsencode("/".join(names))), file)
        return f"Uploaded {pattern}: {len(files):,} {'file' if len(files) == 1 else 'files'}, {size:,} bytes"

    async def _download(self, named: str) -> str:
        path = relative_folder(named)
        if not _is_visible(path):
            raise InvalidRequest(f"cannot download {named!r}: hidden names are not downloaded, so rename it first")
        target = join(DOWNLOADS, name_for_root(()) + path if path.startswith("/") else path).rstrip("/")
        place = await asyncio.to_thread(local.local_target, self._path, target)
        if await asyncio.to_thread(place.is_symlink):
            raise InvalidRequest(f"cannot download {named!r}: {target} is a link, and links are not followed")
        left_out = await transfers.download(self._driver, path, place, _is_visible)
        without = f", without {len(left_out):,} hidden names, links and the like" if left_out else ""
        return f"Downloaded {named} to {target}{without}"


def _is_visible(path: str) -> bool:
    """Return whether no part is hidden. An editor that finds `.git` runs the programs that its settings name."""
    return not any(name.startswith(b".") for name in unescape_name(path).split(b"/"))
