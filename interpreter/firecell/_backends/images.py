"""What a backend takes from an image: its root, the guest's variables, and the warm-up code."""

import json
import os
from pathlib import Path
from typing import Any

from firecell._backends import guest
from firecell._errors import BackendUnavailable
from firecell._images import layers, recipe, store
from firecell._models.machines import ImageBuild


def find(images: store.ImageStore, wanted: ImageBuild | None, backend: str) -> store.Image:
    if wanted is None:
        if image := images.find():
            return image
        raise BackendUnavailable("the image has been removed; run `firecell image build`")
    if (image := images.find_build(wanted.id)) and backend in image.backends():
        return image
    raise BackendUnavailable(f"{images.folder} lacks build {wanted.id} of the image {wanted.name} for {backend}")


def environment(manifest: store.ImageManifest | None, cores: int) -> dict[str, str]:
    python_folder = f"{store.PYTHON_PREFIX}/bin"
    usual = guest.environment(python_folder, cores)
    if not (manifest and manifest.env):
        return usual
    first = {"PATH": usual["PATH"].partition(python_folder)[0] + python_folder, "PYTHONPATH": usual["PYTHONPATH"]}
    return recipe.merge_env(usual, manifest.env, first)


def guest_files(manifest: store.ImageManifest | None) -> dict[str, bytes]:
    """Return the image's warm-up code as files. They go beside the guest's code, so a new warm-up needs no new root."""
    return {"warm-ups.json": json.dumps(manifest.warm_ups).encode()} if manifest and manifest.warm_ups else {}


def plan_for_image(data_dir: Path, build: ImageBuild) -> dict[str, Any]:
    """Return what the process backend's supervisor needs to start a template inside an image's root."""
    if os.geteuid() != 0:
        raise BackendUnavailable(f"only root can mount the image {build.name}")
    image = find(stored := store.ImageStore(data_dir), build, "process")
    if not all(stored.layers.files(layer).exists() for layer in image.manifest.layers):
        remedy = f"firecell image build {build.name} --force"
        raise BackendUnavailable(f"the image {build.name} lacks layers in {stored.layers.folder}; run: {remedy}")
    return {
        "binds": {"/opt/firecell/firecell_guest": str(guest.GUEST_PACKAGE)},
        "filtered": {},
        "environment": environment(image.manifest, len(os.sched_getaffinity(0))),
        "image": {
            "build": str(image.folder),
            "folder": str(stored.layers.folder),
            "layers": layers.stacked(image.manifest.layers),
            "files": {name: content.decode() for name, content in guest_files(image.manifest).items()},
            "python": f"{store.PYTHON_PREFIX}/bin/python",
            "uid": guest.unprivileged_uid(),
        },
    }
