"""Adjusting an EROFS root, with the host's erofs-utils as its maker and its judge."""

import os
import re
import shutil
import subprocess

import pytest

from firecell._images import erofs

pytestmark = pytest.mark.skipif(not shutil.which("mkfs.erofs"), reason="erofs-utils is not installed")


def contents(root):
    return {
        path.relative_to(root): path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in root.rglob("*")
    }


def test_long_tails_get_blocks_of_their_own_and_all_reads_as_before(tmp_path):
    def is_inline(name):
        shown = subprocess.check_output(["dump.erofs", f"--path=/{name}", image], text=True)
        return re.search(r"Layout: (\d)", shown)[1] == "2"

    # A block has room for 176 of these names.
    counts = {"short": 3, "long": 150, "nearly-a-block": 175, "long-after-a-block": 330}
    for name, count in counts.items():
        (folder := tmp_path / "root" / name).mkdir(parents=True)
        for number in range(count):
            (folder / f"file{number:04}.py").write_text(str(number))
    (tmp_path / "root/link").symlink_to("far/" * 700)
    os.link(tmp_path / "root/link", tmp_path / "root/same-link", follow_symlinks=False)
    options = ["--quiet", "-E", "noinline_data", "-x", "-1"]
    subprocess.run(["mkfs.erofs", *options, image := tmp_path / "image", tmp_path / "root"], check=True)
    assert (is_inline("long"), is_inline("long-after-a-block")) == (True, True)
    erofs.move_long_tails(image)
    assert [name for name in (*counts, "link") if is_inline(name)] == ["short"]
    subprocess.run(["fsck.erofs", f"--extract={tmp_path / 'read'}", image], check=True)
    assert contents(tmp_path / "read") == contents(tmp_path / "root")
    assert erofs.folder_sizes(image) == {b"/": 6} | {f"/{name}".encode(): count for name, count in counts.items()}
