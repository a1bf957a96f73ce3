"""`firecell image`, and the choice of an image, without a real build."""

import fcntl
import json
import os

import pytest

from firecell import InvalidRequest, Sandbox
from firecell._images import auto_backend, collection, store
from support import firecell
from support.image import write_build


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.toml"], "cannot read the recipe"),
        (["browser", "--name=../up"], "cannot name an image"),
        (["browser", "--name=default"], "only firecell's own recipe"),
        (["--backend=process"], "own environment"),
    ],
)
def test_a_build_that_makes_no_sense_is_refused_before_it_begins(tmp_path, arguments, message):
    done = firecell("image", "build", *arguments, "--data-dir=data", cwd=tmp_path)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_an_image_that_was_not_built_is_refused_and_the_default_is_named(where, gateway):
    with pytest.raises(InvalidRequest, match="no image named 'absent', only default"):
        Sandbox(**where, image="absent")
    for name in ("../default", ".builds", "default\n", ""):
        assert gateway.http.post("/v1/sandboxes", json={"image": name}).status_code == 400
    with Sandbox(**where, image="default") as box:
        assert box.info().image == "default"


def test_only_builds_that_nothing_uses_are_swept_with_their_layers(tmp_path):
    images = store.ImageStore(tmp_path / "data")
    for name in ("named", "running", "paused", "unused"):
        write_build(images.builds_folder / name, name, ["shared", name])
        images.layers.files(name).mkdir(parents=True)
    images.layers.files("shared").mkdir(parents=True)
    write_build(images.folder / "mine", "named", ["shared", "named"])
    (tmp_path / "data/kept/snapshots/cp1").mkdir(parents=True)
    collection.pin_for_snapshot(images, "paused", tmp_path / "data/kept/snapshots/cp1")
    images = store.ImageStore((tmp_path / "data").rename(tmp_path / "moved"))
    fcntl.flock(lock := os.open(images.builds_folder / "running", os.O_RDONLY), fcntl.LOCK_SH)
    collection.sweep(images)
    assert sorted(images.layers.all()) == ["named", "paused", "running", "shared"]
    os.close(lock)
    (tmp_path / "moved/kept/snapshots/cp1/image").unlink()
    collection.sweep(images)
    assert ([one.folder.name for one in images.builds()], len(images.layers.all())) == (["named"], 2)


def test_an_image_for_the_process_backend_sets_no_other_up(tmp_path):
    write_build(tmp_path / "images/mine", "b", ["layer"])
    assert auto_backend.read(tmp_path) is None
    (listed,) = json.loads(firecell("image", "list", "--json", "--data-dir=.", cwd=tmp_path).stdout)["images"]
    assert (listed["backends"], listed["state"], "/gone.toml" in listed["detail"]) == (["process"], "unknown", True)
