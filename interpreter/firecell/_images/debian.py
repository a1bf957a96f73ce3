"""Debian's part in a build: the first layer of the default image, and the host's own tools."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from firecell._errors import BackendUnavailable, FirecellError
from firecell._images.commands import SYSTEM_PATH, run_enclosed
from firecell._images.recipe import Foundation

# The layer is put on the disk once, as a whole.
APT_INSTALL = "apt-get install --yes --no-install-recommends -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io"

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


def sources(plan: Foundation, options: str = "") -> list[str]:
    mirror = os.environ.get("FIRECELL_DEBIAN_MIRROR", "http://deb.debian.org").rstrip("/")
    return [
        f"deb {options}{mirror}/debian {plan.suite} main",
        f"deb {options}{mirror}/debian-security {plan.suite}-security main",
    ]


def make_root(plan: Foundation, root: Path, on_line: Callable[[str], None]) -> None:
    options = ["--variant=apt", f"--include={','.join([*_ALWAYS_INSTALLED, *plan.apt])}"]
    bootstrap(plan, root, [*options, *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT)], on_line)
    # What the build left includes the host's name, resolver and mirror.
    for folder in ("var/lib/apt/lists", "var/cache/apt", "var/log"):
        shutil.rmtree(root / folder)
    for file in ("etc/hostname", "etc/resolv.conf", "etc/apt/sources.list"):
        (root / file).unlink(missing_ok=True)


def bootstrap(plan: Foundation, root: Path, options: list[str], on_line: Callable[[str], None]) -> None:
    """Fill `root` with packages that the signed indexes of the recipe's suite vouch for."""
    command = ["mmdebstrap", "--verbose", "--mode=root", "--format=directory", *options, plan.suite, str(root)]
    try:
        run_enclosed([*command, *sources(plan, f"[signed-by={_KEYRING}] ")], on_line)
    except FirecellError as error:
        if "is not signed" not in str(error):
            raise
        raise BackendUnavailable(
            f"{error}\n{_KEYRING} may be too old for Debian {plan.suite}, as Ubuntu 22.04's is. "
            f"Install the package from https://packages.debian.org/{plan.suite}/debian-archive-keyring."
        ) from None
