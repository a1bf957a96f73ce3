"""Data sources as sandboxes see them, on each backend."""

import os
import signal
import socket
import types

import pytest

from firecell import DataUnavailable, InvalidRequest, Keys, Sandbox, SnapshotUnusable
from support import TOKEN, Gateway, firecell, link_image, stdout_of, wait_for
from support.restart import Site

CONFIG = """
[[data]]
name = "sales"
path = "sales"

[[data]]
name = "staff"
path = "staff"

[[data]]
name = "of-acme"
path = "staff"
tenants = ["acme"]

[[data]]
name = "unplugged"
path = "nowhere"
"""
WRITES = """
import os
def succeeds(attempt):
    try: exec(attempt)
    except OSError: return False
    return True
attempts = '''open('/data/sales/q1.csv', 'a'); open('/data/sales/new', 'w'); os.chmod('/data/sales/q1.csv', 0o666)
os.unlink('/data/sales/q1.csv'); os.rename('/data/sales/2025', '/data/sales/x'); os.utime('/data/sales/q1.csv')
os.link('/data/sales/q1.csv', 'mine'); os.mkdir('/data/more'); os.rename('/data', '/other'); open('/new', 'w')
open('/data/sales/way-out').read(); open('/data/sales/up').read(); open('/data/staff/names.txt').read()'''
print([attempt for attempt in attempts.replace(chr(10), '; ').split('; ') if succeeds(attempt)])
"""
Q1 = "open('/data/sales/q1.csv').read().split()[-1]"


def furnish(folder):
    (folder / "sales/2025").mkdir(parents=True)
    (folder / "sales/q1.csv").write_text("amount\n3\n4\n")
    (folder / "staff").mkdir()
    (folder / "staff/names.txt").write_text("Ada")
    (folder / "firecell.toml").write_text(CONFIG)
    return f"--config={folder / 'firecell.toml'}"


@pytest.fixture(scope="module")
def served(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    config, sales = furnish(folder), folder / "sales"
    (sales / "2025/private.bin").write_bytes(bytes(range(256)) * 2**14)
    (sales / "2025/private.bin").chmod(0o600)
    (sales / "latest").symlink_to("q1.csv")
    (sales / "way-out").symlink_to(folder / "staff/names.txt")
    (sales / "up").symlink_to("../staff/names.txt")
    os.mkfifo(sales / "pipe")
    with socket.socket(socket.AF_UNIX) as listener, pytest.MonkeyPatch.context() as patch:
        patch.chdir(sales)
        listener.bind("service.sock")
    with Gateway(folder, f"--backend={backend}", "--pool=0", config) as gateway, gateway.sandbox(data=["sales"]) as box:
        yield types.SimpleNamespace(gateway=gateway, box=box, folder=folder)


@pytest.mark.on_firecracker
def test_a_sandbox_reads_what_it_asked_for(served):
    assert served.box.info().data == ["sales"]
    code = """import mmap, os, pandas as pd
file = open('/data/sales/2025/private.bin', 'rb')
mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
total = pd.read_csv('/data/sales/latest').amount.sum()
print(os.listdir('/data'), *sorted(os.listdir('/data/sales')), total, mapped[-1])
del file, mapped"""
    assert stdout_of(served.box, code) == "['sales'] 2025 latest q1.csv up way-out 7 255"


@pytest.mark.as_ordinary_user
@pytest.mark.on_firecracker
def test_nothing_there_can_be_changed_or_leads_out(served):
    assert stdout_of(served.box, WRITES) == "[]"
    assert stdout_of(served.box, 'print(succeeds(\'open("mine", "w")\'))') == "True"


def test_others_get_only_their_own_and_no_second_copy(served):
    code = "from glob import glob; print(sorted(glob('/data/*/*.[ct]*')), glob('/mnt/*/*') + glob('/run/storage/*'))"
    with served.gateway.sandbox() as without, served.gateway.sandbox(data=["staff", "sales", "staff"]) as with_both:
        assert stdout_of(without, code) == "[] []"
        assert stdout_of(with_both, code) == "['/data/sales/q1.csv', '/data/staff/names.txt'] []"
        assert len(list(served.gateway.data_dir.rglob("private.bin"))) == 1


def test_a_source_for_one_tenant_is_refused_to_another(served):
    url = served.gateway.url
    acme, rival = (Keys(url, TOKEN).create(tenant).token for tenant in ("acme", "rival"))
    with Sandbox(url, acme, data=["of-acme"]) as box:
        box.restart()
        assert stdout_of(box, "print(open('/data/of-acme/names.txt').read())") == "Ada"
    with pytest.raises(InvalidRequest, match="no data source 'of-acme'"):
        Sandbox(url, rival, data=["of-acme"])


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (["nothing"], InvalidRequest, "no data source 'nothing'; choose from sales, staff, unplugged$"),
        (["of-acme"], InvalidRequest, "no data source 'of-acme'; choose from sales, staff, unplugged$"),
        (["../sales"], InvalidRequest, r"data\[0\]"),
        ("sales", InvalidRequest, "Expected `array"),
        (["sales"] * 9, InvalidRequest, "length <= 8"),
        (["unplugged"], DataUnavailable, "'unplugged' is unavailable: cannot read its folder: No such file"),
    ],
)
def test_a_refusal_names_its_cause(served, data, error, message):
    with pytest.raises(error, match=message):
        served.gateway.sandbox(data=data)


@pytest.mark.on_gvisor
def test_a_sandbox_keeps_its_edition_until_the_source_is_withdrawn(backend, tmp_path):
    config = furnish(tmp_path)

    def editions():
        return len(list(tmp_path.glob("data/editions/*/[0-9]*")))

    def connect(sandbox_id):
        return Sandbox.connect(sandbox_id, site.gateway.url, TOKEN)

    with Site(tmp_path, backend) as site:
        site.start(config)
        box = site.gateway.sandbox(data=["sales"])
        if backend != "process":
            stdout_of(box, "held = open('/data/sales/q1.csv', 'rb', 0); held.read(7)")
        checkpoint = box.checkpoint()
        (tmp_path / "sales/q1.csv").write_text("amount\n5\n6\n")
        with pytest.raises(InvalidRequest, match="has its `data`"):
            site.gateway.sandbox(checkpoint=checkpoint, data=["staff"])

        newer = site.create(data=["sales"])
        box.rollback(checkpoint)
        (child,) = box.fork()
        box.pause()
        site.restart(config)
        copy = site.create(checkpoint=checkpoint.id)
        assert [site.value(one, Q1) for one in (newer, box.id, child.id, copy)] == ["6", "4", "4", "4"]
        if backend != "process":
            assert site.value(box.id, "held.read()") == r"b'3\n4\n'"
        site.ask("DELETE", f"sandboxes/{copy}")
        site.ask("DELETE", f"sandboxes/{child.id}")

        site.begin(newer, "import time; time.sleep(100)")
        (tmp_path / "firecell.toml").write_text(CONFIG.replace('path = "sales"', 'path = "staff"'))
        site.restart(config)
        assert site.states() == {box.id: "paused"}
        assert "withdrawn its data source 'sales'" in site.ask("GET", f"sandboxes/{newer}", 404)["detail"]
        paused = connect(box.id)
        for way_back in (
            paused.resume,
            paused.fork,
            lambda: paused.rollback(checkpoint),
            lambda: site.gateway.sandbox(checkpoint=checkpoint),
        ):
            with pytest.raises(SnapshotUnusable, match="withdrawn its data source 'sales'"):
                way_back()
        wait_for(lambda: editions() == 1)

        site.stop(signal.SIGTERM)
        (tmp_path / "firecell.toml").write_text(CONFIG)
        site.start(config)
        assert site.value(box.id, Q1) == "4"
        site.ask("DELETE", f"sandboxes/{box.id}")
        site.ask("DELETE", f"checkpoints/{checkpoint.id}")
        wait_for(lambda: editions() == 0)


def test_run_takes_data_without_a_gateway(served, backend, tmp_path):
    if backend != "process":
        link_image(tmp_path / "data")
    env = {"FIRECELL_CONFIG": str(served.folder / "firecell.toml"), "FIRECELL_DATA_DIR": str(tmp_path / "data")}
    done = firecell("run", f"--backend={backend}", "--data=sales", "-c", f"print({Q1})", cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout.strip()) == (0, "4"), done.stderr


def test_evaluations_and_kernelspecs_ask_for_data_too(served, tmp_path):
    env = {"FIRECELL_URL": served.gateway.url, "FIRECELL_TOKEN": TOKEN, "XDG_CONFIG_HOME": str(tmp_path)}
    (tmp_path / "setup.py").write_text("import os")
    (tmp_path / "task.py").write_text("assert os.listdir('/data') == [expected]")
    own = '{"notebook": "task.py", "data": ["staff"], "parameters": {"expected": "staff"}}'
    (tmp_path / "tasks.jsonl").write_text('{"notebook": "task.py"}\n' + own)
    done = firecell(
        "eval", "tasks.jsonl", "--setup=setup.py", "--data=sales", "-pexpected=sales", cwd=tmp_path, env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    done = firecell("kernel", "install", f"--prefix={tmp_path}", "--data=nothing", cwd=tmp_path, env=env)
    assert (done.returncode, "no data source 'nothing'" in done.stderr) == (2, True)
