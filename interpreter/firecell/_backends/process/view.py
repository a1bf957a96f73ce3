"""What a sandbox sees of the host: programs, libraries and the Python environment, and nothing else."""

import contextlib
import functools
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from firecell._backends import guest
from firecell._backends.process import prefixes
from firecell._errors import BackendUnavailable

_SYSTEM_PREFIXES = ("/", "/usr")
_SYSTEM_SETTINGS = (
    *("alternatives", "debian_version", "fonts", "ld.so.cache", "lsb-release", "mime.types", "os-release"),
    *("protocols", "services", "terminfo"),
)
_CERTIFICATES = ("/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs")
_FILES_OF_A_PREFIX = ("pyvenv.cfg", "ssl/cacert.pem", "ssl/cert.pem")

# For the real path of a folder, the names that it is shown without.
_LeftOut = defaultdict[Path, set[str]]


def of_host(secrets: Iterable[Path]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Paths in the sandbox with their host paths, parents first, and the names that some folders there lack."""
    wanted = [*(f"/etc/{name}" for name in _SYSTEM_SETTINGS), *_CERTIFICATES, "/usr/share"]
    wanted += [os.path.join(prefix, name) for prefix in _SYSTEM_PREFIXES for name in prefixes.CODE_FOLDERS]
    wanted += [*_package_folders(), *_interpreter_links()]
    left_out: _LeftOut = defaultdict(set)
    unneeded = functools.cache(lambda real: prefixes.unneeded(real, _package_folders()))
    for prefix in {prefixes.LOCAL, *_python_prefixes()}:
        if (real := os.path.realpath(prefix)) not in _SYSTEM_PREFIXES and os.path.isdir(real):
            wanted += [os.path.join(prefix, name) for name in (*unneeded(real), *_FILES_OF_A_PREFIX)]
            # This counts where the prefix itself lies in a folder that is shown.
            left_out[Path(real)] |= {*prefixes.names_in(real)} - {*unneeded(real), "pyvenv.cfg"}
            for folder, names in unneeded(real).items():
                left_out[Path(real, folder).resolve()].update(names)
    wanted = list(filter(os.path.exists, wanted))
    _leave_out_surroundings(left_out)
    _leave_out_kernelspecs(wanted, left_out)
    # Settings may name a folder that is needed whole, as a data source can.
    for secret in {path.resolve() for path in secrets} - {Path(path).resolve() for path in wanted}:
        _leave_out_secret(secret, left_out)
    binds = {**_outermost(wanted, left_out), "/opt/firecell/firecell_guest": str(guest.GUEST_PACKAGE)}
    hidden = {
        place: sorted(names)
        for folder, names in left_out.items()
        if names
        for place in _places_of(folder, binds, left_out)
    }
    return binds, {path: [] for path in _stand_ins()} | hidden


def _stand_ins() -> list[str]:
    """Since 3.15, Python complains at each start of a folder that a .pth file names and that is missing."""
    named = []
    for file in (file for folder in _package_folders() for file in Path(folder).glob("*.pth")):
        with contextlib.suppress(OSError, ValueError):
            named += [os.path.normpath(line) for line in file.read_text().splitlines() if line.startswith("/")]
    return [path for path in named if sys.version_info >= (3, 15) and os.path.isdir(path)]


def _leave_out_secret(secret: Path, left_out: _LeftOut) -> None:
    """With a file go its backups and journals. A folder that is yet to be made goes from its first missing part."""
    while not os.path.isdir(secret.parent):
        secret = secret.parent
    left_out[secret.parent].add(secret.name)
    if secret.suffix:
        beside = prefixes.names_in(str(secret.parent))
        left_out[secret.parent].update(name for name in beside if name.lstrip(".#").startswith(secret.name))


def _leave_out_kernelspecs(folders: list[str], left_out: _LeftOut) -> None:
    """People put keys in the `env` of Python's, and a sandbox starts only those of other languages."""
    for share in (Path(folder).resolve() for folder in folders if folder.endswith("/share")):
        for spec in share.glob("jupyter/kernels/*/kernel.json"):
            with contextlib.suppress(OSError):
                if re.search(rb'"language"\s*:\s*"python', spec.read_bytes(), re.IGNORECASE):
                    left_out[spec.parent.parent.resolve()].add(spec.parent.name)


def _leave_out_surroundings(left_out: _LeftOut) -> None:
    """A virtual environment may lie in a project that is itself in a folder that is shown, as /usr/share/app is."""
    environment = Path(sys.prefix).resolve()
    if sys.prefix != sys.base_prefix and len(environment.parent.parts) > len(Path("/usr/share").parts):
        left_out[environment.parent.parent].add(environment.parent.name)


def _outermost(wanted: Iterable[str], left_out: _LeftOut) -> dict[str, str]:
    """Those that no other shows."""
    chosen: dict[Path, Path] = {}
    for path in sorted(map(Path, set(wanted))):
        if not any(
            path.is_relative_to(parent) and _is_shown(source / path.relative_to(parent), source, left_out)
            for parent, source in chosen.items()
        ):
            chosen[path] = path.resolve()
    return {str(path): str(path) for path in chosen}


def _places_of(folder: Path, binds: dict[str, str], left_out: _LeftOut) -> list[str]:
    """The paths in the sandbox at which a host folder is seen."""
    sources = {inside: Path(outside).resolve() for inside, outside in binds.items()}
    return [
        str(inside / folder.relative_to(source))
        for inside, source in sources.items()
        if folder.is_relative_to(source) and _is_shown(folder, source, left_out)
    ]


def _is_shown(path: Path, top: Path, left_out: _LeftOut) -> bool:
    way = (one for one in (path, *path.parents) if top in one.parents)
    return not any(one.name in left_out.get(one.parent, ()) for one in way)


def check_readable() -> None:
    """Root's sandboxes run under another uid. Without this, they would start, and then fail to import anything new."""
    if os.geteuid() == 0:
        for folder in filter(os.path.isdir, _package_folders()):
            if os.stat(folder).st_mode & 0o005 != 0o005:
                remedy = f"chmod -R a+rX {shlex.quote(sys.prefix if folder.startswith(sys.prefix) else folder)}"
                raise BackendUnavailable(f"a sandbox does not run as root, and so cannot read {folder}; try: {remedy}")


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
