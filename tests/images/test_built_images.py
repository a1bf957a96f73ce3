"""Real builds, on the default image's layers. .ci/image-backends builds those, and runs this file as root."""

import json
import os
import subprocess
import tarfile

import pytest

from firecell import FirecellError, InvalidRequest, Sandbox
from firecell._images import debian, oci, recipe, store
from support import IMAGE_DATA_DIR, TOKEN, Gateway, firecell, stdout_of, wait_for
from support.image import link_images, why_not_built
from support.oci import archive_of, entry, folder, symlink, tar

pytestmark = [
    pytest.mark.skipif(bool(why_not_built("default")), reason=str(why_not_built("default"))),
    pytest.mark.timeout(600),
]

TOOLS = """
apt = ["bc"]
pip = ["humanize==4.*"]
run = ["grep -q debian /etc/apt/sources.list; echo $GREETING > /opt/app/built"]
warm_up = "import helper; version = helper.VERSION"

[files]
"/opt/app" = "app"
"/bin/greet" = "app/greet"

[env]
GREETING = "hello"
PYTHONPATH = "/opt/app"
"""
WARM = """
warm_up = '''
import os, tempfile
import xml.dom.minidom
model, spare = {"weights": [1]}, 0
tempfile.mkstemp(prefix="left-by-warm-up")
greeting = os.environ["GREETING"]
'''
env = {GREETING = "hi", PATH = "/opt/tools"}
"""
# Of the default image's packages, a base has those that firecell wants but one.
NOT_IN_BASE = "altair* *duckdb* msgspec* plotly* *polars* scikit_learn* scipy* sklearn statsmodels* seaborn* tests"
NOT_IN_BASE += " vl_convert*"


class Shop:
    """A data directory of its own, and a folder of recipes."""

    def __init__(self, folder):
        self.folder, self.data_dir = folder, link_images(folder / "data")
        self.images = store.ImageStore(self.data_dir)

    def command(self, *arguments):
        return firecell(*arguments, cwd=self.folder, env={"FIRECELL_DATA_DIR": str(self.data_dir)}, timeout=500)

    def try_build(self, name, text, *options, backend="process"):
        (self.folder / f"{name}.toml").write_text(text)
        return self.command("image", "build", f"{name}.toml", f"--backend={backend}", *options)

    def build(self, name, text, *options, backend="process"):
        """The steps that were not cached."""
        done = self.try_build(name, text, *options, backend=backend)
        assert done.returncode == 0, done.stderr
        return [line.removesuffix("...") for line in done.stderr.splitlines() if line.endswith("...")]

    def state_of(self, name):
        listed = json.loads(self.command("image", "list", "--json").stdout)["images"]
        return next(image["state"] for image in listed if image["name"] == name)


# pytest orders tests by backend, and so comes back to this module several times.
@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def tools(shop):
    (shop.folder / "app").mkdir(mode=0o700)
    (shop.folder / "app/helper.py").write_text("VERSION = 1")
    (shop.folder / "app/greet").write_text("#!/bin/sh\ncat /opt/app/built")
    (shop.folder / "app/greet").chmod(0o700)
    return shop.build("tools", TOOLS, "--no-snapshot")


def test_the_default_image_has_the_analysis_stack_fonts_and_pip(shop):
    built = shop.command("image", "build", "default", "--name=debian", "--backend=process", "--no-snapshot", "--json")
    assert (json.loads(built.stdout)["state"], "..." in built.stderr) == ("current", False)
    modules = (
        "numpy pandas pyarrow polars duckdb scipy sklearn statsmodels.api matplotlib seaborn plotly openpyxl PIL pip"
    )
    code = f"import {', '.join(modules.split())}, matplotlib.pyplot as plt; plt.title('東京 القاهرة नमस्ते'); plt.show()"
    run = json.loads(shop.command("run", "--image=debian", "--backend=process", "--json", "-c", code).stdout)
    assert (run["status"], run["stderr"], len(run["results"])) == ("ok", "", 1)


def test_a_recipes_parts_arrive_and_only_what_changed_is_built_again(shop, tools):
    assert tools == [f"{step} of tools" for step in ("apt packages", "pip packages", "Files", "Command 1")]
    code = "import humanize; print(version, humanize.intword(10**6))\n"
    code += "!greet; echo 6*7 | bc; ls /.firecell /etc/resolv.conf"
    printed = shop.command("run", "--image=tools", "--backend=process", "-c", code).stdout
    assert (printed.split()[:5], printed.count("No such file")) == (["1", "1.0", "million", "hello", "42"], 2)
    again = shop.try_build("tools", TOOLS, "--no-snapshot")
    assert (again.stderr, shop.state_of("tools")) == (
        "tools: cached, as nothing in its recipe has changed\n",
        "current",
    )
    assert shop.build("other", TOOLS.replace("import helper", "import os, helper"), "--no-snapshot") == []
    assert shop.build("child", 'extends = "tools"\nrun = ["greet"]', "--no-snapshot") == ["Command 1 of child"]
    assert shop.build("child", 'extends = "tools"\nrun = ["greet"]', "--no-snapshot", "--force") == [
        "Command 1 of child"
    ]
    (shop.folder / "child.toml").write_text('extends = "tools"')
    assert shop.state_of("child") == "outdated"


def numbered(number, backend):
    """A command would cost the other backends a new root, and their snapshots hold theirs by a link."""
    run = f'run = ["echo {number} > /opt/number"]' if backend == "process" else ""
    return run + WARM.replace("env = {", f'env = {{NUMBER = "{number}", ')


def test_every_kernel_starts_with_what_the_warm_up_left(shop, backend):
    assert shop.build("kept", numbered(1, backend), backend=backend)[-1] == "Warm-up and a first sandbox"
    with Gateway(shop.folder, f"--backend={backend}", "--pool=0") as gateway, gateway.sandbox(image="kept") as box:
        run = box.run("import sys; print(model, greeting, 'xml.dom.minidom' in sys.modules, os.listdir('/tmp'))")
        assert (run.stdout, run.execution_count, box.info().image) == ("{'weights': [1]} hi True []\n", 1, "kept")
        assert ":/opt/python/bin:/opt/tools:" in stdout_of(box, "print(os.environ['PATH'])")
        stdout_of(box, "model['weights'].append(2); del spare")
        (copy,) = box.fork()
        assert stdout_of(copy, "print(model, 'spare' in dir())") == "{'weights': [1, 2]} False"
        box.restart()
        assert "/opt/python/" in stdout_of(box, "!pip --version")
        assert stdout_of(box, "print(model, spare)") == "{'weights': [1]} 0"
        with gateway.sandbox() as plain:
            assert plain.run("model").error.name == "NameError"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('warm_up = "x = 1\\n1 / 0"', 'the warm_up of fragile failed:\nTraceback (most recent call last):\n  File "<'),
        ('warm_up = "import threading, time; threading.Timer(99, print).start()"', "left threads running"),
        ('run = ["echo the reason; false"]', "\nthe reason"),
    ],
)
def test_a_build_that_fails_says_why_and_leaves_the_last_one(shop, text, message):
    shop.build("fragile", "", "--no-snapshot")
    before, done = shop.images.find("fragile"), shop.try_build("fragile", text)
    assert (done.returncode, message in done.stderr, shop.images.find("fragile")) == (3, True, before), done.stderr


def test_a_recipes_code_has_no_hold_on_the_host(shop):
    text = f"""
    run = ['''
        test ! -e {shop.folder}
        for attempt in "mount -t tmpfs none /mnt" "mknod /opt/device c 1 3" "chroot / true" "unshare --user true"; do
            if $attempt; then exit 1; fi
        done
        grep -q '^proc /proc proc ro' /proc/mounts
        test $$ != 1 && test $(readlink /proc/self/ns/ipc) != "{os.readlink("/proc/self/ns/ipc")}"
        for of_the_host in /dev/stdin /dev/zero /proc/1/exe; do
            python -c "import os; assert os.statvfs('$of_the_host').f_flag & os.ST_RDONLY"
        done
    ''']
    warm_up = '''
        import os, socket
        assert not os.path.exists("{shop.folder}") and socket.if_nameindex() == [(1, "lo")]
        assert open("/proc/self/uid_map").read().split()[1] != "0"
    '''
    """
    assert shop.build("confined", text) == ["Command 1 of confined", "Warm-up and a first sandbox"]


def test_saved_state_keeps_its_build_through_a_rebuild_a_removal_and_a_new_gateway(shop, backend):
    def build(number):
        shop.build("kept", numbered(number, backend), "--no-snapshot", backend=backend)
        return shop.images.find("kept")

    def number_in(box):
        code = "open('/opt/number').read()" if backend == "process" else "os.environ['NUMBER']"
        return int(stdout_of(box, f"import os; print({code})"))

    first = build(1)
    with Gateway(shop.folder, f"--backend={backend}", "--pool=0") as gateway:
        paused = gateway.sandbox(image="kept")
        checkpoint = paused.checkpoint()
        build(2)
        paused.pause()
    assert shop.command("image", "rm", "kept").returncode == 0
    with Gateway(shop.folder, f"--backend={backend}", "--pool=0") as gateway:
        with pytest.raises(InvalidRequest, match="no image named 'kept'"):
            gateway.sandbox(image="kept")
        with pytest.raises(InvalidRequest, match="has the image kept"):
            gateway.sandbox(image="default", checkpoint=checkpoint)
        woken, copy = Sandbox.connect(paused.id, gateway.url, TOKEN), gateway.sandbox(checkpoint=checkpoint)
        assert [(number_in(box), box.info().image) for box in (woken, copy)] == [(1, "kept")] * 2
        assert gateway.http.delete(f"/v1/checkpoints/{checkpoint.id}").is_success
    shop.build("unrelated", "", "--no-snapshot")
    assert shop.images.find_build(first.manifest.build) is None


def test_a_gateway_pools_each_image_and_follows_a_rebuild(shop):
    def number_and_id(gateway):
        with gateway.sandbox(image="pooled") as box:
            return stdout_of(box, "print(number)"), box.id

    def spares():
        return {door.name.partition("-")[0] for door in shop.data_dir.glob("run/*/doors/*")}

    shop.build("pooled", 'warm_up = "number = 1"', "--no-snapshot")
    with Gateway(shop.folder, "--backend=process", "--pool=1") as gateway:
        assert number_and_id(gateway)[0] == "1"

        def comes_from_the_pool():
            ready = spares()
            return number_and_id(gateway)[1] in ready

        wait_for(comes_from_the_pool)
        shop.build("pooled", 'warm_up = "number = 2"', "--no-snapshot")
        assert number_and_id(gateway)[0] == "2"
        assert "python3-pooled" in gateway.http.get("/api/kernelspecs").json()["kernelspecs"]
        kernel = gateway.http.post("/api/kernels", json={"name": "python3-pooled"}).json()
        assert kernel["name"] == "python3-pooled"
        assert stdout_of(Sandbox.connect(kernel["sandbox_id"], gateway.url, TOKEN), "print(number)") == "2"


def test_eval_and_a_kernelspec_take_an_image(shop, tools):
    (shop.folder / "task.py").write_text("import humanize; assert version == 1")
    done = shop.command("eval", "task.py", "--image=tools", "--backend=process", "--resume-failed")
    assert done.returncode == 0, done.stderr
    done = shop.command("kernel", "install", "--image=absent", "--backend=process", "--prefix=.")
    assert (done.returncode, "no image named 'absent'" in done.stderr) == (2, True)


def test_eval_runs_a_finished_task_again_after_a_rebuild(shop):
    (shop.folder / "graded.py").write_text("assert open('/opt/number').read() == '1\\n'")

    def summary():
        return shop.command("eval", "graded.py", "--image=rebuilt", "--backend=process").stdout.partition("\n")[0]

    shop.build("rebuilt", 'run = ["echo 1 > /opt/number"]', "--no-snapshot")
    assert (summary(), "from an earlier run" in summary()) == ("1 passed", True)
    shop.build("rebuilt", 'run = ["echo 2 > /opt/number"]', "--no-snapshot")
    assert summary() == "1 failed"


def unpack(place, *layers):
    (place / "base.tar").write_bytes(archive_of(*layers, compress="zstd"))
    (place / "layout").mkdir()
    oci.unpack(place / "base.tar", place / "layout", place / "root", print)
    return place / "root"


def test_whiteouts_remove_what_earlier_layers_had(tmp_path):
    first = tar(*map(folder, ("a", "b")), *(entry(name) for name in ("a/gone", "a/kept", "b/old")))
    root = unpack(tmp_path, first, tar(entry("a/.wh.gone"), entry("b/new"), entry("b/.wh..wh..opq")))
    assert sorted(str(path.relative_to(root)) for path in root.rglob("*")) == ["a", "a/kept", "b", "b/new"]


def test_links_in_layers_lead_nowhere_outside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("the host's")
    links = tar(symlink("absolute", outside), symlink("relative", "../outside"), symlink("file", outside / "secret"))
    writes = [
        entry(name, b"the image's") for name in ("absolute/secret", "relative/new", "file", "relative/.wh.secret")
    ]
    root = unpack(tmp_path, links, tar(*writes))
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"secret": "the host's"}
    assert (root / "outside/new").read_text() == "the image's"
    (other := tmp_path / "other").mkdir()
    with pytest.raises(FirecellError, match="unpacking"):
        unpack(other, links, tar(entry("stolen", type=tarfile.LNKTYPE, linkname="absolute/secret")))
    assert (outside / "secret").stat().st_nlink == 1


def test_an_oci_archive_can_be_the_base(shop):
    images = store.ImageStore(IMAGE_DATA_DIR)
    root, _, python = map(images.layers.files, images.find().manifest.layers)
    lower = subprocess.check_output(["tar", "-cC", root, "--exclude=./usr/share/fonts", "."])
    moved = ["--transform=s,^python,srv/venv,S", *(f"--exclude={name}" for name in NOT_IN_BASE.split())]
    environment = subprocess.check_output(["tar", "-cC", python / "opt", *moved, "python"])
    (outside := shop.folder / "outside").mkdir()
    upper = tar(
        entry("etc/apt/sources.list", "\n".join(debian.sources(recipe.load())).encode()),
        entry("usr/bin/.wh.git"),
        entry("usr/sbin/.wh.modprobe"),
        entry("usr/lib/python3/dist-packages/of_the_base.py", b"print('found')"),
        *(symlink(name, outside) for name in ("home", "proc", "tmp", "opt/firecell", "etc/hosts", "etc/resolv.conf")),
    )
    env = ["FROM_BASE=yes", "PATH=/srv/venv/bin"]
    (shop.folder / "base.tar").write_bytes(archive_of(lower, environment, upper, env=env, compress=False))
    shop.build("based", 'base = "base.tar"', "--no-snapshot")
    code = "import of_the_base, msgspec, pandas; print(msgspec.__file__[:11], pandas.__file__[:9])\n"
    code += "!echo $FROM_BASE; whoami; command -v git || echo none"
    done = shop.command("run", "--image=based", "--backend=process", "-c", code)
    assert done.stdout.split() == ["found", "/opt/python", "/srv/venv", "yes", "user", "none"], done.stderr
    assert os.listdir(outside) == []


def test_a_sandbox_on_an_image_has_data_and_limits_and_outlives_its_gateway_and_its_image(shop):
    (shop.folder / "source").mkdir()
    (shop.folder / "source/number").write_text("7")
    (config := shop.folder / "gateway.conf").write_text(f'[[data]]\nname = "numbers"\npath = "{shop.folder}/source"')
    options = ["--backend=process", "--pool=0", f"--config={config}"]
    shop.build("lasting", 'run = ["echo 6 > /opt/number"]', "--no-snapshot")
    with Gateway(shop.folder, *options, "--on-stop=leave") as gateway:
        box = gateway.sandbox(image="lasting", data=["numbers"], limits={"memory_mb": 200}, ttl=600)
    assert shop.command("image", "rm", "lasting").returncode == 0
    with Gateway(shop.folder, *options) as gateway:
        box = Sandbox.connect(box.id, gateway.url, TOKEN)
        assert stdout_of(box, "!cat /opt/number /data/numbers/number").split() == ["6", "7"]
        assert box.run("import time; hoard = b'x' * 400_000_000; time.sleep(60)").error.name == "OutOfMemory"
