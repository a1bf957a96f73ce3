"""What a sandbox with root needs beyond its image: `sudo`, root's variables, and what a build takes away from apt."""

import contextlib
import os
import platform
import shlex
import sys
from pathlib import Path

from firecell_guest._wire.network import PROXY_URL

_CODE = "/opt/firecell"
_SUDO, _MONITOR = f"{_CODE}/bin/sudo", f"{_CODE}/sudo-monitor"
MONITOR_COMMAND = [sys.executable, "-IS", _MONITOR]
# Root's files there would be in the user's way.
_USERS_CACHES = ("XDG_CACHE_HOME", "IPYTHONDIR", "MPLCONFIGDIR")
_FOLDERS = (
    "/var/lib/apt/lists/partial",
    "/var/log/apt",
    # The image leaves out manuals, and some packages fail without their folder.
    "/usr/share/man/man1",
    "/usr/share/man/man7",
)
_APT_SETTINGS = f"""\
Acquire::http::Proxy "{PROXY_URL}";
Acquire::https::Proxy "{PROXY_URL}";
Acquire::Languages "none";
APT::Keep-Downloaded-Packages "false";
Dpkg::Use-Pty "0";
"""
_SOURCES_FILE = "/etc/apt/sources.list.d/debian.sources"
_DEBIAN_SOURCES = """\
Types: deb
URIs: http://deb.debian.org/debian
Suites: {0}
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg

Types: deb
URIs: http://deb.debian.org/debian-security
Suites: {0}-security
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg
"""


def take_roots_variables() -> None:
    for name in _USERS_CACHES:
        os.environ.pop(name, None)
    os.environ.update(HOME="/root", USER="root", LOGNAME="root")
    os.environ["PATH"] += ":/usr/local/sbin:/usr/sbin:/sbin"
    # Nobody can answer a package's questions in a cell.
    os.environ.setdefault("DEBIAN_FRONTEND", "noninteractive")


def prepare_system() -> None:
    """Write into the sandbox's layer over its image, as root."""
    for path, module in ((_SUDO, "client"), (_MONITOR, "monitor")):
        start = f"import sys\nsys.path.append({_CODE!r})\nfrom firecell_guest._sudo.{module} import main\nmain()\n"
        _write(path, f"#!{sys.executable} -IS\n{start}", 0o755)
    # Debian's own `sudo` may be installed over the second, and the first comes before it in any PATH.
    for link in map(Path, ("/usr/local/bin/sudo", "/usr/bin/sudo")):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(_SUDO)
    os.makedirs("/root", 0o700, exist_ok=True)
    _write("/etc/profile.d/firecell.sh", _profile())
    if os.path.isdir("/etc/apt"):
        _prepare_apt()


def _profile() -> str:
    """Return a script that gives a login shell, as of `sudo -i` or `su -`, the sandbox's Python and its proxy."""
    proxies = [f'export {name}="${{{name}:-{value}}}"' for name, value in os.environ.items() if name.endswith("_proxy")]
    return "\n".join([f'export PATH={shlex.quote(os.environ["PATH"])}:"$PATH"', *proxies, ""])


def _prepare_apt() -> None:
    for folder in _FOLDERS:
        os.makedirs(folder, exist_ok=True)
    _write("/etc/apt/apt.conf.d/00firecell", _APT_SETTINGS)
    # An image on another base has its own.
    if not any(map(os.path.exists, ("/etc/apt/sources.list", _SOURCES_FILE))):
        with contextlib.suppress(OSError, KeyError):
            if (system := platform.freedesktop_os_release())["ID"] == "debian":
                _write(_SOURCES_FILE, _DEBIAN_SOURCES.format(system["VERSION_CODENAME"]))


def _write(path: str, text: str, mode: int = 0o644) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(path).write_text(text)
    os.chmod(path, mode)
