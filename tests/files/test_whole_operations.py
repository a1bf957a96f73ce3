"""A file operation is done whole or changes nothing, and a folder's copy has all of its data and modes."""

import io
import stat
import tarfile
from functools import partial

import pytest

from firecell import DiskFull, FirecellError, Forbidden, InvalidRequest, RequestTooLarge, Sandbox
from support import TOKEN, Gateway
from support.hooks import ObedientHook, serving, write_config

EVERYTHING = "find ~ /tmp /workspace /var/cache/own -xdev -printf '%p %y %m %n\n' | sort"


def shell(box, script):
    result = box.commands.run(script)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def tar_of(modes):
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, mode in modes.items():
                member = tarfile.TarInfo(name)
                member.mode, member.type = mode, tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
                archive.addfile(member, io.BytesIO())
        return packed.getvalue()


def members_of(gateway, box, folder):
    reply = gateway.http.get(f"/v1/sandboxes/{box.id}/archives/{folder}")
    with tarfile.open(fileobj=io.BytesIO(reply.content)) as archive:
        return {one.name: one for one in archive}


def files_in(top):
    return sorted(str(one.relative_to(top)) for one in top.rglob("*") if one.is_file())


def test_under_hooks_no_client_changes_the_folder_of_packages_and_settings(backend, tmp_path):
    with serving(ObedientHook()) as url:
        config = write_config(tmp_path, f"[[hooks.before]]\nurl = '{url}'")
        with (
            Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway,
            Sandbox(gateway.url, TOKEN) as box,
        ):
            shell(box, "mkdir /var/cache/own; touch a /var/cache/own/a; ln -s /var/cache c; ln -s / r; ln -s c/own/n n")
            before, files = shell(box, EVERYTHING), box.files
            for own in ("/var/cache/own", "c/own", "r/var/cache/own"):
                for change, *arguments in [
                    (files.write, f"{own}/b", ""),
                    (files.write, "n", ""),
                    (files.make_folder, f"{own}/b"),
                    (files.move, "a", f"{own}/b"),
                    (files.move, f"{own}/a", "b"),
                    (files.delete, f"{own}/a"),
                    (partial(files.delete, recursive=True), own),
                ]:
                    with pytest.raises(Forbidden, match="hooks"):
                        change(*arguments)
                assert files.read(f"{own}/a") == b""
            for folder, name in [
                ("%2Fvar%2Fcache", "own/b"),
                ("%2Fvar", "cache/own/b"),
                ("", "c/own/b"),
                ("", "c/own/b/"),
            ]:
                packed = tar_of({"first": 0o644, name: 0o644})
                assert gateway.http.put(f"/v1/sandboxes/{box.id}/archives/{folder}", content=packed).status_code == 403
            assert shell(box, EVERYTHING) == before
            files.write("/var/tmp/new/b", "")
            files.move("c", "/var/tmp/new/c")
            files.delete("/tmp/new", recursive=True)
            assert files.read("/var/cache/own/a") == b""


def test_a_move_between_writable_folders_takes_no_room_and_keeps_everything(new_box):
    with new_box(limits={"disk_mb": 8}) as box:
        making = "mkdir -p m/ro; head -c 5M /dev/zero > m/big; ln m/big m/same; mkfifo m/pipe; touch m/ro/b"
        shell(box, f"cd /tmp; {making}; chmod 555 m/ro")
        listing = "find m -printf '%p %y %m %n\n' | sort"
        before = shell(box, f"cd /tmp; {listing}")
        box.files.move("/var/tmp/m", "/workspace/new/m")
        assert shell(box, f"test ! -e /tmp/m && cd /workspace/new && {listing}") == before
        with box.fork()[0] as copy:
            copy.files.move("/workspace/new/m/big", "/workspace/big")
            copy.files.delete("/workspace/big")
            copy.files.move("/workspace/new/m/same", "same")
            assert copy.files.stat("same").size == 5 * 2**20


def test_a_move_leaves_no_hard_link_between_two_writable_folders(box):
    shell(box, "mkdir -p m/ro; echo old > stays; ln stays m/ro/a; ln stays m/b; ln stays alone; chmod 555 m/ro")
    box.files.move("m", "/workspace/m")
    box.files.move("alone", "/workspace/alone")
    result = box.commands.run("echo new > stays; cd /workspace; cat m/ro/a alone; stat -c %h m/b; stat -c %a m/ro")
    assert (result.stdout.split(), [one.path for one in result.files]) == (["old", "old", "2", "555"], ["stays"])


def test_an_operation_that_fails_changes_nothing(new_box):
    with new_box(limits={"disk_mb": 8}) as box:
        making = "mkdir -p m/ro /workspace/full/x; touch m/a m/ro/b; chmod 555 m/ro"
        shell(box, f"{making}; head -c 5M /dev/zero > big; ln big same")
        before, files = shell(box, EVERYTHING), box.files
        for kind, change, *arguments in [
            (InvalidRequest, files.move, "m/ro/b", "/workspace/new/deep/b"),
            (InvalidRequest, partial(files.move, overwrite=True), "m", "/workspace/full"),
            (DiskFull, files.move, "big", "/workspace/new/big"),
            (InvalidRequest, partial(files.delete, recursive=True), "m"),
            (DiskFull, files.write, "new/deep/big", bytes(5 * 2**20)),
            (FirecellError, files.make_folder, f"new/{'n' * 300}"),
        ]:
            with pytest.raises(kind):
                change(*arguments)
            assert shell(box, EVERYTHING) == before, arguments[0]


@pytest.mark.parametrize("last", ["a/b", "a/", "there/", f"new/{'n' * 300}"])
def test_an_archive_with_a_member_that_cannot_be_made_changes_nothing(gateway, last):
    with gateway.sandbox() as box:
        box.files.write("there", "")
        reply = gateway.http.put(f"/v1/sandboxes/{box.id}/archives/", content=tar_of({"a": 0o644, last: 0o755}))
        assert (reply.status_code, [one.path for one in box.files.list()]) == (400, ["there"])


def test_links_to_one_file_count_once_against_the_disk(gateway, tmp_path):
    with gateway.sandbox(limits={"disk_mb": 8}) as box:
        shell(box, "mkdir out; cd out; head -c 3M /dev/zero > a; ln -s a best; ln -s best last")
        assert (box.files.download("out", tmp_path / "few"), files_in(tmp_path / "few")) == ([], ["a", "best", "last"])
        assert [one.size for one in members_of(gateway, box, "out").values()] == [3 * 2**20] * 3
        shell(box, "cd out; for n in $(seq 20); do ln -s a more$n; done")
        assert (len(box.files.download("out", tmp_path / "many")), files_in(tmp_path / "many")) == (22, ["a"])


def test_an_archive_that_cannot_be_finished_is_refused_before_it_begins(gateway):
    with gateway.sandbox(limits={"disk_mb": 8}) as box:
        shell(box, "mkdir big shut; truncate -s 5M a b; ln -s ../a ../b big; touch shut/a shut/b; chmod 0 shut/b")
        replies = [gateway.http.get(f"/v1/sandboxes/{box.id}/archives/{name}") for name in ("big", "shut")]
        assert [one.status_code for one in replies] == [413, 400]


@pytest.mark.parametrize("name", ["all", "z_all"])
def test_a_download_leaves_out_only_the_links_that_make_a_cycle(box, tmp_path, name):
    making = "mkdir -p out runs/1 runs/2; touch runs/summary runs/1/m; ln -s ../1/m runs/2/m; ln -s .. runs/1/up"
    shell(box, f"{making}; ln -s ../runs/1 out/latest; ln -s ../runs out/{name}; ln -s ~ /tmp/home")
    left_out = [one.path.removeprefix("/tmp/home/out/") for one in box.files.download("/tmp/home/out", tmp_path)]
    assert sorted(left_out) == sorted(["latest/up", f"{name}/1/up"])
    assert files_in(tmp_path) == sorted(["latest/m", f"{name}/1/m", f"{name}/2/m", f"{name}/summary"])


def test_links_that_multiply_a_folder_cost_a_bounded_amount(box, tmp_path):
    shell(box, "for n in $(seq 30); do mkdir -p d/$n; ln -s ../$((n+1)) d/$n/a; ln -s a d/$n/b; done; touch d/30/f")
    assert (len(box.files.download("d", tmp_path)), files_in(tmp_path)) == (60, ["30/f"])
    shell(box, "mkdir wide; cd wide; mkdir ../{1..1001}; ln -s ../{1..1001} .")
    with pytest.raises(RequestTooLarge, match="links to folders"):
        box.files.download("wide", tmp_path)


def test_copies_keep_the_modes_of_folders_and_of_what_links_lead_to(gateway, tmp_path):
    modes = {"private/": 0o700, "private/key": 0o600, "run": 0o755, "plain": 0o644}
    with gateway.sandbox() as box:
        gateway.http.put(f"/v1/sandboxes/{box.id}/archives/o", content=tar_of(dict(reversed(modes.items()))))
        shell(box, "cd o; ln -s private/key key; ln -s run script; ln -s private folder; chmod 700 .")
        modes = {name.rstrip("/"): mode for name, mode in modes.items()}
        modes |= {"key": 0o600, "script": 0o755, "folder": 0o700, "folder/key": 0o600}
        assert {name: one.mode for name, one in members_of(gateway, box, "o").items()} == modes
        box.files.download("o", top := tmp_path / "o")
        box.files.download("o/key", top / "alone")
    found = {str(one.relative_to(top)): stat.S_IMODE(one.stat().st_mode) for one in (top, *top.rglob("*"))}
    assert found == modes | {".": 0o700, "alone": 0o600}


def test_an_upload_keeps_a_folder_private(any_box, tmp_path):
    for name, mode in {"in": 0o750, "in/keys": 0o700, "in/keys/open": 0o755, "in/keys/open/empty": 0o700}.items():
        (tmp_path / name).mkdir(mode)
    (tmp_path / "in/keys/key").touch()
    any_box.files.upload(tmp_path / "in")
    assert shell(any_box, "find in -type d -printf '%m '").split() == ["750", "700", "755", "700"]
