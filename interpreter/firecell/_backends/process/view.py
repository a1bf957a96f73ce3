"""What a sandbox sees of the host: programs, libraries and the Python environment, and nothing else."""

import os
import shlex
import sys
from pathlib import Path

from firecell._backends import guest
from firecell._errors import BackendUnavailable

_CODE_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")
_SYSTEM_SETTINGS = ("alternatives", "fonts", "ld.so.cache", "mime.types", "os-release", "protocols", "services")
_CERTIFICATES = ("/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs")


def binds() -> dict[str, str]:
    """Map paths in the sandbox to host paths, parents first."""
    wanted = [*(f"/etc/{name}" for name in _SYSTEM_SETTINGS), *_CERTIFICATES, "/usr/share", "/usr/local/share"]
    # Never a whole prefix: a virtual environment can be made in a project's folder, or in a home.
    for prefix in ("/", "/usr", "/usr/local", *_python_prefixes()):
        wanted += [os.path.join(prefix, name) for name in (*_CODE_FOLDERS, "pyvenv.cfg")]
        if os.path.isdir(os.path.join(prefix, "conda-meta")):
            wanted.append(os.path.join(prefix, "share"))
    wanted += [*_package_folders(), *_interpreter_links()]
    chosen: list[Path] = []
    for path in sorted(map(Path, filter(os.path.exists, set(wanted)))):
        if not any(path.is_relative_to(parent) for parent in chosen):
            chosen.append(path)
    return {**{str(path): str(path) for path in chosen}, "/opt/firecell/firecell_guest": str(guest.GUEST_PACKAGE)}


def check_readable() -> None:
    """Root's sandboxes run under another uid. Without this, they would start, and then fail to import anything new."""
    if os.geteuid() == 0:
        for folder in filter(os.path.isdir, _package_folders()):
            if os.stat(folder).st_mode & 0o005 != 0o005:
                remedy = f"chmod -R a+rX {shlex.quote(sys.prefix if folder.startswith(sys.prefix) else folder)}"
                raise BackendUnavailable(f"a sandbox does not run as root, and so cannot read {folder}; try: {remedy}")


def places_showing(folder: Path, bound: dict[str, str]) -> list[str]:
    """The paths in the sandbox at which a host folder would be seen."""
    target = folder.resolve()
    sources = {inside: Path(outside).resolve() for inside, outside in bound.items()}
    return [str(inside / target.relative_to(source)) for inside, source in sources.items() if source in target.parents]


def environment() -> dict[str, str]:
    outside_prefix = [folder for folder in _package_folders() if not Path(folder).is_relative_to(sys.prefix)]
    return guest.environment(os.path.dirname(sys.executable), len(os.sched_getaffinity(0)), outside_prefix)


def _python_prefixes() -> set[str]:
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    # A link on the way to the interpreter can pass through another name for its prefix.
    names = (os.path.dirname(os.path.dirname(link)) for link in _interpreter_links())
    prefixes.update(name for name in names if os.path.samefile(name, sys.base_prefix))
    return prefixes | set(map(os.path.realpath, prefixes))


def _interpreter_links() -> list[str]:
    links = [sys.executable]
    while os.path.islink(links[-1]):
        links.append(os.path.normpath(os.path.join(os.path.dirname(links[-1]), os.readlink(links[-1]))))
    return links


def _package_folders() -> list[str]:
    """Installed packages. The folders of scripts and of editable projects, also on the path, are left out."""
    return [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
