"""`firecell image build|list|rm`."""

import argparse
import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from firecell._backends import leftovers
from firecell._backends.base import Shape
from firecell._backends.firecracker import host, release
from firecell._backends.firecracker.backend import FirecrackerBackend
from firecell._backends.firecracker.hardware import Hardware
from firecell._backends.firecracker.snapshots import Snapshots
from firecell._cli.terminal import printable
from firecell._core.manager import Manager
from firecell._data_dir import data_dir
from firecell._errors import BackendUnavailable, InvalidRequest, SandboxFailed
from firecell._images import build, recipe
from firecell._images.store import Images
from firecell._models.executions import ExecutionRequest
from firecell._models.sandboxes import Limits, SandboxRequest


def main(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise BackendUnavailable("images are built and run on Linux")
    {"build": _build, "list": _list, "rm": _remove}[arguments.action](arguments, data_dir(arguments.data_dir))
    return 0


def _build(arguments: argparse.Namespace, folder: Path) -> None:
    if reason := host.why_not_x86() if arguments.no_snapshot else host.why_no_kvm():
        raise BackendUnavailable(f"the firecracker backend cannot run here: {reason}")
    if os.geteuid() != 0:
        raise BackendUnavailable(f"building an image needs root; try: sudo {sys.executable} -m firecell image build")
    folder.mkdir(parents=True, exist_ok=True)
    if reason := host.why_no_jails(folder):
        raise BackendUnavailable(reason)
    if not arguments.no_snapshot:
        _check_before_the_wait(folder)
    if release.find(folder) is None:
        with _step(f"Firecracker {release.VERSION}"):
            release.download(folder)
    images = Images(folder)
    if arguments.force or (image := images.find()) is None or not image.is_current:
        _provide_tools(arguments.install_tools)
        build.build(images, _step)
        Snapshots(folder).clear()
    if arguments.no_snapshot:
        print(f"The image is in {images.folder}. Its snapshot is made when it is first used.")
    else:
        asyncio.run(_try_microvm(folder))
        print(f"The image is in {images.folder}. With it, root's firecell runs each sandbox in a microVM.")


def _check_before_the_wait(folder: Path) -> None:
    if reason := host.why_not_private(folder):
        raise BackendUnavailable(reason)
    try:
        Hardware.of(Shape.of(Limits()))
    except InvalidRequest as error:
        raise BackendUnavailable(f"there is too little memory for the default limits: {error}") from None


def _provide_tools(may_install: bool) -> None:
    if missing := build.missing_packages():
        if not may_install:
            raise BackendUnavailable(f"the build needs {', '.join(missing)}; add --install-tools to get them with apt")
        build.install_packages(missing)


async def _try_microvm(folder: Path) -> None:
    manager = Manager(await FirecrackerBackend(folder).open())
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
    if kept := Snapshots(folder).all():
        own_files = (file for snapshot in kept for file in snapshot.iterdir() if file.suffix != ".ext4")
        print(f"snapshots: {len(kept)}, {_disk_mb(own_files):,} MiB")


def _remove(arguments: argparse.Namespace, folder: Path) -> None:
    images, name = Images(folder), arguments.name or recipe.DEFAULT_NAME
    if name not in images.names():
        raise InvalidRequest(f"there is no image named {name!r} in {folder}")
    images.remove(name)
    Snapshots(folder).clear()
    leftovers.sweep(folder)
    print(f"Removed {name} and its snapshots.")


def _disk_mb(files: Iterable[Path]) -> int:
    return sum(file.stat().st_blocks for file in files) * 512 // 2**20
