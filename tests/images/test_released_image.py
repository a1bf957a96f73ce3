"""An image that each release built. Its fixture lacks the large layers, so it borrows those of the default image."""

import subprocess

import pytest

from support import firecell
from support.image import link_images, why_not_built
from support.releases import each_release, read_json, unpack


@each_release
@pytest.mark.skipif(bool(why_not_built("default")), reason=str(why_not_built("default")))
@pytest.mark.timeout(600)
def test_an_image_runs_with_its_layer_its_variables_and_its_warm_up(release, tmp_path):
    images, stored = link_images(tmp_path / "data") / "images", unpack(release / "images.tar.xz", tmp_path) / "images"
    manifest = read_json(stored / "small/image.json")
    text = (stored / "small/image.json").read_text()
    for old, new in zip(manifest["layers"][:-1], read_json(images / "default/image.json")["layers"], strict=True):
        text = text.replace(old, new)
    # The build's folder has a hard link to this file.
    (stored / "small/image.json").write_text(text)
    parts = ["small", f".builds/{manifest['build']}", f".layers/{manifest['layers'][-1]}"]
    subprocess.run(["cp", "--archive", "--parents", *parts, images], cwd=stored, check=True)

    settings = {"FIRECELL_DATA_DIR": str(tmp_path / "data")}
    code = "import os; print(warmed, os.environ['GREETING'], open('/opt/built.txt').read())"
    done = firecell("run", "--image=small", "--backend=process", "-c", code, cwd=tmp_path, env=settings)
    assert done.stdout.split() == ["warm", "hello", "built"], done.stderr

    assert firecell("image", "rm", "small", cwd=tmp_path, env=settings).returncode == 0
    assert [part for part in parts if (images / part).exists()] == []
