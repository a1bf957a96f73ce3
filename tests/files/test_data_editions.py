"""What a copy of a folder holds, when it is made again, and when it goes."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import DataUnavailable, DiskFull, InvalidRequest
from firecell._config import load_config
from firecell._datasources import folder as folders
from firecell._datasources.copying import Copier
from firecell._datasources.origin import FOLDER, Entry, as_tree
from support.data import contents, library, source

LIST_WITH_SUBMOUNT = """
import sys
from pathlib import Path
from firecell._datasources.folder import FolderOrigin
from firecell_guest._system import linux
from firecell_guest._jail.namespaces import enter_user_namespace
enter_user_namespace(0, linux.CLONE_NEWNS)
linux.bind('secrets', 'set/a mount')
print(*sorted(f'{path}:{entry.kind}' for path, entry in FolderOrigin(Path('set'), []).entries()), sep=',')
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set/sub").mkdir(parents=True)
    (tmp_path / "set/a").write_text("one")
    (tmp_path / "set/sub/b").write_text("two")
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/b").write_text("canary")
    return tmp_path / "set"


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


def test_only_what_changed_is_copied_again(folder, home):
    in_use = []
    with library(home, source(path=folder), in_use=in_use) as files:
        first = files()
        in_use.append(files.version)
        assert files() == first
        times = (folder / "a").stat()
        (folder / "a").write_text("uno")
        os.utime(folder / "a", ns=(times.st_atime_ns, times.st_mtime_ns))
        second = files()
        assert (contents(first)["a"], contents(second)["a"]) == ("one", "uno")
        assert (second / "sub/b").samefile(first / "sub/b")
        assert (second / "a").stat().st_mtime_ns == times.st_mtime_ns
        (folder / "a").unlink()
        assert contents(files()) == {"sub": "folder", "sub/b": "two"}
        assert (first.exists(), second.exists()) == (True, False)


def test_refresh_s_spares_the_look(folder, home):
    with library(home, source(path=folder, refresh_s=3600)) as files:
        files()
        (folder / "a").write_text("changed")
        assert contents(files())["a"] == "one"


def test_programs_share_versions_and_spare_those_that_another_holds(folder, home):
    with library(home, source(path=folder)) as ours:
        with library(home, source(path=folder)) as theirs:
            assert (old := theirs()) == ours()
            (folder / "a").write_text("changed")
            assert ours() != old
            assert contents(old)["a"] == "one"
        ours()
        assert not old.exists()


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 2}', '{"format": 1, "entries": {"a": 3}}'])
def test_a_damaged_listing_is_replaced(folder, home, damage):
    with library(home, source(path=folder)) as files:
        (files().parent / "edition.json").write_text(damage)
        assert contents(files()) == contents(folder)


def test_odd_names_and_modes_are_copied_safely(folder, home):
    (folder / os.fsdecode(b"caf\xe9\n")).write_text("latin")
    (folder / "a").chmod(0o6777)
    umask = os.umask(0o077)
    try:
        with library(home, source(path=folder)) as files:
            assert contents(copy := files()) == contents(folder)
            assert files() == copy
    finally:
        os.umask(umask)
    assert [(copy / name).stat().st_mode & 0o7777 for name in ("a", "sub", "sub/b")] == [0o555, 0o755, 0o444]
    assert (home / "editions-embedded").stat().st_mode & 0o777 == 0o700


def test_the_data_directory_and_mounts_are_left_out(folder, caplog):
    (folder / "home").mkdir()
    with library(folder / "home", source(path=folder), source("inner", path=folder / "home/kept")) as files:
        assert sorted(contents(files())) == ["a", "sub", "sub/b"]
        assert "leaving out 1 entries, such as 'home'" in caplog.text
        with pytest.raises(DataUnavailable, match="inside firecell's data directory"):
            files("inner")
    (folder / "a mount").mkdir()
    listed = subprocess.check_output([sys.executable, "-c", LIST_WITH_SUBMOUNT], cwd=folder.parent, text=True)
    assert "a mount:other,a:file," in listed
    assert "a mount/" not in listed


@pytest.mark.parametrize("swapped", ["sub", "sub/b"])
def test_a_link_that_is_swapped_in_during_the_copy_is_not_followed(folder, home, monkeypatch, swapped):
    def swap_and_copy(*arguments):
        monkeypatch.undo()
        (folder / swapped).rename(folder.parent / "moved")
        (folder / swapped).symlink_to(folder.parent / swapped.replace("sub", "secrets"))
        return Copier.copy(*arguments)

    monkeypatch.setattr(Copier, "copy", swap_and_copy)
    with library(home, source(path=folder)) as files:
        assert contents(files()) == {"a": "one", "sub": "folder"}
        assert contents(files())[swapped].startswith("-> ")


@pytest.mark.parametrize(
    ("mishap", "error", "message"),
    [
        (lambda file: file.write_text("again"), DataUnavailable, "'a' is being written to"),
        (lambda file: os.truncate(file, 2**21), DataUnavailable, "larger than its `max_mb`, 1$"),
        (lambda _: Path("/dev/full").write_text("."), DiskFull, "no room"),
    ],
)
def test_a_copy_that_fails_leaves_nothing(folder, home, monkeypatch, mishap, error, message):
    def copy_bytes(*arguments, real=folders._copy_bytes):
        real(*arguments)
        mishap(folder / "a")

    (folder / "sub/b").unlink()
    monkeypatch.setattr(folders, "_copy_bytes", copy_bytes)
    with library(home, source(path=folder, max_mb=1)) as files, pytest.raises(error, match=message):
        files()
    assert list(home.glob("*/*/*")) == []


def test_bounds_and_tenants(folder, home):
    few, enough = source("few", path=folder, max_files=2), source(path=folder, max_files=3, tenants=["acme"])
    with library(home, few, enough) as files:
        with pytest.raises(DataUnavailable, match=r"`max_files`, 2$"):
            files("few")
        with pytest.raises(InvalidRequest, match=r"no data source 'set'; choose from few$"):
            files(tenant="rival")
        assert contents(files(tenant="acme")) == contents(folder)


_NAMES = st.lists(st.sampled_from(["a", "b", "a b", "", ".", "..", "\0", "é" * 128]), min_size=1, max_size=3)
_ENTRIES = st.sampled_from([Entry("file", 1), FOLDER, Entry("link", 0, "../../outside"), Entry("other")])


@given(st.dictionaries(_NAMES.map("/".join), _ENTRIES, max_size=12))
def test_any_listing_is_made_inside_its_folder(listed):
    class Anything:
        def copy(self, path, target, check_size):
            return Entry("file", target.write(b"."))

    tree, left_out = as_tree(listed, lambda count: None)
    assert all(path in tree or path in left_out for path, entry in listed.items() if entry != FOLDER)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        (outside := Path(name, "outside")).mkdir()
        (target := Path(name, "edition/files")).parent.mkdir()
        assert Copier(source(path=outside), Anything(), threading.Event()).copy(tree, target, {}, target) == tree
        made = {os.path.relpath(f"{at}/{one}", target) for at, some, more in os.walk(name) for one in some + more}
    assert made == {*tree, ".", "..", "../../outside"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "a"', r"either `path` or `s3` - at `data\[0\]`"),
        ('name = "a/b"\npath = "p"', r"data\[0\]\.name"),
        ('name = "a\\n"\npath = "p"', r"data\[0\]\.name"),
        ('name = "a"\npath = "p"\nmax_gb = 1', "unknown field `max_gb`"),
        ('name = "a"\ns3 = {bucket = "s3://b"}', r"data\[0\]\.s3\.bucket"),
        ('name = "a"\ns3 = {bucket = "b", access_key_env = "KEY"}', "`secret_key_env`"),
        ('name = "a"\npath = "p"\n[[data]]\nname = "a"\npath = "q"', "have one `name`"),
    ],
)
def test_a_mistake_in_the_file_names_its_key(tmp_path, text, message):
    (tmp_path / "firecell.toml").write_text(f"[[data]]\n{text}")
    with pytest.raises(InvalidRequest, match=message):
        load_config(tmp_path / "firecell.toml")
