"""What a sandbox of the process backend sees of the host. Every secret is a canary that the test made."""

import json
import os
import subprocess
import sys
import sysconfig
import venv

import pytest

READ = """
import json, os, subprocess, sys
def read(path):
    try:
        return open(path).read()
    except OSError:
        return None
print(json.dumps({path: read(path) for path in %r}))
"""


def make_environment(prefix):
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return packages


def plant(top, names, mode=0o644):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("canary-value")
        (top / name).chmod(mode)


def seen_of(paths, python, folder, launcher=(), **env):
    command = [*launcher, python, "-m", "firecell", "run", "--backend=process", "-c", READ % list(map(str, paths))]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == 0, done.stderr
    return sorted(path for path, text in json.loads(done.stdout).items() if text)


@pytest.mark.parametrize("is_condas", [False, True])
def test_of_an_environment_in_a_projects_root_only_what_was_installed_is_seen(tmp_path, is_condas):
    packages = make_environment(tmp_path)
    installed = ["bin/tool", "lib/libtool.so.1", "lib/tool/data", "include/tool.h"]
    plant(packages, ["tool-1.dist-info/RECORD"])
    (packages / "tool-1.dist-info/RECORD").write_text("".join(f"../../../{name},,\n" for name in installed))
    secrets = ["lib/keys.py", "lib/app/.env", "lib/python_keys.py", "bin/deploy.sh", "bin/activate", "bin/postactivate"]
    secrets += ["include/keys.h", ".env", "pip.conf", "share/notes", "etc/conda/activate.d/keys.sh"]
    if is_condas:
        installed += ["share/tool/data", *(f"lib/part-{number}/data" for number in range(40))]
        secrets += ["conda-meta/state", "share/jupyter/kernels/mine/kernel.json"]
    plant(tmp_path, installed + secrets, 0o755)
    if is_condas:
        files = [*installed, "bin/activate", "share/jupyter/logo.png"]
        (tmp_path / "conda-meta/tool-1.json").write_text(json.dumps({"files": files}))
        (tmp_path / secrets[-1]).write_text('{"language": "python", "env": {"KEY": "canary"}}')
    paths = [tmp_path / name for name in (*installed, *secrets, "lib64/keys.py")]
    assert seen_of(paths, tmp_path / "bin/python", tmp_path) == sorted(str(tmp_path / name) for name in installed)


def test_the_settings_and_what_they_name_are_not_seen_even_among_packages(tmp_path):
    shown = make_environment(tmp_path) / "app"
    plant(shown, ["code.py", "key", "audit.py", "firecell.toml.bak", "state/old", "sales/q1.csv"])
    (shown / "audit.py").write_text('import sys; sys.stdin.read(); print(\'{"decision": "allow"}\')')
    (shown / "firecell.toml").write_text(f"""
upstreams = [{{name = "api", url = "https://api.example", paths = ["/**"], methods = ["GET"], credential_file = "key"}}]
data = [{{name = "sales", path = "sales"}}]
hooks.before = [{{command = ["{sys.executable}", "{shown}/audit.py"]}}]
""")
    paths = [path for path in shown.rglob("*") if path.is_file()]
    settings = {"FIRECELL_CONFIG": str(shown / "firecell.toml"), "FIRECELL_DATA_DIR": str(shown / "state")}
    assert seen_of(paths, tmp_path / "bin/python", tmp_path, **settings) == [str(shown / "code.py")]


@pytest.mark.skipif(sys.base_prefix == "/usr/local", reason="the test covers the folder that Python is in")
def test_of_usr_local_only_programs_and_their_parts_are_seen(tmp_path):
    local = tmp_path / "local"
    needed = ["lib/libtool.so", "lib/tool/part", "share/tool/data", "share/fonts/a.ttf", "include/tool.h"]
    secrets = ["share/.env", "share/app/keys", "etc/app.conf", "src/app/keys.py", "lib/app/.env", "bin/keys.env"]
    secrets += ["lib/tool/project/keys.py", "lib/tool/project/venv/bin/activate", "lib/tool/project/venv/pip.conf"]
    make_environment(local / "lib/tool/project/venv")
    plant(local, needed + secrets)
    plant(local, ["bin/tool"], 0o755)
    as_before = [] if os.getuid() == 0 else ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
    launcher = ["unshare", "--mount", *(["--map-root-user"] if as_before else []), "--propagation=private"]
    launcher += ["sh", "-c", 'mount --bind "$0" /usr/local && exec "$@"', local, *as_before]
    paths = [f"/usr/local/{name}" for name in (*needed, *secrets, "bin/tool")]
    python = "/usr/local/lib/tool/project/venv/bin/python"
    assert seen_of(paths, python, tmp_path, launcher) == sorted(f"/usr/local/{name}" for name in (*needed, "bin/tool"))


CHANGE_THEN_READ = """
import json, os, sys
from pathlib import Path
from firecell import Sandbox
with Sandbox(backend="process") as box:
    replaced, *paths = map(Path, sys.argv[2:])
    replaced.rename(f"{replaced}.old")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{path}.new").write_text("# canary-value")
        os.replace(f"{path}.new", path)
    print(box.run(sys.argv[1]).stdout)
"""


@pytest.mark.parametrize("is_linked", [False, True])
def test_what_the_host_adds_or_replaces_after_the_start_stays_unseen(tmp_path, is_linked):
    packages = make_environment(prefix := tmp_path / "env")
    programs = [f"bin/tool-{number}" for number in range(40)]
    plant(prefix, [*programs, "bin/.env", "include/tool.h"])
    plant(packages, ["tool-1.dist-info/RECORD", "app/settings/key", "app/code.py"])
    (packages / "tool-1.dist-info/RECORD").write_text("".join(f"../../../{name},,\n" for name in programs))
    for name in programs:
        (prefix / name).write_text("x" * 2**17)
    config = packages / "app/settings/firecell.toml"
    if is_linked:
        (config := packages / "firecell.toml").symlink_to(tmp_path / "elsewhere.toml")
    config.write_text("")
    secrets = [prefix / "bin/.env", prefix / "lib/.env", prefix / "lib/app/keys", config]
    needed = [str(prefix / programs[0]), str(packages / "app/code.py")]
    read = READ % [*map(str, secrets), *needed]
    command = [prefix / "bin/python", "-c", CHANGE_THEN_READ, read, packages / "app/settings", *secrets]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"FIRECELL_CONFIG": str(config)})
    assert done.returncode == 0, done.stderr
    assert [path for path, text in json.loads(done.stdout).items() if text] == needed
