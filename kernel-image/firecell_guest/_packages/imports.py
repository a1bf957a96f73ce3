"""Keeping a running kernel's imports in step with what has been installed, by whatever means."""

import contextlib
import importlib
import os
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes

from firecell_guest._packages.environment import IMAGE_FOLDERS, OWN_FOLDERS
from firecell_guest._packages.layer import put_first

# The kernel is built on their insides, so it never takes another release of them.
KERNEL_PACKAGES = frozenset({"ipykernel", "IPython", "jupyter_client", "zmq"})
# Every start of Python imports the first, which comes with setuptools.
_UNTRACKED = sys.stdlib_module_names | {"_distutils_hack"}

_Stamp = tuple[int, int]


class InstalledPackages:
    """The sandbox's own packages. It is also an import finder, so that it sees each import first."""

    def __init__(self) -> None:
        self._stamps: list[_Stamp | None] = [None] * len(OWN_FOLDERS)
        self._modules: dict[str, _Stamp] = {}
        self._imported: dict[str, _Stamp | None] = {}
        # Imported, and kept out of `sys.modules` for now.
        self.hidden: set[str] = set()

    def attach(self) -> None:
        """Put the sandbox's packages on `sys.path`, and start watching imports."""
        put_first(OWN_FOLDERS, IMAGE_FOLDERS)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in KERNEL_PACKAGES:
            return PathFinder.find_spec(name, IMAGE_FOLDERS)
        if path is None:
            self._refresh()
            # Otherwise it is only being looked for.
            if not self._is_imported(name):
                self._imported[name] = self._modules.get(name)
        return None

    def replaced(self) -> dict[str, _Stamp]:
        """Return the modules that were imported before the version that is now installed."""
        self._refresh()
        return {
            name: stamp
            for name, stamp in self._modules.items()
            if self._is_imported(name) and self._imported.get(name) != stamp
        }

    def fingerprint(self) -> str:
        self._refresh()
        return repr(sorted(self._modules.items()))

    def _is_imported(self, name: str) -> bool:
        return name in sys.modules or name in self.hidden

    def _refresh(self) -> None:
        if (stamps := folder_stamps()) == self._stamps:
            return
        self._stamps = stamps
        self._modules = {name: stamp for folder in OWN_FOLDERS for name, stamp in _modules_in(folder).items()}
        importlib.invalidate_caches()
        # For their .pth files, which editable installs depend on.
        for folder in filter(os.path.isdir, OWN_FOLDERS):
            site.addsitedir(folder)


def folder_stamps() -> list[_Stamp | None]:
    """Return the times and sizes of the package folders, which change with each install."""
    return [_stamp(folder) for folder in OWN_FOLDERS]


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _modules_in(folder: str) -> dict[str, _Stamp]:
    modules = {}
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            name, dot, suffix = entry.partition(".")
            file = entry if dot + suffix in all_suffixes() else f"{entry}/__init__.py"
            if name not in _UNTRACKED and (stamp := _stamp(f"{folder}/{file}")):
                modules[name] = stamp
    return modules


INSTALLED = InstalledPackages()
