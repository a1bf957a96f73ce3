"""Images on disk: `images/NAME/` holds three files and `image.json`."""

import datetime
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from firecell._errors import BackendUnavailable
from firecell._images import recipe

FORMAT = 1
KERNEL, INITRAMFS, ROOT = "vmlinux", "initramfs", "root.ext4"
FILES = (KERNEL, INITRAMFS, ROOT)
PYTHON_PREFIX = "/opt/python"
_MANIFEST = "image.json"


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    recipe_digest: str
    guest_kernel: str
    built_at: datetime.datetime


class Image(NamedTuple):
    folder: Path
    manifest: Manifest

    @property
    def is_current(self) -> bool:
        return self.manifest.recipe_digest == recipe.digest()

    def stamp(self) -> list[tuple[int, int, int]]:
        """Changes when any of the files is replaced or written to."""
        return [(one.st_ino, one.st_size, one.st_mtime_ns) for one in (os.stat(self.folder / name) for name in FILES)]


class Images:
    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "images"

    def find(self, name: str = recipe.DEFAULT_NAME) -> Image | None:
        folder = self.folder / name
        if not folder.exists():
            return None
        try:
            text = (folder / _MANIFEST).read_bytes()
            if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
                raise BackendUnavailable(f"the image in {folder} has format {version}, and needs a later firecell")
            image = Image(folder, msgspec.json.decode(text, type=Manifest))
            image.stamp()
        except (OSError, msgspec.DecodeError) as error:
            remedy = "firecell image build --force"
            raise BackendUnavailable(f"the image in {folder} is damaged ({error}); replace it with: {remedy}") from None
        return image

    def names(self) -> list[str]:
        return sorted(folder.name for folder in self.folder.glob("[!.]*"))

    def add(self, name: str, built: Path, manifest: Manifest) -> None:
        """Put the folder `built` in place of any image of that name. Running microVMs hold links to the old files."""
        (built / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        seal(built)
        self.remove(name, replacement=built)

    def remove(self, name: str, replacement: Path | None = None) -> None:
        bin_folder = Path(tempfile.mkdtemp(prefix=".old-", dir=self.folder))
        if (self.folder / name).exists():
            (self.folder / name).rename(bin_folder / name)
        if replacement:
            replacement.rename(self.folder / name)
        shutil.rmtree(bin_folder)


def seal(folder: Path) -> None:
    """Let a jailed Firecracker read the files but never change them, and make them outlast a power cut."""
    for file in folder.iterdir():
        with file.open("rb") as opened:
            os.fchown(opened.fileno(), 0, 0)
            os.fchmod(opened.fileno(), 0o444)
            os.fsync(opened.fileno())
