"""pip in a sandbox. Every sandbox here has the test's own index on loopback, also those that are refused it."""

import asyncio
import functools
import importlib.util
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from firecell import AsyncSandbox, InstallFailed, InvalidRequest
from firecell._models.packages import InstallRequest
from firecell._models.parsing import build_request
from firecell._sandbox.packages import cell_for
from support import Gateway, stdout_of
from support.network import Web, serving
from support.package import add_source, add_wheel

GREETER = """
import punctuation
__version__ = "{}"

class Greeter:
    def greet(self):
        return f"hello {{__version__}}{{punctuation.MARK}}"

def main():
    print(Greeter().greet())
"""


@pytest.fixture(scope="module")
def world(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    (index := folder / "index").mkdir()
    add_wheel(index, "punctuation", "1.0", {"punctuation.py": "MARK = '!'", "punctuation.pth": "/tmp/by-pth\n"})
    for version in ("1.0", "2.0"):
        files = {"greeter/__init__.py": GREETER.format(version)}
        add_wheel(index, "greeter", version, files, requires=["punctuation"], scripts=["greet = greeter:main"])
    add_source(index, "unbuilt", "1.0", "VALUE = 7")
    # The warm kernel has imported it, for matplotlib.
    cycler = Path(importlib.util.find_spec("cycler").origin).read_text()
    add_wheel(index, "cycler", "99.0", {"cycler/__init__.py": f"{cycler}\n__version__ = '99.0'"})
    add_wheel(index, "cycler", "98.0", {"cycler/__init__.py": "raise ImportError('this release is broken')"})
    with (
        serving(Web, directory=index) as server,
        Gateway(folder, f"--backend={backend}", "--pool=0", f"--allow-private={server.place}") as gateway,
    ):
        url = f"http://{server.place}/"
        options = {"env": {"PIP_INDEX_URL": url}, "network": {"allow": [server.place]}}
        yield SimpleNamespace(
            index=index, server=server, url=url, gateway=gateway, sandbox=functools.partial(gateway.sandbox, **options)
        )


@pytest.mark.on_firecracker
@pytest.mark.slow_on_gvisor
def test_install_names_what_it_fetched_through_the_proxy(world):
    with world.sandbox() as box:
        assert box.install("greeter==1.0").installed == {"greeter": "1.0", "punctuation": "1.0"}
        assert stdout_of(box, "import greeter; greeter.main()") == "hello 1.0!"


@pytest.mark.as_ordinary_user
def test_a_package_is_there_at_once_for_cells_and_programs_and_for_that_sandbox_alone(world):
    with world.sandbox() as box, world.sandbox() as other:
        assert box.run("import greeter").error.name == "ModuleNotFoundError"
        run = box.run("%pip install greeter==1.0\nimport greeter, sys\nprint(greeter.Greeter().greet())")
        assert (run.status, run.stderr, run.files) == ("ok", "", []), run.stdout
        assert run.stdout.endswith("hello 1.0!\n")
        assert "restart" not in run.stdout
        assert [contact.outcome for contact in run.network] == ["allowed"]
        programs = [
            "greet",
            "PYTHONPATH=. python3 -c 'import greeter, cycler; greeter.main()'",
            "{sys.executable} -c 'import greeter; greeter.main()'",
            # As the image's own scripts start.
            "{sys.orig_argv[0]} -c 'import greeter; greeter.main()'",
        ]
        assert stdout_of(box, "\n".join(f"!{line}" for line in programs)).count("hello 1.0!") == 4
        assert stdout_of(box, "def show(own):\n    !echo $own {own}\n    %sx echo {own}\nshow(7)").split() == ["7", "7"]
        assert box.commands.run("greet").stdout == "hello 1.0!\n"
        assert other.run("import greeter").error.name == "ModuleNotFoundError"
        # Sandboxes share it.
        assert box.run("open(sys.executable + '-new', 'w')").error.name in ("OSError", "PermissionError")
        apart = "python -m venv --without-pip /tmp/own && /tmp/own/bin/python -c 'import greeter'"
        assert "ModuleNotFoundError" in box.commands.run(apart).stderr


def test_packages_and_their_objects_survive_every_kind_of_snapshot_and_a_restart(world):
    with world.sandbox() as box:
        before = box.checkpoint()
        done = box.install("greeter<2")
        assert (done.installed, done.warnings) == ({"greeter": "1.0", "punctuation": "1.0"}, [])
        assert box.audit()[-1].code.startswith("%pip install")
        box.set_network([])
        box.run("import greeter; kept = greeter.Greeter()")
        box.pause()
        with box.fork()[0] as child, world.gateway.sandbox(checkpoint=(after := box.checkpoint())) as started:
            for one in (box, child, started):
                run = one.run("print(kept.greet())\n!greet")
                assert (run.stdout.split(), run.stderr) == (["hello", "1.0!"] * 2, "")
        box.restart()
        assert stdout_of(box, "import greeter; greeter.main()") == "hello 1.0!"
        box.rollback(before)
        assert box.run("import greeter").error.name == "ModuleNotFoundError"
        for checkpoint in (before, after):
            box.checkpoints.delete(checkpoint)


@pytest.mark.slow_on_gvisor
def test_an_upgrade_replaces_the_files_and_says_that_the_kernel_keeps_what_it_imported(world):
    with world.sandbox() as box:
        code = "import os; os.mkdir('/tmp/by-pth')\n!pip install -q --user greeter==1.0 unbuilt\n"
        code += "import greeter, unbuilt, sys; print(unbuilt.BUILT_APART, '/tmp/by-pth' in sys.path)"
        assert stdout_of(box, code) == "True True"
        (warning,) = box.install("greeter", upgrade=True).warnings
        assert "already imported greeter 1.0" in warning
        assert "Restart the kernel" in warning
        run = box.run("greeter.main()\n!greet; ls /var/cache/packages/lib/*/*/ | grep -c greeter-")
        assert (run.stdout.split(), run.stderr) == (["hello", "1.0!", "hello", "2.0!", "1"], "")
        assert box.commands.run("pip uninstall -y greeter && ! command -v greet").exit_code == 0


@pytest.mark.slow_on_gvisor
def test_a_restart_takes_up_a_package_that_replaces_one_of_the_warm_kernels_unless_that_is_broken(world):
    version = "import cycler; print(cycler.__version__)"
    with world.sandbox() as box:
        first = stdout_of(box, version)
        (warning,) = box.install("cycler==98.0").warnings
        assert f"already imported cycler {first}" in warning
        box.restart()
        run = box.run(version)
        assert run.stdout.strip() == first
        assert "did not start: ImportError: this release is broken" in run.stderr
        box.install("cycler==99.0")
        box.restart()
        box.files.write("local.py", "N = 3")
        run = box.run(f"import local, pandas; kept = pandas.Series(range(local.N)); kept.plot(); {version}")
        assert (run.stdout, run.stderr, [result.kind for result in run.results]) == ("99.0\n", "", ["chart"])
        box.pause()
        run = box.run(f"{version}; print(kept.sum())")
        assert (run.stdout.split(), run.stderr, run.state_lost) == (["99.0", "3"], "", False)


@pytest.mark.parametrize(
    "install",
    [lambda box: box.install("cycler==99.0").warnings, lambda box: box.run("!pip install -q cycler==99.0").stderr],
    ids=["install", "shell"],
)
@pytest.mark.slow_on_gvisor
def test_a_package_that_is_installed_before_any_python_has_run_needs_no_restart(world, install):
    with world.sandbox() as box:
        box.run("%%writefile notes.txt\nfirst")
        assert not install(box)
        run = box.run("import cycler; print(cycler.__version__, 'notes.txt' in In[1], _exit_code)")
        assert (run.stdout, run.stderr, run.execution_count, run.state_lost) == ("99.0 True 0\n", "", 3, False)


def test_a_refused_index_is_named_with_the_policy(world):
    with world.sandbox(network=None, env={"PIP_INDEX_URL": world.url, "no_proxy": ""}) as box:
        seen = len(world.server.seen)
        with pytest.raises(InstallFailed, match=rf"network policy refused it: {world.server.place} .* network\.allow"):
            box.install("greeter")
        for url in (world.url, world.url.replace("http", "https")):
            assert "network.allow" in box.run(f"%pip install --index-url {url} greeter").network[0].reason
        assert len(world.server.seen) == seen


def test_an_embedded_sandbox_installs_an_uploaded_wheel_and_requirements_stay_text(world, backend):
    async def use():
        async with AsyncSandbox(backend=backend, env={"PIP_INDEX_URL": world.url}) as box:
            await box.files.upload(
                next((world.index / "punctuation").iterdir()), "it's/punctuation-1.0-py3-none-any.whl"
            )
            lines = ["\ufeff./it's/punctuation-1.0-py3-none-any.whl  # ours\r", "\r", "# more\r", "cycler>0.1\r", ""]
            assert (await box.install(lines)).installed == {"punctuation": "1.0"}
            # Each version of pip has its own heading for this error, but all quote the text that they could not parse.
            with pytest.raises(InstallFailed, match=r"quoted string\s+touch made; echo `touch made` > made '"):
                await box.install("a'; touch made; echo `touch made` > made '", *["a" * 110] * 999)
            assert [file.path for file in await box.files.list()] == ["it's"]

    asyncio.run(use())


@pytest.mark.parametrize(
    ("requirements", "cause"),
    [
        ([], "length"),
        (["# nothing"], "names no package"),
        (["--index-url=x"], "is an option"),
        ([" -r requirements.txt"], "is an option"),
        (["a\n!b"], "control character"),
        (["{exit()}"], "brace"),
        (["$HOME"], r"\$"),
        (["a" * 200] * 1000, "over 120,000 bytes"),
    ],
)
def test_what_is_no_requirement_is_refused(requirements, cause):
    with pytest.raises(InvalidRequest, match=cause):
        build_request(InstallRequest, requirements=requirements)


@given(st.lists(st.text("ab-'\"\\ ;&|<>`!%?#=*~(é", min_size=1, max_size=8), min_size=1, max_size=3))
def test_pip_is_given_each_requirement_as_one_word_after_the_options(requirements):
    try:
        request = build_request(InstallRequest, requirements=requirements)
    except InvalidRequest:
        return
    calls = []
    shell = SimpleNamespace(run_line_magic=lambda *call: calls.append(call))
    exec(TransformerManager().transform_cell(cell_for(request)), {"get_ipython": lambda: shell, "_exit_code": 0})
    ((magic, line),) = calls
    words = shlex.split(line)
    assert (magic, words[words.index("--") + 1 :]) == ("pip", request.requirements)
