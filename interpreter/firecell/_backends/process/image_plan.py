"""What a supervisor needs to start a template inside an image's root."""

import os
from pathlib import Path
from typing import Any

from firecell._backends import guest, images
from firecell._errors import BackendUnavailable
from firecell._images import layers, store
from firecell._models.machines import ImageBuild


def plan_for_image(data_dir: Path, build: ImageBuild) -> dict[str, Any]:
    if os.geteuid() != 0:
        raise BackendUnavailable(f"only root can mount the image {build.name}")
    image = images.find(stored := store.ImageStore(data_dir), build, "process")
    if not all(stored.layers.files(layer).exists() for layer in image.manifest.layers):
        remedy = f"firecell image build {build.name} --force"
        raise BackendUnavailable(f"the image {build.name} lacks layers in {stored.layers.folder}; run: {remedy}")
    return {
        "binds": {"/opt/firecell/firecell_guest": str(guest.GUEST_PACKAGE)},
        "filtered": {},
        "environment": images.environment(image.manifest, len(os.sched_getaffinity(0))),
        "image": {
            "build": str(image.folder),
            "folder": str(stored.layers.folder),
            "layers": layers.stacked(image.manifest.layers),
            "files": {name: content.decode() for name, content in images.guest_files(image.manifest).items()},
            "python": f"{store.PYTHON_PREFIX}/bin/python",
            "uid": guest.unprivileged_uid(),
        },
    }
