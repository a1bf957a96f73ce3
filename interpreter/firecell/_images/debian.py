"""Debian's part in a build: the first layer of the default image, and the host's own tools."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from firecell._errors import BackendUnavailable, FirecellError
from firecell._images.commands import SYSTEM_PATH, run_unshared
from firecell._images.recipe import DefaultRecipe

APT_INSTALL = "apt-get install --yes --no-install-recommends"
# A build has no terminal, and no use for the translated descriptions of all packages.
APT_SETTINGS = 'Dpkg::Use-Pty "0";\nAcquire::Languages "none";\n'

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_PACKAGE_OF_TOOL = {"mmdebstrap": "mmdebstrap", "unshare": "util-linux"}
_ALWAYS_INSTALLED = ("kmod", "python3", "python3-venv")
_LEFT_OUT = ("/usr/share/man/*", "/usr/share/info/*", "/usr/share/locale/*")


def missing_packages(more_tools: Mapping[str, str]) -> list[str]:
    tools = {**_PACKAGE_OF_TOOL, **more_tools}
    missing = sorted({package for tool, package in tools.items() if not shutil.which(tool, path=SYSTEM_PATH)})
    return missing if os.path.exists(_KEYRING) else [*missing, "debian-archive-keyring"]


def install_packages(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        raise BackendUnavailable(f"there is no apt-get here; install these in another way: {', '.join(packages)}")
    for command in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
        if subprocess.run(["apt-get", "--quiet", *command], stdin=subprocess.DEVNULL, check=False).returncode:
            raise BackendUnavailable(f"apt-get could not install {', '.join(packages)}")


def sources(plan: DefaultRecipe, options: str = "") -> list[str]:
    mirror = os.environ.get("FIRECELL_DEBIAN_MIRROR", "http://deb.debian.org").rstrip("/")
    return [
        f"deb {options}{mirror}/debian {plan.suite} main",
        f"deb {options}{mirror}/debian-security {plan.suite}-security main",
    ]


def root_options(plan: DefaultRecipe) -> list[str]:
    left_out = (f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT)
    return ["--variant=apt", f"--include={','.join([*_ALWAYS_INSTALLED, *plan.apt])}", *left_out]


def make_root(plan: DefaultRecipe, root: Path, on_line: Callable[[str], None]) -> None:
    bootstrap(plan, root, root_options(plan), on_line)
    # What the build left includes the host's name, resolver and mirror.
    for folder in ("var/lib/apt/lists", "var/cache/apt", "var/log"):
        shutil.rmtree(root / folder)
    for file in ("etc/hostname", "etc/resolv.conf", "etc/apt/sources.list"):
        (root / file).unlink(missing_ok=True)


def bootstrap(plan: DefaultRecipe, root: Path, options: list[str], on_line: Callable[[str], None]) -> None:
    """Fill `root` with packages, verified against the signed indexes of the recipe's suite."""
    command = ["mmdebstrap", "--verbose", "--mode=root", "--format=directory", *options, plan.suite, str(root)]
    try:
        run_unshared([*command, *sources(plan, f"[signed-by={_KEYRING}] ")], on_line)
    except FirecellError as error:
        if "is not signed" not in str(error):
            raise
        raise BackendUnavailable(
            f"{error}\n{_KEYRING} may be too old for Debian {plan.suite}, as Ubuntu 22.04's is. "
            f"Install the package from https://packages.debian.org/{plan.suite}/debian-archive-keyring."
        ) from None
