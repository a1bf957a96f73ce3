"""Images and snapshots' keys, as far as they go without KVM."""

import datetime
import io
import json
import os
import tarfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import firecell
from firecell import BackendUnavailable, InvalidRequest, Limits
from firecell._backends import host
from firecell._backends.firecracker.hardware import Hardware, snapshot_key
from firecell._backends.supervision import orphans
from firecell._backends.supervision.supervisor import make_run_dir
from firecell._cli.main import main
from firecell._images import auto_backend, gvisor, recipe, store
from firecell._models.machines import MachineSpec
from support import REPOSITORY
from support import firecell as run_firecell
from support.firecrackers import write_scripts
from support.image import write_build

FORMAT_1 = '{"format": 1, "recipe_digest": "0", "guest_kernel": "6.12.1", "built_at": "2026-12-25T10:00:00Z"}'


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_DATA_DIR", str(tmp_path))
    monkeypatch.delenv("FIRECELL_FIRECRACKER_DIR", raising=False)
    return tmp_path


@pytest.fixture
def image_folder(data_dir):
    folder = data_dir / "images/default"
    write_build(folder, "b", ["layer"], guest_kernel="6.12.1", recipe="default")
    for name in ("vmlinux", "initramfs", "root.ext4"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def as_root(monkeypatch):
    monkeypatch.setattr("firecell._backends.registry.os", type("os", (), {"geteuid": staticmethod(lambda: 0)}))


def test_an_image_opens_and_can_be_listed_and_removed(data_dir, image_folder):
    manifest = store.ImageStore(data_dir).find().manifest
    assert manifest.built_at == datetime.datetime(2026, 12, 26, 10, tzinfo=datetime.UTC)
    (data_dir / "snapshots/key").mkdir(parents=True)
    listed = run_firecell("image", "list", cwd=data_dir).stdout
    assert "default: built 2026-12-26, Linux 6.12.1" in listed
    assert ("outdated" in listed, "snapshots: 1" in listed) == (True, True)
    assert run_firecell("image", "rm", "../images", cwd=data_dir).returncode == 2
    assert run_firecell("image", "rm", cwd=data_dir).returncode == 0
    assert sorted(path.name for path in data_dir.rglob("*")) == ["images", "snapshots"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("image.json", '{"format": 3}', "needs a later firecell"),
        ("image.json", '{"format": 2', "damaged.*image build --force"),
        ("image.json", FORMAT_1, "damaged.*image build --force"),
        ("vmlinux", None, "damaged.*vmlinux"),
    ],
)
def test_an_image_that_cannot_be_used_is_named_with_the_remedy(data_dir, image_folder, file, content, message):
    (image_folder / file).unlink()
    if content:
        (image_folder / file).write_text(content)
    with pytest.raises(BackendUnavailable, match=message):
        store.ImageStore(data_dir).find()


def test_a_snapshots_key_changes_with_all_that_it_depends_on(data_dir, image_folder, monkeypatch):
    def key(firecracker="a", vcpus=2, ram_mb=512, code=b"code"):
        return snapshot_key(firecracker, store.ImageStore(data_dir).find(), Hardware(vcpus, ram_mb), code)

    assert key() == key()
    keys = [key(), key(firecracker="b"), key(vcpus=1), key(ram_mb=256), key(code=b"new code")]
    for name in store.FILES:
        (image_folder / name).write_text("another")
        keys.append(key())
    cpu = host.cpu()
    monkeypatch.setattr(host, "cpu", lambda: {**cpu, "microcode": "new"})
    keys.append(key())
    uname = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((*uname[:2], "new release", *uname[3:])))
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_the_code_drive_is_the_same_each_time_and_holds_the_agent():
    drive = Hardware(2, 512).code_drive()
    assert drive == Hardware(2, 512).code_drive()
    with tarfile.open(fileobj=io.BytesIO(drive)) as archive:
        assert {"init", "plan.json", "firecell_guest/_agent/main.py"} < set(archive.getnames())


def test_the_recipes_versions_are_ones_that_firecell_allows():
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = {one.name: one.specifier for one in map(Requirement, declared)}
    chosen = dict(line.replace("*", "99").split("==") for line in recipe.load().pip)
    assert {"ipykernel", "ipython", "matplotlib", "pandas"} <= chosen.keys() & allowed.keys()
    assert [name for name in chosen.keys() & allowed.keys() if chosen[name] not in allowed[name]] == []


def test_a_device_without_the_cpu_flag_is_no_kvm(monkeypatch):
    monkeypatch.setattr(host, "why_not_x86", lambda: None)
    monkeypatch.setattr(host, "cpu", lambda: {"flags": "fpu hypervisor svm_lock"})
    assert "no vmx or svm flag" in host.why_no_kvm()


def test_memory_limits_share_few_snapshots_and_must_fit_the_host(monkeypatch):
    monkeypatch.setattr(host, "memory_mb", lambda: 4000)
    ram_mb = {limit: Hardware.of(MachineSpec.of(Limits(memory_mb=limit))).ram_mb for limit in range(128, 3600)}
    assert sorted(set(ram_mb.values())) == [388, 520, 784, 1312, 2368, 4000]
    assert all(ram >= limit + 256 for limit, ram in ram_mb.items())
    # Only the RAM holds a guest that is root.
    with_root = [Hardware.of(MachineSpec.of(Limits(memory_mb=limit), root=True)).ram_mb for limit in (1024, 1025, 1088)]
    assert with_root == [1312, 1378, 1378]
    with pytest.raises(InvalidRequest, match="this host has 4000"):
        Hardware.of(MachineSpec.of(Limits(memory_mb=3900)))


def test_only_jails_that_nobody_holds_are_swept(data_dir):
    held, left, other = (make_run_dir(data_dir / "run") for _ in range(3))
    orphans.claim(left).close()
    with orphans.claim(held):
        orphans.sweep(data_dir)
    assert set((data_dir / "run").iterdir()) == {held, other}


def test_a_data_directory_that_others_can_change_is_refused(data_dir):
    assert host.why_not_private(Path("/usr/lib")) is None
    (inner := data_dir / "inner").mkdir()
    data_dir.chmod(0o777)
    assert "users other than root can change" in host.why_not_private(inner)


@pytest.mark.parametrize(("no_kvm", "message"), [(None, "not been downloaded|cannot work in"), ("KVM is gone", "gone")])
@pytest.mark.usefixtures("as_root")
def test_auto_does_not_fall_back_once_microvms_are_set_up(image_folder, no_kvm, message, monkeypatch):
    # Only as far as choosing a backend: there is no Firecracker to start.
    monkeypatch.setattr(host, "why_no_kvm", lambda: no_kvm)
    with pytest.raises(BackendUnavailable, match=message):
        firecell.Sandbox()


@pytest.mark.usefixtures("as_root")
def test_doctor_says_that_auto_runs_nothing_on_a_host_that_lost_its_kvm(image_folder, monkeypatch, capsys):
    monkeypatch.setattr(host, "why_no_kvm", lambda: "KVM is gone")
    monkeypatch.setattr("sys.argv", ["firecell", "doctor"])
    assert main() == 1
    said = capsys.readouterr().out
    assert ("process: ready" in said, "auto runs nothing" in said) == (True, True)


@pytest.mark.parametrize(
    ("written", "backend"),
    [
        (None, "firecracker"),
        ('{"format": 1, "backend": "gvisor"}', "gvisor"),
        ('{"format": 1, "backend": "process"}', "firecracker"),
        ('{"format": 2, "backend": "gvisor"}', "firecracker"),
        ("{", "firecracker"),
    ],
)
def test_only_a_readable_choice_makes_an_image_gvisors(data_dir, image_folder, written, backend, monkeypatch):
    if written:
        (data_dir / "auto.json").write_text(written)
    assert auto_backend.read(data_dir) == backend
    monkeypatch.setattr("sys.argv", ["firecell", "image", "rm"])
    assert main() == 0
    assert (auto_backend.read(data_dir), (data_dir / "auto.json").exists()) == (None, False)


@pytest.mark.usefixtures("as_root")
def test_a_host_that_lost_its_kvm_is_not_moved_to_gvisor_unasked(data_dir, image_folder, monkeypatch, capsys):
    monkeypatch.setattr(host, "why_no_kvm", lambda: "KVM is gone")
    monkeypatch.setattr("sys.argv", ["firecell", "image", "build"])
    assert (main(), "KVM is gone" in capsys.readouterr().err, auto_backend.read(data_dir)) == (3, True, "firecracker")


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ("runsc version 0.0~20221219.0", "20240729 or later"),
        ("runsc version release-20260831.0", "needs its helpers in .*/gvisor-bin; unpack all"),
        ("something else", "no release"),
        (None, "cannot run"),
    ],
)
def test_an_unfit_runsc_is_refused(data_dir, monkeypatch, said, message):
    monkeypatch.setenv("FIRECELL_RUNSC", str(runsc := data_dir / "runsc"))
    if said:
        runsc.write_text(f"#!/bin/sh\necho '{said}'\n")
        runsc.chmod(0o755)
    with pytest.raises(BackendUnavailable, match=message):
        gvisor.chosen_runsc()


@pytest.mark.parametrize(("days", "is_warned_of"), [(170, False), (190, True)])
def test_doctor_warns_of_an_old_runsc(data_dir, monkeypatch, capsys, days, is_warned_of):
    version = f"release-{datetime.datetime.now(datetime.UTC) - datetime.timedelta(days):%Y%m%d}.0"
    (runtime := data_dir / "gvisor").mkdir()
    kit = {"format": 1, "runsc_version": version, "image_built_at": "2026-01-01T00:00:00Z"}
    for name, text in {"kit.json": json.dumps(kit), "runsc": "", "root.erofs": ""}.items():
        (runtime / name).write_text(text)
    monkeypatch.setattr("firecell._cli.doctor.BACKEND_NAMES", ["gvisor"])
    monkeypatch.setattr("sys.argv", ["firecell", "doctor"])
    main()
    assert (f"Warning: runsc {version} is over 180 days old" in capsys.readouterr().out) == is_warned_of


@pytest.mark.usefixtures("as_root")
def test_doctor_warns_of_the_firecracker_that_the_last_release_installed(data_dir, image_folder, monkeypatch, capsys):
    write_scripts(data_dir / "firecracker/1.12.1", "1.12.1")
    monkeypatch.setattr(host, "why_no_kvm", lambda: "KVM is gone")
    monkeypatch.setattr("firecell._cli.doctor.BACKEND_NAMES", ["firecracker"])
    monkeypatch.setattr("sys.argv", ["firecell", "doctor"])
    main()
    assert "Warning: Firecracker 1.12.1 is no longer supported" in capsys.readouterr().out
