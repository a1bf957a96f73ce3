"""The real jailer and Firecracker, on KVM. Without one, tests/emulated_host/run.py runs this file."""

import contextlib
import errno
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from firecell import DiskFull, FirecellError, Limits, Sandbox, SandboxFailed
from firecell._agent import clock
from firecell._backends.firecracker import jailer, saving, vm, working_set
from firecell._backends.firecracker.hardware import SNAPSHOT_FILES, Hardware, snapshot_key
from firecell._backends.firecracker.release import SETTING, Releases
from firecell._backends.snapshot_cache import SnapshotCache
from firecell._images.store import ImageStore
from firecell._models.machines import MachineSpec
from support import (
    IMAGE_DATA_DIR,
    REPOSITORY,
    TOKEN,
    WHY_NO_MICROVM,
    Gateway,
    cgroups_of,
    file_exists,
    firecell,
    is_running,
    link_image,
    only_result,
    stdout_of,
    wait_for,
)
from support.firecrackers import another_firecracker, runs_the_usual_release, write_scripts

pytestmark = [
    pytest.mark.on_firecracker,
    pytest.mark.skipif(bool(WHY_NO_MICROVM), reason=f"microVMs cannot run here: {WHY_NO_MICROVM}"),
]


def microvm(**limits):
    return Sandbox(backend="firecracker", limits=limits)


def vmms_of(sandbox_id, owner=None):
    """A spare has no sandbox."""
    for process in psutil.Process(owner).children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            name = Path(f"/proc/{process.pid}/root/sandbox")
            is_vmm = process.name() == "firecracker" and is_running(process)
            if is_vmm and (name.read_text() if name.exists() else None) == sandbox_id:
                yield process


def vmm_of(box, owner=None):
    (vmm,) = vmms_of(box.id, owner)
    return vmm


def listening_spare():
    """A spare enters its cgroup once it listens."""
    (spare,) = wait_for(lambda: [one for one in vmms_of(None) if cgroups_of([one])])
    return spare


def quota_of(vmm):
    files = [group / name for group in cgroups_of([vmm]) for name in ("cpu.max", "cpu.cfs_quota_us")]
    (quota,) = filter(Path.exists, files)
    return int(quota.read_text().split()[0])


def run_folders():
    return set((IMAGE_DATA_DIR / "run").glob("*"))


@pytest.fixture(scope="module")
def clones():
    with microvm() as first, microvm() as second:
        yield first, second


@pytest.fixture
def clone(clones):
    return clones[0]


def test_both_clones_map_one_snapshot_and_cannot_write_to_it(clones):
    mappings = set()
    for box in clones:
        lines = Path(f"/proc/{vmm_of(box).pid}/maps").read_text().splitlines()
        mappings |= {(fields[1], int(fields[4])) for fields in map(str.split, lines) if fields[-1].endswith("/memory")}
    ((access, inode),) = mappings
    (memory,) = (file for file in IMAGE_DATA_DIR.glob("snapshots/*/memory") if file.stat().st_ino == inode)
    assert (access, memory.stat().st_uid, memory.stat().st_mode & 0o222) == ("rw-p", 0, 0)


def test_each_clone_starts_new_and_warm(clones):
    for box in clones:
        run = box.run(
            "import os, sys; print('pandas' in sys.modules, os.listdir(), get_ipython().run_line_magic('who_ls', ''))"
        )
        assert (run.execution_count, run.stdout) == (1, "True [] ['os', 'sys']\n")
        assert (box.info().backend, box.info().soft_limits) == ("firecracker", [])


def test_each_clone_returns_its_own_table_and_chart(clones):
    for value, box in enumerate(clones):
        code = f"import pandas as pd; sales = pd.DataFrame({{'region': ['North'], 'eur': [{value}.5]}}); sales"
        assert only_result(box, code).table.rows == [["North", value + 0.5]]
    for value, box in enumerate(clones):
        result = only_result(box, "sales.plot.bar(x='region', y='eur');")
        (bars,) = result.chart.axes[0].series
        assert (bars.type, bars.x, bars.y) == ("bar", ["North"], [value + 0.5])
        assert result.mime["image/png"].startswith("iVBORw0KGgo")


@pytest.mark.lengthy
def test_the_recorded_working_set_covers_a_first_table(clones):
    with microvm() as box:
        only_result(box, "import pandas as pd; sales = pd.DataFrame({'eur': [1.5, 2.5]}); sales")
        pid = vmm_of(box).pid
        mapped, written = working_set.touched_by(pid, Path(f"/proc/{pid}/root/memory"))
        (memory,) = (
            one for one in IMAGE_DATA_DIR.glob("snapshots/*/memory") if one.samefile(f"/proc/{pid}/root/memory")
        )
    recorded = {page for pages in working_set.recorded(memory) for page in pages}
    assert 1000 < len(written) < len(mapped)
    assert len(mapped & recorded) > 0.8 * len(mapped)
    assert len(recorded) * working_set.PAGE_BYTES < memory.stat().st_size / 4


def test_a_spare_vmm_serves_the_next_sandbox_and_a_dead_one_is_passed_over(clones):
    spare = listening_spare()
    # The backend may have yet to see it listen.
    stdout_of(clones[0], "pass")
    with microvm(cpus=2) as box:
        assert (vmm_of(box), stdout_of(box, "print(1)")) == (spare, "1")
        assert (quota_of(spare), spare.rlimit(psutil.RLIMIT_FSIZE)[1] > 0) == (200_000, True)
    (dead := listening_spare()).kill()
    wait_for(lambda: not is_running(dead))
    with microvm() as box:
        assert stdout_of(box, "print(2)") == "2"
    assert listening_spare() not in (spare, dead)


def test_clones_share_no_files_or_variables(clones):
    paths = ["mine", "/tmp/mine", "/dev/shm/mine", "/var/cache/mine"]
    run = clones[0].run(f"mine = 1\nfor path in {paths}: open(path, 'w').close()")
    assert [(change.path, change.change) for change in run.files] == [("mine", "created")]
    code = f"import os; print('mine' in globals(), [os.path.exists(path) for path in {paths}])"
    assert [stdout_of(box, code) for box in clones] == [f"{seen} {[seen] * 4}" for seen in (True, False)]


def test_clones_differ_in_randomness_keys_and_identity(clones):
    expressions = [
        "random.random()",
        "np.random.rand()",
        "np.random.default_rng().random()",
        "list(pd.DataFrame(index=range(999)).sample(9).index)",
        "uuid.uuid4()",
        "os.urandom(16)",
        "ssl.RAND_bytes(16)",
        "tempfile.mktemp()",
        "get_ipython().kernel.session.key",
        "get_ipython().kernel.session.session",
        "open('/proc/sys/kernel/random/boot_id').read()",
        "os.uname().nodename",
    ]
    code = "import json, os, random, ssl, tempfile, uuid, numpy as np, pandas as pd\n"
    code += f"print(json.dumps({{text: str(eval(text)) for text in {expressions}}}))"
    first, second = (json.loads(stdout_of(box, code)) for box in clones)
    assert [text for text in expressions if first[text] == second[text]] == []
    assert first["os.uname().nodename"] == clones[0].id


def test_the_clock_is_the_hosts_and_not_the_snapshots(monkeypatch):
    # Some releases of KVM move a restored clock on by themselves, so the host pretends that a day has passed.
    day_s = 86_400
    tomorrow = types.SimpleNamespace(time_ns=lambda: time.time_ns() + day_s * 10**9, monotonic=time.monotonic)
    monkeypatch.setattr(vm, "time", tomorrow)
    with microvm() as box:
        before = time.time()
        inside = float(stdout_of(box, "import time; print(time.time())")) - day_s
        assert before - 1 < inside < time.time() + 1
    monkeypatch.setattr(clock, "INTERVAL_S", 0.2)
    with microvm() as box:
        wait_for(lambda: abs(float(stdout_of(box, "import time; print(time.time())")) - time.time()) < 60)


def test_a_jailer_that_fails_costs_no_snapshot(clones, monkeypatch):
    def snapshot_files():
        return {file.stat().st_ino for file in IMAGE_DATA_DIR.glob("snapshots/*/memory")}

    before = snapshot_files()
    (spare := listening_spare()).kill()
    wait_for(lambda: not is_running(spare))
    monkeypatch.setattr(jailer, "unprivileged_uid", lambda: "nobody")
    with pytest.raises(SandboxFailed, match=r"(?s)did not start.*nobody"):
        microvm()
    assert snapshot_files() == before


def test_a_release_that_fails_the_self_test_leaves_the_earlier_one_in_use(tmp_path):
    releases = Releases(data_dir := link_image(tmp_path / "data"))
    earlier = releases.current()
    broken = {SETTING: str(write_scripts(tmp_path / "broken", "1.99.0"))}
    done = firecell("image", "build", f"--data-dir={data_dir}", cwd=tmp_path, env=broken)
    assert (done.returncode, releases.current()) == (3, earlier)
    assert "Firecracker 1.99.0 failed the self-test (warm snapshot)" in done.stderr
    assert f"Firecracker {earlier.version} stays in use" in done.stderr


def test_each_vmm_is_jailed_under_a_uid_of_its_own(clones):
    uids = set()
    for box in clones:
        vmm = vmm_of(box)
        uids |= {*vmm.uids(), *vmm.gids()}
        status = dict(line.split(":\t") for line in Path(f"/proc/{vmm.pid}/status").read_text().splitlines())
        assert (int(status["CapEff"], 16), status["Seccomp"], vmm.environ()) == (0, "2", {})
        assert not Path(f"/proc/{vmm.pid}/root/etc").exists()
        for namespace in ("mnt", "net", "pid"):
            assert os.readlink(f"/proc/{vmm.pid}/ns/{namespace}") != os.readlink(f"/proc/self/ns/{namespace}")
    assert (len(uids), 0 in uids) == (2, False)


def test_a_cell_has_no_root_no_network_and_no_hold_on_the_agent(clone):
    code = "import os, psutil, socket; print(os.getresuid(), psutil.pids() == [os.getpid()], socket.if_nameindex())"
    assert stdout_of(clone, code) == "(1000, 1000, 1000) True [(1, 'lo')]"
    attempts = [
        "os.setuid(0)",
        "os.kill(1, 9)",
        "os.unshare(os.CLONE_NEWUSER)",
        "open('/dev/vda', 'rb')",
        "open('/sys/fs/cgroup/sandbox/memory.max', 'w')",
        "open('/opt/firecell/plan.json', 'a')",
    ]
    assert [clone.run(code).error.name for code in attempts] == ["PermissionError"] * len(attempts)
    assert "Seccomp:\t2" in stdout_of(clone, "print(open('/proc/self/status').read())")
    assert "Read-only" in clone.run("open('/usr/new', 'w')").error.message
    clone.run("os.symlink('/dev/vda', 'drive')")
    with pytest.raises(FirecellError, match="Permission denied"):
        clone.files.read("drive")


def test_files_cross_vsock_whole(clone):
    content = random.Random(0).randbytes(3_000_000)
    clone.files.write("données/big.bin", content)
    code = "import hashlib; print(hashlib.sha256(open('données/big.bin', 'rb').read()).hexdigest())"
    assert stdout_of(clone, code) == hashlib.sha256(content).hexdigest()
    assert clone.files.read("données/big.bin") == content


def test_a_large_result_crosses_vsock_whole(clone):
    code = "import random; display({'text/html': random.Random(0).randbytes(1_000_000).hex()}, raw=True)"
    assert only_result(clone, code).mime["text/html"] == random.Random(0).randbytes(1_000_000).hex()


def test_libraries_that_need_avx_run(clone):
    code = "import duckdb; print(duckdb.sql('from range(9)').pl()['range'].sum())"
    assert stdout_of(clone, code) == "36"


def test_the_image_has_glyphs_for_other_scripts(clone):
    run = clone.run("import matplotlib.pyplot as plt; plt.title('销售 مبيعات बिक्री');")
    assert (run.results[0].chart.axes[0].title, "missing from font" in run.stderr) == ("销售 مبيعات बिक्री", False)


def test_a_timeout_keeps_the_variables_and_a_crash_keeps_the_files(clone):
    clone.run("x = 1; open('kept', 'w').write('file')")
    run = clone.run("while True: pass", timeout=0.3)
    assert (run.status, run.state_lost, stdout_of(clone, "print(x)")) == ("timeout", False, "1")
    assert run.usage.cpu_ms > 0
    run = clone.run("import os; os.kill(os.getpid(), 9)")
    assert (run.status, run.error.name) == ("died", "KernelDied")
    assert stdout_of(clone, "print(open('kept').read(), 'x' in globals())") == "file False"


def test_limits_on_disk_processes_and_cpu_hold():
    code = """
import os, subprocess
children = []
try:
    while len(children) < 50:
        children.append(subprocess.Popen(['sleep', '100']))
except BlockingIOError:
    print(len(children))
"""
    with microvm(disk_mb=1, processes=10, cpus=0.9, open_files=200) as box:
        assert 5 <= int(stdout_of(box, code)) <= 10
        assert "No space left" in box.run("open('/tmp/big', 'wb').write(bytes(2_000_000))").error.message
        run = box.run("import resource; print(*resource.getrlimit(resource.RLIMIT_NOFILE))")
        assert (run.stdout, run.limits_hit["disk_mb"], run.limits_hit["processes"]) == ("200 200\n", 1, 10)
        with pytest.raises(DiskFull):
            box.files.write("more", bytes(100_000))
        groups = cgroups_of([vmm_of(box)])
        assert quota_of(vmm_of(box)) == 90_000
    assert not any(map(Path.exists, groups))


@pytest.mark.lengthy
def test_a_damaged_snapshot_is_made_again_and_its_memory_limit_holds():
    hardware = Hardware.of(MachineSpec.of(Limits(memory_mb=130)))
    image = ImageStore(IMAGE_DATA_DIR).find()
    key = snapshot_key(Releases(IMAGE_DATA_DIR).in_use().digest(), image, hardware, hardware.code_drive())
    store = SnapshotCache(IMAGE_DATA_DIR, SNAPSHOT_FILES)
    store.remove(key)
    (IMAGE_DATA_DIR / "snapshots" / key).mkdir()
    for file in store.find(key).values():
        file.write_text("damaged")
    with microvm(memory_mb=130) as box:
        assert store.find(key)["memory"].stat().st_size == hardware.ram_mb * 2**20
        assert box.run("some = b'x' * 30_000_000").usage.peak_memory_bytes > 30_000_000
        run = box.run("hoard = [b'x' * 10_000_000 for _ in range(20)]")
        assert (run.status, run.error.name) == ("died", "OutOfMemory")
        assert stdout_of(box, "print(1)") == "1"


def test_fork_rollback_and_two_pauses_carry_the_whole_machine():
    start = """
import hashlib, os, random, subprocess, threading
noise, lock, child = os.urandom(5_000_000), threading.Lock(), subprocess.Popen(['sleep', '1000'])
open('file', 'wb').write(noise[:99])
"""
    look = "print(hashlib.sha256(noise + open('file', 'rb').read()).hexdigest(), child.poll(), lock.locked())"
    draw = "print(random.random(), os.urandom(8).hex(), os.uname().nodename, get_ipython().kernel.session.key)"
    with microvm(memory_mb=130) as box:
        stdout_of(box, start)
        first, checkpoint = stdout_of(box, look), box.checkpoint()
        with box.fork()[0] as copy:
            assert stdout_of(copy, look) == first
            assert set(stdout_of(copy, draw).split()).isdisjoint(stdout_of(box, draw).split())
        for _ in range(2):
            stdout_of(box, "noise = os.urandom(5_000_000); open('file', 'ab').write(b'.')")
            later, vmm = stdout_of(box, look), vmm_of(box)
            box.pause()
            assert not is_running(vmm)
            assert stdout_of(box, look) == later != first
        assert box.run("lock.acquire(); child.kill(); os.kill(os.getpid(), 9)", atomic=True).rolled_back
        assert stdout_of(box, look) == later
        box.rollback(checkpoint)
        before = time.time()
        assert before - 1 < float(stdout_of(box, "import time; print(time.time())")) < time.time() + 1
        assert stdout_of(box, look) == first


@pytest.mark.lengthy
def test_a_snapshot_that_is_lost_or_taken_while_printing_spoils_no_later_one(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    chatter = """
import threading, time
stop = threading.Event()
def chat():
    while not stop.wait(0.05): print('chatter', flush=True)
(thread := threading.Thread(target=chat)).start()
"""
    with microvm(memory_mb=130) as box:
        stdout_of(box, f"{chatter}numbers = list(range(100_000))")
        # By then Firecracker has written the changed pages, and forgotten which they were.
        with monkeypatch.context() as patch:
            patch.setattr(saving._JailedFile, "keep_as", fail)
            with pytest.raises(DiskFull):
                box.checkpoint()
        for _ in range(2):
            box.pause()
            box.resume()
        assert stdout_of(box, "print(thread.is_alive()); stop.set(); thread.join()").count("True") == 1
        assert stdout_of(box, "for n in range(200): print(numbers[-n])").split()[1:] == [
            str(100_000 - n) for n in range(1, 200)
        ]


def test_a_dead_vmm_ends_its_cell_and_a_stopped_gateway_leaves_nothing(tmp_path):
    with Gateway(tmp_path, "--backend=firecracker", "--pool=1") as gateway, ThreadPoolExecutor() as threads:
        box = gateway.sandbox()
        running = threads.submit(box.run, "import time; open('started', 'w').close(); time.sleep(100)")
        wait_for(lambda: file_exists(box, "started"))
        vmm_of(box, gateway.process.pid).kill()
        assert (running.result().status, running.result().error.name) == ("died", "SandboxEnded")
        assert "its microVM was killed on the host" in running.result().error.message
        wait_for(lambda: gateway.http.get("/healthz").json()["pool"] == 1)
        processes = gateway.descendants()
        assert "firecracker" in [process.name() for process in processes]
    assert (any(map(is_running, processes)), list(gateway.data_dir.glob("run/*"))) == (False, [])


def test_a_microvm_outlives_a_killed_gateway_and_an_upgrade_and_says_why_it_dies(tmp_path):
    with Gateway(tmp_path, "--backend=firecracker", "--pool=0") as first:
        box = first.sandbox(limits={"memory_mb": 130, "cpus": 1})
        stdout_of(box, "numbers = (n for n in range(9)); next(numbers)")
        vmm = vmm_of(box, first.process.pid)
        first.process.kill()
    # As on another host, which has never had the first release.
    for kept in first.data_dir.glob("firecracker/*/"):
        shutil.rmtree(kept)
    with Gateway(tmp_path, "--backend=firecracker", "--pool=0", env=another_firecracker(tmp_path / "new")) as second:
        with Sandbox.connect(box.id, second.url, TOKEN) as found:
            assert (stdout_of(found, "print(next(numbers))"), is_running(vmm)) == ("1", True)
            found.pause()
            assert (stdout_of(found, "print(next(numbers))"), is_running(vmm)) == ("2", False)
        vmm = vmm_of(box, second.process.pid)
        assert runs_the_usual_release(vmm)
        vmm.send_signal(signal.SIGBUS)
        wait_for(lambda: "ended: Firecracker stopped on signal 7" in second.log.read_text())
        assert "after intercepting signal 7" in second.http.get(f"/v1/sandboxes/{box.id}").text
    wait_for(lambda: not list(second.data_dir.glob("run/*")))


@pytest.mark.lengthy
def test_data_sources_are_shared_read_only_drives_that_outlast_a_pause(tmp_path, monkeypatch):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "early").write_text(name)
        (tmp_path / name / "late").write_text(name * 10**6)
    (tmp_path / "f.toml").write_text('data = [{name = "one", path = "one"}, {name = "two", path = "two"}]')
    monkeypatch.setenv("FIRECELL_CONFIG", str(tmp_path / "f.toml"))
    read = "import glob; print(*(open(path).read()[-3:] for path in sorted(glob.glob('/data/*/{}'))))"
    options = {"backend": "firecracker", "limits": {"memory_mb": 130, "cpus": 1}}
    with Sandbox(data=["one", "two"], **options) as both, Sandbox(data=["two"], **options) as single:
        assert [stdout_of(box, read.format("early")) for box in (both, single)] == ["one two", "two"]
        assert f"[Errno {errno.EROFS}]" in both.run("open('/data/one/early', 'a')").error.message
        assert os.path.samefile(f"/proc/{vmm_of(both).pid}/root/data1", f"/proc/{vmm_of(single).pid}/root/data0")
        (tmp_path / "one/late").write_text("changed")
        both.pause()
        assert stdout_of(both, read.format("late")) == "one two"


def test_a_killed_owner_leaves_nothing():
    before = run_folders()
    program = "import firecell; print((box := firecell.Sandbox(limits={'cpus': 1})).id, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        (group, *_) = cgroups_of(vmms_of(owner.stdout.readline().strip(), owner.pid))
        processes = psutil.Process(owner.pid).children(recursive=True)
        assert "firecracker" in [process.name() for process in processes]
        owner.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, processes)))
    assert (run_folders(), group.parent.exists()) == (before, False)


def test_auto_runs_the_tour_in_a_microvm(tmp_path):
    done = firecell("run", REPOSITORY / "notebooks/tour.ipynb", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "bar male: Adelie = 4043" in done.stdout
    assert (tmp_path / "firecell-out/files/summary.csv").stat().st_size > 0
    done = firecell("run", "-c", "import os; print(os.path.exists('/dev/vda'))", cwd=tmp_path)
    assert done.stdout.strip() == "True"
