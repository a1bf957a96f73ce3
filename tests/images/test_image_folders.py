"""An image's own files in the folders that a sandbox can write in. It builds on the default image's layers."""

import pytest

from firecell import InvalidRequest
from support import Gateway, firecell, stdout_of
from support.image import link_images, why_not_built

RECIPE = "run = ['mkdir -p /workspace/app; echo kept > /workspace/app/a; ln -s app/a /workspace/b; echo c > /mnt/c']"


@pytest.mark.skipif(bool(why_not_built("default")), reason=str(why_not_built("default")))
@pytest.mark.timeout(600)
def test_an_images_files_stay_in_view_beside_the_sandboxs_own(backend, tmp_path):
    (tmp_path / "app.toml").write_text(RECIPE)
    settings = {"FIRECELL_DATA_DIR": str(link_images(tmp_path / "data"))}
    built = firecell("image", "build", "app.toml", f"--backend={backend}", cwd=tmp_path, env=settings, timeout=500)
    assert built.returncode == 0, built.stderr
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0") as gateway, gateway.sandbox(image="app") as box:
        assert [one.path for one in box.run("!echo own > /workspace/new").files] == ["/workspace/new"]
        with pytest.raises(InvalidRequest, match="Read-only"):
            box.files.write("/workspace/app/a", "")
        with box.fork()[0] as copy:
            assert stdout_of(copy, "!cat /workspace/b /workspace/new /mnt/c; hostname -f").split() == [
                "kept",
                "own",
                "c",
                copy.id,
            ]
            assert "/workspace/app/a" in [one.path for one in copy.files.list("/workspace", recursive=True)]
