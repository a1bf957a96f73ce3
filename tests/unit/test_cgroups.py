"""The code for cgroup v2, against folders that follow its rules. tests/emulated_host/cgroup_v2.py uses a real tree."""

import asyncio
import contextlib
import errno
import os
from pathlib import Path

import pytest

from firecell import BackendUnavailable, Limits
from firecell._backends import cgroups
from firecell._backends.cgroup_delegation import OWN_LEAF
from firecell._backends.process.meter import CgroupMeter
from firecell._models.machines import MachineSpec

SPEC = MachineSpec.of(Limits(memory_mb=300, cpus=0.5))
USER = "user.slice/user@1000.service"
FILES = {
    "": {"cgroup.procs": "", "cgroup.subtree_control": "", "cpu.stat": "usage_usec 0\nuser_usec 7\n"},
    "memory": {
        **dict.fromkeys(("memory.max", "memory.high", "memory.swap.max"), "max\n"),
        "memory.oom.group": "0",
        "memory.current": "0\n",
        "memory.events": "oom 5\noom_kill 0\noom_group_kill 9\n",
    },
    "cpu": {"cpu.max": "max 100000\n"},
}
write, mkdir = Path.write_text, Path.mkdir


class Tree:
    """A group has the files of what its parent enables, and one with processes can enable nothing."""

    def __init__(self, folder, patch):
        self.top, self.delegated, self.ours = folder / "cgroup", set(), folder / "cgroup"
        self._memberships = folder / "memberships"
        mkdir(self.top)
        self._populate(self.top, ["memory", "cpu"], is_top=True)
        patch.setattr(cgroups, "_MOUNT", self.top)
        patch.setattr(cgroups, "_MEMBERSHIPS", self._memberships)
        patch.setattr(Path, "mkdir", lambda path, **options: self._mkdir(path, **options))
        patch.setattr(Path, "write_text", lambda path, text: self._write(path, text))
        patch.setattr(os, "access", lambda path, _: Path(path).is_relative_to(self.ours))
        patch.setattr(os, "getxattr", self._getxattr)

    def live_in(self, path, controllers="+memory +cpu"):
        group = self.top
        for name in Path(path).parts:
            (group / "cgroup.subtree_control").write_text(controllers)
            (group := group / name).mkdir(exist_ok=True)
        write(group / "cgroup.procs", "41\n42\n")
        write(self._memberships, f"0::/{path}\n")
        return group

    def place(self):
        parent = cgroups.make_parent("firecell-test")
        return parent and str(next(iter(parent.folders)).parent.relative_to(self.top))

    def _populate(self, group, controllers, is_top=False):
        write(group / "cgroup.controllers", " ".join(controllers))
        for controller in ["", *([] if is_top else controllers)]:
            for name, content in FILES[controller].items():
                if not (group / name).exists():
                    write(group / name, content)

    def _mkdir(self, group, **options):
        mkdir(group, **options)
        self._populate(group, (group.parent / "cgroup.subtree_control").read_text().split())

    def _write(self, file, text):
        group = file.parent
        if not file.exists():
            raise PermissionError(errno.EACCES, "a group has no such file")
        if file.name == "cgroup.procs":
            for other in self.top.rglob(file.name):
                write(other, other.read_text().replace(f"{text}\n", ""))
            text = f"{file.read_text()}{text}\n"
        elif file.name == "cgroup.subtree_control":
            text = text.replace("+", "")
            if (group / "cgroup.procs").read_text():
                raise OSError(errno.EBUSY, "it has processes")
            if not set(text.split()) <= set((group / "cgroup.controllers").read_text().split()):
                raise FileNotFoundError(errno.ENOENT, "it lacks that controller")
            for child in filter(Path.is_dir, group.iterdir()):
                self._populate(child, text.split())
        write(file, text)

    def _getxattr(self, group, name):
        if name == "user.delegate" and group in self.delegated:
            return b"1"
        raise OSError(errno.ENODATA, "no such attribute")


@pytest.fixture
def tree(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        yield Tree(tmp_path, patch)


def test_root_makes_its_groups_at_the_top_and_moves_nobody(tree):
    own = tree.live_in("system.slice/ssh.service")
    assert (tree.place(), (own / "cgroup.procs").read_text()) == (".", "41\n42\n")


def test_a_user_makes_them_at_the_top_of_what_is_theirs(tree):
    own = tree.live_in(f"{USER}/app.slice/terminal.scope")
    tree.ours = tree.top / USER
    assert (tree.place(), (own / "cgroup.procs").read_text()) == (USER, "41\n42\n")


def test_a_login_that_was_given_nothing_gets_none(tree):
    tree.live_in("user.slice/session-1.scope")
    tree.ours = tree.top / USER
    assert (tree.place(), cgroups.soft_limits(None)) == (None, ["memory_mb", "cpus"])


@pytest.mark.parametrize("shown_by", ["mark", "owner", "container"])
def test_a_delegated_group_moves_its_processes_to_a_leaf_once(tree, shown_by):
    path = "." if shown_by == "container" else "system.slice/firecell.service"
    own = tree.live_in(path)
    if shown_by == "mark":
        tree.delegated.add(own)
    elif shown_by == "owner":
        tree.ours = own
    assert (tree.place(), (own / OWN_LEAF / "cgroup.procs").read_text()) == (path, "41\n42\n")
    tree.live_in(f"{path}/{OWN_LEAF}")
    assert cgroups.make_parent("firecell-second").folders == {own / "firecell-second"}


@pytest.mark.parametrize(("file", "limit"), [("memory.max", "4096"), ("memory.high", "4096"), ("cpu.max", "5 10")])
def test_sandboxes_never_leave_a_limit_that_was_put_on_firecell(tree, file, limit):
    own = tree.live_in("capped.slice/firecell.service")
    (own.parent / file).write_text(limit)
    assert tree.place() == "capped.slice"
    (own / file).write_text(limit)
    assert (tree.place(), (own / OWN_LEAF).exists()) == (None, False)


def test_a_sandboxs_group_gets_its_limits_and_is_found_again_by_its_paths(tree):
    tree.live_in("own")
    group = (parent := cgroups.make_parent("firecell-test")).child("box")
    group.limit(SPEC)
    names = ("memory.max", "memory.swap.max", "memory.oom.group", "cpu.max")
    assert [group.file(name).read_text() for name in names] == ["300M", "0", "0", "50000 100000"]
    again = cgroups.group_at(group.path_names())
    assert (again.join_files(), cgroups.soft_limits(parent)) == ([tree.top / "firecell-test/box/cgroup.procs"], [])


def test_without_the_cpu_controller_only_that_limit_is_soft_and_a_backend_never_becomes_softer(tree):
    tree.live_in(f"{USER}/init.scope", controllers="+memory")
    tree.ours = tree.top / USER
    group = (parent := cgroups.make_parent("firecell-test")).child("box")
    group.limit(SPEC)
    assert (cgroups.soft_limits(parent), group.file("memory.max").read_text()) == (["cpus"], "300M")
    with pytest.raises(BackendUnavailable, match="cpus"):
        cgroups.soft_limits(parent, before=[])


def test_the_meter_reads_the_counters_and_samples_a_peak_that_it_cannot_reset(tree):
    tree.live_in("own")
    group = cgroups.make_parent("firecell-test").child("box")

    async def scenario():
        with contextlib.ExitStack() as release:
            (meter := CgroupMeter(group, release)).begin()
            group.file("memory.current").write_text("9000\n")
            await asyncio.sleep(0.02)
            group.file("memory.current").write_text("100\n")
            group.file("cpu.stat").write_text("usage_usec 2500\n")
            group.file("memory.events").write_text("oom 5\noom_kill 2\noom_group_kill 9\n")
            spike = meter.end()
            meter.begin()
            return spike, meter.end(), meter.memory_kills()

    assert asyncio.run(scenario()) == ((2.5, 9000), (0, 100), 2)
