"""Make an image from its recipe, with Debian's own tools."""

import contextlib
import datetime
import fcntl
import os
import shutil
import ssl
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from firecell._errors import BackendUnavailable, FirecellError
from firecell._images import recipe, store
from firecell._images.commands import SYSTEM_PATH, run_enclosed

# Gives a context for a titled step, in which to report lines of output.
Progress = Callable[[str], contextlib.AbstractContextManager[Callable[[str], None]]]

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_PACKAGE_OF_TOOL = {"mmdebstrap": "mmdebstrap", "mkfs.ext4": "e2fsprogs", "unshare": "util-linux"}
_ALWAYS_INSTALLED = ("kmod", "python3", "python3-venv")
_LEFT_OUT = ("/usr/share/man/*", "/usr/share/info/*", "/usr/share/locale/*")
_MOUNT_POINTS = ("home/user", "opt/firecell", "run/storage")
_ACCOUNT = {"etc/passwd": "user:x:1000:1000::/home/user:/bin/bash", "etc/group": "user:x:1000:"}
_BLOCK_BYTES = 4096


def missing_packages() -> list[str]:
    missing = [package for tool, package in _PACKAGE_OF_TOOL.items() if not shutil.which(tool, path=SYSTEM_PATH)]
    return missing if os.path.exists(_KEYRING) else [*missing, "debian-archive-keyring"]


def install_packages(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        raise BackendUnavailable(f"there is no apt-get here; install these in another way: {', '.join(packages)}")
    for command in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
        if subprocess.run(["apt-get", "--quiet", *command], stdin=subprocess.DEVNULL, check=False).returncode:
            raise BackendUnavailable(f"apt-get could not install {', '.join(packages)}")


def build(images: store.Images, progress: Progress) -> None:
    plan, digest = recipe.load(), recipe.digest()
    with _workshop(images) as workshop:
        root, made = workshop / "root", workshop / "image"
        made.mkdir()
        with progress(f"Debian {plan.suite}") as on_line:
            _bootstrap(plan, root, on_line)
        shutil.copytree(recipe.FOLDER, root / "build")
        with progress("Guest kernel") as on_line:
            run_enclosed(["chroot", root, "bash", "/build/boot-files.sh", plan.kernel], on_line)
        with progress("Python packages") as on_line:
            _install_python_packages(plan, root, on_line)
        guest_kernel = (root / "build/release").read_text().strip()
        with progress("Read-only root") as on_line:
            for name in (store.KERNEL, store.INITRAMFS):
                (root / "build" / name).rename(made / name)
            _finish_root(root)
            _pack(root, made / store.ROOT, on_line)
            now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
            images.add(recipe.DEFAULT_NAME, made, store.Manifest(store.FORMAT, digest, guest_kernel, now))


@contextlib.contextmanager
def _workshop(images: store.Images) -> Iterator[Path]:
    images.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (images.folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackendUnavailable(f"another build is running in {images.folder}") from None
        workshop = images.folder / ".build"
        # A build that was killed leaves its folder.
        shutil.rmtree(workshop, ignore_errors=True)
        workshop.mkdir()
        try:
            yield workshop
        finally:
            shutil.rmtree(workshop, ignore_errors=True)


def _bootstrap(plan: recipe.Recipe, root: Path, on_line: Callable[[str], None]) -> None:
    try:
        run_enclosed(_bootstrap_command(plan, root), on_line)
    except FirecellError as error:
        if "is not signed" not in str(error):
            raise
        raise BackendUnavailable(
            f"{error}\n{_KEYRING} may be too old for Debian {plan.suite}, as Ubuntu 22.04's is. "
            f"Install the package from https://packages.debian.org/{plan.suite}/debian-archive-keyring."
        ) from None


def _bootstrap_command(plan: recipe.Recipe, root: Path) -> list[str | Path]:
    mirror = os.environ.get("FIRECELL_DEBIAN_MIRROR", "http://deb.debian.org").rstrip("/")
    return [
        "mmdebstrap",
        "--verbose",
        "--mode=root",
        "--format=directory",
        "--variant=apt",
        f"--include={','.join([*_ALWAYS_INSTALLED, *plan.apt])}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        plan.suite,
        root,
        f"deb [signed-by={_KEYRING}] {mirror}/debian {plan.suite} main",
        f"deb [signed-by={_KEYRING}] {mirror}/debian-security {plan.suite}-security main",
    ]


def _install_python_packages(plan: recipe.Recipe, root: Path, on_line: Callable[[str], None]) -> None:
    run_enclosed(["chroot", root, "python3", "-m", "venv", store.PYTHON_PREFIX], on_line)
    # Only wheels, so that no package's code runs as root on the host.
    options = ["--only-binary=:all:", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
    # A company's proxy may need the host's certificates. They stay out of the image.
    if certificates := ssl.get_default_verify_paths().cafile:
        shutil.copyfile(certificates, root / "build/certificates.pem")
        options.append("--cert=/build/certificates.pem")
    run_enclosed(["chroot", root, f"{store.PYTHON_PREFIX}/bin/pip", "install", *options, "--", *plan.pip], on_line)


def _finish_root(root: Path) -> None:
    """Remove what the build left, which includes the host's name, resolver and mirror."""
    for folder in ("build", "var/lib/apt/lists", "var/cache/apt", "var/log", "var/tmp"):
        shutil.rmtree(root / folder)
    for file in ("etc/hostname", "etc/resolv.conf", "etc/apt/sources.list"):
        (root / file).unlink(missing_ok=True)
    (root / "var/tmp").symlink_to("/tmp")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    (root / "etc/hosts").chmod(0o644)
    for folder in _MOUNT_POINTS:
        (root / folder).mkdir()
    for file, line in _ACCOUNT.items():
        with (root / file).open("a") as accounts:
            accounts.write(f"{line}\n")


def _pack(root: Path, target: Path, on_line: Callable[[str], None]) -> None:
    sizes = [path.lstat().st_size for path in root.rglob("*")]
    # What is left over takes no room: the file is sparse.
    blocks = sum(size // _BLOCK_BYTES + 2 for size in sizes) * 11 // 10
    options = ["-q", "-O", "^has_journal", "-m", "0", "-b", str(_BLOCK_BYTES), "-N", str(len(sizes) + 1024)]
    run_enclosed(["mkfs.ext4", *options, "-d", root, target, str(blocks)], on_line)
