"""Data directories with the images that .ci/image-backends builds."""

import json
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
    """Set up a data directory like `link_image`, but with the layers that the process backend and a build need."""
    folder.mkdir(parents=True)
    parts = [IMAGE_DATA_DIR / name for name in ("images", "firecracker", "gvisor", "snapshots")]
    subprocess.run(["cp", "--archive", "--link", *filter(os.path.exists, parts), folder], check=True)
    if (IMAGE_DATA_DIR / "auto.json").exists():
        subprocess.run(["cp", IMAGE_DATA_DIR / "auto.json", folder], check=True)
    return folder


def write_build(folder, name, stack, **more):
    """Write a build's manifest as the first release of format 2 did."""
    manifest = {"format": 2, "recipe_digest": "0", "guest_kernel": "", "built_at": "2026-12-26T10:00:00Z"}
    manifest |= {"build": name, "layers": stack, "env": {}, "warm_ups": [], "recipe": "/gone.toml", "boot": None}
    folder.mkdir(parents=True)
    (folder / "image.json").write_text(json.dumps(manifest | more))
