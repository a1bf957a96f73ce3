import hashlib
import io
import os
import random
import time
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import DiskFull, FileExists, FileNotFound, InvalidRequest, RequestTooLarge, Sandbox
from firecell._models.paths import escape_name, unescape_name
from firecell._sdk.local import local_target
from support import stdout_of

pytestmark = pytest.mark.as_ordinary_user


def changes(box, code):
    run = box.run(code)
    assert run.status == "ok", run.error
    return [(change.path, change.change, change.size) for change in run.files]


@pytest.mark.parametrize("size", [0, 19_000, 100_000_000])
def test_an_upload_arrives_whole_and_comes_back_whole(any_box, size):
    data = random.Random(size).randbytes(size)
    any_box.files.write("folder/data.bin", data)
    code = "import hashlib; print(hashlib.sha256(open('folder/data.bin', 'rb').read()).hexdigest())"
    assert stdout_of(any_box, code) == hashlib.sha256(data).hexdigest()
    assert any_box.files.read("/home/user/folder/data.bin") == data


def test_any_name_is_kept_exactly(any_box):
    names = ["données 数据.csv", "a b+c%20?d#e&f", " lead ", "new\nline", "back\\slash", "-rf", "..."]
    for name in names:
        any_box.files.write(name, name)
    assert stdout_of(any_box, "import os; print(sorted(os.listdir()))") == str(sorted(names))
    assert [any_box.files.read(name).decode() for name in names] == names


def test_local_files_go_in_and_out(any_box, tmp_path):
    (tmp_path / "in.csv").write_bytes(bytes(range(256)))
    any_box.files.upload(tmp_path / "in.csv")
    any_box.files.download("in.csv", tmp_path / "out.csv")
    any_box.files.delete("in.csv")
    with pytest.raises(FileNotFound, match=r"in\.csv"):
        any_box.files.download("in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == bytes(range(256))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


def test_a_full_disk_is_an_error_and_keeps_the_old_file(where):
    with Sandbox(**where, limits={"disk_mb": 8}) as box:
        box.files.write("data", b"old" * 2_000_000)
        with pytest.raises(DiskFull):
            box.files.write("data", bytes(7_000_000))
        with pytest.raises(RequestTooLarge, match="8 MiB"):
            box.files.write("data", bytes(50_000_000))
        assert box.files.read("data") == b"old" * 2_000_000
        assert stdout_of(box, "import os; print(os.listdir())") == "['data']"


def test_an_upload_that_breaks_off_keeps_the_old_file(any_box):
    class Failing(io.BytesIO):
        def read(self, size):
            return super().read(size) or 1 / 0

    any_box.files.write("data", "old")
    with pytest.raises(ZeroDivisionError):
        any_box.files.write("data", Failing(bytes(3_000_000)))
    assert (
        stdout_of(any_box, "import os, time; time.sleep(0.5); print(os.listdir(), open('data').read())")
        == "['data'] old"
    )


@pytest.mark.parametrize(
    "path", ["../x", "a/../../x", "/tmp/../etc/passwd", "/", "", ".", "a\0b", "x" * 300, "folder/", "a/" * 1500 + "x"]
)
def test_a_bad_path_is_refused(any_box, path):
    with pytest.raises(InvalidRequest, match="path"):
        any_box.files.write(path, "x")
    with pytest.raises(InvalidRequest, match="path"):
        any_box.files.read(path)


def test_only_regular_files_are_served_and_links_stay_inside(any_box, tmp_path):
    (tmp_path / "canary").write_text("host secret")
    any_box.run(
        "import os; os.mkdir('folder'); os.mkfifo('pipe'); os.symlink('/dev/zero', 'endless')\n"
        f"os.symlink('{tmp_path}/canary', 'link'); os.symlink('/proc/self/mem', 'agent')\n"
        "open('sparse', 'w').truncate(2**40)"
    )
    for path in ("folder", "pipe", "endless", "agent"):
        with pytest.raises(InvalidRequest):
            any_box.files.read(path)
    with pytest.raises(FileNotFound):
        any_box.files.read("link")
    with pytest.raises(RequestTooLarge):
        any_box.files.read("sparse")
    with pytest.raises(InvalidRequest, match="directory"):
        any_box.files.write("folder", "x")
    with pytest.raises(InvalidRequest, match="regular"):
        any_box.files.write("agent", "x")
    with pytest.raises(FileNotFound):
        any_box.files.write("link", "replaced")
    assert (tmp_path / "canary").read_text() == "host secret"


def test_a_cell_reports_the_files_that_it_changed(box):
    for name in ("edited", "removed", "untouched", "taken back"):
        box.files.write(name, "abc")
    box.files.delete("taken back")
    code = (
        "import os; open('edited', 'w').write('xyz'); os.remove('removed'); os.system('mkdir d; echo hi > d/new.csv')"
    )
    assert changes(box, code) == [("d/new.csv", "created", 3), ("edited", "modified", 3), ("removed", "deleted", 0)]
    assert changes(box, "open('untouched').read(); open('/tmp/scratch', 'w').close()") == []
    assert box.run("open('report.xlsx', 'w').close()").files[0].mime.endswith("spreadsheetml.sheet")


def test_files_in_a_locked_folder_are_not_called_deleted(box):
    box.files.write("folder/file", "abc")
    assert changes(box, "import os; os.chmod('folder', 0)") == []
    assert changes(box, "os.chmod('folder', 0o755)") == []


def test_changes_with_very_long_paths_are_cut_and_declared(box):
    box.run("import os; os.makedirs(deep := '/'.join(['\\x01' * 250] * 13))")
    run = box.run("for n in range(1000): open(f'{deep}/{n}', 'w').close()")
    assert (run.truncated, run.state_lost, 0 < len(run.files) < 1000) == (True, False, True)


def test_a_long_list_of_changes_is_cut_and_declared(box):
    run = box.run("for n in range(1500): open(f'{n}.txt', 'w').close()")
    assert (len(run.files), run.truncated) == (1000, True)


MANY_FILES = "import os; os.mkdir('many')\nfor n in range(300): open(f'many/{n}', 'w').close()"


def test_changes_stay_true_in_a_home_that_is_watched(box):
    box.run(MANY_FILES + "\nos.makedirs('a/b'); open('a/b/f', 'w').write('1'); open('mapped', 'w').write('0' * 9000)")
    assert changes(box, "os.system('mv a z; echo more >> z/b/f')") == [("a/b/f", "deleted", 0), ("z/b/f", "created", 6)]
    box.files.move("z", "y")
    assert changes(box, "log = open('y/b/f', 'a', 1); log.write('x\\n')") == [("y/b/f", "modified", 8)]
    assert changes(box, "import numpy as np; mapped = np.memmap('mapped', mode='r+')") == []
    assert changes(box, "mapped[5000] = 1") == [("mapped", "modified", 9000)]
    assert changes(box, "log.write('y\\n'); os.chmod('y', 0)") == []
    assert changes(box, "os.chmod('y', 0o755)") == [("y/b/f", "modified", 10)]
    box.restart()
    assert changes(box, "import os; os.remove('many/5')") == [("many/5", "deleted", 0)]


@pytest.mark.parametrize("size", [9000, 2**22, 2**26])
def test_a_write_through_a_memory_map_is_reported_and_a_read_is_not(box, size):
    box.files.write("a", bytes(size))
    modified, mapping = [("a", "modified", size)], "import numpy as np; a = np.memmap('a', mode='r+')"
    assert changes(box, f"{mapping}; a[0] += 1; del a") == modified
    assert changes(box, f"{mapping}; a.sum(); del a") == []
    assert changes(box, f"{mapping}; a.sum()") == []
    for _ in range(2):
        assert changes(box, "a[-1] += 1") == modified
    assert changes(box, "del a") == []


def test_a_change_whose_path_is_too_long_to_pass_back_is_declared_once(box):
    code = "import os\nfor _ in range(40): os.mkdir(n := 'x' * 250); os.chdir(n)\nopen('f', 'w').close()"
    assert [box.run(one).truncated for one in (code, "1")] == [True, False]


def test_names_that_are_not_utf8_are_told_apart_and_fetched(any_box, tmp_path):
    names = [b"caf\xe8.csv", b"caf\xe9.csv", "caf\ufffd%E9.csv".encode(), "caf\ufffd.csv".encode()]
    run = any_box.run(f"for name in {names}: open(name, 'wb').write(name)")
    assert {change.mime for change in run.files} == {"text/csv"}
    assert sorted(any_box.files.read(change.path) for change in run.files) == names
    assert [any_box.files.read(name) for name in names] == names
    assert any_box.files.read("caf\udce9.csv") == b"caf\xe9.csv"
    any_box.files.download("", tmp_path)
    assert sorted(os.listdir(bytes(tmp_path))) == names
    any_box.files.upload(tmp_path, b"\xff")
    assert stdout_of(any_box, "import os; print(sorted(os.listdir(b'\\xff')))") == str(names)


@given(st.lists(st.binary() | st.sampled_from([b"\xef\xbf\xbd", b"%E9", b"%41", b"\xe9", b"\xc3\xa9"])).map(b"".join))
def test_any_bytes_are_spelled_as_unicode_and_back(name):
    assert unescape_name(escape_name(name).encode().decode()) == name


def test_a_folder_is_listed_in_order_with_types_and_sizes(any_box):
    any_box.files.write("a/b/data.csv", "abc")
    any_box.run(
        "import os; os.mkfifo('a/pipe'); os.symlink('/usr', 'a/link'); os.mkdir('a.b'); os.utime('a.b', (0, 1e15))"
    )
    assert [(one.path, one.type, one.size, one.mime) for one in any_box.files.list(recursive=True)] == [
        ("a", "folder", 0, None),
        ("a/b", "folder", 0, None),
        ("a/b/data.csv", "file", 3, "text/csv"),
        ("a/link", "link", 0, None),
        ("a/pipe", "other", 0, None),
        ("a.b", "folder", 0, None),
    ]
    assert [one.path for one in any_box.files.list("/home/user/a/")] == ["a/b", "a/link", "a/pipe"]
    assert abs(any_box.files.list("a/b")[0].modified_at.timestamp() - time.time()) < 600
    with pytest.raises(FileNotFound, match="absent"):
        any_box.files.list("absent")
    with pytest.raises(InvalidRequest, match="Not a directory"):
        any_box.files.list("a/b/data.csv")


def test_a_listing_of_several_pages_has_each_entry_once(any_box):
    code = "import os\nfor d in 'abc':\n os.mkdir(d)\n for n in range(1500): open(f'{d}/{n:0250}', 'w').close()"
    any_box.run(code)
    expected = [path for d in "abc" for path in (d, *(f"{d}/{n:0250}" for n in range(1500)))]
    assert [one.path for one in any_box.files.list(recursive=True)] == expected


def test_what_cannot_be_listed_is_named(box):
    box.run("import os; os.makedirs('top/locked'); os.chmod('top/locked', 0); os.symlink('/proc/self/fd', 'agent')")
    with pytest.raises(InvalidRequest, match=r"Permission denied.*top/locked"):
        box.files.list("top", recursive=True)
    with pytest.raises(InvalidRequest):
        box.files.list("agent")


def test_files_and_folders_are_moved_and_deleted(any_box):
    for name in ("a/one", "a/two", "kept/file"):
        any_box.files.write(name, name)
    any_box.run("import os; os.symlink('/home/user/kept', 'a/link')")
    any_box.files.move("a", "new/b")
    with pytest.raises(FileExists, match="new/b/two"):
        any_box.files.move("new/b/one", "new/b/two")
    with pytest.raises(FileNotFound, match="absent"):
        any_box.files.move("absent", "never/made")
    with pytest.raises(InvalidRequest, match="into itself"):
        any_box.files.move("new", "new/inner")
    with pytest.raises(InvalidRequest, match="not empty"):
        any_box.files.move("new", "kept", overwrite=True)
    any_box.files.move("new/b/one", "new/b/two", overwrite=True)
    assert any_box.files.read("new/b/two") == b"a/one"
    with pytest.raises(InvalidRequest, match="recursive"):
        any_box.files.delete("new")
    with pytest.raises(InvalidRequest, match="home"):
        any_box.files.delete(".", recursive=True)
    any_box.files.delete("new/", recursive=True)
    assert [one.path for one in any_box.files.list(recursive=True)] == ["kept", "kept/file"]
    assert changes(any_box, "1") == []


def tree(top):
    return {str(path.relative_to(top)): path.is_dir() or path.read_bytes() for path in top.rglob("*")}


def test_a_folder_goes_in_and_comes_out_the_same(any_box, tmp_path):
    (tmp_path / "in/empty/inner").mkdir(parents=True)
    for number, name in enumerate(["zero", ".hidden", "empty/é 数\n", "back\\slash", "big"]):
        (tmp_path / "in" / name).write_bytes(random.Random(number).randbytes(number * 500_000))
    any_box.files.upload(tmp_path / "in")
    assert changes(any_box, "1") == []
    assert any_box.files.download("in", tmp_path / "out/made") == []
    assert tree(tmp_path / "out/made") == tree(tmp_path / "in")


def test_a_folder_with_a_link_or_too_much_in_it_is_refused_before_anything_is_sent(new_box, tmp_path):
    (tmp_path / "file").write_bytes(bytes(600_000))
    (tmp_path / "link").symlink_to("file")
    with new_box(limits={"disk_mb": 1}) as box:
        with pytest.raises(InvalidRequest, match="link"):
            box.files.upload(tmp_path)
        (tmp_path / "link").unlink()
        (tmp_path / "more").write_bytes(bytes(600_000))
        with pytest.raises(RequestTooLarge, match="1 MiB"):
            box.files.upload(tmp_path)
        assert box.files.list() == []
        box.run("for name in 'ab': open(name, 'w').truncate(600_000)")
        with pytest.raises(RequestTooLarge, match="1 MiB"):
            box.files.download("", tmp_path / "out")


def test_a_folder_download_makes_no_link_and_writes_through_none(any_box, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "file").write_text("mine")
    any_box.run(f"import os; os.symlink('{outside}', 'way-out'); os.mkfifo('pipe'); open('file', 'w').write('theirs')")
    target.mkdir()
    (target / "file").symlink_to(outside / "file")
    assert [one.path for one in any_box.files.download(".", target)] == ["pipe", "way-out"]
    assert tree(target) == {"file": b"theirs"}
    any_box.files.write("folder/file", "theirs")
    (target / "folder").symlink_to(outside)
    with pytest.raises(InvalidRequest, match="is a link"):
        any_box.files.download(".", target)
    assert tree(outside) == {"file": b"mine"}


@pytest.mark.parametrize("name", ["..\\up", "C:up", "a/file:stream", "NUL", "a/com1.txt", ".. ", "a./b"])
def test_a_name_that_windows_would_take_for_something_else_is_refused_there(name):
    with pytest.raises(InvalidRequest, match="safely"):
        local_target(PureWindowsPath("C:/target"), name)


def test_a_download_keeps_a_private_file_private_and_names_a_bad_destination(box, tmp_path):
    box.files.write("file", "new")
    (tmp_path / "private").touch(0o600)
    box.files.download("file", tmp_path / "private")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    for destination in (tmp_path, tmp_path / "absent/file"):
        with pytest.raises(OSError, match=f"{destination}'"):
            box.files.download("file", destination)


def test_a_replaced_file_keeps_its_mode(box):
    stdout_of(box, "!touch shared && chmod 775 shared")
    box.files.write("shared", "new")
    assert stdout_of(box, "!stat -c %a shared") == "775"
