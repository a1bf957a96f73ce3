"""Files outside the home, and permissions: every interface reaches what a cell can, with a cell's rights."""

import io
import os
import stat
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import DiskFull, InvalidRequest, RequestTooLarge
from firecell._models.paths import absolute, is_writable, relative_folder
from firecell._sdk.produced import ProducedFiles
from firecell_guest._wire.layout import WRITABLE_FOLDERS
from support import stdout_of

PLACES = ["/workspace", "/mnt/data", "/tmp", "/var/tmp", "/dev/shm", "/var/cache"]


def changes(run):
    assert run.status == "ok", run.error
    return [(change.path, change.change) for change in run.files]


def test_the_work_folders_are_watched_and_each_reported_path_can_be_passed_back(any_box):
    paths = ["a", "/workspace/a", "/mnt/data/deep/a"]
    run = any_box.run(f"import os; os.mkdir('/mnt/data/deep')\nfor path in {paths}: open(path, 'w').write(path)")
    assert changes(run) == [(path, "created") for path in paths]
    assert [any_box.files.read(change.path).decode() for change in run.files] == paths
    any_box.files.write("/workspace/uploaded", "x")
    any_box.files.move("/mnt/data/deep", "/workspace/moved")
    assert changes(any_box.run("os.remove('/workspace/moved/a')")) == [("/workspace/moved/a", "deleted")]
    result = any_box.commands.run("echo more >> /workspace/a")
    assert [(change.path, change.change) for change in result.files] == [("/workspace/a", "modified")]


def test_a_client_reaches_every_folder_that_a_cell_can_write_in(any_box, tmp_path):
    for number, place in enumerate(PLACES):
        any_box.files.write(f"{place}/new/in", place)
        stdout_of(any_box, f"!cp {place}/new/in {place}/new/out")
        assert [one.path for one in any_box.files.list(f"{place}/new")] == [f"{place}/new/in", f"{place}/new/out"]
        assert any_box.files.stat(f"{place}/new/out").path == f"{place}/new/out"
        any_box.files.download(f"{place}/new", tmp_path / str(number))
        assert (tmp_path / f"{number}/out").read_text() == place
        any_box.files.delete(f"{place}/new", recursive=True)
        with pytest.raises(InvalidRequest, match="every sandbox has"):
            any_box.files.delete(place, recursive=True)
    any_box.files.write("/mnt/data/x", "")
    assert [one.path for one in any_box.files.list("/mnt", recursive=True)] == ["/mnt/data", "/mnt/data/x"]
    assert "/workspace" in [one.path for one in any_box.files.list("/")]
    with pytest.raises(InvalidRequest, match=r"Read-only|Permission denied"):
        any_box.files.write("/usr/x", "")


def test_the_host_knows_each_of_the_guests_writable_folders():
    assert [is_writable(folder) for folder in (*WRITABLE_FOLDERS, "/mnt")] == [True] * len(WRITABLE_FOLDERS) + [False]


def test_a_chart_can_be_fetched_from_where_it_says_that_it_was_saved(any_box):
    run = any_box.run("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.savefig('../../tmp/c.png'); plt.close()")
    (path,) = run.results[0].chart.files
    assert (path, any_box.files.read(path)[:4]) == ("/tmp/c.png", b"\x89PNG")


@given(st.lists(st.sampled_from(["/", "/", ".", "home", "user", "/home/user", "tmp", "x"])).map("".join))
def test_a_path_keeps_its_meaning_and_has_one_spelling(path):
    if ".." not in path.split("/"):
        spelled = relative_folder(path)
        assert absolute(spelled) == "/" + os.path.normpath(os.path.join("/home/user", path)).lstrip("/")
        assert relative_folder(absolute(spelled)) == spelled == relative_folder(spelled)


def test_the_work_folders_count_against_the_one_disk(new_box):
    with new_box(limits={"disk_mb": 8}) as box:
        box.files.write("/workspace/big", bytes(5 * 2**20))
        with pytest.raises(DiskFull):
            box.files.write("/mnt/data/big", bytes(5 * 2**20))


@pytest.mark.on_firecracker
def test_the_work_folders_outlast_a_restart_a_pause_and_a_fork_and_are_exported(box, tmp_path):
    files = {"_root/workspace/a": "home", "/workspace/a": "workspace", "/mnt/data/in/b": "data"}
    for path, text in files.items():
        box.files.write(path, text)
    stdout_of(box, "!ln /workspace/a /workspace/second")
    box.restart()
    box.pause()
    box.export(tmp_path / "export.tar")
    box.resume()
    with box.fork()[0] as copy:
        assert {path: copy.files.read(path).decode() for path in files} == files
        assert stdout_of(copy, "!stat -c %h /workspace/second; ls").split() == ["2", "_root"]
    with tarfile.open(tmp_path / "export.tar") as archive:
        exported = {one.name: archive.extractfile(one).read().decode() for one in archive if one.isreg()}
    assert exported == {"_root/workspace/a": "home", "__root/workspace/a": "workspace", "__root/mnt/data/in/b": "data"}


def test_produced_files_from_outside_the_home_collide_with_none_from_inside(box, tmp_path):
    produced = ProducedFiles(box, 10, tmp_path)
    script = "mkdir -p workspace _root/workspace; for p in {,_root/,/}workspace/a; do printf $p > $p; done"
    produced.record(box.run(f"import subprocess; subprocess.run(['bash', '-c', {script!r}], check=True)"))
    assert {path: (str(place.relative_to(tmp_path)), place.read_text()) for path, place in produced.save()} == {
        "workspace/a": ("workspace/a", "workspace/a"),
        "_root/workspace/a": ("_root/workspace/a", "_root/workspace/a"),
        "/workspace/a": ("__root/workspace/a", "/workspace/a"),
    }


def test_a_snapshot_keeps_paths_that_are_too_long_for_one_system_call(box):
    descend = "import os\nos.chdir('/workspace')\n"
    descend += "for _ in range(40): os.makedirs(n := 'é' * 120, exist_ok=True); os.chdir(n)\n"
    making = "open('f', 'w').write('deep'); os.link('f', 'g'); os.symlink('f', 'h'); os.chmod('f', 0o200)"
    stdout_of(box, f"{descend}{making}; os.chdir('/home/user')")
    with box.fork()[0] as copy:
        looking = "print(oct(os.stat('g').st_mode)); os.chmod('g', 0o600); print(open('h').read())"
        assert stdout_of(copy, descend + looking).split() == ["0o100200", "deep"]


def test_only_bytecode_is_left_out_of_a_cells_files(box):
    box.files.write("module.py", "")
    code = "import module, os; os.mkdir('.cache')\nfor f in ('.cache/a', '__pycache__/notes'): open(f, 'w').close()"
    assert changes(box.run(code)) == [(".cache/a", "created"), ("__pycache__/notes", "created")]


def test_what_a_cell_may_not_do_to_a_file_a_client_may_not_either(any_box):
    for path in ("kept", "closed", "folder/open"):
        any_box.files.write(path, "old")
    stdout_of(any_box, "!chmod 444 kept; chmod 0 closed; chmod 555 folder")
    for refused, cause in [
        (lambda: any_box.files.write("kept", "new"), "kept' has the mode 0444"),
        (lambda: any_box.files.read("closed"), "closed' has the mode 0000"),
        (lambda: any_box.files.write("folder/new", "new"), "folder' has the mode 0555"),
        (lambda: any_box.files.delete("folder/open"), "folder' has the mode 0555"),
        (lambda: any_box.files.move("kept", "folder/kept"), "folder' has the mode 0555"),
    ]:
        with pytest.raises(InvalidRequest, match=f"Permission denied.*{cause}"):
            refused()
    any_box.files.write("folder/open", "n")
    assert [any_box.files.read(path) for path in ("kept", "folder/open")] == [b"old", b"n"]


def test_an_archive_that_meets_a_read_only_file_changes_nothing(gateway):
    with gateway.sandbox() as box, io.BytesIO() as packed:
        stdout_of(box, "!touch b; chmod 444 b")
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name in "ab":
                archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        reply = gateway.http.put(f"/v1/sandboxes/{box.id}/archives/", content=packed.getvalue())
        assert (reply.status_code, "0444" in reply.text) == (400, True)
        assert [one.path for one in box.files.list()] == ["b"]


def test_a_write_goes_through_links_as_open_does(box):
    stdout_of(box, "!echo longer > file; chmod 640 file; ln file hard; ln -s file soft; ln -s /workspace/new dangling")
    box.files.write("soft", "new", metadata={"first": "1"})
    box.files.write("hard", "newer", metadata={"second": "2"})
    box.files.write("dangling", "made")
    run = box.run("!cat file hard /workspace/new; stat -c ' %a %h' file; readlink soft")
    assert (run.stdout.split(), run.files) == (["newernewermade", "640", "2", "file"], [])
    assert box.files.stat("file").details.metadata == {"second": "2"}


def test_a_write_to_a_linked_file_that_does_not_fit_leaves_it_as_it_was(new_box):
    with new_box(limits={"disk_mb": 8}) as box:
        stdout_of(box, "!printf old > file; ln file hard")
        with pytest.raises(DiskFull):
            box.files.write("hard", bytes(5 * 2**20))
        assert box.files.read("file") == b"old"


def test_a_script_stays_executable_and_a_private_file_private_both_ways(any_box, tmp_path):
    (tmp_path / "in").mkdir()
    modes = {"run.sh": 0o755, "key": 0o600, "plain": 0o644}
    for name, mode in modes.items():
        (tmp_path / "in" / name).write_text("#!/bin/sh\necho ran\n")
        (tmp_path / "in" / name).chmod(mode)
    any_box.files.upload(tmp_path / "in")
    assert any_box.commands.run("in/run.sh").stdout == "ran\n"
    any_box.files.download("in", tmp_path / "out")
    any_box.files.download("in/run.sh", tmp_path / "alone")
    assert {one.name: stat.S_IMODE(one.stat().st_mode) for one in (tmp_path / "out").iterdir()} == modes
    assert os.access(tmp_path / "alone", os.X_OK)


def test_a_file_that_can_never_fit_is_refused_before_it_fills_the_disk(any_box, tmp_path):
    with (tmp_path / "huge").open("wb+") as huge:
        huge.truncate(2**40)
    with (tmp_path / "huge").open("rb") as huge:
        with pytest.raises(RequestTooLarge, match="larger than the sandbox's disk"):
            any_box.files.write("huge", huge)
        assert huge.tell() == 0


def test_a_download_has_the_data_that_its_links_lead_to(box, tmp_path):
    box.files.write("/mnt/data/set/rows", "rows")
    box.files.write("out/run-3", "best")
    links = {"latest": "run-3", "set": "/mnt/data/set", "self": ".", "system": "/usr", "set/back": "/home/user/out"}
    stdout_of(box, f"import os\nfor name, target in {links}.items(): os.symlink(target, 'out/' + name)")
    left_out = box.files.download("out", tmp_path)
    assert sorted(one.path for one in left_out) == ["out/self", "out/set/back", "out/system"]
    saved = {str(one.relative_to(tmp_path)): one.read_text() for one in tmp_path.rglob("*") if one.is_file()}
    assert saved == {"latest": "best", "run-3": "best", "set/rows": "rows"}
