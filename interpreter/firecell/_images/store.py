"""Images on disk. `images/.builds/ID/` holds `image.json` and the packed files, and `images/NAME/` links to those."""

import contextlib
import datetime
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from firecell._errors import BackendUnavailable
from firecell._images import recipe
from firecell._images.layers import LayerCache
from firecell._util.formats import LaterFormat, decode_versioned

FORMAT = 2
KERNEL, INITRAMFS, ROOT = "vmlinux", "initramfs", "root.ext4"
FILES = (KERNEL, INITRAMFS, ROOT)
GVISOR_ROOT = "root.erofs"
# The process backend runs on the layers themselves.
PACKED_FILES = {"firecracker": FILES, "gvisor": (GVISOR_ROOT,), "process": ()}
PYTHON_PREFIX = "/opt/python"
_MANIFEST = "image.json"


class ImageManifest(msgspec.Struct):
    """The contents of `image.json`. `guest_kernel` is empty unless the image is packed for Firecracker."""

    format: int
    recipe_digest: str
    guest_kernel: str
    built_at: datetime.datetime
    build: str
    layers: list[str]
    env: dict[str, str]
    warm_ups: list[tuple[str, str]]
    # The path of a user's own, or the name of one of firecell's.
    recipe: str
    # The layer with the guest's kernel.
    boot: str | None = None


class Image(NamedTuple):
    folder: Path
    manifest: ImageManifest

    @property
    def is_current(self) -> bool:
        """Whether this default image was built from the recipe that this firecell ships."""
        return self.manifest.recipe_digest == recipe.digest()

    def recipe_path(self) -> Path:
        source = self.manifest.recipe
        return Path(source) if source.startswith("/") else recipe.FOLDER / f"{source}.toml"

    def backends(self) -> list[str]:
        is_packed = {
            "firecracker": bool(self.manifest.guest_kernel),
            "gvisor": (self.folder / GVISOR_ROOT).exists(),
            "process": True,
        }
        return [backend for backend, has in is_packed.items() if has]

    def stamp(self) -> list[tuple[int, int, int]]:
        """Return a value that changes when any of Firecracker's files is replaced or written to."""
        return [(one.st_ino, one.st_size, one.st_mtime_ns) for one in (os.stat(self.folder / name) for name in FILES)]


class ImageStore:
    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "images"
        self.builds_folder = self.folder / ".builds"
        self.layers = LayerCache(self.folder)

    def find(self, name: str = recipe.DEFAULT_NAME) -> Image | None:
        return _open(self.folder / name, "" if name == recipe.DEFAULT_NAME else f" {name}")

    def find_build(self, build: str) -> Image | None:
        return _open(self.builds_folder / build, " RECIPE")

    def recipe_of(self, name: str) -> Path | None:
        with contextlib.suppress(BackendUnavailable):
            if name in self.names() and (image := self.find(name)):
                return image.recipe_path()
        return None

    def names(self) -> list[str]:
        return sorted(folder.name for folder in self.folder.glob("[!.]*"))

    def builds(self) -> list[Image]:
        """Return the builds that are not damaged."""
        found = []
        for folder in sorted(self.builds_folder.glob("*")):
            with contextlib.suppress(BackendUnavailable):
                found.append(self.find_build(folder.name))
        return [image for image in found if image]

    def add_build(self, made: Path, manifest: ImageManifest) -> Image:
        """Move the files of `made` into a build. One with that id keeps its folder, which sandboxes may have locked."""
        (made / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        seal(made)
        self.builds_folder.mkdir(mode=0o700, exist_ok=True)
        (folder := self.builds_folder / manifest.build).mkdir(exist_ok=True)
        for file in sorted(made.iterdir(), key=lambda file: file.name == _MANIFEST):
            file.rename(folder / file.name)
        return Image(folder, manifest)

    def tag(self, name: str, build: Image) -> None:
        """Point `name` at a build, replacing any image of that name. Running machines hold links to the old files."""
        links = Path(tempfile.mkdtemp(prefix=".old-", dir=self.folder))
        for file in build.folder.iterdir():
            (links / file.name).hardlink_to(file)
        self.discard(self.folder / name, replacement=links)

    def remove(self, name: str) -> None:
        self.discard(self.folder / name)

    def discard(self, folder: Path, replacement: Path | None = None) -> None:
        """Remove or replace a folder by way of a rename, so that it is never found with some of its files gone."""
        trash = Path(tempfile.mkdtemp(prefix=".old-", dir=self.folder))
        if folder.exists():
            folder.rename(trash / folder.name)
        if replacement:
            replacement.rename(folder)
        remove_tree(trash)


def _open(folder: Path, how_named: str) -> Image | None:
    if not folder.exists():
        return None
    try:
        image = Image(folder, decode_versioned((folder / _MANIFEST).read_bytes(), ImageManifest, FORMAT))
        if "firecracker" in image.backends():
            image.stamp()
    except LaterFormat as error:
        raise BackendUnavailable(f"the image in {folder} {error}") from None
    except (OSError, msgspec.DecodeError) as error:
        remedy = f"firecell image build{how_named} --force"
        raise BackendUnavailable(f"the image in {folder} is damaged ({error}); replace it with: {remedy}") from None
    return image


def remove_tree(folder: Path) -> None:
    """Remove a folder with `rm`, since a base may nest folders deeper than Python can recurse."""
    subprocess.run(["rm", "--recursive", "--force", "--one-file-system", "--", folder], check=False)


def seal(folder: Path) -> None:
    """Make the files root's and read-only, so that a jail can read but never change them, and sync them."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fchown(opened.fileno(), 0, 0)
            os.fchmod(opened.fileno(), 0o444)
            os.fsync(opened.fileno())
