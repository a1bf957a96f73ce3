"""The agent's change tracker, on a real folder with real inotify, against a full scan."""

import asyncio
import contextlib
import errno
import os
import random
import shutil
import stat
from pathlib import Path

import pytest

from firecell_guest._agent.files import change_hints, changes
from firecell_guest._agent.files.changes import ChangeReporter
from firecell_guest._system import linux


def full_scan(home):
    found = {}
    for folder, _, names in os.walk(home):
        for path in (Path(folder, name) for name in names):
            if stat.S_ISREG((status := path.lstat()).st_mode):
                found[str(path.relative_to(home))] = (path.read_bytes(), status.st_ino)
    return found


def listed(report):
    assert not report["truncated"]
    return {one["path"]: (one["change"], one["size"]) for one in report["files"]}


def tracked(home, scenario):
    async def run():
        tracker = ChangeReporter(str(home))
        try:
            await scenario(tracker)
        finally:
            if used := tracker._trackers[""]._watcher:
                asyncio.get_running_loop().remove_reader(used._queue._descriptor)
                os.close(used._queue._descriptor)

    asyncio.run(run())


def refuse(code):
    def refusing(*_):
        raise OSError(code, os.strerror(code))

    return refusing


@pytest.fixture(params=["small", "watched", "no instance", "few watches", "lost track"])
def regime(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(changes, "MAX_UNWATCHED_ENTRIES", 0)
    if request.param == "no instance":
        monkeypatch.setattr(linux, "inotify_init", refuse(errno.EMFILE))
    if request.param == "few watches":
        add, luck = linux.inotify_add_watch, random.Random(0)
        monkeypatch.setattr(
            linux, "inotify_add_watch", lambda *given: (add if luck.random() < 0.6 else refuse(errno.ENOSPC))(*given)
        )
    if request.param == "lost track":
        monkeypatch.setattr(change_hints, "_MAX_HINTS", 2)


def meddle(home, luck, written):
    """One random operation. `written` gets the inode of each file that it creates, or whose names it changes."""

    def any_path():
        return home.joinpath(*luck.choices(["a", "b", "c", ".cache"], [3, 3, 3, 1], k=luck.randint(1, 3)))

    def may_go(path):
        """The one gap: a hard link that is made, written through and removed between two looks."""
        return path.is_dir() or path.lstat().st_nlink == 1 or path.lstat().st_ino not in written

    present = sorted(home.rglob("*")) or [home / "a"]
    old, new = luck.choice(present), any_path()
    with contextlib.suppress(OSError):
        match luck.choice(["create", "create", "append", "append", "remove", "move", "move", "link", "symlink"]):
            case "create":
                new.parent.mkdir(parents=True, exist_ok=True)
                new.write_bytes(luck.randbytes(8))
                written.add(new.stat().st_ino)
            case "append" if old.is_file():
                with old.open("ab") as file:
                    file.write(b"x")
            case "remove" if old.is_dir() and not old.is_symlink():
                if all(map(may_go, old.rglob("*"))):
                    written.update(one.lstat().st_ino for one in old.rglob("*"))
                    shutil.rmtree(old)
            case "remove" if may_go(old):
                written.add(old.lstat().st_ino)
                old.unlink()
            case "move" if not new.is_file() or may_go(new):
                written.add(old.lstat().st_ino)
                written.add(new.is_file() and new.lstat().st_ino)
                old.rename(new)
            case "link":
                written.add(old.lstat().st_ino)
                new.hardlink_to(old)
            case "symlink":
                new.symlink_to(old)


@pytest.mark.parametrize("seed", range(4))
def test_the_changes_are_those_that_a_full_scan_finds(tmp_path, regime, seed):
    async def scenario(tracker):
        luck, before = random.Random(seed), {}
        for _ in range(60):
            written = set()
            for _ in range(luck.randint(0, 6)):
                meddle(tmp_path, luck, written)
            after, reported = full_scan(tmp_path), listed(await tracker.report())
            expected = dict.fromkeys(before.keys() - after.keys(), ("deleted", 0)) | {
                path: ("modified" if path in before else "created", len(content))
                for path, (content, inode) in after.items()
                if before.get(path) != (content, inode)
            }
            assert expected.items() <= reported.items()
            # A file that was moved away and back, or linked and unlinked, has a new ctime, and may be called modified.
            for path in reported.keys() - expected.keys():
                assert (reported[path][0], after[path][1] in written) == ("modified", True)
            before = after

    tracked(tmp_path, scenario)


def test_the_clients_own_changes_are_left_out_and_a_cells_are_not(tmp_path, regime):
    async def scenario(tracker):
        await tracker.report()
        (tmp_path / "new/deep").mkdir(parents=True)
        for name in ("new/deep/uploaded", "new/deep/made", "new/uploaded-not"):
            (tmp_path / name).write_text("x")
        await tracker.ignore_client_changes([f"{tmp_path}/new/deep/uploaded", f"{tmp_path}/new/uploaded"])
        assert sorted(listed(await tracker.report())) == ["new/deep/made", "new/uploaded-not"]
        (tmp_path / "new").rename(tmp_path / "moved")
        await tracker.ignore_client_changes([f"{tmp_path}/new", f"{tmp_path}/moved"])
        (tmp_path / "moved/deep/made").write_text("later")
        assert listed(await tracker.report()) == {"moved/deep/made": ("modified", 5)}

    tracked(tmp_path, scenario)


def test_a_write_through_one_link_is_reported_under_every_name(tmp_path, regime):
    async def scenario(tracker):
        (tmp_path / ".cache").mkdir()
        (tmp_path / "first").write_text("x")
        await tracker.report()
        (tmp_path / "second").hardlink_to(tmp_path / "first")
        (tmp_path / ".cache/third").hardlink_to(tmp_path / "first")
        assert listed(await tracker.report()) == dict.fromkeys(["second", ".cache/third"], ("created", 1))
        (tmp_path / ".cache/third").write_text("xy")
        (tmp_path / ".cache/third").unlink()
        assert listed(await tracker.report()) == dict.fromkeys(["first", "second"], ("modified", 2)) | {
            ".cache/third": ("deleted", 0)
        }

    tracked(tmp_path, scenario)


def test_nothing_is_missed_when_the_kernels_queue_overflows(tmp_path, monkeypatch):
    async def scenario(tracker):
        with (tmp_path / "a").open("wb", 0) as first, (tmp_path / "b").open("wb", 0) as second:
            await tracker.report()
            for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
                os.pwrite(first.fileno(), b"x", 0)
                os.pwrite(second.fileno(), b"x", 0)
        (tmp_path / "unheard").mkdir()
        (tmp_path / "unheard/file").touch()
        assert sorted(listed(await tracker.report())) == ["a", "b", "unheard/file"]
        (tmp_path / "unheard/file").write_text("watched by now")
        assert list(listed(await tracker.report())) == ["unheard/file"]

    monkeypatch.setattr(changes, "MAX_UNWATCHED_ENTRIES", 0)
    tracked(tmp_path, scenario)


def test_files_that_were_left_alone_are_not_looked_at(tmp_path, monkeypatch):
    async def scenario(tracker):
        assert len(listed(await tracker.report())) == 600
        lstat, looked_at = os.lstat, []
        monkeypatch.setattr(os, "lstat", lambda path: looked_at.append(path) or lstat(path))
        (tmp_path / "data/7").write_text("x")
        os.utime(tmp_path / "data")
        assert listed(await tracker.report()) == {"data/7": ("modified", 1)}
        assert await tracker.report() == {"files": [], "truncated": False}
        monkeypatch.undo()
        assert looked_at == [f"{tmp_path}/data/7"]

    (tmp_path / "data").mkdir()
    for number in range(600):
        (tmp_path / f"data/{number}").touch()
    tracked(tmp_path, scenario)
