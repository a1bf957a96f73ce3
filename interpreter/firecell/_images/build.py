"""Building an image: its layers, from the cache where possible, and the packed roots that backends need."""

import datetime
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from firecell._images import erofs, layers, recipe, steps, store
from firecell._images.steps import BuildPlan, BuildStep, StepContext
from firecell._images.workspace import BuildWorkspace, OnLine

# The tools that pack each backend's root, and their packages.
PACKERS = {"firecracker": {"mkfs.ext4": "e2fsprogs"}, "gvisor": {"mkfs.erofs": "erofs-utils"}, "process": {}}

_BLOCK_BYTES = 4096


def is_up_to_date(images: store.ImageStore, image: store.Image, plan: BuildPlan) -> bool:
    """Return whether a build would change nothing. If the layers are absent, as in a copy, only the recipe counts."""
    manifest = image.manifest
    if manifest.recipe_digest != plan.digest:
        return False
    if not any(images.layers.files(layer).exists() for layer in manifest.layers):
        return True
    stack = images.layers.cached_stack(step.inputs for step in plan.steps)
    return manifest.layers == stack and manifest.boot in (None, _cached_boot(images))


def _cached_boot(images: store.ImageStore) -> str | None:
    stack = images.layers.cached_stack(step.inputs for step in steps.boot_steps())
    return stack[-1] if stack else None


def build(
    workspace: BuildWorkspace, plan: BuildPlan, path: Path, backends: Collection[str], force: bool
) -> store.Image:
    """Build an image, and return it untagged. `force` repeats the recipe's own steps, but not those that it extends."""
    stack, base_env = _stack(workspace, plan.steps, plan.inherited if force else len(plan.steps))
    env = recipe.merge_env(base_env, plan.env)
    now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    # firecell's own recipes move with it.
    source = path.stem if path.parent == recipe.FOLDER else str(path)
    manifest = store.ImageManifest(store.FORMAT, plan.digest, "", now, "", stack, env, plan.warm_ups, source)
    made = workspace.new_folder()
    # Builds that differ only in their variables or warm-up share their packed files.
    for other in workspace.images.builds():
        for backend in other.backends() if other.manifest.layers == stack else ():
            if backend == "firecracker":
                if other.manifest.boot != _cached_boot(workspace.images):
                    continue
                manifest = replace(manifest, guest_kernel=other.manifest.guest_kernel, boot=other.manifest.boot)
            for name in store.PACKED_FILES[backend]:
                if not (made / name).exists():
                    (made / name).hardlink_to(other.folder / name)
    if "firecracker" in backends and not (made / store.ROOT).exists():
        boot = _stack(workspace, steps.boot_steps())[0][-1]
        release = (workspace.layers.files(boot) / "boot/release").read_text().strip()
        manifest = replace(manifest, guest_kernel=release, boot=boot)
        with workspace.progress("Root for Firecracker") as on_line:
            _pack_for_firecracker(workspace, stack, boot, made, on_line)
    if "gvisor" in backends and not (made / store.GVISOR_ROOT).exists():
        with workspace.progress("Root for gVisor") as on_line:
            _pack_for_gvisor(workspace, stack, made, on_line)
    build_id = layers.key_of(stack, plan.digest, source, manifest.boot)
    return workspace.images.add_build(made, replace(manifest, build=build_id))


def _stack(
    workspace: BuildWorkspace, wanted: Sequence[BuildStep], reusable: int | None = None
) -> tuple[list[str], dict[str, str]]:
    """Run the steps whose layers are not cached. Return the layers, and the variables of the base."""
    stack: list[str] = []
    env: dict[str, str] = {}
    workspace.layers.folder.mkdir(mode=0o700, exist_ok=True)
    for number, step in enumerate(wanted):
        key = layers.key_of(stack, step.inputs)
        layer = workspace.layers.newest(key) if reusable is None or number < reusable else None
        if layer:
            workspace.log(f"{step.title}: cached")
        else:
            with workspace.progress(step.title) as on_line:
                made = workspace.new_folder()
                step.make(StepContext(workspace, stack, made / layers.FILES, env, on_line))
                # A power cut must not leave a layer that looks whole.
                subprocess.run(["sync", "--file-system", made], check=True)
                layer = workspace.layers.add(key, made, env)
        stack.append(layer)
        env = workspace.layers.info(layer).env
    return stack, env


def _pack_for_firecracker(workspace: BuildWorkspace, stack: list[str], boot: str, made: Path, on_line: OnLine) -> None:
    for name in (store.KERNEL, store.INITRAMFS):
        (made / name).hardlink_to(workspace.layers.files(boot) / "boot" / name)
    infos = [workspace.layers.info(layer) for layer in (*stack, boot)]
    entries = sum(one.entries for one in infos)
    # What is left over takes no room: the file is sparse.
    blocks = (sum(one.size_bytes for one in infos) // _BLOCK_BYTES + 2 * entries) * 11 // 10
    options = ["-q", "-O", "^has_journal", "-m", "0", "-b", str(_BLOCK_BYTES), "-N", str(entries + 1024)]
    root = workspace.new_folder()
    command: list[str | Path] = ["mkfs.ext4", *options, "-d", root, made / store.ROOT, str(blocks)]
    workspace.run_on_host([*stack, boot], root, command, on_line)


def _pack_for_gvisor(workspace: BuildWorkspace, stack: list[str], made: Path, on_line: OnLine) -> None:
    # gVisor maps files straight from the image, which it cannot if they are compressed or inline.
    options = ["--quiet", "-E", "noinline_data", "-x", "-1"]
    root = workspace.new_folder()
    workspace.run_on_host(stack, root, ["mkfs.erofs", *options, made / store.GVISOR_ROOT, root], on_line)
    erofs.move_long_tails(made / store.GVISOR_ROOT)
