"""`firecell image list` and `firecell image rm`."""

import argparse
import datetime
import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from firecell._backends.snapshot_cache import SnapshotCache
from firecell._backends.supervision import orphans
from firecell._cli.terminal import printable
from firecell._errors import BackendUnavailable, InvalidRequest
from firecell._images import auto_backend, collection, gvisor, recipe, steps
from firecell._images.build import is_up_to_date
from firecell._images.store import Image, ImageStore
from firecell._images.workspace import build_lock


class ImageSummary(msgspec.Struct, kw_only=True):
    """One image, as it is listed. `state` is current, outdated, damaged, or unknown if its recipe cannot be read."""

    name: str
    state: str
    detail: str | None = None
    build: str | None = None
    built_at: datetime.datetime | None = None
    guest_kernel: str | None = None
    recipe: str | None = None
    backends: list[str] = []
    packed_mb: int = 0


def show(arguments: argparse.Namespace, folder: Path) -> None:
    images, runtime, snapshots = ImageStore(folder), gvisor.find(folder), SnapshotCache(folder).all()
    listed = [describe(folder, name) for name in images.names()]
    layers_mb = sum(images.layers.info(layer).size_bytes for layer in images.layers.all()) // 2**20
    # A snapshot's drive is a link to its image's.
    snapshots_mb = _disk_mb(file for snapshot in snapshots for file in snapshot.iterdir() if file.suffix != ".ext4")
    earlier = {build.manifest.build for build in images.builds()} - {one.build for one in listed}
    if arguments.json:
        sizes = {"layers_mb": layers_mb, "snapshots": len(snapshots), "snapshots_mb": snapshots_mb}
        report = {"images": listed, "runsc": runtime and runtime.manifest.runsc_version, "earlier_builds": len(earlier)}
        print(msgspec.json.encode(report | sizes).decode())
        return
    for one in listed:
        print(printable(_line(one)))
    if not listed:
        print(f"There is no image in {folder}.")
    if layers_mb:
        print(f"layers: {len(images.layers.all())}, {layers_mb:,} MiB, shared among the images")
    if earlier:
        print(f"earlier builds: {len(earlier)}; each goes at the first build or rm after its last sandbox has")
    if runtime:
        print(f"gvisor: runsc {runtime.manifest.runsc_version}")
    if snapshots:
        print(f"snapshots: {len(snapshots)}, {snapshots_mb:,} MiB")


def describe(folder: Path, name: str) -> ImageSummary:
    images = ImageStore(folder)
    try:
        image = images.find(name)
    except BackendUnavailable as error:
        return ImageSummary(name=name, state="damaged", detail=str(error))
    assert image
    manifest, backends, files = image.manifest, image.backends(), list(image.folder.iterdir())
    if name == recipe.DEFAULT_NAME:
        # The process backend's default image is the host's own environment.
        backends = [one for one in backends if one != "process"]
        if "gvisor" not in backends and (runtime := gvisor.find(folder)):
            backends, files = [*backends, "gvisor"], [*files, runtime.root]
    state, detail = _state(images, name, image)
    return ImageSummary(
        name=name,
        state=state,
        detail=detail,
        build=manifest.build,
        built_at=manifest.built_at,
        guest_kernel=manifest.guest_kernel or None,
        recipe=manifest.recipe,
        backends=backends,
        packed_mb=_disk_mb(files),
    )


def remove(arguments: argparse.Namespace, folder: Path) -> None:
    images, name = ImageStore(folder), arguments.name or recipe.DEFAULT_NAME
    if name not in images.names():
        raise InvalidRequest(f"there is no image named {name!r} in {folder}")
    with build_lock(images):
        images.remove(name)
        if name == recipe.DEFAULT_NAME:
            gvisor.remove(folder)
            auto_backend.forget(folder)
            SnapshotCache(folder).clear_default()
        tidy(folder)
    print(json.dumps({"removed": name}) if arguments.json else f"Removed {name} and its warm snapshots.")


def tidy(folder: Path) -> None:
    """Remove what no image and no sandbox needs any more."""
    images = ImageStore(folder)
    orphans.sweep(folder)
    collection.sweep(images)
    SnapshotCache(folder).keep_only({build.manifest.build for build in images.builds()})


def _state(images: ImageStore, name: str, image: Image) -> tuple[str, str | None]:
    try:
        plan = steps.plan_for(recipe.chain(image.recipe_path(), images.recipe_of))
    except InvalidRequest as error:
        return "unknown", str(error)
    if is_up_to_date(images, image, plan):
        return "current", None
    return "outdated", f"run `firecell image build{'' if name == recipe.DEFAULT_NAME else f' {name}'}`"


def _line(one: ImageSummary) -> str:
    parts = [
        one.built_at and f"built {one.built_at:%Y-%m-%d}",
        one.guest_kernel and f"Linux {one.guest_kernel}",
        one.backends and f"for {' and '.join(one.backends)}",
        one.packed_mb and f"{one.packed_mb:,} MiB packed",
        f"{one.state}; {one.detail}" if one.detail else one.state,
    ]
    return f"{one.name}: {', '.join(str(part) for part in parts if part)}"


def _disk_mb(files: Iterable[Path]) -> int:
    return sum(file.stat().st_blocks for file in files) * 512 // 2**20
