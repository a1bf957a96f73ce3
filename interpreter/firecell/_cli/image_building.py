"""`firecell image build`: set a backend up with the default image, and build a recipe's image for it."""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from rich.console import Console
from rich.text import Text

from firecell._backends import host
from firecell._backends.firecracker.backend import FirecrackerBackend
from firecell._backends.firecracker.hardware import Hardware
from firecell._backends.firecracker.release import VERSION, Release, Releases
from firecell._backends.gvisor.backend import GvisorBackend
from firecell._backends.registry import configured_backend, open_backend, why_no_firecracker, why_no_gvisor
from firecell._backends.snapshot_cache import SnapshotCache
from firecell._cli import image_listing, self_test
from firecell._cli.terminal import note, printable
from firecell._errors import BackendUnavailable, InvalidRequest
from firecell._images import auto_backend, debian, gvisor, oci, recipe, steps
from firecell._images import build as building
from firecell._images.store import Image, ImageStore
from firecell._images.workspace import BuildWorkspace, open_workspace
from firecell._manager.manager import Manager
from firecell._models.machines import ImageBuild, MachineSpec
from firecell._models.sandboxes import Limits


class _BuildRequest(NamedTuple):
    name: str
    path: Path
    plan: steps.BuildPlan
    tools: Mapping[str, str]

    @property
    def is_default(self) -> bool:
        return self.name == recipe.DEFAULT_NAME


def build(arguments: argparse.Namespace, folder: Path) -> None:
    request = _build_request(arguments.recipe or recipe.DEFAULT_NAME, arguments.name, ImageStore(folder))
    backend = arguments.backend or _default_backend(arguments, folder, request)
    _check_host(arguments, folder, request, backend)
    with open_workspace(ImageStore(folder), _step, note) as workspace:
        if request.is_default:
            _set_up(arguments, workspace, folder, backend, arguments.force)
        else:
            if backend != "process" and _why_not_set_up(backend, folder, arguments.no_snapshot):
                _set_up(arguments, workspace, folder, backend, force=False)
            image = _build_if_needed(arguments, workspace, request, backend, arguments.force)
            # Before it takes the name, so that a broken warm-up leaves the last good build in place.
            if not arguments.no_snapshot:
                asyncio.run(_try_build(backend, folder, ImageBuild(request.name, image.manifest.build)))
            workspace.images.tag(request.name, image)
        image_listing.tidy(folder)
    if arguments.json:
        print(msgspec.json.encode(image_listing.describe(folder, request.name)).decode())
    elif not request.is_default:
        name = request.name
        print(f"The image {name} is ready for the {backend} backend; try: firecell run --image {name} -c 1")
    elif arguments.no_snapshot:
        print(f"The image is in {ImageStore(folder).folder}. Its snapshot is made when it is first used.")
    else:
        where = {"firecracker": "in a microVM", "gvisor": "on gVisor"}[configured_backend(folder) or backend]
        print(f"The image is in {ImageStore(folder).folder}. With it, root's firecell runs each sandbox {where}.")


def _build_request(reference: str, name: str | None, images: ImageStore) -> _BuildRequest:
    is_file = recipe.is_path(reference)
    # A rebuild by name takes the recipe that the name was built from, even if one of firecell's has that name.
    path = (not is_file and images.recipe_of(reference)) or recipe.locate(reference, Path.cwd(), images.recipe_of)
    sources = recipe.chain(path, images.recipe_of)
    name = recipe.check_name(name or (Path(reference).stem.lower() if is_file else reference))
    if sources and name == recipe.DEFAULT_NAME:
        raise InvalidRequest("only firecell's own recipe makes the default image; choose another name with --name")
    tools = oci.PACKAGE_OF_TOOL if sources and sources[0].recipe.base else {}
    return _BuildRequest(name, path, steps.plan_for(sources), tools)


def _default_backend(arguments: argparse.Namespace, folder: Path, request: _BuildRequest) -> str:
    """Choose a backend. One that is set up stays, so that a host which loses its KVM does not get gVisor unasked."""
    strongest = "gvisor" if host.why_no_kvm() and not arguments.no_snapshot else "firecracker"
    return configured_backend(folder) or (strongest if request.is_default else "process")


def _check_host(arguments: argparse.Namespace, folder: Path, request: _BuildRequest, backend: str) -> None:
    if backend == "process" and request.is_default:
        remedy = "to run it on Debian's, add --name and ask for that image"
        raise InvalidRequest(f"the process backend's default image is firecell's own environment; {remedy}")
    needs_kvm = backend == "firecracker" and not arguments.no_snapshot
    if reason := host.why_no_kvm() if needs_kvm else host.why_not_x86():
        other_way = "" if host.why_not_x86() else "\nFor gVisor, which needs no KVM, add `--backend gvisor`."
        raise BackendUnavailable(f"the {backend} backend cannot run here: {reason}{other_way}")
    if os.geteuid() != 0:
        raise BackendUnavailable(f"building an image needs root; try: sudo {sys.executable} -m firecell image build")
    folder.mkdir(parents=True, exist_ok=True)
    if reason := host.why_no_jails(folder):
        raise BackendUnavailable(reason)


def _why_not_set_up(backend: str, folder: Path, is_only_packing: bool) -> str | None:
    if backend == "gvisor":
        return why_no_gvisor(folder)
    return None if is_only_packing and configured_backend(folder) else why_no_firecracker(folder)


def _set_up(arguments: argparse.Namespace, workspace: BuildWorkspace, folder: Path, backend: str, force: bool) -> None:
    if not arguments.no_snapshot and (reason := host.why_not_private(folder)):
        raise BackendUnavailable(reason)
    release = _prepare_firecracker(arguments, folder) if backend == "firecracker" else None
    if release is None:
        gvisor.chosen_runsc()
        # First, or an image that an interrupted build left would pass for Firecracker's.
        if configured_backend(folder) != "firecracker" or host.why_no_kvm():
            auto_backend.write(folder, "gvisor")
    request = _BuildRequest(recipe.DEFAULT_NAME, recipe.FOLDER / "default.toml", steps.plan_for([]), {})
    needs_runtime = backend == "gvisor" or gvisor.exists(folder)
    image = _build_if_needed(arguments, workspace, request, backend, force, *(["gvisor"] if needs_runtime else []))
    if image.folder != workspace.images.folder / request.name:
        workspace.images.tag(request.name, image)
        SnapshotCache(folder).clear_default()
    if needs_runtime:
        _install_gvisor(arguments, workspace, folder, image, force, is_wanted=backend == "gvisor")
    if release:
        _install_firecracker(arguments, folder, release)


def _install_gvisor(
    arguments: argparse.Namespace, workspace: BuildWorkspace, folder: Path, image: Image, force: bool, is_wanted: bool
) -> None:
    """Install the runtime once it has passed the self-test. Beside Firecracker, only a new runsc takes that."""
    installed = None
    with contextlib.suppress(BackendUnavailable) if force else contextlib.nullcontext():
        installed = gvisor.find(folder)
    if installed and not force and installed.is_of(image) and installed.has_runsc(gvisor.chosen_runsc()):
        runtime = installed
    else:
        runtime = gvisor.make(workspace, image, None if force else installed)
    if not arguments.no_snapshot and (is_wanted or not (installed and installed.has_runsc(runtime.runsc))):
        title = f"runsc {runtime.manifest.runsc_version}"
        _require_self_test(GvisorBackend(folder, runtime), folder, title, gvisor.alternative_to(runtime, installed))
    if runtime is not installed:
        gvisor.install(workspace, folder, runtime)
    if warning := runtime.warning():
        note(warning)


def _install_firecracker(arguments: argparse.Namespace, folder: Path, release: Release) -> None:
    """Give new machines this release once it has passed the self-test. Without the test, it replaces no other."""
    releases, title = Releases(folder), f"Firecracker {release.version}"
    if not arguments.no_snapshot:
        _require_self_test(FirecrackerBackend(folder, release), folder, title, releases.alternative_to(release))
        auto_backend.write(folder, "firecracker")
    elif (current := releases.current()) and current != release:
        note(f"{title} is untested here, so {current.version} stays in use until a build without --no-snapshot.")
        return
    releases.make_current(release)
    if warning := release.warning():
        note(warning)


def _require_self_test(backend: FirecrackerBackend | GvisorBackend, folder: Path, title: str, remedy: str) -> None:
    try:
        asyncio.run(self_test.run(backend, folder, _step))
    except self_test.SelfTestFailed as failure:
        raise BackendUnavailable(f"{title} {failure}\n{remedy}") from None


def _prepare_firecracker(arguments: argparse.Namespace, folder: Path) -> Release:
    """Check the host, and return the operator's own release or else the official one."""
    if not arguments.no_snapshot:
        try:
            Hardware.of(MachineSpec.of(Limits()))
        except InvalidRequest as error:
            raise BackendUnavailable(f"there is too little memory for the default limits: {error}") from None
    releases = Releases(folder)
    if (release := releases.operators_own() or releases.official()) is None:
        with _step(f"Firecracker {VERSION}"):
            release = releases.download()
    release.check()
    # A choice that outlived its image would pass for this one's.
    if configured_backend(folder) is None:
        auto_backend.forget(folder)
    return release


def _build_if_needed(
    arguments: argparse.Namespace,
    workspace: BuildWorkspace,
    request: _BuildRequest,
    backend: str,
    force: bool,
    *more_backends: str,
) -> Image:
    """Build an image unless it is current, and also pack it for each backend that its last build had."""
    images, backends, old = workspace.images, {backend, *more_backends}, None
    try:
        old = images.find(request.name)
    except BackendUnavailable:
        if not force:
            raise
    is_same = old and old.recipe_path() == request.path and building.is_up_to_date(images, old, request.plan)
    if old and is_same and not force and backends <= {*old.backends()}:
        note(f"{request.name}: cached, as nothing in its recipe has changed")
        return old
    backends.update(old.backends() if old else ())
    packers = {tool: package for one in backends for tool, package in building.PACKERS[one].items()}
    if missing := debian.missing_packages({**request.tools, **packers}):
        if not arguments.install_tools:
            raise BackendUnavailable(f"the build needs {', '.join(missing)}; add --install-tools to get them with apt")
        debian.install_packages(missing)
    return building.build(workspace, request.plan, request.path, backends, force)


async def _try_build(backend: str, folder: Path, image: ImageBuild) -> None:
    manager = Manager(opened := await open_backend(backend, folder, is_lazy=True))
    try:
        if isinstance(opened, GvisorBackend):
            with _step("Reading the whole root"):
                await opened.check_root(image)
        with _step("Warm-up and a first sandbox"):
            instance = await manager.launcher.start(dataclasses.replace(MachineSpec.of(Limits()), image=image), "trial")
            await instance.close()
    finally:
        await manager.close()


@contextlib.contextmanager
def _step(title: str) -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True, highlight=False, markup=False)
    started, title = time.monotonic(), printable(title)
    if not console.is_terminal:
        console.print(f"{title}...")
    with console.status(Text(title)) as status:
        yield lambda line: status.update(Text(f"{title}: {printable(line)}"[: console.width - 3]))
    console.print(f"{title}: done in {time.monotonic() - started:.0f} s")
