"""Data directories with the images that .ci/image-backends builds."""

import os
import subprocess

from support import IMAGE_DATA_DIR


def why_not_built(name):
    if os.geteuid() != 0:
        return "images need root"
    if not (IMAGE_DATA_DIR / "images" / name).exists():
        return f"run `firecell image build {name} --data-dir {IMAGE_DATA_DIR}`"
    return None


def link_images(folder):
    """As support.link_image, with the layers, which the process backend and a build need."""
    folder.mkdir(parents=True)
    parts = [IMAGE_DATA_DIR / name for name in ("images", "firecracker", "gvisor", "snapshots")]
    subprocess.run(["cp", "--archive", "--link", *filter(os.path.exists, parts), folder], check=True)
    if (IMAGE_DATA_DIR / "auto.json").exists():
        subprocess.run(["cp", IMAGE_DATA_DIR / "auto.json", folder], check=True)
    return folder
