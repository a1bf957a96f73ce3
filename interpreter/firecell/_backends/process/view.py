"""What a sandbox sees of the host: programs, libraries and the Python environment, and nothing else."""

import contextlib
import functools
import os
import re
import shlex
import sys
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

# For the real path of a folder that is not shown whole, the names that are shown in it.
_Filtered = dict[Path, set[str]]


def of_host(secrets: Iterable[Path]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return the binds, from sandbox path to host path with parents first, and the names shown in filtered folders."""
    wanted = [*(f"/etc/{name}" for name in _SYSTEM_SETTINGS), *_CERTIFICATES, "/usr/share"]
    wanted += [os.path.join(prefix, name) for prefix in _SYSTEM_PREFIXES for name in prefixes.CODE_FOLDERS]
    wanted += [*_package_folders(), *_interpreter_links()]
    filtered: _Filtered = {}
    needed = functools.cache(lambda real: prefixes.needed(real, _package_folders()))
    for prefix in {prefixes.LOCAL, *_python_prefixes()}:
        if (real := os.path.realpath(prefix)) not in _SYSTEM_PREFIXES and os.path.isdir(real):
            wanted += [os.path.join(prefix, name) for name in (*needed(real), *_FILES_OF_A_PREFIX)]
            # This counts where the prefix itself lies in a folder that is shown.
            _shown_in(Path(real), filtered).intersection_update({*needed(real), "pyvenv.cfg"})
            for folder, names in needed(real).items():
                _shown_in(Path(real, folder).resolve(), filtered).intersection_update(names)
    wanted = list(filter(os.path.exists, wanted))
    _hide_project(filtered)
    _hide_kernelspecs(wanted, filtered)
    # Settings may name a folder that is needed whole, as a data source can.
    whole = {Path(path).resolve() for path in wanted}
    for secret in (path for path in secrets if path.resolve() not in whole):
        _hide_secret(secret.resolve(), filtered)
        # A link on the way stays as it is now, since an editor may put a file in its place.
        for link in filter(os.path.islink, (secret.absolute(), *secret.absolute().parents)):
            _shown_in(link.parent.resolve(), filtered)
    binds = {**_outermost(wanted, filtered), "/opt/firecell/firecell_guest": str(guest.GUEST_PACKAGE)}
    sources = {Path(inside): Path(outside).resolve() for inside, outside in binds.items()}
    visible = {
        path: sorted(names)
        for folder, names in filtered.items()
        for path in _sandbox_paths_of(folder, sources, filtered)
    }
    return binds, {path: [] for path in _stand_ins() if not _is_seen(Path(path), sources, filtered)} | visible


def _shown_in(folder: Path, filtered: _Filtered) -> set[str]:
    """Start filtering a folder, and return its visible names.

    All folders above it are filtered too, or the host could put another in its place, which would be seen whole.
    """
    for one in (folder, *folder.parents):
        if one not in filtered:
            filtered[one] = set(prefixes.names_in(str(one)))
    return filtered[folder]


def _stand_ins() -> list[str]:
    """List the folders that .pth files name. Since 3.15, Python complains at each start if one is missing."""
    named = []
    for file in (file for folder in _package_folders() for file in Path(folder).glob("*.pth")):
        with contextlib.suppress(OSError, ValueError):
            named += [os.path.normpath(line) for line in file.read_text().splitlines() if line.startswith("/")]
    return [path for path in named if sys.version_info >= (3, 15) and os.path.isdir(path)]


def _hide_secret(secret: Path, filtered: _Filtered) -> None:
    """Hide a file with its backups and journals. A path that does not exist is hidden from its first missing part."""
    while not os.path.isdir(secret.parent):
        secret = secret.parent
    shown = _shown_in(secret.parent, filtered)
    shown -= {secret.name, *(name for name in shown if secret.suffix and name.lstrip(".#").startswith(secret.name))}


def _hide_kernelspecs(folders: list[str], filtered: _Filtered) -> None:
    """Hide Python's kernelspecs: people put keys in their `env`, and a sandbox starts only those of other languages."""
    for jupyter in (Path(folder, "jupyter") for folder in folders if folder.endswith("/share")):
        for folder in filter(os.path.isdir, (jupyter, jupyter / "kernels")):
            _shown_in(folder.resolve(), filtered)
        for spec in jupyter.glob("kernels/*/kernel.json"):
            with contextlib.suppress(OSError):
                if re.search(rb'"language"\s*:\s*"python', spec.read_bytes(), re.IGNORECASE):
                    _shown_in(spec.parent.parent.resolve(), filtered).discard(spec.parent.name)


def _hide_project(filtered: _Filtered) -> None:
    """Hide the project around the virtual environment, which may lie in a visible folder, as /usr/share/app does."""
    environment = Path(sys.prefix).resolve()
    if sys.prefix != sys.base_prefix and len(environment.parent.parts) > len(Path("/usr/share").parts):
        _shown_in(environment.parent.parent, filtered).discard(environment.parent.name)


def _outermost(wanted: Iterable[str], filtered: _Filtered) -> dict[str, str]:
    """Return binds for the wanted paths that no other bind shows."""
    chosen: dict[Path, Path] = {}
    for path in sorted(map(Path, set(wanted))):
        if not _is_seen(path, chosen, filtered):
            chosen[path] = path.resolve()
    return {str(path): str(path) for path in chosen}


def _is_seen(path: Path, sources: dict[Path, Path], filtered: _Filtered) -> bool:
    """Return whether a path exists in the sandbox. `sources` has the real host path of each bind."""
    return any(
        path.is_relative_to(inside) and _is_shown(source / path.relative_to(inside), source, filtered)
        for inside, source in sources.items()
    )


def _sandbox_paths_of(folder: Path, sources: dict[Path, Path], filtered: _Filtered) -> list[str]:
    """Return the paths in the sandbox at which a host folder is seen."""
    return [
        str(inside / folder.relative_to(source))
        for inside, source in sources.items()
        if folder.is_relative_to(source) and _is_shown(folder, source, filtered)
    ]


def _is_shown(path: Path, top: Path, filtered: _Filtered) -> bool:
    way = (one for one in (path, *path.parents) if top in one.parents)
    return all(one.parent not in filtered or one.name in filtered[one.parent] for one in way)


def check_readable() -> None:
    """Refuse packages that only root can read. Its sandboxes have another uid, and would start but fail to import."""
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
    """List the folders of installed packages, but not those of scripts and editable projects."""
    return [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
