"""`firecell image build|list|rm`."""

import argparse
import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from rich.console import Console
from rich.text import Text

from firecell._backends import backend_set_up, leftovers, open_backend
from firecell._backends.base import Shape
from firecell._backends.firecracker import host, release
from firecell._backends.firecracker.hardware import Hardware
from firecell._backends.snapshot_cache import SnapshotCache
from firecell._cli.terminal import printable
from firecell._core.manager import Manager
from firecell._data_dir import data_dir
from firecell._errors import BackendUnavailable, InvalidRequest, SandboxFailed
from firecell._images import build, choice, gvisor, recipe
from firecell._images.store import Image, Images
from firecell._models.executions import ExecutionRequest
from firecell._models.sandboxes import Limits, SandboxRequest


def main(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise BackendUnavailable("images are built and run on Linux")
    {"build": _build, "list": _list, "rm": _remove}[arguments.action](arguments, data_dir(arguments.data_dir))
    return 0


def _build(arguments: argparse.Namespace, folder: Path) -> None:
    name = arguments.backend or _default_backend(arguments, folder)
    needs_kvm = name == "firecracker" and not arguments.no_snapshot
    if reason := host.why_no_kvm() if needs_kvm else host.why_not_x86():
        other_way = "" if host.why_not_x86() else "\nFor gVisor, which needs no KVM, add `--backend gvisor`."
        raise BackendUnavailable(f"the {name} backend cannot run here: {reason}{other_way}")
    if os.geteuid() != 0:
        raise BackendUnavailable(f"building an image needs root; try: sudo {sys.executable} -m firecell image build")
    folder.mkdir(parents=True, exist_ok=True)
    if reason := host.why_no_jails(folder):
        raise BackendUnavailable(reason)
    if name == "firecracker":
        _set_up_firecracker(arguments, folder)
    else:
        _set_up_gvisor(arguments, folder)
    said = f"The image is in {Images(folder).folder}."
    if arguments.no_snapshot:
        print(f"{said} Its snapshot is made when it is first used.")
        return
    asyncio.run(_try_sandbox(name, folder))
    if name == "firecracker":
        choice.write(folder, "firecracker")
    where = {"firecracker": "in a microVM", "gvisor": "on gVisor"}[backend_set_up(folder) or name]
    print(f"{said} With it, root's firecell runs each sandbox {where}.")


def _default_backend(arguments: argparse.Namespace, folder: Path) -> str:
    """The one that was set up stays, so that a host which has lost its KVM is not moved to gVisor unasked."""
    return backend_set_up(folder) or ("gvisor" if host.why_no_kvm() and not arguments.no_snapshot else "firecracker")


def _set_up_firecracker(arguments: argparse.Namespace, folder: Path) -> None:
    if not arguments.no_snapshot:
        _check_before_the_wait(folder)
    if release.find(folder) is None:
        with _step(f"Firecracker {release.VERSION}"):
            release.download(folder)
    # A choice that outlived its image would pass for this one's.
    if backend_set_up(folder) is None:
        choice.forget(folder)
    image = _provide_image(arguments, folder, {})
    if gvisor.exists(folder):
        _provide_gvisor(arguments, folder, image)


def _set_up_gvisor(arguments: argparse.Namespace, folder: Path) -> None:
    if not arguments.no_snapshot and (reason := host.why_not_private(folder)):
        raise BackendUnavailable(reason)
    gvisor.chosen_runsc()
    # First, or an image that an interrupted build left would pass for Firecracker's.
    if backend_set_up(folder) != "firecracker" or host.why_no_kvm():
        choice.write(folder, "gvisor")
    _provide_gvisor(arguments, folder, _provide_image(arguments, folder, gvisor.PACKAGE_OF_TOOL))


def _provide_image(arguments: argparse.Namespace, folder: Path, later_tools: Mapping[str, str]) -> Image:
    images = Images(folder)
    if arguments.force or (image := images.find()) is None or not image.is_current:
        _provide_tools(later_tools, arguments.install_tools)
        build.build(images, _step)
        SnapshotCache(folder).clear()
        image = images.find()
    assert image
    return image


def _provide_gvisor(arguments: argparse.Namespace, folder: Path, image: Image) -> None:
    kit = None if arguments.force else gvisor.find(folder)
    if not (kit and kit.is_of(image) and kit.has_runsc(gvisor.chosen_runsc())):
        _provide_tools(gvisor.PACKAGE_OF_TOOL, arguments.install_tools)
        gvisor.make(folder, image, kit, _step)


def _check_before_the_wait(folder: Path) -> None:
    if reason := host.why_not_private(folder):
        raise BackendUnavailable(reason)
    try:
        Hardware.of(Shape.of(Limits()))
    except InvalidRequest as error:
        raise BackendUnavailable(f"there is too little memory for the default limits: {error}") from None


def _provide_tools(more_tools: Mapping[str, str], may_install: bool) -> None:
    if missing := build.missing_packages(more_tools):
        if not may_install:
            raise BackendUnavailable(f"the build needs {', '.join(missing)}; add --install-tools to get them with apt")
        build.install_packages(missing)


async def _try_sandbox(backend: str, folder: Path) -> None:
    manager = Manager(await open_backend(backend, folder))
    try:
        with _step("Warm snapshot"):
            sandbox = await manager.create(SandboxRequest())
        with _step("A first cell"):
            if error := (await sandbox.run(ExecutionRequest(code="import pandas"))).error:
                raise SandboxFailed(f"a trial cell failed: {error.message}")
    finally:
        await manager.close()


@contextlib.contextmanager
def _step(title: str) -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True, highlight=False)
    started = time.monotonic()
    if not console.is_terminal:
        console.print(f"{title}...")
    with console.status(title) as status:
        yield lambda line: status.update(Text(f"{title}: {printable(line)}"[: console.width - 3]))
    console.print(f"{title}: done in {time.monotonic() - started:.0f} s")


def _list(arguments: argparse.Namespace, folder: Path) -> None:
    images = Images(folder)
    for name in images.names():
        if image := images.find(name):
            built = f"built {image.manifest.built_at:%Y-%m-%d}, Linux {image.manifest.guest_kernel}"
            state = "current" if image.is_current else "outdated; run `firecell image build`"
            print(f"{name}: {built}, {_disk_mb(image.folder.iterdir()):,} MiB, {state}")
    if not images.names():
        print(f"There is no image in {folder}.")
    if kit := gvisor.find(folder):
        print(f"gvisor: runsc {kit.manifest.runsc_version}, {_disk_mb(kit.folder.iterdir()):,} MiB")
    if kept := SnapshotCache(folder).all():
        own_files = (file for snapshot in kept for file in snapshot.iterdir() if file.suffix != ".ext4")
        print(f"snapshots: {len(kept)}, {_disk_mb(own_files):,} MiB")


def _remove(arguments: argparse.Namespace, folder: Path) -> None:
    images, name = Images(folder), arguments.name or recipe.DEFAULT_NAME
    if name not in images.names():
        raise InvalidRequest(f"there is no image named {name!r} in {folder}")
    images.remove(name)
    if name == recipe.DEFAULT_NAME:
        gvisor.remove(folder)
        choice.forget(folder)
    SnapshotCache(folder).clear()
    leftovers.sweep(folder)
    print(f"Removed {name} and its snapshots.")


def _disk_mb(files: Iterable[Path]) -> int:
    return sum(file.stat().st_blocks for file in files) * 512 // 2**20
