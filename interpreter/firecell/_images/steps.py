"""A recipe as steps. Each makes one layer, and is repeated only if it or a step before it has changed."""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from firecell._errors import InvalidRequest
from firecell._images import debian, oci, recipe, store
from firecell._images.commands import SYSTEM_PATH
from firecell._images.workspace import FROM_HOST, BuildWorkspace, OnLine

# Of the default's packages, those without which no kernel starts.
_KERNELS_PACKAGES = {"cloudpickle", "ipykernel", "ipython", "ipywidgets", "matplotlib", "msgspec", "pandas", "pyarrow"}
# They reach a template in one packet.
_MAX_SETTINGS_BYTES = 24 * 1024
_MOUNT_POINTS = ("dev", "home/user", "media", "mnt", "opt/firecell", "proc", "run/storage", "sys", "tmp", "var/cache")
_PIP = f"{store.PYTHON_PREFIX}/bin/python -m pip install --no-cache-dir --disable-pip-version-check --progress-bar=off"
_ACCOUNT = """
touch /etc/passwd /etc/group
sed -i '/^user:/d; /^[^:]*:[^:]*:1000:/d' /etc/passwd /etc/group
echo 'user:x:1000:1000::/home/user:/bin/bash' >> /etc/passwd
echo 'user:x:1000:' >> /etc/group
"""
_ADAPT_BASE = f"""
missing=
python3 -c 'import ensurepip' 2> /dev/null || missing='python3 python3-venv'
python3 -c 'import ctypes; ctypes.CDLL("libseccomp.so.2")' 2> /dev/null || missing="$missing libseccomp2"
command -v modprobe > /dev/null || missing="$missing kmod"
if [ -n "$missing" ] && command -v apt-get > /dev/null; then
    apt-get update
    {debian.APT_INSTALL} $missing
fi
if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo 'The base needs Python 3.11 or later, or an apt that has it.'
    exit 1
fi
python3 -m venv --system-site-packages {store.PYTHON_PREFIX}
# The base's own packages may be in an environment too.
python3 -c 'import sysconfig; print("import site; site.addsitedir(%a)" % sysconfig.get_path("purelib"))' \\
    > "$(echo {store.PYTHON_PREFIX}/lib/python3*/site-packages)/base.pth"
"""


class StepContext(NamedTuple):
    """What a step works with. The step makes the folder `files`, and may add to `env`, the variables of the base."""

    workspace: BuildWorkspace
    stack: Sequence[str]
    files: Path
    env: dict[str, str]
    on_line: OnLine

    def run(self, script: str, env: Mapping[str, str] | None = None, scaffold: Path | None = None) -> None:
        merged = recipe.merge_env({"PATH": SYSTEM_PATH}, self.env, env or {})
        self.workspace.run_inside(self.stack, self.files, script, self.on_line, merged, scaffold)


class BuildStep(NamedTuple):
    title: str
    # All that its outcome depends on, besides the layers below.
    inputs: object
    make: Callable[[StepContext], None]


class BuildPlan(NamedTuple):
    steps: list[BuildStep]
    # How many of the steps come from the recipes that it extends.
    inherited: int
    env: dict[str, str]
    warm_ups: list[tuple[str, str]]
    digest: str


def plan_for(sources: Sequence[recipe.RecipeFile]) -> BuildPlan:
    """Plan a build, of the default image if there are no sources. This checks all that the recipes name."""
    archive = sources[0].beside(sources[0].recipe.base) if sources and sources[0].recipe.base else None
    steps = [*_on_archive(archive)] if archive else [*_on_debian()]
    inherited, env = 0, dict[str, str]()
    for source in sources:
        inherited = 0 if source.recipe.base else len(steps)
        env = recipe.merge_env(env, source.recipe.env)
        steps += _own_steps(source, env, is_debian=archive is None)
    warm_ups = [(source.name, source.recipe.warm_up) for source in sources if source.recipe.warm_up]
    if len(json.dumps([env, warm_ups])) > _MAX_SETTINGS_BYTES:
        remedy = "put long code in a module under `files`, and import that"
        raise InvalidRequest(f"`env` and `warm_up` take more than {_MAX_SETTINGS_BYTES // 1024} KiB in all; {remedy}")
    inputs = json.dumps([[step.inputs for step in steps], env, warm_ups]).encode()
    return BuildPlan(
        steps, inherited, env, warm_ups, hashlib.sha256(inputs).hexdigest() if sources else recipe.digest()
    )


def boot_steps() -> list[BuildStep]:
    """Return the steps whose last layer has a microVM's kernel in /boot, and its modules. It can top any image."""
    default = recipe.load()
    scripts = {name: (recipe.FOLDER / name).read_text() for name in ("boot-files.sh", "initramfs-init.sh")}

    def make(context: StepContext) -> None:
        scaffold = _scaffold_for_apt(context, is_debian=True)
        (scaffold / FROM_HOST[1:]).mkdir()
        for name, text in scripts.items():
            (scaffold / FROM_HOST[1:] / name).write_text(text)
        context.run(f"bash {FROM_HOST}/boot-files.sh {default.kernel}", scaffold=scaffold)

    return [*_debian_root(default), BuildStep("Guest kernel", [default.kernel, scripts], make)]


def _debian_root(default: recipe.DefaultRecipe) -> Iterator[BuildStep]:
    def make(context: StepContext) -> None:
        debian.make_root(default, context.files, context.on_line)

    yield BuildStep(f"Debian {default.suite}", [default.suite, debian.root_options(default)], make)
    yield BuildStep("Mount points", _MOUNT_POINTS, _make_mount_points)


def _on_debian() -> Iterator[BuildStep]:
    yield from _debian_root(default := recipe.load())
    venv = f"python3 -m venv {store.PYTHON_PREFIX}"
    yield _script("Python packages", _ACCOUNT + venv + _install(default.pip), is_debian=True)


def _on_archive(archive: Path) -> Iterator[BuildStep]:
    def unpack(context: StepContext) -> None:
        context.env.update(oci.unpack(archive, context.workspace.new_folder(), context.files, context.on_line))
        if _stamp(archive) != stamp:
            raise _changed(archive)

    if not archive.is_file():
        raise InvalidRequest(f"the base {archive} is not a file")
    stamp = _stamp(archive)
    yield BuildStep(f"Base {archive.name}", _checksum(archive), unpack)
    yield BuildStep("Mount points", _MOUNT_POINTS, _make_mount_points)
    yield _script("Python and the kernel", _ACCOUNT + _ADAPT_BASE + _install(_pins(_KERNELS_PACKAGES)), is_debian=False)


def _install(requirements: list[str]) -> str:
    """Return a script that installs and compiles packages. pip would use one core, and compile their tests too."""
    return f"""
{_PIP} --no-compile --only-binary=:all: {shlex.join(requirements)}
{store.PYTHON_PREFIX}/bin/python -m compileall -qq -j0 -x /tests/ {store.PYTHON_PREFIX}/lib || true
"""


def _own_steps(source: recipe.RecipeFile, env: Mapping[str, str], is_debian: bool) -> Iterator[BuildStep]:
    own = source.recipe
    if own.apt:
        script = f"apt-get update --error-on=any\n{debian.APT_INSTALL} {shlex.join(sorted({*own.apt}))}"
        yield _script(f"apt packages of {source.name}", script, is_debian)
    if own.pip:
        # The guest's code is written for one minor release of ipykernel.
        wanted = shlex.join([*_pins({"ipykernel"}), *sorted({*own.pip})])
        yield _script(f"pip packages of {source.name}", f"{_PIP} --prefer-binary {wanted}", is_debian)
    if own.files:
        files = {destination: source.beside(path) for destination, path in sorted(own.files.items())}
        inputs = {destination: [*_contents(path)] for destination, path in files.items()}
        yield BuildStep(f"Files of {source.name}", inputs, functools.partial(_copy_files, files, inputs))
    with_python = recipe.merge_env(env, {"PATH": f"{store.PYTHON_PREFIX}/bin"})
    for number, command in enumerate(own.run, 1):
        yield _script(f"Command {number} of {source.name}", command, is_debian, with_python)


def _script(title: str, script: str, is_debian: bool, env: Mapping[str, str] | None = None) -> BuildStep:
    return BuildStep(
        title, [script, env], lambda context: context.run(script, env, _scaffold_for_apt(context, is_debian))
    )


def _pins(names: set[str]) -> list[str]:
    return [one for one in recipe.load().pip if re.split(r"[=<>]", one)[0] in names]


def _scaffold_for_apt(context: StepContext, is_debian: bool) -> Path:
    """Make a temporary layer of apt's settings, so that the host's mirror stays out of the image.

    A base other than firecell's Debian has its own sources.
    """
    scaffold = context.workspace.new_folder()
    (scaffold / "etc/apt/apt.conf.d").mkdir(parents=True)
    (scaffold / "etc/apt/apt.conf.d/00firecell").write_text(debian.APT_SETTINGS)
    if is_debian:
        (scaffold / "etc/apt/sources.list").write_text("".join(f"{line}\n" for line in debian.sources(recipe.load())))
    return scaffold


def _make_mount_points(context: StepContext) -> None:
    """Make the folders that sandboxes mount over. As a layer of its own, this follows no link of a base."""
    for folder in (*_MOUNT_POINTS, "etc"):
        (context.files / folder).mkdir(parents=True)
    (context.files / "var/tmp").symlink_to("/tmp")
    (context.files / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")


def _copy_files(files: Mapping[str, Path], inputs: Mapping[str, object], context: StepContext) -> None:
    """Copy a recipe's files with the image's own `cp`, so that its links lead where they would in a sandbox."""
    scaffold, lines = context.workspace.new_folder(), []
    (scaffold / FROM_HOST[1:]).mkdir()
    for number, (destination, source) in enumerate(files.items()):
        for name, path, mode in _walk(source):
            copy = scaffold / FROM_HOST[1:] / str(number) / name
            if stat.S_ISDIR(mode):
                copy.mkdir()
            else:
                shutil.copyfile(path, copy, follow_symlinks=False)
                if stat.S_ISREG(mode):
                    copy.chmod(_plain_mode(mode))
        if [*_contents(source)] != inputs[destination]:
            raise _changed(source)
        quoted = shlex.quote(destination)
        lines += [f'mkdir -p "$(dirname {quoted})"', f"cp -RPT --preserve=mode {FROM_HOST}/{number} {quoted}"]
    context.run("\n".join(lines), scaffold=scaffold)


def _contents(source: Path) -> Iterator[tuple[str, object]]:
    try:
        for name, path, mode in _walk(source):
            if stat.S_ISREG(mode):
                yield name, [_plain_mode(mode), _checksum(path)]
            elif stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                yield name, os.readlink(path) if stat.S_ISLNK(mode) else None
            else:
                raise InvalidRequest(f"`files` has {path}, which is no file, folder or link")
    except OSError as error:
        raise InvalidRequest(f"`files` has {error.filename}, which cannot be read: {error.strerror}") from None


def _walk(source: Path) -> Iterator[tuple[str, Path, int]]:
    """Yield all that is under `source`, parents first. Only a link that the recipe itself names is followed."""
    waiting = [(".", source.resolve())]
    while waiting:
        name, path = waiting.pop()
        yield name, path, (mode := path.lstat().st_mode)
        if stat.S_ISDIR(mode):
            waiting += [(f"{name}/{child.name}", child) for child in sorted(path.iterdir())]


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644


def _changed(path: Path) -> InvalidRequest:
    """Return the error for an input that changed, whose layer would be cached under the old content's hash."""
    return InvalidRequest(f"{path} changed while the image was being built; build it again")


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
