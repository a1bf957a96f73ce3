import hashlib
import io
import random

import pytest

from firecell import DiskFull, FileNotFound, InvalidRequest, RequestTooLarge, Sandbox
from support import stdout_of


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
    "path", ["../x", "a/../../x", "/etc/passwd", "", ".", "a\0b", "x" * 300, "folder/", "a/" * 1500 + "x"]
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
