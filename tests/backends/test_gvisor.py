"""The real runsc: what is particular to the gvisor backend. The contract tests cover the rest."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from firecell import DiskFull, Limits, Sandbox, SandboxFailed
from firecell._agent.streams import open_stream
from firecell._backends import guest, host
from firecell._backends.gvisor.backend import GvisorBackend
from firecell._backends.gvisor.jail import RunscJail, _read_error
from firecell._images import erofs, gvisor
from firecell._images.store import ImageStore
from firecell._images.workspace import open_workspace
from firecell._models.machines import MachineSpec
from support import (
    IMAGE_DATA_DIR,
    WHY_NO_GVISOR,
    cgroups_of,
    firecell,
    is_running,
    link_image,
    stdout_of,
    wait_for,
    wait_for_change,
)

pytestmark = [
    pytest.mark.on_gvisor,
    pytest.mark.skipif(bool(WHY_NO_GVISOR), reason=f"gVisor cannot run here: {WHY_NO_GVISOR}"),
]

SPEC = MachineSpec.of(Limits())
BUSY = """
import os, socket, subprocess, threading, time
def count():
    while True:
        open('next', 'w').write(str(time.monotonic())); os.rename('next', 'by-thread'); time.sleep(0.1)
threading.Thread(target=count, daemon=True).start()
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
server = socket.create_server(('127.0.0.1', 0))
near, far = socket.create_connection(server.getsockname()), server.accept()[0]
near.sendall(b'unread')
squares = (n * n for n in range(2, 9))
while not os.path.exists('by-thread'): time.sleep(0.01)
"""
MOUNT_IN_JAIL = """
import os, sys
from firecell_guest._system import linux
linux.setns(os.open(sys.argv[1], os.O_RDONLY), linux.CLONE_NEWNS)
linux.mount('tmpfs', sys.argv[2], 'tmpfs', 0, 'size=20m')
"""


@pytest.fixture(scope="module")
def backend():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRECELL_DATA_DIR", str(IMAGE_DATA_DIR))
        yield "gvisor"


@pytest.fixture(scope="module")
def clones(backend):
    with Sandbox(backend=backend) as first, Sandbox(backend=backend) as second:
        yield first, second


@pytest.fixture
def own_data_dir(clones, tmp_path, monkeypatch):
    """It has the warm checkpoint that the clones started from."""
    monkeypatch.setenv("FIRECELL_DATA_DIR", str(folder := link_image(tmp_path / "data")))
    return folder


def processes_of(sandbox_id, data_dir=IMAGE_DATA_DIR):
    """runsc first, then all that is below it."""
    (root,) = data_dir.glob(f"run/*/gvisor/{sandbox_id}-*/root")
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            if process.cmdline()[:1] == ["/runsc"] and root.samefile(f"/proc/{process.pid}/root"):
                return [process, *process.children(recursive=True)]
    raise AssertionError("no runsc was found")


def with_backend(data_dir, scenario):
    async def run():
        opened = await GvisorBackend(data_dir).open()
        try:
            await scenario(opened)
        finally:
            await opened.close()

    asyncio.run(run())


async def ping(machine):
    stream, reply = await open_stream(machine, "ping")
    stream.close()
    await asyncio.sleep(0)
    return reply.error is None


def test_each_clone_starts_warm_with_an_identity_of_its_own(clones):
    expressions = [
        "random.random()",
        "np.random.rand()",
        "os.urandom(16)",
        "ssl.RAND_bytes(16)",
        "tempfile.mktemp()",
        "get_ipython().kernel.session.key",
        "open('/proc/sys/kernel/random/boot_id').read()",
        "os.uname().nodename",
    ]
    code = "import json, os, random, ssl, sys, tempfile, numpy as np\nassert 'pandas' in sys.modules\n"
    code += f"print(json.dumps({{text: str(eval(text)) for text in {expressions}}}))"
    first, second = (json.loads(stdout_of(box, code)) for box in clones)
    assert [text for text in expressions if first[text] == second[text]] == []
    assert first["os.uname().nodename"] == clones[0].id


def test_on_the_host_each_sandbox_has_a_uid_a_root_and_namespaces_of_its_own(clones):
    uids = set()
    for box in clones:
        runsc, sentry, *_ = processes = processes_of(box.id)
        uids |= {number for process in processes for number in (*process.uids(), *process.gids())}
        assert {"--platform=systrap", "--network=none"} < set(runsc.cmdline())
        assert "Seccomp:\t2" in Path(f"/proc/{sentry.pid}/status").read_text()
        assert not Path(f"/proc/{runsc.pid}/root/usr").exists()
        for namespace in ("ipc", "mnt", "net", "pid", "user"):
            assert os.readlink(f"/proc/{runsc.pid}/ns/{namespace}") != os.readlink(f"/proc/self/ns/{namespace}")
    assert (len(uids), 0 in uids) == (2, False)


def test_a_cell_has_no_root_and_no_hold_on_the_agent(clones):
    box = clones[0]
    assert stdout_of(box, "import os; print({*os.getresuid(), *os.getresgid()})") == "{1000}"
    attempts = [
        "os.setuid(0)",
        "os.kill(1, 9)",
        "os.unshare(os.CLONE_NEWUSER)",
        "open('/proc/1/mem', 'rb')",
        "open('/opt/firecell/plan.json', 'a')",
        "open('/dev/new', 'w')",
    ]
    assert [getattr(box.run(code).error, "name", code) for code in attempts] == ["PermissionError"] * len(attempts)
    # gVisor lists the agent's descriptors, its socket and the host's streams among them.
    code = """
import contextlib
opened = set()
for path in (f'/proc/1/fd/{number}' for number in os.listdir('/proc/1/fd')):
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        opened.add(os.readlink(path))
print({path for path in opened if not path.startswith(('/dev/null', '/usr/', '/opt/'))})
"""
    assert stdout_of(box, code) == "set()"
    assert box.run("open('/usr/new', 'w')").status == "error"
    assert stdout_of(box, "print([os.path.exists(path) for path in ('/dev/fuse', '/dev/net')])") == "[False, False]"


def test_usage_sees_a_spike_that_is_over_when_the_cell_ends(clones):
    calm = clones[1].run("import time").usage
    spike = clones[1].run("some = b'x' * 200_000_000; time.sleep(0.3); del some; time.sleep(0.3)").usage
    assert (spike.peak_memory_bytes - calm.peak_memory_bytes > 150_000_000, spike.cpu_ms > 0) == (True, True)


def test_threads_processes_and_connections_come_through_a_fork_a_rollback_and_a_pause(box):
    check = "child.stdin.write(b'!'); print(child.stdout.read(1), far.recv(9), next(squares))"
    stdout_of(box, BUSY)
    checkpoint = box.checkpoint()
    (copy,) = box.fork()
    with copy:
        assert [stdout_of(one, check) for one in (copy, box)] == ["b'!' b'unread' 4"] * 2
        wait_for_change(copy, "by-thread")
    box.rollback(checkpoint)
    box.pause()
    assert list(IMAGE_DATA_DIR.glob(f"run/*/gvisor/{box.id}-*")) == []
    box.resume()
    assert stdout_of(box, check) == "b'!' b'unread' 4"
    wait_for_change(box, "by-thread")


def test_a_sandbox_that_has_run_no_cell_can_be_saved(box):
    box.rollback(box.checkpoint())
    assert stdout_of(box, "print(1)") == "1"


def test_a_copy_of_a_nearly_full_sandbox_keeps_its_limits(new_box):
    with new_box(limits={"memory_mb": 200, "disk_mb": 4}) as box:
        stdout_of(box, "kept = b'x' * 120_000_000")
        (copy,) = box.fork()
        with copy:
            assert "No space left" in copy.run("open('/tmp/big', 'wb').write(kept)").error.message
            assert copy.run("import time; more = kept + b'x'; time.sleep(30)").error.name == "OutOfMemory"
            assert stdout_of(copy, "print(1)") == "1"
        assert stdout_of(box, "print(len(kept))") == "120000000"


def test_memory_that_the_agent_cannot_stop_in_time_ends_the_sandbox_and_is_named(new_box, monkeypatch):
    # The host's bound comes first, as it would for a guest that was taken over.
    monkeypatch.setattr("firecell._backends.gvisor.jail.cgroup_memory_mb", lambda limit_mb: 500)
    with new_box() as box:
        if box.info().soft_limits:
            pytest.skip("this host allows no cgroups")
        error = box.run("hoard = [b'x' * 10_000_000 for _ in range(100)]", timeout=60).error
        assert (error.name, "memory" in error.message) == ("SandboxEnded", True), error


def test_without_cgroups_the_limits_are_declared_soft_and_memory_is_still_held(own_data_dir, monkeypatch):
    monkeypatch.setattr("firecell._backends.cgroups.make_parent", lambda name: None)
    with Sandbox(backend="gvisor", limits={"memory_mb": 128, "cpus": 1}) as box:
        assert box.info().soft_limits == ["memory_mb", "cpus"]
        assert len(processes_of(box.id, own_data_dir)[1].cpu_affinity()) == 1
        run = box.run("import time; hoard = b'x' * 200_000_000; time.sleep(30)")
        assert (run.error.name, run.usage.cpu_ms > 0) == ("OutOfMemory", True)


def test_a_save_closes_open_streams_and_a_damaged_snapshot_is_refused_with_the_reason(own_data_dir):
    async def scenario(opened):
        machine = await opened.start(SPEC, "saved")
        stream, _ = await open_stream(machine, "ping")
        (folder := own_data_dir / "saved").mkdir()
        _, answered = await asyncio.gather(opened.save(machine, folder), ping(machine))
        stream.close()
        assert (answered, await ping(machine)) == (True, True)
        await machine.kill()
        size = (folder / "checkpoint.img").stat().st_size
        for name, content, reason in [
            ("checkpoint.img", bytes(size), r"(?s)cannot restore.*(header|EOF)"),
            ("pages.img", b"", "damaged.*size"),
            ("machine.json", b'{"format": 99}', "needs a later firecell"),
        ]:
            (folder / name).write_bytes(content)
            with pytest.raises(SandboxFailed, match=reason):
                await opened.restore(folder, SPEC, "refused", is_copy=True)
        assert list(own_data_dir.glob("run/*/gvisor/*")) == []

    with_backend(own_data_dir, scenario)


def test_a_full_disk_fails_the_save_and_leaves_the_sandbox_running(own_data_dir, monkeypatch):
    run_inside = RunscJail._run_inside

    async def on_a_small_disk(jail, command):
        (saved,) = jail.root.glob("saved-*")
        namespace = f"/proc/{os.getpid()}/fd/{jail.proc}/1/ns/mnt"
        subprocess.run([sys.executable, "-c", MOUNT_IN_JAIL, namespace, f"/{saved.name}"], check=True)
        await run_inside(jail, command)

    async def scenario(opened):
        machine = await opened.start(SPEC, "full")
        (folder := own_data_dir / "saved").mkdir()
        with monkeypatch.context() as patch:
            patch.setattr(RunscJail, "_run_inside", on_a_small_disk)
            with pytest.raises(DiskFull):
                await opened.save(machine, folder)
        assert (await ping(machine), list(machine.jail.root.glob("saved-*"))) == (True, [])
        await opened.save(machine, folder)
        await machine.kill()
        restored = await opened.restore(folder, SPEC, "full", is_copy=True)
        assert await restored.wake("again", SPEC, is_copy=True)
        await restored.kill()

    with_backend(own_data_dir, scenario)


def test_the_cause_of_a_failed_save_is_kept_when_runsc_prints_a_whole_object_before_it():
    async def read():
        stream = asyncio.StreamReader()
        stream.feed_data(b"error serializing " + b"0x0, " * 50_000 + b"no space left" + b"\ngoroutine 1" * 50_000)
        stream.feed_eof()
        return await _read_error(stream)

    text = asyncio.run(read())
    assert (text[:17], text[-13:], len(text) < 2100) == ("error serializing", "no space left", True)


def test_the_warm_checkpoints_key_changes_with_all_that_it_depends_on(backend, tmp_path, monkeypatch):
    def key():
        return GvisorBackend(tmp_path).cache_key(gvisor.find(tmp_path))

    (runtime := tmp_path / "gvisor").mkdir()
    shutil.copy(IMAGE_DATA_DIR / "gvisor/kit.json", runtime)
    for name in ("runsc", "root.erofs"):
        (runtime / name).touch()
    keys = [key()]
    assert key() == keys[0]
    (runtime / "gvisor-bin").mkdir()
    for name in ("runsc", "root.erofs", "gvisor-bin/gvisor_sentry"):
        (runtime / name).write_text("another")
        keys.append(key())
    for module, name, value in [(host, "cpu", lambda: {"flags": "new"}), (guest, "code_archive", lambda _: b"new")]:
        monkeypatch.setattr(module, name, value)
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_runscs_helpers_and_spec_stay_with_a_sandbox_through_an_upgrade(own_data_dir, tmp_path, monkeypatch):
    def install(text):
        (release / "gvisor-bin/helper").write_text(text)
        old, images = gvisor.find(own_data_dir), ImageStore(own_data_dir)
        assert not old.has_runsc(gvisor.chosen_runsc())
        warm = own_data_dir / "snapshots" / GvisorBackend(own_data_dir).cache_key(old)
        with open_workspace(images, lambda _: contextlib.nullcontext(), print) as workspace:
            gvisor.install(workspace, own_data_dir, gvisor.make(workspace, images.find(), old))
        new = gvisor.find(own_data_dir)
        assert new.has_runsc(gvisor.chosen_runsc())
        # runsc itself is the same, so this saves making another.
        warm.rename(warm.with_name(GvisorBackend(own_data_dir).cache_key(new)))

    def helper_of(machine):
        helper = machine.jail.root / "gvisor-bin/helper"
        return helper.read_text(), helper.stat().st_mode & 0o777, helper.parent.stat().st_mode & 0o777

    async def scenario(opened):
        install("first")
        machine = await opened.start(SPEC, "old")
        install("second")
        (folder := own_data_dir / "saved").mkdir()
        await opened.save(machine, folder)
        await machine.kill()
        monkeypatch.setattr("firecell._backends.gvisor.runsc.oci_spec", lambda _: "that of a later firecell")
        restored = await opened.restore(folder, SPEC, "old", is_copy=False)
        assert helper_of(restored) == ("first", 0o555, 0o755)
        await restored.kill()
        (folder / "shared/gvisor-bin/helper").unlink()
        with pytest.raises(SandboxFailed, match="damaged"):
            await opened.restore(folder, SPEC, "old", is_copy=False)

    shutil.copytree(own_data_dir / "gvisor", release := tmp_path / "release", copy_function=os.link)
    (release / "gvisor-bin").mkdir(exist_ok=True)
    (tmp_path / "runsc").symlink_to(release / "runsc")
    monkeypatch.setenv("FIRECELL_RUNSC", str(tmp_path / "runsc"))
    with_backend(own_data_dir, scenario)


def test_reading_the_whole_root_finds_just_the_folders_that_are_not_as_packed(own_data_dir, monkeypatch):
    sizes = erofs.folder_sizes(own_data_dir / "gvisor/root.erofs")
    assert (len(sizes) > 1000, b"/root" in sizes) == (True, True)
    monkeypatch.setattr(erofs, "folder_sizes", lambda _: sizes | {b"/etc": sizes[b"/etc"] + 1, b"/absent": 0})
    with pytest.raises(SandboxFailed, match=r"(?s)misreads 2 of the folders.*'/etc' '/absent'"):
        with_backend(own_data_dir, lambda opened: opened.check_root(None))
    assert list(own_data_dir.glob("run/*/gvisor/*")) == []


def test_a_runsc_that_fails_the_self_test_leaves_the_earlier_one_in_use(own_data_dir, tmp_path):
    earlier = gvisor.find(own_data_dir)
    stamp = earlier.stamp()
    (broken := tmp_path / "runsc").write_text("#!/bin/sh\necho 'runsc version release-20250101.0'\n")
    broken.chmod(0o755)
    build = ["image", "build", "--backend=gvisor", f"--data-dir={own_data_dir}"]
    done = firecell(*build, cwd=tmp_path, env={"FIRECELL_RUNSC": str(broken)})
    assert (done.returncode, earlier.stamp()) == (3, stamp)
    assert "runsc release-20250101.0 failed the self-test" in done.stderr
    assert f"runsc {earlier.manifest.runsc_version} stays in use" in done.stderr


def test_a_damaged_warm_checkpoint_is_made_again(own_data_dir):
    key = GvisorBackend(own_data_dir).cache_key(gvisor.find(own_data_dir))
    (state := own_data_dir / "snapshots" / key / "checkpoint.img").unlink()
    state.write_text("damaged")
    code = "import os; print(os.path.exists('/opt/python'))"
    done = firecell("run", "-c", code, cwd=own_data_dir, env={"FIRECELL_BACKEND": "gvisor"})
    assert (done.stdout.strip(), state.stat().st_size > 1000) == ("True", True), done.stderr


def test_a_killed_owner_leaves_nothing(own_data_dir):
    program = "import firecell; box = firecell.Sandbox(backend='gvisor'); print('ready', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        assert owner.stdout.readline() == "ready\n"
        processes = psutil.Process(owner.pid).children(recursive=True)
        groups = cgroups_of(processes)
        assert "runsc" in [process.name() for process in processes]
        owner.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, processes)))
    assert (list((own_data_dir / "run").iterdir()), [group for group in groups if group.parent.exists()]) == ([], [])
    assert str(own_data_dir) not in Path("/proc/self/mountinfo").read_text()


def test_auto_and_doctor_take_gvisor_once_it_is_set_up_and_never_fall_back(own_data_dir):
    (own_data_dir / "auto.json").write_text('{"format": 1, "backend": "gvisor"}')
    report = json.loads(firecell("doctor", "--json", cwd=own_data_dir).stdout)
    assert report["auto"] == "gvisor"
    assert "gvisor: runsc " in firecell("image", "list", cwd=own_data_dir).stdout
    shutil.rmtree(own_data_dir / "gvisor")
    done = firecell("run", "-c", "print('it ran')", cwd=own_data_dir)
    assert (done.returncode, "it ran" in done.stdout, "auto runs nothing" in done.stderr) == (3, False, True)


def test_a_file_may_be_larger_than_the_hosts_cgroup_and_disks_of_all_sizes_share_a_snapshot(own_data_dir):
    with Sandbox(backend="gvisor", limits={"memory_mb": 128, "disk_mb": 901}) as box:
        run = box.run("!dd if=/dev/zero of=big bs=1M count=1000 status=none")
        assert (run.limits_hit, box.files.stat("big").size) == ({"disk_mb": 901}, 901 * 2**20)
        with pytest.raises(DiskFull, match="or /dev/shm is"):
            box.files.move("big", "/dev/shm/big")
    snapshots = set(own_data_dir.glob("snapshots/*"))
    with Sandbox(backend="gvisor", limits={"memory_mb": 128, "disk_mb": 65}) as box:
        assert stdout_of(box, "import shutil; print(shutil.disk_usage('.').total / 2**20)") == "65.0"
    assert set(own_data_dir.glob("snapshots/*")) == snapshots


def test_a_sandbox_can_be_saved_while_sudo_is_starting(new_box):
    with new_box(root=True) as box:
        box.commands.start("for _ in 1 2 3; do while :; do sudo true; done & done; wait")
        assert [box.run("1", atomic=True).error for _ in range(5)] == [None] * 5


def test_a_sparse_file_far_above_the_disks_size_comes_through_snapshots(new_box):
    with new_box(limits={"disk_mb": 8}) as box:
        stdout_of(box, "!truncate -s 100M sparse; seq 5000 1<>sparse; echo end >> sparse")
        before = stdout_of(box, "!cksum sparse")
        box.checkpoint()
        box.pause(keep_memory=False)
        assert stdout_of(box, "!cksum sparse") == before
